"""Each query's attention over some keys, in a form that more keys can be added to."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jattn._engine.call import Call, Output


class Rows(NamedTuple):
    """A row's weights are exp(score - peak) / total.

    Peak and total are not folded into one log-sum-exp, which a huge finite bias would round away.
    """

    output: Array
    peak: Array  # only a shift, so it has no derivative
    total: Array  # 0 for a row that read nothing


def normalize(sums: Rows) -> Rows:
    """Divide the weighted sum of the values by the total."""
    total = sums.total[..., None]
    output = jnp.where(total == 0, 0, sums.output / nonzero(total))
    return Rows(output, finite(sums.peak), sums.total)


def merge(*parts: Rows) -> Rows:
    """Attention over several disjoint sets of keys, from attention over each."""
    totals = jnp.stack([each.total for each in parts])
    peaks = jnp.where(totals == 0, -jnp.inf, jnp.stack([each.peak for each in parts]))
    peak = finite(peaks.max(0))
    shares = totals * jnp.exp(peaks - peak[None])
    terms = (
        share[..., None] * jnp.where(each.total[..., None] == 0, 0, each.output).astype(share.dtype)
        for share, each in zip(shares, parts, strict=True)
    )
    return normalize(Rows(functools.reduce(jnp.add, terms), peak, shares.sum(0)))


def log_sum_exp(rows: Rows) -> Array:
    return jnp.where(rows.total == 0, -jnp.inf, rows.peak + jnp.log(nonzero(rows.total)))


def row_tangents(rows: Rows, d_values: Array, d_weights: Array) -> tuple[Array, Array]:
    """The quotient rule: from `sum_tangents` to the tangents of the output and the total."""
    # Transposed, this sums a product. The select keeps XLA from making that one tiny matrix
    # product per row, which takes ten times as long.
    shift = jnp.broadcast_to(-d_weights[..., None], rows.output.shape)
    shift = jnp.where(rows.total[..., None] == 0, 0, shift)
    return d_values + shift * rows.output, d_weights * rows.total


def finish(rows: Rows, call: Call) -> Output:
    """What a backend returns, from the rows over all keys: here the sinks take their share."""
    output, log_total = rows.output, jnp.log(nonzero(rows.total))
    lse = log_sum_exp(rows)
    if call.sinks is not None:
        sinks = jnp.broadcast_to(call.sinks.astype(lse.dtype), lse.shape)
        output *= jax.nn.sigmoid(rows.peak - sinks + log_total)[..., None]
        lse = log_denominator(jnp.concatenate([lse, sinks], -1))
    return (output, lse[..., None]) if call.with_lse else output


def log_denominator(scores: Array) -> Array:
    """The log-sum-exp along the last axis. A row of -inf gives -inf, and gets zero gradients."""
    peak = finite(jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    total = jnp.exp(scores - peak).sum(-1, keepdims=True)
    return jnp.where(total == 0, -jnp.inf, peak + jnp.log(nonzero(total)))


def finite(peak: Array) -> Array:
    return jnp.where(peak == -jnp.inf, 0, peak)


def nonzero(total: Array) -> Array:
    return jnp.where(total == 0, 1, total)
