"""Cut the grid into tiles and loop over those that the mask leaves something in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.checks import Shape
from jattn._engine.call import Call
from jattn.masks._kinds import Dense, Mask, Window, intersect

State = TypeVar("State")
Index = Sequence[Array]
"""A tile's number along each axis of the grid. Without the last axis it names a row of tiles."""

_CPU_SIDE = 512  # a float32 tile of 512 x 512 scores stays in the second-level cache
_ACCELERATOR_SIDE = 1024
_ACCELERATOR_SCORES = 2**27  # half a GiB of float32 in one step
_SMALLEST_SIDE = 128


def cpu_tile(call: Call) -> Shape:
    """Few heads at a time, so that a tile stays in the cache."""
    *leading, q_len, k_len = call.shape
    side = _side(call.mask, _CPU_SIDE)
    queries, keys = _even_split(q_len, side), _even_split(k_len, side)
    room = _CPU_SIDE**2 // (max(queries, call.q.shape[-1]) * keys)
    sizes: list[int] = []
    for axis, size in enumerate(reversed(leading)):
        if axis >= 2 and keys < k_len:  # examples apart, as each may skip other tiles
            room = 1
        sizes.insert(0, max(n for n in range(1, max(min(size, room), 1) + 1) if size % n == 0))
        room //= sizes[0]
    return (*sizes, queries, keys)


def accelerator_tile(call: Call) -> Shape:
    """All examples and heads at once: few large steps, and no loop over a sharded batch."""
    *leading, q_len, k_len = call.shape
    side = _side(call.mask, _ACCELERATOR_SIDE)
    while side > _SMALLEST_SIDE and math.prod(leading) * min(q_len, side) * side > (
        _ACCELERATOR_SCORES
    ):
        side //= 2
    return (*leading, _even_split(q_len, side), _even_split(k_len, side))


def _side(mask: Mask | None, largest: int) -> int:
    """A narrow window wastes most of a large tile."""
    terms = () if mask is None else mask.terms()
    widths = [term.left + term.right for term in terms if isinstance(term, Window)]
    side = largest
    while side > largest // 4 and widths and 2 * side > min(widths):
        side //= 2
    return side


def _even_split(length: int, side: int) -> int:
    """The size, a multiple of 16, that covers `length` in as few tiles as `side` does."""
    return min(length, 16 * math.ceil(length / math.ceil(length / side) / 16))


class Squeezed:
    """An array on its way into a loop, where XLA might copy it to reorder axes of size 1."""

    def __init__(self, x: Array) -> None:
        self.shape, self.data = x.shape, x.squeeze()

    def restore(self) -> Array:
        return self.data.reshape(self.shape)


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
            return lax.dynamic_slice(x, *self._window(x, index))

        return jax.tree.map(one, arrays)

    def add(self, x: Array, part: Array, index: Index) -> Array:
        starts, _ = self._window(x, index)
        return lax.dynamic_update_slice(x, self.cut(x, index) + part.astype(x.dtype), starts)

    def over_rows(self, visit: Callable[[Index, State], State], state: State) -> State:
        def step(number: Array, state: State) -> State:
            return visit(self.row(number), state)

        return lax.fori_loop(jnp.int32(0), jnp.int32(math.prod(self.counts[:-1])), step, state)

    def row(self, number: Array) -> Index:
        index: list[Array] = []
        for count in reversed(self.counts[:-1]):
            index.insert(0, lax.rem(number, jnp.int32(count)))
            number = lax.div(number, jnp.int32(count))
        return index

    def over_keys(
        self,
        call: Call,
        row: Index,
        visit: Callable[[Index, Array | None, State], State],
        state: State,
    ) -> State:
        """Visit a row's tiles: the full ones with no mask, then the partial ones with theirs."""

        def unmasked(column: Array, state: State) -> State:
            return visit([*row, column], None, state)

        def masked(column: Array, state: State) -> State:
            part, index = self.cut(call, [*row, column]), [*row, column]
            mask = intersect(part.readable(), self._fresh(index, -2), self._fresh(index, -1))
            assert mask is not None
            return visit(index, mask.allows(part.cells), state)

        if call.mask is None and call.bias is None and not (self._ragged(-2) or self._ragged(-1)):
            return lax.fori_loop(jnp.int32(0), jnp.int32(self.counts[-1]), unmasked, state)
        full, needed = self.plan(call, row)
        if self.counts[-1] == 1:  # not worth compiling both loops for
            count = needed.sum(dtype=jnp.int32)
            return lax.fori_loop(count * 0, count, masked, state)
        order = jnp.argsort(jnp.where(full, 0, jnp.where(needed, 1, 2)), stable=True).astype(
            jnp.int32
        )
        middle, end = full.sum(dtype=jnp.int32), needed.sum(dtype=jnp.int32)
        state = lax.fori_loop(middle * 0, middle, lambda i, state: unmasked(order[i], state), state)
        return lax.fori_loop(middle, end, lambda i, state: masked(order[i], state), state)

    def plan(self, call: Call, row: Index) -> tuple[Array, Array]:
        """For each tile of a row: is it full, and is it needed at all?"""
        part = self.cut(call, row)
        count = self.counts[-1]
        full, needed = jnp.arange(count) < self.grid[-1] // self.tile[-1], jnp.ones(count, bool)
        mask = intersect(part.readable(), self._fresh(row, -2))
        if mask is None:
            return full, needed
        all_allowed, any_allowed = mask.bounds(part.cells, self._extremes)
        leading = tuple(range(len(self.grid) - 1))
        return full & all_allowed.all(leading), needed & any_allowed.any(leading)

    def skipped(self, call: Call) -> Array:
        """Which tiles no loop would visit, in an array of shape `counts`."""
        rows = jnp.arange(math.prod(self.counts[:-1]), dtype=jnp.int32)
        return ~lax.map(lambda n: self.plan(call, self.row(n))[1], rows).reshape(self.counts)

    def _extremes(self, x: Array) -> tuple[Array, Array]:
        def by_tile(x: Array) -> Array:
            if x.shape[-1] == 1:
                return x[..., None]
            spare = self.counts[-1] * self.tile[-1] - x.shape[-1]
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)], mode="edge")
            return x.reshape(*x.shape[:-1], -1, self.tile[-1])

        return by_tile(x.min(-2, keepdims=True)).min(-1), by_tile(x.max(-2, keepdims=True)).max(-1)

    def _ragged(self, axis: int) -> bool:
        return self.grid[axis] % self.tile[axis] != 0

    def _fresh(self, index: Index, axis: int) -> Mask | None:
        """The queries or keys of this tile that the tile before it does not hold."""
        if not self._ragged(axis):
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
