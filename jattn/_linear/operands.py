"""The one layout in which every backend gets a call."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike


class Tokens(NamedTuple):
    """Arrays of [*batch, key_heads, group, seq, width].

    A key head serves a group of query heads, or of value heads that each have a state and gates.
    Every array has the whole of the axes before the group, and size 1 there if it is shared.

    That is how a backend gets them. On their way there, the same fields hold the caller's arrays.
    """

    q: Array
    k: Array
    v: Array
    log_decay: Array | None = None  # of width 1 or d_k
    beta: Array | None = None
    valid: Array | None = None  # False for padding
    starts: Array | None = None  # True for a real token that begins a segment, but the first one's

    @property
    def seq(self) -> int:
        return self.q.shape[-2]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*jnp.broadcast_shapes(self.q.shape[:-1], self.v.shape[:-1]), self.v.shape[-1])

    def floats(self) -> "Tokens":
        """The arrays that have gradients."""
        return self._replace(valid=None, starts=None)

    def with_floats(self, floats: "Tokens") -> "Tokens":
        return floats._replace(valid=self.valid, starts=self.starts)


class Arithmetic(NamedTuple):
    scale: float
    precision: PrecisionLike


Pair = tuple[Array, Array]
"""The output and the last state, [*batch, key_heads, group, d_k, d_v], or their cotangents."""


def by_head(x: Array) -> Array:
    """With one axis of heads, as the caller has it.

    Give a loop or a kernel this shape. XLA then drops the reshapes on both sides, where with any
    other it would copy the array.
    """
    return lax.collapse(x, x.ndim - 4, x.ndim - 2)


def state_type(*dtypes: Any) -> Any:
    return jnp.float64 if any(each == jnp.float64 for each in dtypes) else jnp.float32
