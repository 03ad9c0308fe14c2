"""Moving examples to a cache of another kind or size: slots first, then codec, then storage."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn.cache import _rows
from jattn.cache._codecs import codec_for
from jattn.cache._rows import count_from, cut_or_pad, where_rows
from jattn.cache._slots import Rolling, slots_of
from jattn.cache._state import State, by_example, calibration, edit, sizes, stored
from jattn.cache._storage import Rows, storage_of
from jattn.cache._tokens import Padded


@edit
def insert(cache: State, index: Array, other: State) -> State:
    """`cache` has `positions` if `other` does."""
    axis, count = cache.lengths.ndim - 1, other.lengths.shape[-1]
    inside = jnp.clip(index, 0, cache.lengths.shape[-1] - count)
    part, in_use, origins = _converted(other, cache, cache.capacity)
    cache, found = storage_of(cache).place(inside, stored(part), in_use, origins)
    part = part.replace(overflowed=part.overflowed | ~found | (index != inside))
    own = by_example(slots_of(part).truncated(jnp.where(found, part.lengths, 0)))
    if cache.positions is not None:
        own["positions"] = cut_or_pad(own["positions"], cache.capacity, -1)
    put = lax.dynamic_update_slice_in_dim
    return cache.replace(**{n: put(getattr(cache, n), x, inside, axis) for n, x in own.items()})


def resize(cache: State, capacity: int) -> Any:
    if cache.page_table is None:
        return _resize(cache, capacity=capacity)
    resized = _resize_table(cache, capacity=capacity).replace(max_tokens=capacity)
    return resized if cache.window is None else insert(resized, jnp.int32(0), cache)


@edit
def _resize(cache: State, *, capacity: int) -> State:
    return _converted(cache, cache, capacity)[0]


@edit
def _resize_table(cache: State, *, capacity: int) -> State:
    """Unless it rolls, a paged cache's tokens stay in their pages."""
    if cache.window is None:
        failed = slots_of(cache).end > capacity
        cache = slots_of(cache).truncated(jnp.where(failed, 0, cache.lengths))
        cache = cache.replace(overflowed=cache.overflowed | failed)
    table = cut_or_pad(cache.page_table, -(-capacity // cache.k.shape[-2]), -1)
    positions = jax.tree.map(lambda x: cut_or_pad(x, capacity, -1), cache.positions)
    return cache.replace(page_table=table, positions=positions)


def _converted(other: State, like: State, capacity: int) -> tuple[State, Array, Array]:
    """`other` as a contiguous cache with the slots and the codec of `like`, at this capacity.

    Also gives which slots are in use, and where their tokens lay before.
    """
    # Into pages, the slots that `other` cannot fill are not worth building.
    needs_all = like.window is not None or like.page_table is None
    shape = (*other.lengths.shape, sizes(other)[0], capacity)
    shape = shape if needs_all else (*shape[:-1], min(capacity, other.capacity))
    oldest = None if like.oldest is None else jnp.zeros_like(other.lengths)
    layout = {"lengths": other.lengths, "window": like.window, "keep": like.keep, "oldest": oldest}
    part = like._of({"k": jnp.zeros((*shape, 0))} | layout)  # with slots, and no contents yet

    if like.window is None:
        sources, failed = _side_by_side(other, capacity, part.capacity)
    else:
        sources, failed = _by_turn(other, Rolling(part))
    sources = jnp.where(failed[..., None, None], -1, sources)
    rows = storage_of(other).read(sources)
    origins = jnp.where(sources >= 0, storage_of(other).origins(sources), -1)
    rows = jax.tree.map(lambda x: where_rows(sources >= 0, x, 0), rows)

    fields = rows | calibration(other)
    if like.k.dtype != other.k.dtype:
        fields = _recoded(other, like, rows, sources >= 0)
        if calibration(like):  # each example now has its own, so their rows differ
            origins = jnp.full_like(origins, -1)
    if like.positions is not None:
        positions = _rows.read(slots_of(other).positions(), [], [sources])
        fields["positions"] = jnp.broadcast_to(jnp.where(sources >= 0, positions, -1), shape)
    part = part._of(vars(part) | fields | {"overflowed": other.overflowed | failed})
    if like.window is not None:
        ring = Rolling(part)
        part = ring.with_lost(slots_of(other).is_lost(ring.latest_positions()))
    part = slots_of(part).truncated(jnp.where(failed, 0, part.lengths))
    return part, (sources >= 0).any(-2), origins


def _side_by_side(other: State, capacity: int, width: int) -> tuple[Array, Array]:
    """For each new slot, its token's old one or -1. And the examples that do not fit."""
    slots = slots_of(other)
    held = cut_or_pad(slots.positions() >= 0, width, False)
    sources = jnp.where(held, count_from(jnp.zeros_like(slots.end), width)[..., None, :], -1)
    return sources, (slots.end > capacity) | slots.lacks_keys_for(jnp.zeros_like(slots.end))


def _by_turn(other: State, ring: Rolling) -> tuple[Array, Array]:
    """The same, where the new slots are a ring's."""
    slots, turn, end = slots_of(other), ring.latest_positions(), other.lengths[..., None]
    positions = slots.held_positions()
    targets = jnp.where(positions >= 0, ring.slot_of(positions, end[..., None]), ring.capacity)
    sources = jnp.full((*targets.shape[:-1], ring.capacity), -1, jnp.int32)
    old = lax.broadcasted_iota(jnp.int32, targets.shape, targets.ndim - 1)
    sources = jnp.put_along_axis(sources, targets, old, -1, inplace=False, mode="drop")
    needed = (turn < ring.keep) | (turn >= end - ring.window)
    return sources, (needed & slots.is_lost(turn)).any(-1)


def _recoded(other: State, like: State, rows: Rows, held: Array) -> Rows:
    """The rows in the codec of `like`, and that codec's own fields."""
    k, v = codec_for(other.k.dtype).decode(other, rows)
    codec, zeros = codec_for(like.k.dtype), jnp.zeros_like(other.lengths)
    empty = {
        name: jnp.zeros(k.shape[:-1] + x.shape[like.k.ndim - 1 :], x.dtype)
        for name, x in stored(like).items()
    }
    empty |= codec.empty_calibration(k.shape[:-2], k.shape[-1])
    cache = like._of(empty | {"lengths": zeros, "overflowed": other.overflowed})
    tokens = Padded(zeros + k.shape[-2], k.shape[-2])
    cache = codec.calibrate(cache, None, k, tokens, held)
    rows = codec.encode(cache, k, v, tokens)
    return {name: rows[name] for name in stored(like)} | calibration(cache)
