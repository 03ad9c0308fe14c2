"""The smallest kernel: dense arithmetic, with no thought of derivatives, vmap or sharding."""

import contextlib

import jax
import jax.numpy as jnp

from jattn._backends import tiled
from jattn._dispatch import choice
from jattn._engine.primitive.kernel import Kernel, Takes
from jattn._engine.rows import Rows
from jattn.masks._kinds import Lengths, Window


def scores_of(call):
    scores = call.scale * (call.q * call.k).sum(-1) + (0 if call.bias is None else call.bias)
    return (
        scores
        if call.mask is None
        else jnp.where(call.mask.allows(call.positions), scores, -jnp.inf)
    )


@contextlib.contextmanager
def registered(platform="cpu"):
    """Makes it `backend="toy"`. Gives a list of the passes that have been lowered."""
    passes = []

    def forward(call):
        passes.append("forward")
        scores = scores_of(call)
        peak = jnp.nan_to_num(scores.max(-1, keepdims=True), neginf=0)
        weights = jnp.exp(scores - peak)[..., None]
        total = weights.sum(-2)
        output = (weights * call.v).sum(-2, keepdims=True) / jnp.maximum(total, 1)[..., None]
        rows = (*call.shape[:-1], 1)
        return Rows(output, jnp.broadcast_to(peak, rows), jnp.broadcast_to(total, rows))

    def backward(call, wanted, peak, total, d_output, d_total):
        passes.append("backward")
        weights = jnp.exp(scores_of(call) - peak) / jnp.maximum(total, 1)
        d_scores = (call.scale * weights * ((d_output * call.v).sum(-1) + d_total))[..., None]
        dv = weights[..., None] * d_output
        return call.with_arrays(q=d_scores * call.k, k=d_scores * call.q, v=dv)

    takes = Takes([jnp.float32], masks=[Window, Lengths], options=["bias"])
    kernel = Kernel("toy", platform, takes, lambda call: call.shape, forward, backward)
    choice.BACKENDS["toy"] = lambda: tiled.with_kernel(kernel)
    jax.clear_caches()
    try:
        yield passes
    finally:
        del choice.BACKENDS["toy"]
        jax.clear_caches()
