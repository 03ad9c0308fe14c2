"""Token positions, from what a tokenizer or a packer gives, and a scale that grows with them."""

import dataclasses
import math
import numbers

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jattn._core.checks import as_array, as_flags, as_integers, check_count

__all__ = ["LogScale", "from_padding", "from_segments"]


def from_padding(valid: ArrayLike) -> jax.Array:
    """Numbers the real tokens from 0, as if the padding were not there.

    `valid` is [..., seq]: booleans, or a tokenizer's 0 and 1. Padding may lie anywhere; it
    repeats the position before it.

    >>> from_padding([0, 0, 1, 1, 1]).tolist()
    [0, 0, 0, 1, 2]
    """
    count = jnp.cumsum(_per_token("valid", as_flags("valid", valid)), axis=-1, dtype=jnp.int32)
    return jnp.maximum(count - 1, 0)


def from_segments(ids: ArrayLike) -> jax.Array:
    """Numbers the tokens of each packed document from 0, as if it stood alone.

    `ids` is [..., seq]. As in `masks.segments`, equal ids are one document, adjacent or not.

    >>> from_segments([7, 7, 7, 2, 2, 7]).tolist()
    [0, 1, 2, 0, 1, 3]
    """
    ids = _per_token("ids", as_integers("ids", ids))
    axis = ids.ndim - 1
    # zeros_like carries the sharding of ids, which sorting them together needs.
    index = (
        jnp.zeros_like(ids, jnp.int32) + jnp.arange(ids.shape[-1], dtype=jnp.int32)[(None,) * axis]
    )
    grouped, origin = lax.sort((ids, index), dimension=axis, num_keys=2)
    starts_document = grouped != jnp.roll(grouped, 1, axis)
    start = lax.cummax(jnp.where(starts_document, index, 0), axis)
    _, positions = lax.sort((origin, index - start), dimension=axis)
    return positions


@dataclasses.dataclass(frozen=True)
class LogScale:
    """`1 + strength * ln(1 + (position + offset) // period)`, for a layer's `query_scale`.

    Larger queries sharpen the softmax, which many keys would otherwise flatten. Ministral 3 has an
    offset of 0, and Llama 4 one of 1.

    >>> [round(x, 2) for x in LogScale(0.1, 4)([3, 4, 8]).tolist()]
    [1.0, 1.07, 1.11]
    """

    strength: float
    period: int
    offset: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.strength, numbers.Real) or not math.isfinite(self.strength):
            raise ValueError(f"LogScale strength must be a finite number, got {self.strength!r}.")
        check_count("LogScale period", self.period)
        check_count("LogScale offset", self.offset, minimum=0)

    def __call__(self, positions: ArrayLike, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The factor at each position. A negative position counts as 0."""
        positions = as_array("positions", positions)
        if positions.dtype.itemsize < 4:  # the period may not fit
            positions = positions.astype(jnp.float32)
        periods = (jnp.maximum(positions, 0) + int(self.offset)) // int(self.period)
        return 1 + float(self.strength) * jnp.log1p(periods.astype(dtype))


def _per_token(name: str, array: jax.Array) -> jax.Array:
    if array.ndim == 0:
        raise ValueError(
            f"{name} must have shape [..., seq], got a scalar. Give one value a token."
        )
    return array
