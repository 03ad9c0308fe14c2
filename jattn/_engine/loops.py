"""The loops over the tiles that the plan lists."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._core.checks import Shape
from jattn._core.grid import Grid
from jattn._core.squeezed import Squeezed, restore
from jattn._core.varying import match_varying_axes
from jattn._engine.call import STORED, Call
from jattn._engine.plan import EMPTY, FULL, PARTIAL, Plan
from jattn._engine.search import searched_plan
from jattn._engine.tiling import Index, Tile, Tiling, unravel
from jattn.masks._kinds import Dense, Mask, intersect

State = TypeVar("State")
Visit = Callable[[Tile, Call, Array | None, State], State]
"""Takes a tile, the call cut to it, and the scores that may be read, or None for all."""


class Loops:
    def __init__(self, call: Call, grid: Shape, tile: Shape, platform: str) -> None:
        self.grid, self._platform, self._whole = grid, platform, call
        if call.key_list is not None:  # the tiles then run along the list
            call = call.replace(key_list=call.key_list.without_repeats())
            grid = (*grid[:-1], call.key_count)
        self.tiling, self._call = Tiling(grid, tile), jax.tree.map(Squeezed, call)

    def over_tiles(self, visit: Visit[State], state: State) -> State:
        """Visit each tile that may hold a readable score, once."""
        call, tiling = self._whole, self.tiling
        count, masked = math.prod(tiling.counts), call.mask is not None or call.bias is not None
        step = functools.partial(self._step, visit, True)
        if count == 1:
            return step(unravel(jnp.int32(0), tiling.counts), state)
        if call.key_list is not None or not (masked or tiling.ragged(-2) or tiling.ragged(-1)):
            return _repeat(count, lambda n, x: step(unravel(n, tiling.counts), x), state)
        if self._platform != "cpu" and (known := _known_tiles(call, tiling)) is not None:
            # Without a known trip count, a GPU would wait for the host at every turn.
            return _repeat(len(known), lambda n, x: step(list(jnp.asarray(known)[n]), x), state)
        plan = searched_plan(call, tiling.tile, self._platform, mask_last=True)
        if self._platform != "cpu" or tiling.counts[-1] == 1:  # not worth compiling two loops for
            return _follow(plan, plan.cover != EMPTY, tiling, step, state)
        unmasked = functools.partial(self._step, visit, False)
        state = _follow(plan, plan.cover == FULL, tiling, unmasked, state)
        return _follow(plan, plan.cover == PARTIAL, tiling, step, state)

    def _step(self, visit: Visit[State], masked: bool, index: Index, state: State) -> State:
        call, tile, listed = self._call, Tile(self.tiling, index), None
        slots = tile.along(-1)
        if call.key_list is not None:
            size = call.key_list.size
            block = tile.look_up(restore(call.key_list.blocks), slots // size)
            slots = block * size + slots % size
            listed = Dense((block >= 0) & (slots >= 0) & (slots < self.grid[-1]))
            slots = jnp.clip(slots, 0, self.grid[-1] - 1)
            tile = Tile(self.tiling, index, slots)
        if call.page_table is None:
            part = tile.cut(call)
        else:
            part = tile.cut(call.replace(page_table=None, **dict.fromkeys(STORED)))
            part = part.replace(**_from_pages(call, tile, slots))
        if self._whole.in_order:  # counted afresh, so that XLA keeps no array of all positions
            part = part.replace(positions=part.positions._replace(key=slots))
        mask = intersect(part.readable(), tile.fresh(), listed) if masked else None
        return visit(tile, part, None if mask is None else mask.allows(part.positions), state)


def _from_pages(call: Call, tile: Tile, slots: Array) -> dict[str, Array]:
    assert call.page_table is not None
    size = restore(call.k).shape[-2]
    pages = tile.look_up(restore(call.page_table), slots // size)

    def gather(pool: Array) -> Array:
        return pool.at[*tile.rows(pool), 0, pages, slots % size].get(mode="promise_in_bounds")

    return {
        name: jax.tree.map(lambda x: gather(restore(x)), getattr(call, name)) for name in STORED
    }


def _repeat(count: int, step: Callable[[Array, State], State], state: State) -> State:
    if count == 0:
        return state
    return lax.scan(lambda x, n: (step(n, x), None), state, jnp.arange(count, dtype=jnp.int32))[0]


def _follow(
    plan: Plan, wanted: Array, tiling: Tiling, step: Callable[[Index, State], State], state: State
) -> State:
    """One loop over all blocks of the `wanted` runs."""
    shape = (*tiling.counts[:-1], wanted.shape[-1])
    starts, ends, wanted = (
        jnp.broadcast_to(x, shape).ravel() for x in (plan.starts, plan.ends, wanted)
    )
    runs = len(ends)
    # For each run, the first one from there on that has a block to visit.
    upcoming = jnp.where(wanted & (starts < ends), jnp.arange(runs, dtype=jnp.int32), runs)
    upcoming = lax.cummin(jnp.pad(upcoming, (0, 1), constant_values=runs), reverse=True)

    def advance(carry: tuple[Array, Array, State]) -> tuple[Array, Array, State]:
        run, offset, state = carry
        block = starts[run] + offset
        state = step([*unravel(run, shape)[:-1], block], state)
        more = block + 1 < ends[run]
        return jnp.where(more, run, upcoming[run + 1]), jnp.where(more, offset + 1, 0), state

    first = match_varying_axes((upcoming[0], jnp.int32(0)))
    return lax.while_loop(lambda carry: carry[0] < runs, advance, (*first, state))[2]


def _known_tiles(call: Call, tiling: Tiling) -> np.ndarray | None:
    """The index of each tile to visit, if the mask holds no data and the positions are known."""
    if jax.tree.leaves((call.mask, call.bias)) or call.known_offset is None:
        return None
    (q_len, k_len), counts = tiling.grid[-2:], tiling.counts
    sizes = q_len, k_len, call.known_offset, tiling.tile[-2:]
    needed = _needed_tiles(call.mask, *sizes, jax.enable_x64.value)
    if needed is None:
        return None
    return np.array([(*x, *y) for x in np.ndindex(counts[:-2]) for y in needed], np.int32)


@functools.lru_cache(maxsize=64)
def _needed_tiles(
    mask: Mask | None, q_len: int, k_len: int, offset: int, tile: Shape, x64: bool
) -> list[tuple[int, int]] | None:
    """Runs the plan now, for a mask that is the same for all heads."""

    @jax.enable_x64(x64)
    def plan() -> Plan:
        grid, zero = Grid((), 2, 1, q_len, k_len), jnp.zeros((1, 1, 1, 1, 1))
        positions, sizes = grid.positions(jnp.int32(offset)), (q_len, k_len)
        call = Call(zero, zero, zero, positions, mask, None, None, None, None, 1.0, None, sizes)
        return searched_plan(call, (1, 1, *tile))

    # A thread of its own is outside the caller's trace and mesh.
    with ThreadPoolExecutor(1) as thread:
        ends, cover = thread.submit(lambda: jax.device_get(jax.jit(plan)())).result()
    if len(ends) > 1:
        return None
    starts = np.pad(ends[0, 0, :, :-1], [(0, 0), (1, 0)])
    runs = zip(*np.nonzero(cover[0, 0] != EMPTY), strict=True)
    return [(row, x) for row, run in runs for x in range(starts[row, run], ends[0, 0, row, run])]
