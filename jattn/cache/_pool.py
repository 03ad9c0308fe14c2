"""Which pages of a pool are free, and who gets them. A table is [*pools, examples, columns].

The page table is the only record. A page is free if no example lists it and shared if several do,
so there is no count that could go wrong.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.varying import match_varying_axes
from jattn._engine.sharding.shards import replicate


def _for_each_pool(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Takes the number of pages, a table, and more arrays with the table's leading axes."""

    @functools.wraps(fn)
    def mapped(pages: int, table: Array, *others: Array) -> Any:
        if table.ndim == 1:  # a cache with no batch
            found = mapped(pages, *jax.tree.map(lambda x: x[None], (table, *others)))
            return jax.tree.map(lambda x: x[0] if x.ndim else x, found)
        if table.ndim > 2:
            return jax.vmap(functools.partial(mapped, pages))(table, *others)
        return fn(pages, *match_varying_axes((replicate(table), *others)))

    return mapped


@functools.partial(jax.jit, static_argnums=0)
@_for_each_pool
def count_free(pages: int, table: Array) -> Array:
    return (_holders(pages, table) == 0).sum(dtype=jnp.int32)


@_for_each_pool
def shares_a_page(pages: int, table: Array) -> Array:
    return ((table >= 0) & (_holders(pages, table)[table] > 1)).any(-1)


@_for_each_pool
def claim(pages: int, table: Array, written: Array) -> tuple[Array, Array]:
    """Give each example pages of its own for the columns that it writes, or else none of them.

    Returns the new table, and which examples found their pages.
    """
    holders = _holders(pages, table)
    needed = written & ((table < 0) | (holders[table] > 1))
    unchanged = table, jnp.ones_like(table[:, 0], bool)
    return lax.cond(needed.any(), lambda: _share_out(table, needed, holders), lambda: unchanged)


def _share_out(table: Array, needed: Array, holders: Array) -> tuple[Array, Array]:
    pages, free = len(holders), (holders == 0).sum(dtype=jnp.int32)
    old, examples = jnp.where(needed, table, -1), lax.broadcasted_iota(jnp.int32, table.shape, 0)

    # If all of a page's holders write it, the last may keep it, provided that the others get away.
    last_writer = jnp.zeros(pages + 1, jnp.int32).at[old].max(examples)
    keeps = (old >= 0) & (_holders(pages, old)[old] == holders[old])
    fewer = needed & ~(keeps & (last_writer[old] == examples))
    needed = jnp.where(fewer.sum(dtype=jnp.int32) <= free, fewer, needed)

    # Those who need least come first, so that nobody fails while enough pages are left.
    counts = needed.sum(1, dtype=jnp.int32)
    order = jnp.argsort(counts, stable=True)
    taken_so_far = jnp.zeros_like(counts).at[order].set(jnp.cumsum(counts[order]))
    found = taken_so_far <= free
    rank = (taken_so_far - counts)[:, None] + jnp.cumsum(needed, 1, dtype=jnp.int32)
    return jnp.where(needed & found[:, None], _nth_free(holders, rank), table), found


@_for_each_pool
def admit(pages: int, table: Array, wanted: Array, origins: Array) -> tuple[Array, Array]:
    """Rows of the table for new examples, and which ones found all of their `wanted` columns.

    `origins`, [examples, columns, n], says where each column's tokens were stored before, or -1.
    Columns of the same origins get the same page.
    """
    examples = lax.broadcasted_iota(jnp.int32, wanted.shape, 0)
    last = origins.max(-1)
    order = jnp.argsort(last, 0, stable=True).astype(jnp.int32)
    search = jax.vmap(jnp.searchsorted, 1, 1)
    owner = jnp.take_along_axis(order, search(jnp.take_along_axis(last, order, 0), last), 0)
    is_same = (jnp.take_along_axis(origins, owner[..., None], 0) == origins).all(-1) & (last >= 0)
    owner = jnp.where(is_same, owner, examples)

    rank = jnp.cumsum(wanted & (owner == examples), dtype=jnp.int32).reshape(wanted.shape)
    own = jnp.take_along_axis(_nth_free(_holders(pages, table), rank), owner, 0)
    found = (~wanted | (own < pages)).all(-1)
    return jnp.where(wanted & found[:, None], own, -1), found


def _holders(pages: int, table: Array) -> Array:
    """How often each page is listed."""
    return jnp.zeros(pages, jnp.int32).at[table].add(1, mode="drop", wrap_negative_indices=False)


def _nth_free(holders: Array, n: Array) -> Array:
    """Counting from 1. The number of pages, if fewer are free."""
    pages, is_free = len(holders), holders == 0
    ranks = jnp.where(is_free, jnp.cumsum(is_free, dtype=jnp.int32), 0)
    in_order = jnp.full(pages + 2, pages, jnp.int32).at[ranks].set(jnp.arange(pages, dtype="i4"))
    return in_order.at[n].get(mode="clip")
