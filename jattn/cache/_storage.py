"""Where a slot lies in memory: in its example's own stretch of an array, or in a pool of pages.

Slots are [*batch, n]. In a packed step they are [n], and `examples`, [n], says whose each is.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.varying import match_varying_axes
from jattn._engine.keys import Keys
from jattn.cache import _pool, _rows
from jattn.cache._rows import count_from, cut_or_pad
from jattn.cache._state import State, sizes, split_as, stored, with_auto_axes

Rows = dict[str, Array]  # for some of the stored arrays: [*batch, kv_heads, n, ...]
Spans = Sequence[tuple[Array, Array]]  # for each example, runs of slots from a first to an end


def storage_of(cache: State) -> "Contiguous | Paged":
    return Contiguous(cache) if cache.page_table is None else Paged(cache)


class Contiguous:
    """The stored arrays are [*batch, kv_heads, capacity, ...]."""

    def __init__(self, cache: State) -> None:
        self.cache, self.layer = cache, [] if cache.layer is None else [cache.layer]

    @property
    def key_count(self) -> int:
        """How many keys attention sees."""
        return self.cache.capacity

    def read(self, slots: Array, examples: Array | None = None) -> Rows:
        """Here the slots have an axis for the heads, which may have size 1."""
        outer = self.layer + ([] if examples is None else [examples[None]])
        return jax.tree.map(lambda x: _rows.read(x, outer, [slots]), stored(self.cache))

    def write(self, rows: Rows, slots: Array, examples: Array | None = None) -> State:
        """A slot equal to the capacity drops its row. The others must have been reserved."""
        cache, outer = self.cache, self.layer + ([] if examples is None else [examples])
        return cache.replace(
            **{
                name: _rows.write(getattr(cache, name), x, outer, [slots])
                for name, x in rows.items()
            }
        )

    def keys(self, examples: Array | None = None) -> Keys:
        """What attention reads in place: for the whole batch, or for a list of its examples."""
        arrays, entry = stored(self.cache), self.cache.layer
        if examples is not None:
            arrays = jax.tree.map(
                lambda x: lax.collapse(x, 0, len(self.layer) + 1)[:, None], arrays
            )
            entry = examples if entry is None else entry * len(self.cache.lengths) + examples
        return as_keys(arrays).replace(entry=entry)

    def can_reserve(self, spans: Spans) -> Array:
        return jnp.ones_like(self.cache.overflowed)

    def reserve(self, spans: Spans) -> State:
        """Make these slots the example's own to write. If it cannot have them, it overflows."""
        return self.cache

    def release(self, in_use: Array) -> State:
        """Give up the memory of the other slots. The flags are [*batch, capacity]."""
        return self.cache

    def release_from(self, slot: Array) -> State:
        """The same, for each example's slots from this one on."""
        return self.cache

    def is_shared(self) -> Array:
        return jnp.zeros_like(self.cache.overflowed)

    def origins(self, slots: Array) -> Array:
        """A number for each slot that is equal where examples share memory, or else -1."""
        return jnp.full_like(slots, -1)

    def place(self, index: Array, rows: Rows, in_use: Array, origins: Array) -> tuple[State, Array]:
        """Give the examples from `index` on these first slots. Also says which ones found room."""
        cache, axis = self.cache, self.cache.lengths.ndim - 1

        def put(x: Array, new: Array) -> Array:
            new = cut_or_pad(new, cache.capacity, 0, axis + 2)
            return lax.dynamic_update_slice_in_dim(x, new, index, axis)

        return cache.replace(**jax.tree.map(put, stored(cache), rows)), jnp.ones_like(
            in_use[..., 0]
        )


