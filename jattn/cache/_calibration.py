"""The mean and spread by which an int8 cache normalizes each feature of its keys.

They are fitted to the first call's keys. A short prompt says little, and RoPE makes a large
feature drift, so they are checked for each of an example's first few tokens, and whenever its
length passes a power of two. Where new ones are clearly better, the stored keys are rounded again.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.varying import match_varying_axes
from jattn.cache import _rows
from jattn.cache._rows import count_from
from jattn.cache._slots import slots_of
from jattn.cache._state import State, edit, sizes
from jattn.cache._storage import Rows, storage_of
from jattn.cache._tokens import Tokens

_FEW = 16
_SAMPLE = 64  # this many stored keys stand for them all, and as many new ones
_WORTH_IT = 1.5  # the factor by which the error's variance must fall, as rounding again adds to it
_OUTLIER = 8.0  # a key this many times the usual size has no say
_MOST_HEADROOM = 8.0  # the most that a feature's spread is widened by
_LEAST_SPREAD = 2.0**-10  # for keys that are all the same
_REFITTED = ("k", "k_scale", "k_mean", "k_spread")


class Normalization(NamedTuple):
    mean: Array  # [*batch, kv_heads, 1, d_k]
    spread: Array


def as_float32(x: Array) -> Array:
    return lax.stop_gradient(x).astype(jnp.float32)


def quantize(name: str, rows: Array) -> Rows:
    """Each row in 255 levels, and its scale, under the names of the cache's fields."""
    scale = jnp.abs(rows).max(-1, keepdims=True, initial=0) / 127
    levels = jnp.round(rows / jnp.where(scale == 0, 1, scale)).astype(jnp.int8)
    return {name: levels, f"{name}_scale": scale[..., 0]}


