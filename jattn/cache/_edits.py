"""What the methods of `KVCache` do once their arguments are checked, for every kind of cache."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.checks import INT32_MAX
from jattn._core.nan import nan_where
from jattn._engine.sharding.shards import type_spec
from jattn.cache import _append
from jattn.cache._arguments import lists_are_valid
from jattn.cache._codecs import codec_for
from jattn.cache._rows import count_from, cut_or_pad, where_rows
from jattn.cache._slots import Evicted, Rolling, positions_by_head, slots_of
from jattn.cache._state import (
    State,
    all_slots,
    by_example,
    edit,
    head_axis,
    of_layer,
    stored,
    with_auto_axes,
)
from jattn.cache._storage import storage_of
from jattn.cache._tokens import Padded

_LONGEST_STEP = 2**24  # `fits` does not know how far a step is padded, and leaves room for this


def _overflow(cache: State, flags: Array) -> State:
    return cache.replace(overflowed=cache.overflowed | flags)


@edit
def reset(cache: State, where: Array) -> State:
    cache = slots_of(cache).truncated(jnp.where(where, 0, cache.lengths))
    return cache.replace(overflowed=cache.overflowed & ~where)


@edit
def rewind(cache: State, count: Array, path: Array | None) -> State:
    """Those of the last `count` tokens that `path` lists are appended again, unless they stay."""
    cache = _overflow(cache, (count < 0) | (count > cache.lengths))
    if path is None:
        cache = slots_of(cache).rewound(cache.lengths - jnp.where(cache.overflowed, 0, count))
    else:
        cache = _close_up(
            cache, count, jnp.broadcast_to(path, (*cache.lengths.shape, path.shape[-1]))
        )
    return _overflow(cache, slots_of(cache).lacks_keys_for(cache.lengths))


def _close_up(cache: State, count: Array, path: Array) -> State:
    slots, base, size = slots_of(cache), cache.lengths - count, path.shape[-1]
    offsets = count_from(jnp.zeros_like(base), size)
    stays = (path == offsets).sum(-1, dtype=jnp.int32)
    tokens = Padded((path >= 0).sum(-1, dtype=jnp.int32) - stays, size)
    sources = base[..., None] + jnp.take_along_axis(path, stays[..., None] + offsets, -1, "clip")
    failed = ~lists_are_valid(path, count[..., None]) | (slots.is_lost(sources) & tokens.real).any(
        -1
    )
    if isinstance(slots, Evicted):  # the last tokens must lie together, in the last slots
        at_end = count_from(count - slots.end, cache.capacity) >= 0
        intact = at_end[..., None, :] & (cache.positions >= base[..., None, None])
        failed |= (tokens.counts > 0) & (intact.sum(-1, dtype=jnp.int32) != count[..., None]).any(
            -1
        )
    places = sources - (cache.lengths - slots.end)[..., None]
    rows = _append.read(cache, slots.slot_of(places, slots.end[..., None]))

    cache = _overflow(cache, failed)
    cache = slots_of(cache).rewound(jnp.where(cache.overflowed, cache.lengths, base + stays))
    if cache.positions is not None:
        positions = count_from(cache.lengths, size)[..., None, :]
        rows["positions"] = jnp.where(rows["positions"] >= 0, positions, -1)
    cache, with_room = _append.reserve(cache, tokens)
    return _append.write(cache, rows, with_room)


@edit
def select(cache: State, lists: Array) -> State:
    slots = slots_of(cache)
    in_use = jnp.minimum(slots.end, cache.capacity)[..., None, None]
    cache = _overflow(cache, ~lists_are_valid(lists, in_use).all(-1))
    lists = cut_or_pad(lists, min(lists.shape[-1], cache.capacity), -1)
    lists = jnp.broadcast_to(lists, (*cache.lengths.shape, *lists.shape[-2:]))
    return (Evicted if cache.window is None else Rolling)(cache).selected(lists)


@edit
def reorder(cache: State, order: Array) -> State:
    axis, examples = cache.lengths.ndim - 1, cache.lengths.shape[-1]
    own = by_example(cache) | (stored(cache) if cache.page_table is None else {})
    cache = cache.replace(**jax.tree.map(lambda x: jnp.take(x, order, axis, mode="clip"), own))
    return _overflow(cache, ((order < 0) | (order >= examples))[(None,) * axis])


@jax.jit
def fits(cache: State, counts: Array) -> Array:
    def check(cache: State, counts: Array) -> Array:
        slots, room = slots_of(cache), INT32_MAX - _LONGEST_STEP - cache.lengths
        able = ~cache.overflowed & (counts >= 0) & (counts <= slots.limit - slots.end)
        able &= slots.are_positions | (counts == 0) | (room >= counts)
        spans = slots.spans(slots.end, slots.end + jnp.where(able, counts, 0))
        return able & storage_of(cache).can_reserve(spans)

    return with_auto_axes(check, jax.P(*type_spec(cache.lengths)), cache, counts)


@jax.jit
def read(stack: State, layer: Array | None) -> tuple[Array, Array, Array]:
    def floats(cache: State) -> tuple[Array, Array, Array]:
        positions = positions_by_head(cache)
        slots = all_slots(cache)[..., None, :]
        k, v = codec_for(cache.k.dtype).decode(cache, storage_of(cache).read(slots))
        return where_rows(positions >= 0, k, 0), where_rows(positions >= 0, v, 0), positions

    cache = of_layer(stack, layer)
    k, v, positions = with_auto_axes(floats, examples_then_heads(cache), cache)
    if layer is None:
        return k, v, positions
    missing = (layer < 0) | (layer >= len(stack.lengths))
    return nan_where(missing, k), nan_where(missing, v), jnp.where(missing, -1, positions)


@jax.jit
def positions(cache: State) -> Array:
    return with_auto_axes(positions_by_head, examples_then_heads(cache), cache)


def examples_then_heads(cache: State) -> Any:
    """How an array of [*batch, kv_heads, ...] is split, if it is split like the cache."""
    batch, keys = type_spec(cache.lengths), type_spec(cache.k)[: head_axis(cache) + 1]
    return (
        jax.P(*batch, keys[-1]) if cache.page_table is not None else jax.P(*keys[-1 - len(batch) :])
    )
