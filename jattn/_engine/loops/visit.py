"""The loops over the tiles that the plan lists."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._core.checks import Shape
from jattn._core.squeezed import Squeezed, restore
from jattn._core.varying import match_varying_axes
from jattn._engine import decode_products
from jattn._engine.call import Call
from jattn._engine.keys import Keys
from jattn._engine.plan.runs import EMPTY, FULL, PARTIAL, plan_for, run_starts
from jattn._engine.plan.search import known_tiles, searched_plan
from jattn._engine.plan.tiling import Tile, Tiling, unravel
from jattn.masks._kinds import Dense, intersect
from jattn.masks._normal_form import sort_terms

State = TypeVar("State")
Visit = Callable[[Tile, Call, Array | None, State], State]
"""Takes a tile, the call cut to it, and the scores that may be read, or None for all."""
Step = Callable[[Tile, State], State]

ACCELERATOR_SCORES = 2**28  # the most that a call may hold at one time: 1 GiB of float32
STRIPS = 4
_WIDTHS = 1, 2, 4, 8  # of the strips that a step of decoding chooses from, in eighths of a tile


def suits_strips(call: Call) -> bool:
    """On an accelerator, a short causal call becomes STRIPS wide tiles, with no loop."""
    is_known = sort_terms(call.mask).window is not None and call.known_offset is not None
    return is_known and math.prod(call.shape) <= ACCELERATOR_SCORES


class Loops:
    def __init__(self, call: Call, grid: Shape, tile: Shape, platform: str) -> None:
        self.grid, self.platform, self._call = grid, platform, call
        if call.key_list is not None:  # the tiles then run along the list
            call = call.replace(key_list=call.key_list.without_repeats())
            grid = (*grid[:-1], call.key_count)
        self.tiling = Tiling(grid, tile)
        self._squeezed = jax.tree.map(Squeezed, call.replace(keys=call.keys_with_entries_first()))

    def over_tiles(self, visit: Visit[State], state: State) -> State:
        """Visit each tile that may hold a readable score, once. Tiles may differ in width."""
        call, tiling = self._call, self.tiling
        masked, unmasked = (functools.partial(self._step, visit, x) for x in (True, False))
        count, plain = math.prod(tiling.counts), call.mask is None and call.bias is None
        decodes = call.fused_products and call.mask is not None and call.key_list is None
        if count == 1 and not decodes:
            return masked(tiling.tile_at(jnp.int32(0)), state)
        # On an accelerator, a known number of steps is worth more than skipping a few of them.
        few = self.platform != "cpu" and call.keys.entries_differ and tiling.counts[-1] == 1
        if plain or (few and not decodes) or call.key_list is not None:
            return _repeat(count, lambda n, x: masked(tiling.tile_at(n), x), state)
        if self.platform != "cpu":
            return self._on_accelerator(masked, state)
        plan = searched_plan(call, tiling.tile, mask_last=True)
        if tiling.counts[-1] == 1:  # not worth compiling two loops for
            return _follow(plan.ends, plan.cover != EMPTY, tiling, masked, state)
        state = _follow(plan.ends, plan.cover == FULL, tiling, unmasked, state)
        return _follow(plan.ends, plan.cover == PARTIAL, tiling, masked, state)

    def _on_accelerator(self, step: Step[State], state: State) -> State:
        """Masking costs little there, but every step costs much. So take few, of known number."""
        call, tiling = self._call, self.tiling
        *leading, rows, _ = tiling.counts
        zeros, spans_batch = [jnp.int32(0)] * len(leading), math.prod(leading) == 1
        if spans_batch and rows <= STRIPS and suits_strips(call):
            window = known_tiles(sort_terms(call.mask).window, call, tiling.tile)
            assert window is not None
            for row in np.unique(window[:, 0]):
                blocks = window[window[:, 0] == row, 1]
                state = step(tiling.strip([*zeros, jnp.int32(row)], blocks[0], len(blocks)), state)
            return state
        known = known_tiles(call.mask, call, tiling.tile) if spans_batch else None
        if known is not None:
            index = jnp.asarray(known)
            return _repeat(
                len(known), lambda n, x: step(Tile(tiling, [*zeros, *index[n]]), x), state
            )
        if call.fused_products:
            return _strips_to_fit(call, tiling, step, state)
        plan = searched_plan(call, tiling.tile, self.platform)
        return _follow(plan.ends, plan.cover != EMPTY, tiling, step, state)

    def _step(self, visit: Visit[State], masked: bool, tile: Tile, state: State) -> State:
        call, listed = self._squeezed, None
        slots = tile.along(-1)
        if call.key_list is not None:
            size = call.key_list.size
            block = tile.gather(restore(call.key_list.blocks), 0, slots // size)
            slots = block * size + slots % size
            listed = Dense((block >= 0) & (slots >= 0) & (slots < self.grid[-1]))
            slots = jnp.clip(slots, 0, self.grid[-1] - 1)
            tile = replace(tile, slots=slots)
        part = tile.cut(call.replace(keys=None)).replace(keys=_cut_keys(call.keys, tile, slots))
        if self._call.in_order:  # counted afresh, so that XLA keeps no array of all positions
            part = part.replace(positions=part.positions._replace(key=slots))
        mask = intersect(part.readable(), tile.fresh(), listed) if masked else None
        return visit(tile, part, None if mask is None else mask.allows(part.positions), state)


def _cut_keys(keys: Keys, tile: Tile, slots: Array) -> Keys:
    """A tile's own keys, from arrays that have their entries first."""
    keys = jax.tree.map(restore, keys)
    if keys.entry is not None:
        inner = tile.in_entry(tile.cut(keys.entry).squeeze(), len(keys.k))
        table = None if keys.page_table is None else keys.page_table[None]
        found = _cut_keys(keys.replace(entry=None, page_table=table), inner, slots[None])
        return found.map_stored(lambda x: x[0])
    if keys.page_table is None:
        return tile.cut(keys)
    size = keys.k.shape[-2]
    pages = tile.gather(keys.page_table, 0, slots // size)
    found = keys.map_stored(lambda x: tile.gather(x, 0, pages, slots % size))
    return found.replace(page_table=None)


def _repeat(count: int, step: Callable[[Array, State], State], state: State) -> State:
    if count == 0:
        return state
    return lax.scan(lambda x, n: (step(n, x), None), state, jnp.arange(count, dtype=jnp.int32))[0]


def _follow(ends: Array, wanted: Array, tiling: Tiling, step: Step[State], state: State) -> State:
    """One loop over all blocks of the `wanted` runs."""
    shape = (*tiling.counts[:-1], wanted.shape[-1])
    starts, ends, wanted = (
        jnp.broadcast_to(x, shape).ravel() for x in (run_starts(ends), ends, wanted)
    )
    runs = len(ends)
    # For each run, the first one from there on that has a block to visit.
    upcoming = jnp.where(wanted & (starts < ends), jnp.arange(runs, dtype=jnp.int32), runs)
    upcoming = lax.cummin(jnp.pad(upcoming, (0, 1), constant_values=runs), reverse=True)

    def advance(carry: tuple[Array, Array, State]) -> tuple[Array, Array, State]:
        run, offset, state = carry
        block = starts[run] + offset
        state = step(Tile(tiling, [*unravel(run, shape)[:-1], block]), state)
        more = block + 1 < ends[run]
        return jnp.where(more, run, upcoming[run + 1]), jnp.where(more, offset + 1, 0), state

    run, offset = match_varying_axes((upcoming[0], jnp.int32(0)))
    return lax.while_loop(lambda carry: carry[0] < runs, advance, (run, offset, state))[2]


def _strips_to_fit(call: Call, tiling: Tiling, step: Step[State], state: State) -> State:
    """For decoding: a row's keys in strips as wide as a tile, the last no wider than needed."""
    unit = decode_products.RUN // 2
    narrowest = max(tiling.tile[-1] // _WIDTHS[-1] // unit, 1) * unit
    fine = Tiling(tiling.grid, (*tiling.tile[:-1], min(narrowest, tiling.grid[-1])))
    plan, shape = plan_for(call, fine.tile), (*tiling.counts[:-1], 1)
    needed = (plan.cover != EMPTY) & (plan.starts < plan.ends)
    first = jnp.where(needed, plan.starts, fine.counts[-1]).min(-1, keepdims=True)
    end = jnp.where(needed, plan.ends, 0).max(-1, keepdims=True)
    first, end = jnp.broadcast_to(first, shape), jnp.broadcast_to(end, shape)

    def fitted(tile: Tile, state: State) -> State:
        *row, strip = tile.index
        start = first[*row, 0] + strip * _WIDTHS[-1]
        branches = [lambda x, n=n: step(fine.strip(row, start, n), x) for n in _WIDTHS]
        too_narrow = jnp.array(_WIDTHS[:-1], jnp.int32) < end[*row, 0] - start
        return lax.switch(too_narrow.sum(dtype=jnp.int32), branches, state)

    strips = -((first - end) // _WIDTHS[-1])
    return _follow(strips, strips > 0, tiling, fitted, state)
