"""The step functions, written for one sequence and vmapped over the batch."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jattn._core.grid import map_axes
from jattn._core.nan import add_nan, nan_of_readers, with_nan_rows, zero_or_nan
from jattn._engine.call import CHECKPOINT_NAME, FEW_QUERIES, Call, Output
from jattn._engine.device import Device
from jattn._engine.loops.visit import ACCELERATOR_SCORES
from jattn._engine.plan.key_list import has_selected
from jattn._engine.rows import log_denominator
from jattn.functional import masked_softmax
from jattn.masks._kinds import depends_on_position

# On a CPU, building all scores at once beats the loop over tiles only while they stay in the
# cache, and while there is too little to skip. On an accelerator it wins for as long as they fit,
# unless there is much to skip.
CPU_SCORE_BYTES = 4 * 2**20
MOST_KEYS = 512
ACCELERATOR_SCORE_BYTES = 4 * ACCELERATOR_SCORES
ACCELERATOR_SKIPPING_BYTES = 32 * 2**20


class Steps(NamedTuple):
    allowed: Array
    masked_scores: Array
    weights: Array
    output: Array


def refusal(call: Call, device: Device) -> None:
    return None


def drawback(call: Call, device: Device) -> str | None:
    return too_large_at_once(call, device.platform)


def too_large_at_once(call: Call, platform: str) -> str | None:
    if call.keys.is_quantized:
        return "it would turn a whole int8 cache into floats"
    if call.keys.is_indirect or call.key_list is not None or has_selected(call):
        return "it would gather whole sequences, or read keys that are not selected"
    size = math.prod(call.shape) * call.dtype.itemsize
    if platform != "cpu" and call.mask is not None:
        if call.shape[-2] <= FEW_QUERIES and call.shape[-1] > MOST_KEYS:
            return "it would read the empty part of a cache too"
        if size > ACCELERATOR_SKIPPING_BYTES and depends_on_position(call.mask):
            return f"it skips nothing, and its scores would take {size / 2**20:,.1f} MiB"
    budget = CPU_SCORE_BYTES if platform == "cpu" else ACCELERATOR_SCORE_BYTES
    if size > budget:
        return f"its scores would take {size / 2**20:,.1f} MiB, and auto allows {budget >> 20}"
    if platform == "cpu" and call.shape[-1] > MOST_KEYS:
        return f"it skips nothing, and auto gives it at most {MOST_KEYS} keys"
    return None


def skipped(call: Call, device: Device) -> None:
    return None


def run(call: Call) -> Output:
    found = steps(call)
    if not call.with_lse:
        return found.output
    return found.output, log_denominator(_with_sinks(found.masked_scores, call))[..., None]


def steps(call: Call) -> Steps:
    return map_axes(_one_sequence, call.positions.rank - 4)(call.with_gathered_keys())


def _one_sequence(call: Call) -> Steps:
    if (allowed := call.allowed()) is None:
        return _textbook(call, None)
    # 0 * NaN is NaN. So compute from finite numbers, and put NaN where the mask lets it through.
    _, scores, weights, output = _textbook(call.split_finite()[0], allowed)
    stored = {name: zero_or_nan(x, 4) for name, x in call.keys.stored.items()}
    by_query, by_key = zero_or_nan(call.q, 4), stored["k"] + stored.get("k_scale", 0)
    output = with_nan_rows(output, nan_of_readers(allowed, by_query, sum(stored.values(), by_key)))
    allowed = jnp.broadcast_to(allowed, scores.shape)
    spoilt = allowed & jnp.isnan(by_query + by_key)
    weights = add_nan(weights, allowed & spoilt.any(-1, keepdims=True))
    return Steps(allowed, add_nan(scores, spoilt), weights, output)


def _textbook(call: Call, allowed: Array | None) -> Steps:
    scores = checkpoint_name(call.masked_scores(allowed), CHECKPOINT_NAME)
    weights = masked_softmax(_with_sinks(scores, call))[..., : scores.shape[-1]]
    output = checkpoint_name(call.weigh_values(weights), CHECKPOINT_NAME)
    return Steps(jnp.ones(scores.shape, bool), scores, weights, output)


def _with_sinks(scores: Array, call: Call) -> Array:
    """A sink is one more score in each row, with no value behind it."""
    if call.sinks is None:
        return scores
    sinks = jnp.broadcast_to(call.sinks.astype(scores.dtype), (*scores.shape[:-1], 1))
    return jnp.concatenate([scores, sinks], axis=-1)