@edit
def calibrate(
    cache: State, q: Array | None, k: Array, tokens: Tokens, readable: Array | None
) -> State:
    """Take new tokens into account, before they are stored.

    `readable`, [*batch, kv_heads, capacity], is False for padding, which may hold anything.
    """
    cache, k, start, counts = lax.stop_gradient(cache), as_float32(k), cache.lengths, tokens.counts
    usable = tokens.real[..., None, :] & jnp.isfinite(k).all(-1)
    if readable is not None:
        outer = [] if tokens.examples is None else [tokens.examples[None]]
        places = tokens.spread(slots_of(cache).end) + tokens.offsets
        usable &= _rows.read(readable, outer, [places[..., None, :]])

    squares = jnp.where((start == 0)[..., None, None, None], 0, cache.q_squares)
    if q is not None:
        groups = as_float32(q).reshape(*k.shape[:-2], q.shape[-3] // k.shape[-3], *q.shape[-2:])
        counted = usable[..., None, :, None] & (abs(groups) < 2.0**40)
        squares += tokens.total(jnp.square(jnp.where(counted, groups, 0)).sum(-3))
    cache = cache.replace(q_squares=squares)

    is_due = (lax.clz(start + counts) < lax.clz(start)) | ((start < _FEW) & (counts > 0))
    # An example that a release without a mean and a spread saved goes on as it was.
    was_fitted = ((cache.k_mean != 0) | (cache.k_spread != 1)).any((-2, -1))
    heads = is_due[..., None] & (was_fitted | (start == 0)[..., None])

    def fit(carry: tuple[Array, Rows]) -> tuple[Array, Rows]:
        # XLA would move all that does not depend on the loop out of it, and so into every step.
        small = {"lengths": cache.lengths, "q_squares": squares}, k, usable, tokens
        own, keys, flags, new = jax.tree.map(
            lambda x: jnp.where(carry[0], x, jnp.zeros_like(x)), small
        )
        after = _fit(cache.replace(**carry[1], **own), keys, flags, new, readable, heads)
        return ~carry[0], {name: getattr(after, name) for name in carry[1]}

    # A loop that runs at most once, because `lax.cond` would copy the arrays.
    changing = {name: getattr(cache, name) for name in _REFITTED}
    carry = heads.any(), match_varying_axes(changing, (k, usable))
    return cache.replace(**lax.while_loop(lambda carry: carry[0], fit, carry)[1])


def _fit(
    cache: State, k: Array, usable: Array, tokens: Tokens, readable: Array | None, heads: Array
) -> State:
    heads &= ~storage_of(cache).is_shared()[..., None]  # rounding again would write those pages
    old = Normalization(cache.k_mean, cache.k_spread)
    used = jnp.minimum(slots_of(cache).end, cache.capacity)
    slots, weights = _sample(used, _SAMPLE)
    keys, _, is_key = _stored_keys(cache, slots, old)
    if readable is not None:
        is_key &= _rows.read(readable, [], [slots[..., None, :]])
    offsets, new_weights = _sample(tokens.counts, jax.core.min_dim(tokens.seq, _SAMPLE))
    weights = jnp.concatenate(
        [jnp.where(is_key, weights, 0), jnp.where(tokens.pick(usable, offsets), new_weights, 0)], -1
    )[..., None]
    keys = jnp.where(weights > 0, jnp.concatenate([keys, tokens.pick(k, offsets)], -2), 0)
    weights = _without_outliers(keys, weights)

    # Keys that are the values too must come back by a factor alone, whatever the queries are.
    are_values = sizes(cache)[2] == 0
    q_squares = jnp.ones_like(cache.q_squares) if are_values else cache.q_squares
    new = _normalization(keys, weights, q_squares, centred=not are_values)

    is_recent = jnp.concatenate([2 * slots >= used[..., None], offsets >= 0], -1)
    recent = jnp.where(is_recent[..., None, :, None], weights, 0)
    old_error, new_error = (_error(keys, recent, q_squares, each) for each in (old, new))
    changes = heads & ((old_error > _WORTH_IT * new_error) | (used == 0)[..., None])
    return _round_again(cache, old, new, changes, jnp.where(changes.any(-1), used, 0))


def _sample(counts: Array, size: int) -> tuple[Array, Array]:
    """Indices spread evenly below `counts`, and [*batch, 1, size]: how many each stands for."""
    stride = jnp.maximum(-(-counts // _SAMPLE), 1)[..., None]
    indices = count_from(jnp.zeros_like(counts), size) * stride
    return indices, jnp.where(indices < counts[..., None], stride, 0).astype("f4")[..., None, :]


def _round_again(
    cache: State, old: Normalization, new: Normalization, heads: Array, used: Array
) -> State:
    """Change these heads' normalization, going through the `used` slots a block at a time."""

    def one_block(block: Array, arrays: Rows) -> Rows:
        own = cache.replace(**arrays)
        slots = count_from(jnp.zeros_like(used) + block * _SAMPLE, _SAMPLE)
        keys, before, is_key = _stored_keys(own, slots, old)
        rows, changes = quantize("k", (keys - new.mean) / new.spread), is_key & heads[..., None]
        rows = {name: _rows.where_rows(changes, x, before[name]) for name, x in rows.items()}
        own = storage_of(own).write(rows, jnp.where(slots < used[..., None], slots, cache.capacity))
        return {name: getattr(own, name) for name in arrays}

    blocks, arrays = -(-used.max(initial=0) // _SAMPLE), {"k": cache.k, "k_scale": cache.k_scale}
    mean, spread = (_rows.where_rows(heads, x, y) for x, y in zip(new, old, strict=True))
    arrays = lax.fori_loop(jnp.int32(0), blocks, one_block, arrays)
    return cache.replace(**arrays, k_mean=mean, k_spread=spread)


def _stored_keys(cache: State, slots: Array, by: Normalization) -> tuple[Array, Rows, Array]:
    """The keys in these slots as floats and as stored, and which ones are neither lost nor NaN."""
    rows = storage_of(cache).read(slots[..., None, :])
    is_key = (rows["k_scale"] >= 0) & jnp.isfinite(rows["k_scale"])
    if cache.positions is not None or cache.oldest is not None:
        is_key &= _rows.read(slots_of(cache).held_positions(), [], [slots[..., None, :]]) >= 0
    scale = jnp.where(is_key, rows["k_scale"], 0)[..., None]
    return rows["k"].astype(jnp.float32) * scale * by.spread + by.mean, rows, is_key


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
