"""What the methods of `KVCache` do, once it has checked their arguments."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._engine.sharding.shards import on_mesh_of, type_spec
from jattn.cache import _pages
from jattn.cache._checks import lists_are_valid
from jattn.cache._slots import Ring, count_from, of_layer, read, write

Cache = Any  # a KVCache, whose module imports this one


def _split_as(arrays: Any) -> Any:
    return jax.tree.map(lambda x: jax.P(*type_spec(x)), arrays)


def compiled(fn: Callable[..., Any], specs: Callable[[Cache], Any] = _split_as) -> Any:
    """Compile an edit. On an explicit mesh XLA shards it, and its result is split by `specs`."""

    def on_mesh(cache: Cache, *arrays: Any, **static: int) -> Any:
        edit = functools.partial(fn, **static)
        if not any(any(type_spec(x)) for x in jax.tree.leaves((cache, arrays))):
            return edit(cache, *arrays)
        with on_mesh_of((cache, arrays)):
            return jax.sharding.auto_axes(edit, out_sharding=specs(cache))(cache, *arrays)

    on_mesh.__name__ = fn.__name__
    return jax.jit(on_mesh, static_argnames="capacity")


def slots_in_use(positions: Array) -> Array:
    """[*batch], after `select`: the slot after the last one that any head uses."""
    after = jnp.arange(1, positions.shape[-1] + 1, dtype=jnp.int32)[(None,) * (positions.ndim - 1)]
    return jnp.where(positions >= 0, after, 0).max((-2, -1))


def read_rows(cache: Cache, slots: Array, layer: Array | None = None) -> dict[str, Array]:
    """The `_contents` of each example's `slots`, [*batch, n], as [*batch, kv_heads, n, ...]."""
    if cache._is_paged:
        return jax.tree.map(lambda x: _pages.read(cache, x, slots, layer), cache._contents)
    return jax.tree.map(lambda x: read(of_layer(x, layer), slots[..., None, :]), cache._contents)


def write_rows(
    cache: Cache, rows: dict[str, Array], slots: Array, layer: Array | None = None
) -> Cache:
    """The reverse of `read_rows`. A slot equal to the capacity drops its row."""
    if cache._is_paged:
        return _pages.write(cache, rows, slots, of_layer(cache.page_table, layer), layer)
    contents = {name: write(getattr(cache, name), x, slots, layer) for name, x in rows.items()}
    return cache.replace(**contents)


def with_lengths(cache: Cache, lengths: Array) -> Cache:
    """Lower the lengths, and free the pages or slots of the tokens beyond them."""
    if cache._is_paged:
        starts = count_from(jnp.zeros_like(lengths), cache.page_table.shape[-1]) * cache.k.shape[-2]
        cache = cache.replace(
            page_table=jnp.where(starts < lengths[..., None], cache.page_table, -1)
        )
    elif cache._has_positions:
        held = cache.positions < lengths[..., None, None]
        cache = cache.replace(positions=jnp.where(held, cache.positions, -1))
    return cache.replace(lengths=lengths)


def shorten(cache: Cache, lengths: Array) -> Cache:
    return with_lengths(cache, lengths) if cache.window is None else _shorten_ring(cache, lengths)


@compiled
def _shorten_ring(cache: Cache, lengths: Array) -> Cache:
    """A forgotten token's slot would pass for an older token's, so it is marked as lost."""
    ring = Ring(cache.capacity, cache.keep)
    cache = _mark_lost(cache, ring.positions(cache.lengths) >= lengths[..., None])
    in_window = ring.positions(lengths) >= jnp.maximum(lengths[..., None] - cache.window, ring.keep)
    too_far = (in_window & _is_lost(cache._contents)).any(-1)
    return with_lengths(cache.replace(overflowed=cache.overflowed | too_far), lengths)


# A rolling cache marks a slot that holds no usable key in the key itself: its scale, or else its
# first feature, is the lowest finite number. Caches saved by earlier releases have NaN there.
def _mark_lost(cache: Cache, lost: Array) -> Cache:
    marks = _marks(cache._contents)
    marks = jnp.where(lost[..., None, :], jnp.finfo(marks.dtype).min, marks)
    if cache._is_int8:
        return cache.replace(k_scale=marks)
    return cache.replace(k=jnp.asarray(cache.k).at[..., 0].set(marks))


def _is_lost(contents: dict[str, Array]) -> Array:
    marks = _marks(contents)
    return ~(marks > jnp.finfo(marks.dtype).min).all(-2)


