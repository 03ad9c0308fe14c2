"""The tile table: which tiles a mask leaves empty, partial or full. Every kernel skips by it."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.checks import Shape
from jattn._core.squeezed import Squeezed
from jattn._core.varying import match_varying_axes
from jattn._engine.call import Call
from jattn._engine.tiling import Tiling, unravel

EMPTY, PARTIAL, FULL = 0, 1, 2

# How many cells are evaluated in one step: few enough for a CPU's cache, many on an accelerator.
_CPU_CELLS, _ACCELERATOR_CELLS = 2**18, 2**26


def tile_table(call: Call, tile: Shape, evaluate: bool = True, platform: str = "cpu") -> Array:
    """One int8 for each tile, with size 1 along the leading axes on which the mask does not vary.

    Intervals, padding and segments are bounded from their extremes in each tile. Functions and
    [q_len, k_len] arrays are then evaluated, if `evaluate`, in the tiles that are still in doubt.
    PARTIAL is always safe. FULL says nothing of a last tile's cells beyond the end.
    """
    tiling, mask = Tiling(call.shape, tile), call.readable()
    if mask is None:
        return jnp.full((*[1] * (len(tile) - 2), *tiling.counts[-2:]), FULL, jnp.int8)

    def extremes(x: Array) -> tuple[Array, Array]:
        if x is call.positions.key and call.in_order:  # with no array of one number for each key
            first = lax.broadcasted_iota(x.dtype, (*x.shape[:-1], tiling.counts[-1]), x.ndim - 1)
            return first * tile[-1], jnp.minimum((first + 1) * tile[-1], x.shape[-1]) - 1
        sides = (*[1] * (len(tile) - 2), *tile[-2:])
        return _by_tile(jnp.min, x, sides), _by_tile(jnp.max, x, sides)

    full, needed = mask.bounds(call.positions, extremes)
    table = needed.astype(jnp.int8) + (full & needed).astype(jnp.int8)
    sides = (*tile[:-2], 1, 1)  # a tile may span several heads and examples
    table = _cover(_by_tile(jnp.min, table, sides), _by_tile(jnp.max, table, sides))

    varies = jax.eval_shape(mask.allows, call.positions).shape[:-2]
    leading = (n if size > 1 else 1 for n, size in zip(tiling.counts, varies, strict=False))
    table = jnp.broadcast_to(table, (*leading, *tiling.counts[-2:]))
    if not evaluate or all(part.is_bounded() for part in mask.parts()):
        return table
    positions = _CPU_CELLS if platform == "cpu" else _ACCELERATOR_CELLS
    in_tile = math.prod(map(min, tile, (*varies, *tile[-2:])))
    return _evaluated(table, call, tiling, min(table.size, max(positions // in_tile, 1)))


def visiting_order(table: Array) -> tuple[Array, Array, Array]:
    """For each row: its columns, the full ones first; how many are full; how many are needed."""
    order = jnp.argsort(FULL - table, axis=-1, stable=True).astype(jnp.int32)
    full, needed = table == FULL, table != EMPTY
    return order, full.sum(-1, dtype=jnp.int32), needed.sum(-1, dtype=jnp.int32)


def _cover(least: Array, most: Array) -> Array:
    return jnp.where(least == most, least, PARTIAL)


def _by_tile(reduce: Callable[..., Array], x: Array, sides: Shape) -> Array:
    for axis, side in enumerate(sides):
        size = x.shape[axis]
        if side == 1 or size == 1:
            continue
        if size % side:
            spare = [(0, -size % side if i == axis else 0) for i in range(x.ndim)]
            x = jnp.pad(x, spare, mode="edge")
        x = reduce(x.reshape(*x.shape[:axis], -1, side, *x.shape[axis + 1 :]), axis + 1)
    return x


def _evaluated(table: Array, call: Call, tiling: Tiling, at_once: int) -> Array:
    """Settle the partial tiles by evaluating the whole mask in them."""
    inputs = jax.tree.map(Squeezed, call)
    flat = match_varying_axes(table.ravel(), call)
    (doubtful,) = jnp.nonzero(flat == PARTIAL, size=flat.size + at_once, fill_value=flat.size)

    def one(number: Array) -> Array:
        part = tiling.cut(inputs, unravel(number, table.shape))
        allowed = part.readable().allows(part.positions).astype(jnp.int8)
        return _cover(FULL * allowed.min(), FULL * allowed.max())

    def step(i: Array, flat: Array) -> Array:
        numbers = lax.dynamic_slice_in_dim(doubtful.astype(jnp.int32), i * at_once, at_once)
        found = one(numbers[0])[None] if at_once == 1 else jax.vmap(one)(numbers)
        return flat.at[numbers].set(found, mode="drop")

    steps = ((flat == PARTIAL).sum(dtype=jnp.int32) + at_once - 1) // at_once
    return lax.fori_loop(steps * 0, steps, step, flat).reshape(table.shape)
