"""A pool of pages: which are free, who gets them, and where a slot lies.

The page table is the only record. A page is free if no example lists it and shared if several do,
so there is no count that could go wrong.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.varying import match_varying_axes
from jattn._engine.sharding.shards import replicate
from jattn.cache import _slots
from jattn.cache._slots import count_from, of_layer, with_layer

Cache = Any  # a PagedCache, whose module imports this one
Pools = dict[str, Array]


@partial(jax.jit, static_argnums=1)
def count_free(table: Array, pages: int) -> Array:
    pools = jnp.atleast_2d(replicate(table))
    count = _over_pools(lambda table: (_holders(table, pages) == 0).sum(dtype=jnp.int32), pools)
    return count(pools)


def reserve(
    cache: Cache, first: Array, end: Array, span: int, stored: int, layer: Array | None = None
) -> tuple[Cache, Array]:
    """Give each example pages of its own for the slots from `first` to `end`, or none of them.

    `span` bounds `end - first`. Of the pages that it reaches, the first `stored` may hold tokens
    already. Such a page is copied if it is shared. Also says which examples found their pages.
    """
    (pages, page_size), table = cache.k.shape[-3:-1], of_layer(cache.page_table, layer)
    width = min(pages_reached(span, page_size), table.shape[-1])
    pools = jnp.atleast_2d(match_varying_axes(table, (first, end)))
    claim = _over_pools(partial(_claim, pages=pages, page_size=page_size, width=width), pools)
    claimed, old, new, found = claim(pools, jnp.atleast_1d(first), jnp.atleast_1d(end))
    sources, targets = (lax.collapse(x[..., :stored], x.ndim - 2) for x in (old, new))
    targets = jnp.where(sources < 0, pages, targets)
    contents = _copy_if_any(cache._contents, sources, targets, layer) if stored else {}
    table = with_layer(cache.page_table, claimed.reshape(table.shape), layer)
    return cache.replace(**contents, page_table=table), found.reshape(first.shape)


def _copy(pools: Pools, sources: Array, targets: Array, layer: Array | None) -> Pools:
    """Copy whole pages. A target past the pool's end stands for no copy."""

    def one(pool: Array) -> Array:
        pages = _slots.read(of_layer(pool, layer), sources[..., None, :])
        return _slots.write(pool, pages, targets, layer)

    return jax.tree.map(one, pools)


@jax.custom_jvp
def _copy_if_any(pools: Pools, sources: Array, targets: Array, layer: Array | None) -> Pools:
    """Most steps copy no page, and should not pay for reading one."""
    pools = match_varying_axes(pools, targets)
    is_needed = (targets < pools["k"].shape[-3]).any()
    return _slots.update_if(is_needed, lambda pools: _copy(pools, sources, targets, layer), pools)


# JAX cannot transpose the loop in `update_if`.
_copy_if_any.defjvp(partial(jax.jvp, _copy))


def shares_a_page(cache: Cache, layer: Array | None) -> Array:
    def one_pool(table: Array) -> Array:
        return ((table >= 0) & (_holders(table, cache.k.shape[-3])[table] > 1)).any(-1)

    table = of_layer(cache.page_table, layer)
    return _over_pools(one_pool, table)(table)


def pages_reached(slots: int, page_size: int) -> int:
    """The most pages that this many consecutive slots lie in."""
    return (slots + 2 * page_size - 2) // page_size


def read(cache: Cache, pool: Array, slots: Array, layer: Array | None = None) -> Array:
    """[*batch, kv_heads, n, ...]: the rows in each example's `slots`, [*batch, n]."""

    def one_pool(pool: Array, table: Array, slots: Array) -> Array:
        columns, offsets = jnp.divmod(slots, pool.shape[2])
        pages = jnp.take_along_axis(table, columns, -1, mode="clip")
        return jnp.moveaxis(pool.at[:, pages, offsets].get(mode="clip"), 0, slots.ndim - 1)

    pool, table = of_layer((pool, cache.page_table), layer)
    return _over_pools(one_pool, table)(pool, table, slots)