def _marks(contents: dict[str, Array]) -> Array:
    return contents["k_scale"] if "k_scale" in contents else contents["k"][..., 0]


@functools.partial(compiled, specs=lambda cache: _split_as((cache, cache.lengths)))
def close_up(cache: Cache, count: Array, path: Array) -> tuple[Cache, Array]:
    """Move the tokens of `path` to the front of the last `count`. Also gives the new lengths."""
    base, size = cache.lengths - count, path.shape[-1]
    failed = cache.overflowed | ~lists_are_valid(path, count[..., None])
    kept = (path >= 0).sum(-1, dtype=jnp.int32)
    sources, targets = base[..., None] + jnp.maximum(path, 0), count_from(base, size)
    moves = sources > targets
    ring = Ring(cache.capacity, cache.keep)

    if cache._is_paged:
        rows = read_rows(cache, sources)
        first = base + kept - moves.sum(-1, dtype=jnp.int32)
        end = jnp.where(failed, cache.lengths, base + kept)
        # The pages of the forgotten tokens are freed first, as they may be needed for the copies.
        shorter, stored = with_lengths(cache, end), _pages.pages_reached(size, cache.k.shape[-2])
        cache, found = _pages.reserve(shorter, jnp.where(failed, end, first), end, size, stored)
        failed |= ~found
        slots = jnp.where(moves & ~failed[..., None], targets, cache.capacity)
        return write_rows(cache, rows, slots).replace(overflowed=failed), end

    # Without a window, a token's slot is its position, less the slots that `select` has freed.
    freed = jnp.zeros_like(base)
    if cache._has_positions and cache.window is None:
        freed = cache.lengths - slots_in_use(cache.positions)
        at_end = count_from(freed, cache.capacity) >= base[..., None]
        intact = (at_end[..., None, :] & (cache.positions >= base[..., None, None])).sum(
            -1, dtype=jnp.int32
        )
        failed |= moves.any(-1) & (intact != count[..., None]).any(-1)
    rows = read_rows(cache, ring.slots(sources - freed[..., None]))
    if cache.window is not None:
        failed |= (moves & (_is_lost(rows) | ~ring.holds(sources, cache.lengths))).any(-1)
        moves &= ring.holds(targets, cache.lengths)
    if cache._has_positions:
        rows["positions"] = jnp.where(rows["positions"] >= 0, targets[..., None, :], -1)
    slots = ring.slots(targets - freed[..., None])
    slots = jnp.where(moves & ~failed[..., None], slots, cache.capacity)
    lengths = jnp.where(failed, cache.lengths, base + kept)
    return write_rows(cache, rows, slots).replace(overflowed=failed), lengths


@functools.partial(compiled, specs=lambda cache: jax.P(*type_spec(cache.k)[:-1]))
def positions_of_slots(cache: Cache) -> Array:
    positions = Ring(cache.capacity, cache.keep).positions(cache.lengths)[..., None, :]
    if cache.window is not None:
        positions = jnp.where(_is_lost(cache._contents)[..., None, :], -1, positions)
    return jnp.broadcast_to(positions, cache.k.shape[:-1])


@compiled
def select(cache: Cache, slots: Array) -> Cache:
    in_use = slots_in_use(cache.positions) if cache.window is None else cache.lengths
    in_use = jnp.minimum(in_use, cache.capacity)[..., None, None]
    failed = cache.overflowed | ~lists_are_valid(slots, in_use).all(-1)
    slots = _cut_or_pad(slots, slots.ndim - 1, cache.capacity, -1)
    slots = jnp.broadcast_to(slots, cache.positions.shape)
    everything = lax.broadcasted_iota(jnp.int32, slots.shape, slots.ndim - 1)
    slots = jnp.where(failed[..., None, None], everything, slots)
    if cache.window is not None:  # a position decides its slot, so the tokens stay where they are
        chosen = jnp.put_along_axis(
            jnp.zeros(slots.shape, bool),
            jnp.where(slots < 0, cache.capacity, slots),
            True,
            -1,
            inplace=False,
            mode="drop",
        )
        return cache.replace(positions=jnp.where(chosen, cache.positions, -1), overflowed=failed)
    contents = jax.tree.map(lambda x: read(x, slots), cache._contents)
    contents["positions"] = jnp.where(slots >= 0, contents["positions"], -1)
    return cache.replace(**contents, overflowed=failed)


