"""The forward pass: the online softmax, for many queries or for few."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.mosaic import plan
from jattn._backends.mosaic.blocks import key_splits
from jattn._backends.mosaic.formula import Formula
from jattn._backends.mosaic.launch import launch
from jattn._backends.mosaic.pipeline import along_rows
from jattn._backends.mosaic.spec import Arrays, Given, KernelSpec, State, Tile
from jattn._engine.call import Call
from jattn._engine.device import target
from jattn._engine.rows import Rows, finite, merge


def forward(interpret: bool, call: Call) -> Rows:
    *leading, q_len, k_len = call.shape
    formula, name = Formula(call), plan.forward_name(call)
    blocks = plan.blocks(name, call, formula)
    q, inputs, rows, splits = call.q[..., 0, :], formula.arrays(), q_len, 1
    if name == "decode":
        # A group's heads become rows of one tile, so that their keys are fetched once.
        group, leading[-1] = leading[-1], 1
        rows = group * q_len
        q = _fold(q, group, q_len)
        inputs = [x if x.shape[-3:-1] == (1, 1) else _fold(x, group, q_len) for x in inputs]
        thread_blocks, steps = (
            math.prod(leading) * -(-rows // blocks.held),
            -(-k_len // blocks.step),
        )
        splits = key_splits(thread_blocks, steps, target(call).multiprocessors)
    spec = KernelSpec(
        name,
        blocks,
        (*leading, rows, k_len),
        formula.program(),
        _weigh,
        _finish,
        summed=(1,),
        fills=(jnp.nan, 0),  # a query that does read a flagged key still gets NaN
        running=(-jnp.inf, 0),
        splits=splits,
        backwards=True,
    )
    keys = [call.k[..., 0, :, :], call.v[..., 0, :, :]]
    maybe_nan_keys = plan.unread_keys(call) if name == "decode" else plan.not_finite(call, call.v)
    given = Given([q], keys, inputs, plan.streamed_blocks(name, call, blocks), maybe_nan_keys)
    (output,), (peak, total) = launch(spec, given, interpret)
    if splits > 1:
        output, peak, total = merge(*map(Rows, output, peak, total))
    shape = (*call.shape[:-1], 1)
    return Rows(
        output.reshape(*shape, output.shape[-1]), finite(peak).reshape(shape), total.reshape(shape)
    )


def _fold(x: Array, group: int, q_len: int) -> Array:
    *outer, _, _, last = x.shape
    return jnp.broadcast_to(x, (*outer, group, q_len, last)).reshape(*outer, 1, -1, last)


def _weigh(tile: Tile, state: State) -> tuple[Arrays, State]:
    (output,), (peak, total) = state
    scores = tile.value("score")
    if tile.allowed is not None:
        scores = lax.select(tile.allowed, scores, lax.full_like(scores, -jnp.inf))
    new_peak = jnp.maximum(peak, scores.max(1))
    shift = _or_zero(new_peak != -jnp.inf, new_peak)
    weights, fade = jnp.exp(scores - along_rows(shift, scores)), jnp.exp(peak - shift)
    state = State([output * along_rows(fade, output)], [new_peak, total * fade + weights.sum(1)])
    return [tile.times("keep", weights)], state


def _finish(state: State) -> State:
    (output,), (_, total) = state
    output = _or_zero(along_rows(total, output) != 0, output * along_rows(1 / total, output))
    return state._replace(sums=[output])


def _or_zero(condition: Array, x: Array) -> Array:
    return lax.select(condition, x, lax.full_like(x, 0))
