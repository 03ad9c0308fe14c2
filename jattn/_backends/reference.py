"""The step functions, written for one sequence and vmapped over the batch."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jattn._core.grid import map_axes
from jattn._engine.call import CHECKPOINT_NAME, Call, Output
from jattn._engine.device import Device
from jattn._engine.rows import log_denominator
from jattn.functional import masked_softmax


class Steps(NamedTuple):
    allowed: Array
    masked_scores: Array
    weights: Array
    output: Array


def refusal(call: Call, device: Device) -> None:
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
    allowed = call.allowed()
    call = call.zero_unread(allowed)
    scores = checkpoint_name(call.masked_scores(allowed), CHECKPOINT_NAME)
    weights = masked_softmax(_with_sinks(scores, call))[..., : scores.shape[-1]]
    output = checkpoint_name(call.weigh_values(weights), CHECKPOINT_NAME)
    if allowed is None:
        return Steps(jnp.ones(scores.shape, bool), scores, weights, output)
    # A row that reads nothing stays zero even if other rows read a NaN.
    output = jnp.where(allowed.any(-1)[..., None, None], output, 0)
    return Steps(jnp.broadcast_to(allowed, scores.shape), scores, weights, output)


def _with_sinks(scores: Array, call: Call) -> Array:
    """A sink is one more score in each row, with no value behind it."""
    if call.sinks is None:
        return scores
    sinks = jnp.broadcast_to(call.sinks.astype(scores.dtype), (*scores.shape[:-1], 1))
    return jnp.concatenate([scores, sinks], axis=-1)
