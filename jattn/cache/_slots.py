"""Where a cache holds each token, and how new ones get there without a copy of the rest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends.native.store import store
from jattn._engine.sharding import on_shards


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


def write(stored: Array, new: Array, slots: Array) -> Array:
    """Put the new rows in their slots, [..., seq], and drop those whose slot is the capacity."""
    arrays = stored, new, slots[..., None, :]
    return on_shards(lambda arrays: store(_scatter, *arrays), arrays, slots.ndim + 1)


def _scatter(stored: Array, new: Array, slots: Array) -> Array:
    def one_example(stored: Array, new: Array, slots: Array) -> Array:
        # One more row to drop: XLA turns a scatter of a single row into a copy of the cache.
        slots = jnp.pad(slots[0], (0, 1), constant_values=stored.shape[1])
        new = jnp.pad(new, [(0, int(axis == 1)) for axis in range(new.ndim)])
        return stored.at[:, slots].set(new, mode="drop")

    each = one_example  # not through map_axes, whose squeezing makes XLA copy the cache too
    for _ in slots.shape[:-2]:
        each = jax.vmap(each)
    return each(stored, new, slots)
