"""Cut arrays on the grid into tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.checks import Shape
from jattn._core.squeezed import Squeezed
from jattn.masks._kinds import Dense, Mask

Index = Sequence[Array]
"""A tile's number along each axis of the grid. Without the last axis it names a row of tiles."""


@dataclass(frozen=True)
class Tiling:
    """A grid and its tile, which divides every axis but the last two.

    There the last tile is moved back to fit, and the part that it repeats is masked. Padding
    would copy the inputs instead.
    """

    grid: Shape
    tile: Shape

    @property
    def counts(self) -> Shape:
        return tuple(
            math.ceil(size / step) for size, step in zip(self.grid, self.tile, strict=True)
        )

    def cut(self, arrays: Any, index: Index) -> Any:
        def one(x: Array | Squeezed) -> Array:
            x = x.restore() if isinstance(x, Squeezed) else x
            starts, sizes = self._window(x, index)
            return x if tuple(sizes) == x.shape else lax.dynamic_slice(x, starts, sizes)

        return jax.tree.map(one, arrays)

    def add(self, x: Array, part: Array, index: Index) -> Array:
        starts, _ = self._window(x, index)
        return lax.dynamic_update_slice(x, self.cut(x, index) + part.astype(x.dtype), starts)

    def ragged(self, axis: int) -> bool:
        return self.grid[axis] % self.tile[axis] != 0

    def fresh(self, index: Index, axis: int) -> Mask | None:
        """The queries or keys of this tile that the tile before it does not hold."""
        if not self.ragged(axis):
            return None
        size, shape = self.tile[axis], [1] * len(self.grid)
        shape[axis] = size
        repeated = (index[len(self.grid) + axis] + 1) * size - self.grid[axis]
        return Dense(jnp.arange(size, dtype=jnp.int32).reshape(shape) >= repeated)

    def _window(self, x: Array, index: Index) -> tuple[list[Array], list[int]]:
        # A dynamic slice clamps its start, which is what moves the last tile back.
        starts, sizes = [jnp.int32(0)] * x.ndim, list(x.shape)
        for axis, number in enumerate(index):
            if x.shape[axis] > self.tile[axis]:
                starts[axis], sizes[axis] = number * self.tile[axis], self.tile[axis]
        return starts, sizes


def unravel(number: Array, counts: Shape) -> Index:
    """The index of the tile, or of the row of tiles, with this number."""
    index: list[Array] = []
    for count in reversed(counts):
        index.insert(0, jnp.int32(0) if count == 1 else lax.rem(number, jnp.int32(count)))
        number = lax.div(number, jnp.int32(count))
    return index
