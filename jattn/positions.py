"""Token positions for `Rope`, derived from what a tokenizer or a packer already gives."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jattn._core.checks import as_flags, as_integers

__all__ = ["from_padding", "from_segments"]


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


def _per_token(name: str, array: jax.Array) -> jax.Array:
    if array.ndim == 0:
        raise ValueError(
            f"{name} must have shape [..., seq], got a scalar. Give one value a token."
        )
    return array
