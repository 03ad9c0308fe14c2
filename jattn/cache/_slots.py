"""Where a cache holds each token, and how new ones get there without a copy of the rest."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.native.store import store
from jattn._engine.sharding.shards import on_shards


class Ring(NamedTuple):
    """A rolling cache's slots: the first `keep` stay, and the others are used in turn."""

    capacity: int
    keep: int

    @property
    def size(self) -> int:
        return self.capacity - self.keep

    def slots(self, positions: Array) -> Array:
        in_turn = self.keep + (positions - self.keep) % self.size
        return jnp.where(positions < self.keep, positions, in_turn)

    def holds(self, positions: Array, lengths: Array) -> Array:
        """Is each of these tokens among the first or the latest of its example?"""
        end = lengths[..., None]
        return (positions < end) & ((positions < self.keep) | (positions >= end - self.size))

    def positions(self, lengths: Array) -> Array:
        """[..., capacity]: the position of the token in each slot, or -1 if there is none yet."""
        slots, last = count_from(jnp.zeros_like(lengths), self.capacity), lengths[..., None] - 1
        in_turn = last - (last - slots) % self.size
        return jnp.where(slots > last, -1, jnp.where(slots < self.keep, slots, in_turn))


def count_from(start: Array, count: int) -> Array:
    """[..., count]: each example's `start`, and the integers after it."""
    return start[..., None] + jnp.arange(count, dtype=jnp.int32)[(None,) * start.ndim]


def of_layer(stacked: Any, layer: Array | None) -> Any:
    """One layer's entry of each array. Without a layer, the arrays as they are."""
    if layer is None:
        return stacked
    return jax.tree.map(lambda x: x.at[layer].get(mode="clip"), stacked)


def with_layer(stacked: Any, own: Any, layer: Array | None) -> Any:
    """Small arrays with one layer's entries replaced. Without a layer, `own`."""
    if layer is None:
        return own
    return jax.tree.map(lambda x, y: jnp.where(is_layer(layer, x.shape), y[None], x), stacked, own)


def is_layer(layer: Array, shape: tuple[int, ...]) -> Array:
    """[layers, 1, ...], for an array of this shape."""
    return jnp.expand_dims(jnp.arange(shape[0], dtype=jnp.int32) == layer, range(1, len(shape)))


def update_if(condition: Array, update: Callable[[Any], Any], arrays: Any) -> Any:
    """A loop that runs at most once, because `lax.cond` would copy the arrays."""
    once = lax.while_loop(lambda x: x[0], lambda x: (~x[0], update(x[1])), (condition, arrays))
    return once[1]


def read(stored: Array, slots: Array) -> Array:
    """The rows in `slots`, [..., heads or 1, n], of [..., heads, capacity, ...]."""
    indices = jnp.expand_dims(slots, range(slots.ndim, stored.ndim))
    return jnp.take_along_axis(stored, indices, slots.ndim - 1, mode="clip")


def write(stored: Array, new: Array, slots: Array, layer: Array | None = None) -> Array:
    """Put the new rows in their slots, [..., seq], and drop those whose slot is the capacity.

    With `layer`, only `stored` has an axis for the layers. A pool's slots take up two axes.
    """
    if layer is not None:
        capacity = math.prod(stored.shape[slots.ndim + 1 :][: stored.ndim - new.ndim])
        shape = len(stored), *slots.shape
        new, slots = new[None], jnp.where(is_layer(layer, shape), slots[None], capacity)
    arrays = stored, new, slots[..., None, :]
    return on_shards(lambda arrays: store(_scatter, *arrays), arrays, slots.ndim + 1)


def _scatter(stored: Array, new: Array, slots: Array) -> Array:
    if slots.ndim > 2 and new.shape[0] == stored.shape[0]:
        return jax.vmap(_scatter)(stored, new, slots)  # map_axes would make XLA copy the cache
    axis = slots.ndim - 1
    sizes = stored.shape[axis:][: 1 + stored.ndim - new.ndim]
    # One more row to drop, as XLA turns a scatter of a single row into a copy of the cache.
    new = jnp.pad(new, [(0, int(each == axis)) for each in range(new.ndim)])
    ends = [(0, 0)] * (axis - 1) + [(0, 1)]
    slots = jnp.pad(slots[..., 0, :], ends, constant_values=math.prod(sizes))

    def indices(slots: Array) -> tuple[Array, ...]:  # reshaping a pool may copy it too
        return (slots,) if len(sizes) == 1 else jnp.divmod(slots, sizes[1])

    if axis == 1:
        return stored.at[:, *indices(slots)].set(new, mode="drop")
    # A stack, whose layers drop their rows except for one. So `new` is not repeated for them.
    rank, indexed = axis - 2, (0, *range(axis, axis + len(sizes)))
    axes = lax.ScatterDimensionNumbers(
        update_window_dims=(rank, *range(rank + 2, new.ndim - 1)),
        inserted_window_dims=indexed,
        scatter_dims_to_operand_dims=indexed,
        operand_batching_dims=tuple(range(1, rank + 1)),
        scatter_indices_batching_dims=tuple(range(rank)),
    )
    places = jnp.stack([lax.argmin(slots, 0, jnp.int32), *indices(slots.min(0))], -1)
    return lax.scatter(stored, places, new[0], axes, mode="drop")
