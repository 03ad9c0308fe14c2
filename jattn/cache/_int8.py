"""Rounding keys and values to int8.

One scale per token cannot hold keys in which a few features are large, as in many models. So each
feature of the keys is first centred and divided by its spread. Attention undoes that on the query:

    q . key = (q * k_spread) . (k * k_scale) + q . k_mean

_calibration.py chooses the mean and the spread.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jattn._core.grid import Grid, ungroup_heads
from jattn._dispatch.options import Options
from jattn._engine.sharding.shards import repeat_shared_kv_heads
from jattn.cache._step import Step
from jattn.functional import widen
from jattn.scores._kinds import Alibi, Chain, RelativeBias, Shift

Cache = Any  # an Int8Cache, perhaps with pages or positions


def encode(cache: Cache, k: Array, v: Array, step: Step) -> dict[str, Array]:
    mean, spread = step.select_layer((cache.k_mean, cache.k_spread))
    return quantize("k", (as_float32(k) - mean) / spread) | quantize("v", as_float32(v))


def as_float32(x: Array) -> Array:
    return lax.stop_gradient(x).astype(jnp.float32)


def quantize(name: str, rows: Array) -> dict[str, Array]:
    """Each row in 255 levels, and its scale, under the names of the cache's fields."""
    scale = jnp.abs(rows).max(-1, keepdims=True, initial=0) / 127
    levels = jnp.round(rows / jnp.where(scale == 0, 1, scale)).astype(jnp.int8)
    return {name: levels, f"{name}_scale": scale[..., 0]}


def adapt_query(cache: Cache, q: Array, step: Step, options: Options) -> tuple[Array, Options]:
    """The query and options that give the true scores from `k * k_scale`."""
    wide, (mean, spread) = widen(q), _for_query_heads(cache, q, step)
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    if options.array_scale is not None and not options.array_scale.shape:
        scale = options.array_scale.astype(wide.dtype)
    shift = Shift((wide * mean.astype(wide.dtype)).sum(-1, keepdims=True) * scale)
    others = () if options.score_mod is None else options.score_mod.parts()
    return wide * spread.astype(wide.dtype), options.replace(score_mod=Chain((shift, *others)))


def without_needless_shift(options: Options) -> Options:
    """The softmax cancels a shift of a whole row, unless something else sees the scores' size."""
    assert options.score_mod is not None
    _, *others = options.score_mod.parts()
    only_add = all(type(each) in (Alibi, RelativeBias) for each in others)
    if options.return_lse or options.sinks is not None or not only_add:
        return options
    return options.replace(score_mod=Chain(tuple(others)) if others else None)


def adapt_output(cache: Cache, output: Array, q: Array, step: Step) -> Array:
    """Keys that are the values too have a mean of zero, so only their spread is left to undo."""
    if cache.v.shape[-1] == 0:
        output *= _for_query_heads(cache, q, step)[1].astype(output.dtype)
    return output.astype(q.dtype)


def _for_query_heads(cache: Cache, q: Array, step: Step) -> list[Array]:
    """The mean and the spread, [*batch, heads, 1, d_k]."""
    statistics = repeat_shared_kv_heads(q, step.select_layer([cache.k_mean, cache.k_spread]))
    kv_heads = statistics[0].shape[-3]
    grid = Grid(step.batch, kv_heads, q.shape[-3] // kv_heads, 1, 1)
    zeros = grid.group_heads(jnp.zeros_like(q[..., :1, :], jnp.float32), q.ndim - 3)
    return [ungroup_heads((zeros + x[..., None, :, :])[..., None, :]) for x in statistics]
