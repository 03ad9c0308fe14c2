"""The plan: for each block of queries, the blocks of keys that it reads. Every backend skips by it.

A list of blocks is stored as runs, so the plan of a causal mask is linear in length too. With
tiles of 256, the last row of `causal() & lengths(600)` on 1024 tokens is:

    blocks 0 and 1 full, block 2 partial, block 3 empty      ends = [2, 3, 4]
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.checks import Shape
from jattn._core.grid import map_axes
from jattn._core.varying import match_varying_axes
from jattn._engine.call import Call
from jattn._engine.plan.tiling import Tiling
from jattn.masks._kinds import Bounds, Comparison

EMPTY, PARTIAL, FULL = 0, 1, 2


class Plan(NamedTuple):
    """Both arrays are [..., blocks of queries, runs], with size 1 where the mask does not vary.

    PARTIAL is always safe. FULL says nothing of a last tile's scores beyond the end.
    """

    ends: Array  # a run begins where the one before it ends, and may hold no block
    cover: Array  # EMPTY, PARTIAL or FULL

    @property
    def starts(self) -> Array:
        return run_starts(self.ends)

    def blocks_read(self) -> Array:
        """How many, for each row."""
        return jnp.where(self.cover == EMPTY, 0, self.ends - self.starts).sum(-1, dtype=jnp.int32)

    def cover_of(self, blocks: Array) -> Array:
        """[..., rows, n], for the key blocks [..., rows or 1, n]."""
        find = map_axes(partial(jnp.searchsorted, side="right"), self.ends.ndim - 1)
        runs = find(*match_varying_axes((self.ends, blocks)))
        return jnp.take_along_axis(self.cover, runs, -1, mode="fill", fill_value=EMPTY)


def plan_for(call: Call, tile: Shape, mask_last: bool = False) -> Plan:
    """From the extremes of the mask's arrays. A function or a [q_len, k_len] array is left PARTIAL.

    With `mask_last`, a last row or column of tiles that the lengths do not fill is never FULL.
    """
    tiling, mask = Tiling(call.shape, tile), call.readable()
    *_, rows, blocks = tiling.counts
    rank, shape = len(tile), (*[1] * (len(tile) - 2), rows)
    found = {} if mask is None else {id(x): x.comparison(call.positions) for x in mask.parts()}
    ranges = {key: _Ranges(each, call, tiling) for key, each in found.items() if each is not None}
    if rows * blocks <= 8 * (rows + blocks) and not all(x.in_order for x in ranges.values()):
        # So few tiles that each can be a run, which also finds the gaps in a rolling cache.
        ends, bounds = _numbers(blocks, rank) + 1, {key: x.by_block() for key, x in ranges.items()}
    else:
        edges = {key: each.edges() for key, each in ranges.items()}
        last = [blocks - 1, blocks] if mask_last and tiling.ragged(-1) else [blocks]
        fixed = [jnp.full((1,) * rank, n, jnp.int32) for n in last]
        ends = jnp.concatenate(jnp.broadcast_arrays(*jax.tree.leaves(edges), *fixed), -1)
        ends = ends if len(edges) + len(last) <= 2 else jnp.sort(ends, -1, stable=False)
        bounds = {key: _within(run_starts(ends), *each) for key, each in edges.items()}

    cover = jnp.full(ends.shape, FULL, jnp.int8)
    if mask is not None:
        unknown = jnp.zeros(ends.shape, bool), jnp.ones(ends.shape, bool)
        full, needed = mask.bounds(lambda part: bounds.get(id(part), unknown))
        cover = needed.astype(jnp.int8) + (full & needed).astype(jnp.int8)
        varies = jax.eval_shape(mask.allows, call.positions).shape[:-2]
        shape = (*map(min, varies, tiling.counts), rows)
    ends, cover = (jnp.broadcast_to(x, (*shape, ends.shape[-1])) for x in (ends, cover))
    if mask_last and tiling.ragged(-1):
        cover = jnp.where(ends == blocks, jnp.minimum(cover, PARTIAL), cover)
    if mask_last and tiling.ragged(-2):
        is_last = _numbers(rows, rank).mT == rows - 1
        cover = jnp.where(is_last, jnp.minimum(cover, PARTIAL), cover)
    return Plan(*match_varying_axes((ends, cover)))


class _Ranges:
    """A `Comparison`, reduced to the smallest and largest value within each block."""

    def __init__(self, comparison: Comparison, call: Call, tiling: Tiling) -> None:
        def extremes(x: Array) -> tuple[Array, Array]:
            return _by_tile(jnp.min, x, tiling.tile), _by_tile(jnp.max, x, tiling.tile)

        self.tiling = tiling
        self.in_order = comparison.keys is call.positions.key and call.in_order
        self.first, self.last = extremes(comparison.first), extremes(comparison.last)
        if self.in_order:  # with no array of one number for each key
            lowest = _numbers(tiling.counts[-1], len(tiling.tile)) * tiling.tile[-1]
            self.keys = lowest, lowest + jnp.minimum(tiling.tile[-1], tiling.grid[-1] - lowest) - 1
        else:
            self.keys = extremes(comparison.keys)

    def by_block(self) -> Bounds:
        lowest, highest = self.keys
        full = (lowest >= self.first[1]) & (highest <= self.last[0])
        return full, (highest >= self.first[0]) & (lowest <= self.last[1])

    def edges(self) -> list[Array]:
        """Where the needed blocks begin, where the full ones begin and end, and where all end."""
        if self.in_order:
            size, length, blocks = (
                self.tiling.tile[-1],
                self.tiling.grid[-1],
                self.tiling.counts[-1],
            )

            def ending_before(position: Array) -> Array:
                return jnp.where(position >= length, blocks, jnp.maximum(position, 0) // size)

            def beginning_by(position: Array) -> Array:
                return jnp.clip(position, -1, length - 1) // size + 1

            start, end = ending_before(self.first[0]), beginning_by(self.last[1])
            full_start = beginning_by(jnp.maximum(self.first[1], 0) - 1)
            full_end = ending_before(jnp.minimum(self.last[0], length - 1) + 1)
        else:
            # Both rise, whatever the keys do. Where the keys rise too, nothing is lost.
            shape = (*self.keys[0].shape[:-1], self.tiling.counts[-1])
            lowest, highest = (jnp.broadcast_to(x, shape) for x in self.keys)
            lowest = lax.cummin(lowest, len(shape) - 1, reverse=True)
            highest = lax.cummax(highest, len(shape) - 1)

            def find(rising: Array, values: Array, side: str) -> Array:
                search = map_axes(partial(jnp.searchsorted, side=side), len(shape) - 1)
                return search(*match_varying_axes((rising, values))).astype(jnp.int32)

            start, end = find(highest, self.first[0], "left"), find(lowest, self.last[1], "right")
            full_start = find(lowest, self.first[1], "left")
            full_end = find(highest, self.last[0], "right")
        end = jnp.maximum(start, end)
        full_start = jnp.clip(full_start, start, end)
        return [start, full_start, jnp.clip(full_end, full_start, end), end]


def _within(blocks: Array, start: Array, full_start: Array, full_end: Array, end: Array) -> Bounds:
    return (blocks >= full_start) & (blocks < full_end), (blocks >= start) & (blocks < end)


def run_starts(ends: Array) -> Array:
    return lax.pad(ends, jnp.int32(0), [(0, 0, 0)] * (ends.ndim - 1) + [(1, -1, 0)])


def _numbers(count: int, rank: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, (*[1] * (rank - 1), count), rank - 1)


def _by_tile(reduce: Callable[..., Array], x: Array, sides: Shape) -> Array:
    for axis, side in enumerate(sides):
        size = x.shape[axis]
        if side == 1 or size == 1:
            continue
        if size % side:
            spare = [(0, -size % side if i == axis else 0) for i in range(x.ndim)]
            x = jnp.pad(x, spare, mode="edge")
        tiles = (-(-size // side), side)
        x = reduce(x.reshape(*x.shape[:axis], *tiles, *x.shape[axis + 1 :]), axis + 1)
    return x
