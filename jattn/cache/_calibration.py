"""The mean and spread by which an int8 cache normalizes each feature of its keys.

They are fitted to the first call's keys. A short prompt says little, and RoPE makes a large
feature drift, so they are checked for each of an example's first few tokens, and whenever its
length passes a power of two. Where new ones are clearly better, the stored keys are rounded again.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jattn._core.varying import match_varying_axes
from jattn.cache import _edits, _pages, _slots
from jattn.cache._int8 import as_float32, quantize
from jattn.cache._slots import count_from, with_layer
from jattn.cache._step import Step

Cache = Any  # an Int8Cache, perhaps with pages or positions

_FEW = 16
_SAMPLE = 64  # this many stored keys stand for them all
_WORTH_IT = 1.5  # the factor by which the error's variance must fall, as rounding again adds to it
_OUTLIER = 8.0  # a key this many times the usual size has no say
_MOST_HEADROOM = 8.0  # the most that a feature's spread is widened by
_LEAST_SPREAD = 2.0**-10  # for keys that are all the same


class Normalization(NamedTuple):
    mean: Array  # [*batch, kv_heads, 1, d_k]
    spread: Array


@_edits.compiled
def calibrate(
    cache: Cache, q: Array, k: Array, counts: Array, readable: Array | None, step: Step
) -> Cache:
    """Take `counts` new tokens into account, before they are stored.

    `readable`, [*batch, kv_heads, capacity], is False for padding, which may hold anything.
    """
    cache, k, (start, used) = lax.stop_gradient(cache), as_float32(k), step.progress(cache)
    places = count_from(used, k.shape[-2])
    usable = (places < (used + counts)[..., None])[..., None, :] & jnp.isfinite(k).all(-1)
    if readable is not None:
        usable &= _slots.read(readable, places[..., None, :])

    groups = as_float32(q).reshape(*k.shape[:-2], q.shape[-3] // k.shape[-3], *q.shape[-2:])
    counted = usable[..., None, :, None] & (abs(groups) < 2.0**40)
    squares = jnp.square(jnp.where(counted, groups, 0)).sum((-3, -2))[..., None, :]
    squares += jnp.where((start == 0)[..., None, None, None], 0, step.select_layer(cache.q_squares))
    cache = cache.replace(q_squares=with_layer(cache.q_squares, squares, step.layer))
    cache = cache.replace(**match_varying_axes(cache._contents | cache._statistics, (k, usable)))
    is_due = (lax.clz(start + counts) < lax.clz(start)) | ((start < _FEW) & (counts > 0))
    # Every device must take the same pages, so with pages the lengths alone decide.
    checks = is_due if cache._is_paged else _heads_to_check(cache, is_due, step)
    return _slots.update_if(
        checks.any(), lambda x: _fit(x, k, usable, readable, is_due, step), cache
    )


def _heads_to_check(cache: Cache, is_due: Array, step: Step) -> Array:
    """An example that a release without a mean and a spread saved goes on as it was."""
    start, mean, spread = step.select_layer((cache.lengths, cache.k_mean, cache.k_spread))
    was_fitted = ((mean != 0) | (spread != 1)).any((-2, -1))
    return is_due[..., None] & (was_fitted | (start == 0)[..., None])


def _fit(
    cache: Cache, k: Array, usable: Array, readable: Array | None, is_due: Array, step: Step
) -> Cache:
    heads = _heads_to_check(cache, is_due, step)
    used = jnp.minimum(step.progress(cache)[1], cache.capacity)
    if cache._is_paged:  # a few shared pages are copied, but never a long prompt that beams share
        few, pages = jnp.where(is_due & (used < _SAMPLE), used, 0), -(-_SAMPLE // cache.k.shape[-2])
        cache, _ = _pages.reserve(cache, jnp.zeros_like(used), few, _SAMPLE, pages, step.layer)
        heads &= ~_pages.shares_a_page(cache, step.layer)[..., None]
    old = Normalization(*step.select_layer((cache.k_mean, cache.k_spread)))
    stride = jnp.maximum(-(-used // _SAMPLE), 1)[..., None]
    slots = count_from(jnp.zeros_like(used), _SAMPLE) * stride
    sample, _, is_key = _stored_keys(cache, slots, old, step)
    is_key &= (slots < used[..., None])[..., None, :]
    if readable is not None:
        is_key &= _slots.read(readable, slots[..., None, :])
    weights = jnp.concatenate([jnp.where(is_key, stride[..., None], 0), usable.astype("i4")], -1)
    keys = jnp.where((weights > 0)[..., None], jnp.concatenate([sample, k], -2), 0)
    weights = _without_outliers(keys, weights.astype(jnp.float32)[..., None])

    # Keys that are the values too must come back by a factor alone, whatever the queries are.
    q_squares, are_values = step.select_layer(cache.q_squares), cache.v.shape[-1] == 0
    q_squares = jnp.ones_like(q_squares) if are_values else q_squares
    new = _normalization(keys, weights, q_squares, centred=not are_values)

    is_recent = jnp.concatenate(
        [2 * slots >= used[..., None], jnp.ones_like(k[..., 0, :, 0], bool)], -1
    )
    recent = jnp.where(is_recent[..., None, :, None], weights, 0)
    is_better = _error(keys, recent, q_squares, old) > _WORTH_IT * _error(
        keys, recent, q_squares, new
    )
    changes = heads & (is_better | (used == 0)[..., None])
    return _round_again(cache, old, new, changes, jnp.where(changes.any(-1), used, 0), step)


def _round_again(
    cache: Cache, old: Normalization, new: Normalization, heads: Array, used: Array, step: Step
) -> Cache:
    """Change these heads' normalization, going through the `used` slots a block at a time."""

    def one_block(block: Array, cache: Cache) -> Cache:
        slots = count_from(jnp.zeros_like(used) + block * _SAMPLE, _SAMPLE)
        keys, stored, is_key = _stored_keys(cache, slots, old, step)
        rows, changes = quantize("k", (keys - new.mean) / new.spread), is_key & heads[..., None]
        rows["k"] = jnp.where(changes[..., None], rows["k"], stored["k"])
        rows["k_scale"] = jnp.where(changes, rows["k_scale"], stored["k_scale"])
        slots = jnp.where(slots < used[..., None], slots, cache.capacity)
        return _edits.write_rows(cache, rows, slots, step.layer)

    cache = lax.fori_loop(jnp.int32(0), -(-used.max(initial=0) // _SAMPLE), one_block, cache)
    own = [jnp.where(heads[..., None, None], x, y) for x, y in zip(new, old, strict=True)]
    mean, spread = with_layer([cache.k_mean, cache.k_spread], own, step.layer)
    return cache.replace(k_mean=mean, k_spread=spread)


def _stored_keys(
    cache: Cache, slots: Array, by: Normalization, step: Step
) -> tuple[Array, dict[str, Array], Array]:
    """The keys in these slots as floats and as stored, and which ones are neither lost nor NaN."""
    stored = _edits.read_rows(cache, slots, step.layer)
    is_key = (stored["k_scale"] >= 0) & jnp.isfinite(stored["k_scale"])
    if cache._has_positions:
        is_key &= stored["positions"] >= 0
    scale = jnp.where(is_key, stored["k_scale"], 0)[..., None]
    return stored["k"].astype(jnp.float32) * scale * by.spread + by.mean, stored, is_key


def _without_outliers(keys: Array, weights: Array) -> Array:
    size = abs(keys).max(-1, keepdims=True)
    usual = jnp.exp(_average(jnp.log(jnp.maximum(size, 2.0**-20)), weights))
    return jnp.where(size <= jnp.minimum(_OUTLIER * usual, 2.0**40), weights, 0)


def _normalization(keys: Array, weights: Array, q_squares: Array, centred: bool) -> Normalization:
    count = jnp.maximum(weights.sum(-2, keepdims=True), 2)
    mean = _average(keys if centred else jnp.zeros_like(keys), weights)
    variance = _average(jnp.square(keys - mean), weights)
    # A few tokens may agree on a feature by chance, so they lean on the typical feature.
    variance += _typical(variance) * 2 / count
    if centred:
        # Where the queries are small, a coarser step costs little, and leaves room to drift.
        share = _shares(q_squares)
        cautious = share + _typical(share) * jnp.square(4 / count)
        headroom = (share * variance).mean(-1, keepdims=True) / cautious
        variance += jnp.minimum(headroom, _MOST_HEADROOM**2 * variance)
    return Normalization(mean, jnp.sqrt(variance))


def _error(keys: Array, weights: Array, q_squares: Array, by: Normalization) -> Array:
    """[*batch, kv_heads]: the variance that rounding adds to a score, up to a constant factor."""
    largest = abs((keys - by.mean) / by.spread).max(-1, keepdims=True)
    per_step = (_shares(q_squares) * jnp.square(by.spread)).sum(-1, keepdims=True)
    return (_average(jnp.square(largest), weights) * per_step)[..., 0, 0]


def _shares(squares: Array) -> Array:
    return squares / jnp.maximum(squares.sum(-1, keepdims=True), 2.0**-100) + _LEAST_SPREAD**2


def _typical(squares: Array) -> Array:
    """The geometric mean over the features, which a few large or tiny ones hardly move."""
    floor = 1e-3 * squares.mean(-1, keepdims=True) + _LEAST_SPREAD**2
    return jnp.exp(jnp.log(squares + floor).mean(-1, keepdims=True))


def _average(x: Array, weights: Array) -> Array:
    shares = weights / jnp.maximum(weights.sum(-2, keepdims=True), 1)
    return (shares * jnp.where(weights > 0, x, 0)).sum(-2, keepdims=True)