def write(
    cache: Cache, rows: dict[str, Array], slots: Array, table: Array, layer: Array | None = None
) -> Cache:
    """Put rows, [*batch, kv_heads, n, ...], in the pages that `table` gives their `slots`."""
    places = _places(cache, table, slots)

    def one(pool: Array, new: Array) -> Array:
        if slots.ndim > 1:  # the pool takes its examples' rows as one list
            axis = slots.ndim - 1
            new = lax.collapse(new.swapaxes(axis - 1, axis), axis, axis + 2)
        return _slots.write(pool, new, places, layer)

    return cache.replace(**{name: one(getattr(cache, name), new) for name, new in rows.items()})


def _places(cache: Cache, table: Array, slots: Array) -> Array:
    """[pools, examples * n]: each slot's index among all of its pool's, or their number."""
    pages, page_size = cache.k.shape[-3:-1]
    page = jnp.take_along_axis(table, slots // page_size, -1, mode="clip")
    exists = (page >= 0) & (slots < cache.capacity)
    places = jnp.where(exists, page * page_size + slots % page_size, pages * page_size)
    return lax.collapse(places, max(places.ndim - 2, 0))


def _over_pools(fn: Callable[..., Any], tables: Array) -> Callable[..., Any]:
    for _ in tables.shape[:-2]:
        fn = jax.vmap(fn)
    return fn


def _holders(table: Array, pages: int) -> Array:
    """How often each page is listed."""
    return jnp.zeros(pages, jnp.int32).at[table].add(1, mode="drop", wrap_negative_indices=False)


def _claim(
    table: Array, first: Array, end: Array, *, pages: int, page_size: int, width: int
) -> tuple[Array, Array, Array, Array]:
    """The new table, the old and new pages at the `width` columns from `first` on, and success.

    A new page is `pages` where none was taken.
    """
    columns = count_from(first // page_size, width)
    written = (columns * page_size < end[:, None]) & (first < end)[:, None]
    old = jnp.where(written, jnp.take_along_axis(table, columns, 1, mode="clip"), -1)
    holders = _holders(table, pages)
    needed = written & ((old < 0) | (holders[old] > 1))
    examples = jnp.arange(table.shape[0], dtype=jnp.int32)[:, None]

    def take_pages(_: Any) -> tuple[Array, Array, Array]:
        new, found = _share_out(needed, old, holders, examples)
        changed = jnp.where(new < pages, columns, table.shape[1])
        return table.at[examples, changed].set(new, mode="drop"), new, found

    unchanged = table, jnp.full_like(old, pages), jnp.ones_like(first, bool)
    table, new, found = lax.cond(needed.any(), take_pages, lambda same: same, unchanged)
    return table, old, new, found


def _share_out(needed: Array, old: Array, holders: Array, examples: Array) -> tuple[Array, Array]:
    """A free page for each entry of `needed`, and whether each example got all of its own."""
    pages, free_so_far = len(holders), jnp.cumsum(holders == 0, dtype=jnp.int32)

    # If all of a page's holders write it, the last may keep it, provided that the others get away.
    last_writer = jnp.zeros(pages + 1, jnp.int32).at[old].max(examples)
    keeps = (old >= 0) & (_holders(old, pages)[old] == holders[old])
    fewer = needed & ~(keeps & (last_writer[old] == examples))
    needed = jnp.where(fewer.sum(dtype=jnp.int32) <= free_so_far[-1], fewer, needed)

    # Those who need least come first, so that nobody fails while enough pages are left.
    counts = needed.sum(1, dtype=jnp.int32)
    order = jnp.argsort(counts, stable=True)
    taken_so_far = jnp.zeros_like(counts).at[order].set(jnp.cumsum(counts[order]))
    found = taken_so_far <= free_so_far[-1]
    rank = (taken_so_far - counts)[:, None] + jnp.cumsum(needed, 1, dtype=jnp.int32)
    new = jnp.searchsorted(free_so_far, rank).astype(jnp.int32)
    return jnp.where(needed & found[:, None], new, pages), found
