"""How an array on the grid lies in memory for the kernel, so that XLA need not copy it."""

import math
from typing import NamedTuple

from jax import Array

from jattn._core.checks import Shape


class Layout(NamedTuple):
    shape: Shape
    rank: int  # of the grid
    # As [..., seq, heads, d]. `store` then retraces the caller's steps, and XLA cancels both.
    seq_major: bool

    @property
    def strides(self) -> list[int]:
        """Along the grid's axes, in elements, and 0 where the array is shared."""
        order, rank = list(range(len(self.shape))), self.rank
        if self.seq_major:
            order[rank - 4 : rank] = rank - 2, rank - 1, rank - 4, rank - 3
        inner = (order[order.index(axis) + 1 :] for axis in range(rank))
        strides = [math.prod(self.shape[axis] for axis in each) for each in inner]
        return [each if size > 1 else 0 for each, size in zip(strides, self.shape, strict=False)]

    @property
    def squeezed(self) -> Shape:
        """The stored shape. _core/squeezed.py says why it has no axes of size 1."""
        shape = self._with_heads_and_seq(swapped=True) if self.seq_major else self.shape
        return tuple(size for size in shape if size != 1)

    def store(self, x: Array) -> Array:
        if self.seq_major:
            x = x.reshape(self._with_heads_and_seq(swapped=False)).swapaxes(
                self.rank - 4, self.rank - 3
            )
        return x.reshape(self.squeezed)

    def restore(self, x: Array) -> Array:
        if self.seq_major:
            x = x.reshape(self._with_heads_and_seq(swapped=True)).swapaxes(
                self.rank - 4, self.rank - 3
            )
        return x.reshape(self.shape)

    def _with_heads_and_seq(self, swapped: bool) -> Shape:
        """With one axis for the heads and one for the sequence."""
        *batch, kv_heads, group, q_len, k_len = self.shape[: self.rank]
        middle = (kv_heads * group, q_len * k_len)[:: -1 if swapped else 1]
        return (*batch, *middle, *self.shape[self.rank :])
