"""The backward pass: one kernel sums dq over the keys, another dk and dv over the queries.

Both recompute the weights. That costs two products more than adding dq atomically, but gives the
same bits on every run.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.mosaic import plan
from jattn._backends.mosaic.formula import Formula
from jattn._backends.mosaic.launch import launch
from jattn._backends.mosaic.spec import Arrays, Given, KernelSpec, State, Tile
from jattn._core.checks import Shape
from jattn._core.grid import grid_shape
from jattn._engine.call import Call


def backward(
    interpret: bool,
    call: Call,
    wanted: Call,
    peak: Array,
    total: Array,
    d_output: Array,
    d_total: Array,
) -> Call:
    # Under vmap, the output's gradient may have batch axes that the call lacks.
    *outer, group, q_len, k_len = grid_shape((call, d_output, d_total), call.positions.rank)
    rows = {"peak": peak, "inverse": jnp.where(total == 0, 0, 1 / total), "d_total": d_total}
    formula = Formula(call, rows, slope=True)
    inputs = formula.arrays()
    queries = [call.q[..., 0, :], d_output[..., 0, :].astype(call.q.dtype)]
    keys = [call.k[..., 0, :, :], call.v[..., 0, :, :]]
    found: dict[str, Array] = {}

    def spec(name: str, of: Sequence[str], shape: Shape, **rest: Any) -> KernelSpec:
        weigh, finish = partial(_weigh, of), partial(_finish, of, call.scale)
        blocks, summed = plan.blocks(name, call, formula), [int(each == "v") for each in of]
        return KernelSpec(name, blocks, shape, formula.program(), weigh, finish, summed, **rest)

    if wanted.q:
        dq = spec("dq", "q", (*outer, group, q_len, k_len), fills=(0, jnp.nan), backwards=True)
        listed, maybe_nan_keys = (
            plan.streamed_blocks("dq", call, dq.blocks),
            plan.not_finite(call, call.k),
        )
        (result,), _ = launch(dq, Given(queries, keys, inputs, listed, maybe_nan_keys), interpret)
        found["q"] = result[0, ..., None, :]

    for of in plan.together([name for name in "kv" if getattr(wanted, name)], call):
        dkv = spec("dkv", of, (*outer, 1, k_len, q_len), fills=(0, 0), repeats=group)
        listed = plan.streamed_blocks("dkv", call, dkv.blocks)
        empty = (total == 0).mT if "allowed" in formula.results else None
        given = Given(keys, queries, [x.mT for x in inputs], listed, empty)
        for name, result in zip(of, launch(dkv, given, interpret).sums, strict=True):
            found[name] = result[0, ..., None, :, :]
    return call.with_arrays(**found)


def _weigh(of: Sequence[str], tile: Tile, state: State) -> tuple[Arrays, State]:
    """What the streamed matrices are weighed by, for the gradient of each of `of`."""
    weights = jnp.exp(tile.value("score") - tile.value("peak")) * tile.value("inverse")

    def weight(name: str) -> Array:
        if name == "v":
            return tile.times("keep", weights)
        d_weights = tile.times("keep", tile.products[1]) + tile.value("d_total")
        return tile.times("slope", weights * d_weights)

    found = [weight(name) for name in of]
    if tile.allowed is not None:
        found = [lax.select(tile.allowed, x, lax.full_like(x, 0)) for x in found]
    return found, state


def _finish(of: Sequence[str], scale: float, state: State) -> State:
    pairs = zip(of, state.sums, strict=True)
    return state._replace(sums=[x if name == "v" else x * scale for name, x in pairs])