@compiled
def reorder(cache: Cache, indices: Array) -> Cache:
    missing = (indices < 0) | (indices >= cache.lengths.shape[0])
    cache = jax.tree.map(lambda x: jnp.take(x, indices, axis=0, mode="clip"), cache)
    return cache.replace(overflowed=cache.overflowed | missing)


@compiled
def insert(cache: Cache, index: Array, other: Cache) -> Cache:
    inside = jnp.clip(index, 0, cache.lengths.shape[0] - other.lengths.shape[0])
    other = other.replace(overflowed=other.overflowed | (index != inside))
    return jax.tree.map(lambda x, y: lax.dynamic_update_slice_in_dim(x, y, inside, 0), cache, other)


@functools.partial(compiled, specs=lambda cache: (_split_as(cache), jax.P()))
def insert_into_pages(cache: Cache, index: Array, other: Cache) -> tuple[Cache, Array]:
    """`other` has no pages. Also says which examples found theirs."""
    count, zeros = len(other.lengths), jnp.zeros_like(cache.lengths)
    inside = jnp.clip(index, 0, len(cache.lengths) - count)

    def placed(x: Array, new: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, new, inside, 0)

    cache = with_lengths(cache, placed(cache.lengths, jnp.zeros_like(other.lengths)))
    cache, found = _pages.reserve(cache, zeros, placed(zeros, other.lengths), other.capacity, 0)
    table, found = (lax.dynamic_slice_in_dim(x, inside, count) for x in (cache.page_table, found))
    slots = count_from(jnp.zeros_like(other.lengths), other.capacity)
    cache = _pages.write(cache, other._contents, slots, table)
    cache = cache.replace(
        **jax.tree.map(placed, cache._statistics, other._statistics),
        lengths=placed(cache.lengths, jnp.where(found, other.lengths, 0)),
        overflowed=placed(cache.overflowed, other.overflowed | ~found | (index != inside)),
    )
    return cache, found


def _examples_then_heads(cache: Cache) -> Any:
    spec = jax.P(*type_spec(cache.lengths), type_spec(cache.k)[cache._head_axis])
    return dict.fromkeys(cache._contents, spec)


@functools.partial(compiled, specs=_examples_then_heads)
def gather_pages(cache: Cache) -> dict[str, Array]:
    """A paged cache's `_contents` as a plain one holds them, with zeros in the empty slots."""
    slots = count_from(jnp.zeros_like(cache.lengths), cache.capacity)
    in_use = (slots < cache.lengths[..., None])[..., None, :]

    def one(rows: Array) -> Array:
        return jnp.where(jnp.expand_dims(in_use, range(in_use.ndim, rows.ndim)), rows, 0)

    return jax.tree.map(one, read_rows(cache, slots))


def resize_page_table(cache: Cache, *, capacity: int) -> Cache:
    columns = -(-capacity // cache.k.shape[-2])
    return cache.replace(
        page_table=_cut_or_pad(cache.page_table, cache.lengths.ndim, columns, -1),
        lengths=jnp.minimum(cache.lengths, capacity),
        overflowed=cache.overflowed | (cache.lengths > capacity),
        max_tokens=capacity,
    )


@compiled
def resize(cache: Cache, *, capacity: int) -> Cache:
    if cache.window is None:
        axis, contents = cache.lengths.ndim + 1, cache._contents
        resized = cache.replace(
            **{
                name: _cut_or_pad(x, axis, capacity, -1 if name == "positions" else 0)
                for name, x in contents.items()
            }
        )
        if cache._has_positions:
            return resized.replace(
                overflowed=cache.overflowed | (slots_in_use(cache.positions) > capacity)
            )
        return resized.replace(
            lengths=jnp.minimum(cache.lengths, capacity),
            overflowed=cache.overflowed | (cache.lengths > capacity),
        )
    old = Ring(cache.capacity, cache.keep)
    positions = Ring(capacity, cache.keep).positions(cache.lengths)
    slots, lost = old.slots(positions)[..., None, :], ~old.holds(positions, cache.lengths)
    contents = jax.tree.map(lambda x: read(x, slots), cache._contents)
    if cache._has_positions:
        empty = (lost | (positions < 0))[..., None, :]
        contents["positions"] = jnp.where(empty, -1, contents["positions"])
    return _mark_lost(cache.replace(**contents), lost)


def _cut_or_pad(x: Array, axis: int, size: int, fill: int) -> Array:
    ends = [(0, size - x.shape[axis] if each == axis else 0, 0) for each in range(x.ndim)]
    return lax.pad(x, jnp.array(fill, x.dtype), ends)
