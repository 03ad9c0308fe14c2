"""The changes to a cache that move its keys. `KVCache` checks their arguments first."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._engine.sharding import on_mesh_of
from jattn.cache._slots import Ring

Cache = Any  # a KVCache, whose module imports this one


def _edit(fn: Callable[..., Cache]) -> Callable[..., Cache]:
    """Compile `fn`. On an explicit mesh, its result is split as the cache was."""

    def on_mesh(cache: Cache, *arrays: Any, **static: int) -> Cache:
        edit = partial(fn, **static)
        if not any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves((cache, arrays))):
            return edit(cache, *arrays)
        specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, cache)
        with on_mesh_of((cache, arrays)):
            return jax.sharding.auto_axes(edit, out_sharding=specs)(cache, *arrays)

    on_mesh.__name__ = fn.__name__
    return jax.jit(on_mesh, static_argnames="capacity")


@_edit
def rewind_ring(cache: Cache, lengths: Array) -> Cache:
    """A forgotten token's slot passes for an older token's, so it is marked as lost."""
    ring = Ring(cache.capacity, cache.keep)
    cache = cache._mark_lost(ring.positions(cache.lengths) >= lengths[..., None])
    held = ring.positions(lengths)
    in_window = held >= jnp.maximum(lengths[..., None] - cache.window, cache.keep)
    too_far = (in_window[..., None, :] & jnp.isnan(cache._marks)).any((-2, -1))
    return cache.replace(lengths=lengths, overflowed=cache.overflowed | too_far)


@_edit
def reorder(cache: Cache, indices: Array) -> Cache:
    missing = (indices < 0) | (indices >= cache.lengths.shape[0])
    cache = jax.tree.map(lambda x: jnp.take(x, indices, axis=0, mode="clip"), cache)
    return cache.replace(overflowed=cache.overflowed | missing)


@_edit
def insert(cache: Cache, index: Array, other: Cache) -> Cache:
    inside = jnp.clip(index, 0, cache.lengths.shape[0] - other.lengths.shape[0])
    other = other.replace(overflowed=other.overflowed | (index != inside))
    return jax.tree.map(lambda x, y: lax.dynamic_update_slice_in_dim(x, y, inside, 0), cache, other)


@_edit
def resize(cache: Cache, *, capacity: int) -> Cache:
    axis = cache.lengths.ndim + 1

    def cut_or_pad(x: Array) -> Array:
        ends = [(0, capacity - cache.capacity if i == axis else 0, 0) for i in range(x.ndim)]
        return lax.pad(x, jnp.zeros((), x.dtype), ends)

    if cache.window is None:
        return cache.replace(
            **jax.tree.map(cut_or_pad, cache._contents),
            lengths=jnp.minimum(cache.lengths, capacity),
            overflowed=cache.overflowed | (cache.lengths > capacity),
        )
    old = Ring(cache.capacity, cache.keep)
    positions = Ring(capacity, cache.keep).positions(cache.lengths)
    slots = old.slots(positions)[..., None, :]

    def gather(x: Array) -> Array:
        indices = jnp.expand_dims(slots, range(axis + 1, x.ndim))
        return jnp.take_along_axis(x, indices, axis, mode="clip")

    moved = cache.replace(**jax.tree.map(gather, cache._contents))
    return moved._mark_lost(~old.holds(positions, cache.lengths))
