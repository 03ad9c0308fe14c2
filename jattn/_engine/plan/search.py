"""A plan written out block by block, and sharpened by evaluating the parts that have no bounds."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._core.checks import Shape
from jattn._core.grid import Grid, map_axes
from jattn._core.squeezed import Squeezed
from jattn._core.varying import match_varying_axes
from jattn._engine.call import Call
from jattn._engine.keys import Keys
from jattn._engine.plan.runs import EMPTY, PARTIAL, Plan, plan_for
from jattn._engine.plan.tiling import Tile, Tiling, unravel
from jattn.masks._kinds import Mask
from jattn.masks._normal_form import sort_terms

# How many scores are evaluated in one step: few enough for a CPU's cache, many on an accelerator.
_CPU_SCORES, _ACCELERATOR_SCORES = 2**18, 2**26


class BlockList(NamedTuple):
    """[..., rows, n]. n is the most blocks that a row's window can span, or else all of them."""

    blocks: Array
    cover: Array


def searched_plan(call: Call, tile: Shape, platform: str = "cpu", mask_last: bool = False) -> Plan:
    """`plan_for`, with functions and [q_len, k_len] arrays evaluated in the partial tiles."""
    if not _needs_search(call):
        return _at_run_time(plan_for(call, tile, mask_last))
    blocks, cover = key_blocks(call, tile, platform, mask_last)
    before = [(0, 0)] * (cover.ndim - 1) + [(1, 0)]  # the empty run before the first block
    return Plan(jnp.concatenate([blocks[..., :1], blocks + 1], -1), jnp.pad(cover, before))


def key_blocks(call: Call, tile: Shape, platform: str, mask_last: bool = False) -> BlockList:
    """For each block of queries."""
    plan, tiling = _at_run_time(plan_for(call, tile, mask_last)), Tiling(call.shape, tile)
    count, width = tiling.counts[-1], _most_blocks(call, tiling, -1)
    first = jnp.where(plan.cover == EMPTY, count, plan.starts).min(-1, keepdims=True)
    first = jnp.minimum(first, count - width)
    blocks = first + lax.broadcasted_iota(jnp.int32, (*first.shape[:-1], width), first.ndim - 1)
    found = BlockList(blocks, plan.cover_of(blocks))
    if _needs_search(call):
        found = _search(found, call, tiling, platform, mask_last)
    return BlockList._make(match_varying_axes(tuple(found)))


def query_blocks(call: Call, tile: Shape, platform: str) -> BlockList:
    """For each block of keys."""
    tiling = Tiling(call.shape, tile)
    count, width = tiling.counts[-1], _most_blocks(call, tiling, -2)

    def transpose(blocks: Array, cover: Array) -> BlockList:
        rows = lax.broadcasted_iota(jnp.int32, blocks.shape, 0)
        # The rows that read a block lie within `width` of each other, so no two of them collide.
        at = jnp.where(cover == EMPTY, count, blocks), rows % width
        return BlockList._make(
            jnp.zeros((count, width), x.dtype).at[at].set(x, mode="drop") for x in (rows, cover)
        )

    return map_axes(transpose, len(tile) - 2)(*key_blocks(call, tile, platform))


def known_tiles(mask: Mask | None, call: Call, tile: Shape) -> np.ndarray | None:
    """[n, 2]: the row and column of each tile that `mask` leaves, if that is known while tracing.

    A GPU waits for the host at every turn of a loop whose trip count is not known.
    """
    if jax.tree.leaves(mask) or call.known_offset is None:
        return None
    return _known(mask, call.shape[-2:], call.known_offset, tile[-2:], jax.enable_x64.value)


@functools.lru_cache(maxsize=64)
def _known(mask: Mask, lengths: Shape, offset: int, tile: Shape, x64: bool) -> np.ndarray | None:
    def listed() -> BlockList:
        zero = jnp.zeros((1, 1, 1, 1, 1))
        # Two heads show whether the mask looks at the head.
        positions = Grid((), 2, 1, *lengths).positions(jnp.int32(offset))
        call = Call(zero, Keys(zero, zero), positions, mask, in_order_at=lengths)
        return key_blocks(call, (1, 1, *tile), "cpu")

    with ThreadPoolExecutor(1) as thread:  # which is outside the caller's trace and mesh
        found = thread.submit(jax.enable_x64(x64)(jax.jit(listed))).result()
    blocks, cover = np.broadcast_arrays(*jax.device_get(found))
    rows, places = np.nonzero(cover[0, 0] != EMPTY)
    return None if len(cover) > 1 else np.array([rows, blocks[0, 0, rows, places]], np.int32).T


def _at_run_time(plan: Plan) -> Plan:
    """XLA would work through a constant plan while compiling, which is far slower."""
    return lax.optimization_barrier(plan)


def _needs_search(call: Call) -> bool:
    parts = () if (mask := call.readable()) is None else mask.parts()
    return any(part.comparison(call.positions) is None for part in parts)


def _search(
    given: BlockList, call: Call, tiling: Tiling, platform: str, mask_last: bool
) -> BlockList:
    shape, inputs = given.cover.shape, jax.tree.map(Squeezed, call)
    in_tile = math.prod(map(min, tiling.tile, jax.eval_shape(Call.allowed, call).shape))
    scores = _CPU_SCORES if platform == "cpu" else _ACCELERATOR_SCORES
    at_once = min(given.cover.size, max(scores // in_tile, 1))

    def evaluate(number: Array) -> Array:
        tile = Tile(tiling, [*unravel(number, shape)[:-1], given.blocks.ravel()[number]])
        allowed = tile.cut(inputs).allowed()
        full = allowed.all() & ~(tile.is_moved_back() & mask_last)
        return full.astype(jnp.int8) + allowed.any().astype(jnp.int8)

    def step(i: Array, flat: Array) -> Array:
        numbers = lax.dynamic_slice_in_dim(doubtful.astype(jnp.int32), i * at_once, at_once)
        found = evaluate(numbers[0])[None] if at_once == 1 else jax.vmap(evaluate)(numbers)
        return flat.at[numbers].set(found, mode="drop")

    flat = match_varying_axes(given.cover.ravel(), call)
    (doubtful,) = jnp.nonzero(flat == PARTIAL, size=flat.size + at_once, fill_value=flat.size)
    steps = ((flat == PARTIAL).sum(dtype=jnp.int32) + at_once - 1) // at_once
    return given._replace(cover=lax.fori_loop(steps * 0, steps, step, flat).reshape(shape))


def _most_blocks(call: Call, tiling: Tiling, axis: int) -> int:
    """How many tiles along the query or key axis a window can span."""
    window, (*leading, queries, keys) = sort_terms(call.mask).window, tiling.tile
    one_offset = all(1 in pair for pair in zip(leading, call.positions.query.shape, strict=False))
    if window is None or not call.in_order or not one_offset:
        return tiling.counts[axis]
    reach = window.left + window.right + queries + keys
    return min(reach // tiling.tile[axis] + 1, tiling.counts[axis])
