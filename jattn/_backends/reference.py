"""The step functions, written for one sequence and vmapped over the batch."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jattn._core.grid import map_axes
from jattn._engine.call import Call
from jattn.functional import masked_softmax


class Steps(NamedTuple):
    allowed: Array
    masked_scores: Array
    weights: Array
    output: Array


def refusal(call: Call) -> None:
    return None


def tile(call: Call) -> None:
    return None


def run(call: Call) -> Array:
    return steps(call).output


def steps(call: Call) -> Steps:
    return map_axes(_one_sequence, call.cells.rank - 4)(call)


def _one_sequence(call: Call) -> Steps:
    mask = call.readable()
    allowed = None if mask is None else mask.allows(call.cells)
    call = call.without_unread(allowed)
    scores = call.masked_scores(allowed)
    if call.sinks is None:
        weights = masked_softmax(scores)
    else:  # a sink is one more score in each row, with no value behind it
        sinks = jnp.broadcast_to(call.sinks.astype(scores.dtype), (*scores.shape[:-1], 1))
        weights = masked_softmax(jnp.concatenate([scores, sinks], axis=-1))[..., :-1]
    output = call.weigh_values(weights)
    if allowed is None:
        return Steps(jnp.ones(scores.shape, bool), scores, weights, output)
    # A row that reads nothing stays zero even if other rows read a NaN.
    output = jnp.where(allowed.any(-1)[..., None, None], output, 0)
    return Steps(jnp.broadcast_to(allowed, scores.shape), scores, weights, output)