class Paged:
    """The stored arrays are pools, [*batch[:-1], kv_heads, pages, page_size, ...].

    The methods are those of `Contiguous`.
    """

    def __init__(self, cache: State) -> None:
        self.cache, self.layer = cache, [] if cache.layer is None else [cache.layer]
        self.table, (self.pages, self.page_size) = cache.page_table, cache.k.shape[-3:-1]

    @property
    def key_count(self) -> int:
        return self.table.shape[-1] * self.page_size

    def read(self, slots: Array, examples: Array | None = None) -> Rows:
        places, count = self._locate(slots, examples), slots.shape[-1]
        if slots.ndim == 2:
            return jax.tree.map(lambda x: _rows.read(x, self.layer, places), stored(self.cache))
        places = [_as_one_list(x, slots.ndim - 3) for x in places]

        def one(pool: Array) -> Array:
            rows, axis = _rows.read(pool, self.layer, places), slots.ndim - 2
            shape = (*rows.shape[:axis], slots.shape[-3], count, *rows.shape[axis + 1 :])
            return rows.reshape(shape).swapaxes(axis - 1, axis)

        return jax.tree.map(one, stored(self.cache))

    def write(self, rows: Rows, slots: Array, examples: Array | None = None) -> State:
        def pools(cache: State, rows: Rows, slots: Array, examples: Array | None) -> Rows:
            own = Paged(cache)
            places = own._locate(slots[..., None, :], examples)
            if slots.ndim > 1:
                places, rows = jax.tree.map(
                    lambda x: _as_one_list(x, slots.ndim - 2), (places, rows)
                )
            places = [x[..., 0, :] for x in places]
            return {
                n: _rows.write(getattr(cache, n), x, own.layer, places) for n, x in rows.items()
            }

        specs = split_as({name: getattr(self.cache, name) for name in rows})
        return self.cache.replace(**with_auto_axes(pools, specs, self.cache, rows, slots, examples))

    def keys(self, examples: Array | None = None) -> Keys:
        keys, layer = as_keys(stored(self.cache)), self.cache.layer
        if examples is None:
            return keys.replace(page_table=self.table, entry=layer)
        keys = keys.map_stored(lambda x: x if self.layer else x[None])
        entry = entry_for_each(examples, 0 if layer is None else layer)
        return keys.replace(page_table=jnp.asarray(self.table)[examples], entry=entry)

    def can_reserve(self, spans: Spans) -> Array:
        return self._claim(spans)[1]

    def reserve(self, spans: Spans) -> State:
        table, found = self._claim(spans)
        moved = (self.table >= 0) & (table != self.table)
        pages = (jnp.atleast_2d(jnp.where(moved, x, self.pages)) for x in (self.table, table))
        pools = _copy_pages(stored(self.cache), self.layer, *pages)
        overflowed = self.cache.overflowed | ~found
        return self.cache.replace(**pools, page_table=table, overflowed=overflowed)

    def release(self, in_use: Array) -> State:
        held = self._by_column(in_use, False).any(-1)
        return self.cache.replace(page_table=jnp.where(held, self.table, -1))

    def release_from(self, slot: Array) -> State:
        held = self._first_slots() < slot[..., None]
        return self.cache.replace(page_table=jnp.where(held, self.table, -1))

    def is_shared(self) -> Array:
        return _pool.shares_a_page(self.pages, self.table)

    def origins(self, slots: Array) -> Array:
        pages, offsets = self._locate(slots, None)
        return jnp.where(pages < self.pages, pages * self.page_size + offsets, -1)

    def place(self, index: Array, rows: Rows, in_use: Array, origins: Array) -> tuple[State, Array]:
        def put(own: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(self.table, own, index, own.ndim - 2)

        wanted = self._by_column(in_use, False).any(-1)
        origins = lax.collapse(self._by_column(origins, -1).swapaxes(-3, -2), wanted.ndim)
        others = put(jnp.full(wanted.shape, -1, jnp.int32))
        own, found = _pool.admit(self.pages, others, wanted, origins)
        slots = count_from(jnp.zeros_like(found, jnp.int32), in_use.shape[-1])
        cache = Paged(self.cache.replace(page_table=own)).write(rows, slots)
        return cache.replace(page_table=put(own)), found

    def _locate(self, slots: Array, examples: Array | None) -> list[Array]:
        """The page and the offset of slots, [..., heads or 1, n]. No page is the pool's size."""
        columns, offsets = jnp.divmod(slots, self.page_size)
        outer = [] if examples is None else [examples[None]]
        table = self.table[..., None, :]
        table = jnp.broadcast_to(table, (*table.shape[:-2], slots.shape[-2], table.shape[-1]))
        pages = _rows.read(table, outer, [columns])
        return [jnp.where((pages >= 0) & (slots < self.cache.capacity), pages, self.pages), offsets]

    def _claim(self, spans: Spans) -> tuple[Array, Array]:
        starts, written = self._first_slots(), jnp.zeros_like(self.table, bool)
        for first, end in spans:
            first, end = first[..., None], end[..., None]
            written |= jnp.maximum(first, starts) < jnp.minimum(end, starts + self.page_size)
        return _pool.claim(self.pages, self.table, written)

    def _first_slots(self) -> Array:
        return count_from(jnp.zeros_like(self.cache.lengths), self.table.shape[-1]) * self.page_size

    def _by_column(self, x: Array, fill: int) -> Array:
        """From [..., slots] to [..., columns, page_size]."""
        x = cut_or_pad(x, self.key_count, fill)
        return x.reshape(*x.shape[:-1], self.table.shape[-1], self.page_size)


def as_keys(rows: Rows) -> Keys:
    """Without values of their own, the keys are the values too."""
    if "v" not in rows or rows["v"].shape[-1] == 0:
        return Keys(rows["k"], rows["k"], rows.get("k_scale"), rows.get("k_scale"))
    return Keys(rows["k"], rows["v"], rows.get("k_scale"), rows.get("v_scale"))


def entry_for_each(examples: Array, entry: Array | int) -> Array:
    """The same entry for each. An accelerator then takes them in turn, and skips the idle ones."""
    return jnp.zeros_like(examples) + entry


def with_pool_guard(cache: Any) -> Any:
    """With what `check_pool` needs.

    A pool has no axis for the examples, so `jax.tree.map(lambda x: x[order], cache)` indexes its
    heads instead. `pool_heads` shows that, unless their number stays the same. Then there are as
    many heads as examples, so a cache that rightly has as many of both gets one more leaf,
    `pool_guard`, whose size of 1 such a map would change.
    """
    if cache.page_table is None or _has_some_heads():
        return cache
    cache = cache.replace(pool_heads=sizes(cache)[0])
    guard = jnp.zeros((*cache.lengths.shape[:-1], 1), bool) if _needs_guard(cache) else None
    return cache.replace(pool_guard=guard)


def check_pool(cache: State) -> None:
    if cache.pool_heads is None or _has_some_heads():
        return
    is_guarded = getattr(cache.pool_guard, "shape", ())[-1:] == (1,)
    is_whole = cache.k.ndim >= 4 and sizes(cache)[0] == cache.pool_heads
    if not is_whole or (_needs_guard(cache) and not is_guarded):
        raise ValueError(
            "This paged cache seems to have been indexed with jax.tree.map or jax.vmap, which "
            "mixes up its pool's heads. To gather examples, use cache.reorder(indices)."
        )


def _has_some_heads() -> bool:
    """Inside `shard_map`, a device may hold only a part of the pool."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _needs_guard(cache: State) -> bool:
    return cache.pool_heads != 1 and cache.lengths.shape[-1:] == (cache.pool_heads,)


def _as_one_list(x: Array, axis: int) -> Array:
    """A pool takes its examples' rows together: [examples, heads, n] as [heads, examples * n]."""
    return lax.collapse(x.swapaxes(axis, axis + 1), axis + 1, axis + 3)


def _copy_at_once(pools: Rows, layer: list[Array], sources: Array, targets: Array) -> Rows:
    """Both are [*pools, examples, n]. A page past the pool's end stands for no copy."""
    sources, targets = (lax.collapse(x, x.ndim - 2) for x in (sources, targets))

    def one(pool: Array) -> Array:
        return _rows.write(pool, _rows.read(pool, layer, [sources[..., None, :]]), layer, [targets])

    return jax.tree.map(one, pools)


@jax.custom_jvp
def _copy_pages(pools: Rows, layer: list[Array], sources: Array, targets: Array) -> Rows:
    """One page of each example at a time. Most steps copy none, and pay for none."""
    none = pools["k"].shape[-3]

    def copy_first(carry: tuple[Rows, Array]) -> tuple[Rows, Array]:
        pools, targets = carry
        column = lax.argmax(targets < none, targets.ndim - 1, jnp.int32)[..., None]
        pages = (jnp.take_along_axis(x, column, -1) for x in (sources, targets))
        done = lax.broadcasted_iota(jnp.int32, targets.shape, targets.ndim - 1) == column
        return _copy_at_once(pools, layer, *pages), jnp.where(done, none, targets)

    carry = match_varying_axes(pools, targets), targets
    return lax.while_loop(lambda carry: (carry[1] < none).any(), copy_first, carry)[0]


_copy_pages.defjvp(functools.partial(jax.jvp, _copy_at_once))  # JAX cannot transpose the loop
