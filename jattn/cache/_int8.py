"""Rounding keys and values to int8.

One scale per token cannot hold keys in which a few features are large, as in many models. So each
feature of the keys is first centred and divided by its spread. Attention undoes that on the query:

    q . key = (q * k_spread) . (k * k_scale) + q . k_mean

The statistics come from the first call. When an example's length passes a power of two, they are
fitted again and its keys rounded again, if they rest on few tokens or no longer suit the new ones.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jattn._core.grid import Grid, ungroup_heads
from jattn._dispatch.options import Options
from jattn._engine.sharding import repeat_shared_kv_heads
from jattn.cache import _edits, _pages, _slots
from jattn.cache._slots import count_from, with_layer
from jattn.cache._step import Step
from jattn.functional import widen
from jattn.scores._kinds import Alibi, Chain, RelativeBias, Shift

Cache = Any  # an Int8Cache, perhaps with pages or positions

_SAMPLE = 64  # this many stored keys give the statistics, and fewer are too few to keep them
_STALE = 6.0  # in spreads. A normal key's largest feature is about 3.
_OUTLIER = 8.0  # a key this many times the usual size has no say
_NO_SPREAD = 2.0**-10  # for keys that are all the same. Any others will then look stale.


def encode(cache: Cache, k: Array, v: Array, step: Step) -> dict[str, Array]:
    mean, spread = step.select_layer((cache.k_mean, cache.k_spread))
    return _quantize("k", (_as_float32(k) - mean) / spread) | _quantize("v", _as_float32(v))


def _as_float32(x: Array) -> Array:
    return lax.stop_gradient(x).astype(jnp.float32)


def _quantize(name: str, rows: Array) -> dict[str, Array]:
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


@_edits.compiled
def refit(cache: Cache, k: Array, counts: Array, readable: Array | None, step: Step) -> Cache:
    """Bring the statistics up to date for `counts` new keys, where that is due.

    `readable`, [*batch, kv_heads, capacity], is False for padding, which may hold anything.
    """
    k, (start, used) = _as_float32(k), step.progress(cache)
    mean, spread = step.select_layer((cache.k_mean, cache.k_spread))
    places = count_from(used, k.shape[-2])
    usable = (places < (used + counts)[..., None])[..., None, :] & jnp.isfinite(k).all(-1)
    if readable is not None:
        usable &= _slots.read(readable, places[..., None, :])
    k = jnp.where(usable[..., None], k, mean)

    largest = jnp.abs((k - mean) / spread).max(-1)
    is_stale = largest.sum(-1) > _STALE * usable.sum(-1, dtype=jnp.float32)
    # A cache from a release without statistics goes on as it was.
    was_fitted = ((mean != 0) | (spread != 1)).any((-2, -1))
    doubles = lax.clz(start + counts) < lax.clz(start)
    is_due = (was_fitted & (is_stale | (start < _SAMPLE)[..., None])) | (start == 0)[..., None]
    is_due &= doubles[..., None]

    def once(state: tuple[Any, Cache]) -> tuple[Any, Cache]:
        return False, _fit(state[1], k, usable, readable, is_due, step)

    # Unlike lax.cond, a loop that runs at most once updates the cache in place.
    return lax.while_loop(lambda state: state[0], once, (is_due.any(), lax.stop_gradient(cache)))[1]


def _fit(
    cache: Cache, k: Array, usable: Array, readable: Array | None, is_due: Array, step: Step
) -> Cache:
    used = jnp.where(is_due.any(-1), jnp.minimum(step.progress(cache)[1], cache.capacity), 0)
    if cache._is_paged:  # a few shared pages are copied, but never a long prompt that beams share
        pages, few = -(-_SAMPLE // cache.k.shape[-2]), jnp.where(used < _SAMPLE, used, 0)
        cache, _ = _pages.reserve(cache, jnp.zeros_like(used), few, _SAMPLE, pages, step.layer)
        is_due &= ~_pages.shares_a_page(cache, step.layer)[..., None]
    old = step.select_layer((cache.k_mean, cache.k_spread))

    stride = -(-used // _SAMPLE)[..., None]
    slots = count_from(jnp.zeros_like(used), _SAMPLE) * jnp.maximum(stride, 1)
    sample, _, is_key = _stored_keys(cache, slots, *old, step)
    is_key &= (slots < used[..., None])[..., None, :]
    if readable is not None:
        is_key &= _slots.read(readable, slots[..., None, :])
    weights = jnp.concatenate([jnp.where(is_key, stride[..., None], 0), usable.astype("i4")], -1)
    new = _statistics(jnp.concatenate([sample, k], -2), weights, centred=cache.v.shape[-1] > 0)
    is_due &= (weights > 0).any(-1) | (used == 0)[..., None]
    mean, spread = (jnp.where(is_due[..., None, None], *x) for x in zip(new, old, strict=True))
    used = jnp.where(is_due.any(-1), used, 0)

    def round_again(block: Array, cache: Cache) -> Cache:
        slots = count_from(jnp.zeros_like(used) + block * _SAMPLE, _SAMPLE)
        keys, stored, is_key = _stored_keys(cache, slots, *old, step)
        rows, changes = _quantize("k", (keys - mean) / spread), is_key & is_due[..., None]
        rows["k"] = jnp.where(changes[..., None], rows["k"], stored["k"])
        rows["k_scale"] = jnp.where(changes, rows["k_scale"], stored["k_scale"])
        slots = jnp.where(slots < used[..., None], slots, cache.capacity)
        return _edits.write_rows(cache, rows, slots, step.layer)

    cache = lax.fori_loop(jnp.int32(0), -(-used.max(initial=0) // _SAMPLE), round_again, cache)
    statistics = {"k_mean": mean, "k_spread": spread}
    return cache.replace(**with_layer(cache._statistics, statistics, step.layer))


def _stored_keys(
    cache: Cache, slots: Array, mean: Array, spread: Array, step: Step
) -> tuple[Array, dict[str, Array], Array]:
    """The keys in these slots as floats and as stored, and which ones are neither lost nor NaN."""
    stored = _edits.read_rows(cache, slots, step.layer)
    is_key = (stored["k_scale"] >= 0) & jnp.isfinite(stored["k_scale"])
    if cache._has_positions:
        is_key &= stored["positions"] >= 0
    scale = jnp.where(is_key, stored["k_scale"], 0)[..., None]
    return stored["k"].astype(jnp.float32) * scale * spread + mean, stored, is_key


def _statistics(keys: Array, weights: Array, centred: bool) -> tuple[Array, Array]:
    """Each feature's mean and spread, [..., 1, d_k], over keys with these weights."""
    weights = weights.astype(jnp.float32)[..., None]

    def average(x: Array) -> Array:
        total = jnp.maximum(weights.sum(-2, keepdims=True), 1)
        return (weights / total * jnp.where(weights > 0, x, 0)).sum(-2, keepdims=True)

    size = jnp.abs(keys).max(-1, keepdims=True)
    usual = jnp.exp(average(jnp.log(jnp.maximum(size, 2.0**-20))))
    weights = jnp.where(size <= jnp.minimum(_OUTLIER * usual, 2.0**50), weights, 0)
    mean = average(keys if centred else jnp.zeros_like(keys))
    variance = average(jnp.square(keys - mean))
    # A few keys may agree on a feature by chance, so lean on the typical feature's variance.
    floor = 1e-3 * variance.mean(-1, keepdims=True) + _NO_SPREAD**2
    typical = jnp.exp(jnp.log(variance + floor).mean(-1, keepdims=True))
    count = (weights > 0).sum(-2, keepdims=True, dtype=jnp.float32)
    return mean, jnp.sqrt(variance + typical * 2 / jnp.maximum(count, 2))
