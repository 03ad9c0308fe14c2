"""Reading and writing some rows of a large array, without a copy of the rest.

The array is [*outer, *batch, heads, *slots, *row]. The outer axes are a stack's layers, or the
examples of a packed step. A pool's slots take up two axes. There is an index for each of those.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.native.store import store
from jattn._engine.sharding.shards import on_shards


def count_from(start: Array, count: int) -> Array:
    """[..., count]: each example's `start`, and the integers after it."""
    return start[..., None] + jnp.arange(count, dtype=jnp.int32)[(None,) * start.ndim]


def where_rows(flags: Array, x: Array, other: Array | float) -> Array:
    """`jnp.where`, with flags for the leading axes of x."""
    return jnp.where(jnp.expand_dims(flags, range(flags.ndim, x.ndim)), x, other)


def cut_or_pad(x: Array, size: int, fill: int, axis: int = -1) -> Array:
    ends = [(0, size - x.shape[axis] if each == axis % x.ndim else 0, 0) for each in range(x.ndim)]
    return lax.pad(x, jnp.array(fill, x.dtype), ends)


def read(array: Array, outer: Sequence[Array], slots: Sequence[Array]) -> Array:
    """[*batch, heads, n, *row], for indices that broadcast to [*batch, heads or 1, n]."""
    places = jnp.stack(jnp.broadcast_arrays(*outer, *slots), -1)

    def gather(x: Array, places: Array) -> Array:
        if places.ndim == 2:
            return x.at[*places.T].get(mode="clip")
        if places.shape[0] == 1:  # one gather serves all the heads
            return jax.vmap(gather, (len(outer), None))(x, places[0])
        return jax.vmap(gather, (len(outer), 0))(x, places)

    return gather(jnp.asarray(array), places)


def write(array: Array, new: Array, outer: Sequence[Array], slots: Sequence[Array]) -> Array:
    """The reverse of `read`, with indices of [*batch, n]. A row is dropped if one is too large."""
    rank, extra = slots[0].ndim - 1, len(outer)
    places = jnp.stack(jnp.broadcast_arrays(*outer, *slots), -1)
    first_slot = extra + rank + 1
    indexed = (*range(extra), *range(first_slot, first_slot + len(slots)))

    def on_shard(arrays: Sequence[Array]) -> Array:
        array, new, places = arrays[0], *(lax.squeeze(x, range(extra)) for x in arrays[1:])
        places = jnp.broadcast_to(places[..., 0, :, :], (*new.shape[:rank], *places.shape[-2:]))
        return store(_scatter, indexed, array, new, places)

    aligned = (lax.expand_dims(x, range(extra)) for x in (new, places[..., None, :, :]))
    return on_shards(on_shard, (array, *aligned), first_slot + 1)


def _scatter(array: Array, new: Array, places: Array, indexed: tuple[int, ...]) -> Array:
    rank = places.ndim - 2
    # One more row to drop, as XLA turns a scatter of a single row into a copy of the array.
    new = cut_or_pad(new, new.shape[rank + 1] + 1, 0, rank + 1)
    places = cut_or_pad(places, places.shape[rank] + 1, -1, rank)
    axes = lax.ScatterDimensionNumbers(
        update_window_dims=(rank, *range(rank + 2, new.ndim)),
        inserted_window_dims=indexed,
        scatter_dims_to_operand_dims=indexed,
        operand_batching_dims=tuple(i for i in range(array.ndim) if i not in indexed)[:rank],
        scatter_indices_batching_dims=tuple(range(rank)),
    )
    return lax.scatter(array, places, new, axes, mode="drop")
