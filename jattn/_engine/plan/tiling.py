"""Cut arrays on the grid into tiles."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.checks import Shape
from jattn._core.squeezed import Squeezed, restore
from jattn.masks._kinds import Dense, Mask, intersect

Index = Sequence[Array]
"""A tile's number along each axis of the grid."""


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
        return tuple(-(-size // step) for size, step in zip(self.grid, self.tile, strict=True))

    def ragged(self, axis: int) -> bool:
        return self.grid[axis] % self.tile[axis] != 0

    def tile_at(self, number: Array) -> "Tile":
        return Tile(self, unravel(number, self.counts))

    def strip(self, row: Index, first: Any, blocks: int) -> "Tile":
        """A wide tile, which holds this many blocks of keys from `first` on."""
        keys = min(blocks * self.tile[-1], self.grid[-1])
        wide = Tiling(self.grid, (*self.tile[:-1], keys))
        return Tile(wide, [*row, jnp.int32(0)], strip_start=first * self.tile[-1])


@dataclass(frozen=True)
class Tile:
    """One tile's part of any array on the grid: read it, add to it or replace it."""

    tiling: Tiling
    index: Index
    slots: Array | None = None  # [..., 1, keys]: where its keys lie, if they are gathered
    strip_start: Any = None  # its first key, if it is a strip

    def cut(self, arrays: Any) -> Any:
        def one(x: Array | Squeezed) -> Array:
            x = restore(x)
            if self._gathers(x):
                return self.gather(x, self.slots)
            starts, sizes = self._window(x)
            return x if tuple(sizes) == x.shape else lax.dynamic_slice(x, starts, sizes)

        return jax.tree.map(one, arrays)

    def add(self, x: Array, part: Array) -> Array:
        if self._gathers(x):

            def scatter(x: Array, slots: Array, part: Array) -> Array:
                return x.at[*self.rows(x), slots].add(part.astype(x.dtype))

            return self._per_head(scatter, x, self.slots, part)
        return self.put(x, self.cut(x) + part.astype(x.dtype))

    def put(self, x: Array, part: Array) -> Array:
        return lax.dynamic_update_slice(x, part, self._window(x)[0])

    def in_entry(self, entry: Array, entries: int) -> "Tile":
        """The same tile of arrays that have one more axis in front."""
        tiling = Tiling((entries, *self.tiling.grid), (1, *self.tiling.tile))
        slots = None if self.slots is None else self.slots[None]
        return Tile(tiling, [entry, *self.index], slots, self.strip_start)

    def along(self, axis: int) -> Array:
        """The indices that it covers along one axis of the grid, shaped like the grid."""
        grid, tile = self.tiling.grid, self.tiling.tile
        shape = [tile[axis] if i == axis % len(grid) else 1 for i in range(len(grid))]
        first = jnp.minimum(self._start(axis), grid[axis] - tile[axis])
        return first + lax.broadcasted_iota(jnp.int32, shape, axis % len(grid))

    def rows(self, x: Array) -> list[Any]:
        """Indices into all of x's axes before the keys', for a gather."""
        return [self.along(i) if x.shape[i] > 1 else 0 for i in range(len(self.index) - 1)]

    def gather(self, x: Array, *indices: Any) -> Array:
        """From this tile's rows of x, by indices into the keys' axis and those after it."""

        def get(x: Array, *indices: Array) -> Array:
            return x.at[*self.rows(x), *indices].get(mode="promise_in_bounds")

        rank = len(self.index)
        arrays = (jnp.full((1,) * rank, i, jnp.int32) if isinstance(i, int) else i for i in indices)
        return self._per_head(get, x, *arrays)

    def _per_head(self, fn: Callable[..., Array], x: Array, *others: Any) -> Array:
        """Maps over the examples and heads that the tile spans, so that XLA can shard them."""
        for axis, size in enumerate(self.tiling.tile[:-2]):
            if x.shape[axis] == size > 1:
                fn = functools.partial(_map_axis, fn, axis)
        return fn(x, *others)

    def is_moved_back(self) -> Array:
        ragged = (axis for axis in (-2, -1) if self.tiling.ragged(axis))
        last = [self.index[axis] == self.tiling.counts[axis] - 1 for axis in ragged]
        return jnp.any(jnp.array(last, bool))

    def fresh(self) -> Mask | None:
        """The scores that no earlier tile holds."""
        is_strip = self.strip_start is not None
        ragged = (i for i in (-2, -1) if self.tiling.ragged(i) or (is_strip and i == -1))
        return intersect(*(Dense(self.along(axis) >= self._start(axis)) for axis in ragged))

    def _start(self, axis: int) -> Array:
        if self.strip_start is not None and axis in (-1, len(self.index) - 1):
            return jnp.asarray(self.strip_start, jnp.int32)
        return self.index[axis] * self.tiling.tile[axis]

    def _gathers(self, x: Array) -> bool:
        return self.slots is not None and x.shape[len(self.index) - 1] > 1

    def _window(self, x: Array) -> tuple[list[Array], list[int]]:
        # A dynamic slice clamps its start, which is what moves the last tile back.
        starts, sizes, tile = [jnp.int32(0)] * x.ndim, list(x.shape), self.tiling.tile
        for axis in range(len(self.index)):
            if x.shape[axis] > tile[axis]:
                starts[axis], sizes[axis] = self._start(axis), tile[axis]
        return starts, sizes


def _map_axis(fn: Callable[..., Array], axis: int, *arrays: Array) -> Array:
    """`jax.vmap`, under which the axis stays in place with size 1."""
    axes = [axis if x.shape[axis] > 1 else None for x in arrays]

    def one(*arrays: Array) -> Array:
        pairs = zip(arrays, axes, strict=True)
        return fn(*(x if at is None else jnp.expand_dims(x, at) for x, at in pairs)).squeeze(axis)

    return jax.vmap(one, axes, axis)(*arrays)


def unravel(number: Array, counts: Shape) -> Index:
    """The index of the tile with this number."""
    strides = (math.prod(counts[axis + 1 :]) for axis in range(len(counts)))
    return [
        lax.rem(lax.div(number, jnp.int32(stride)), jnp.int32(count)) if count > 1 else jnp.int32(0)
        for stride, count in zip(strides, counts, strict=True)
    ]
