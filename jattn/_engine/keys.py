"""Keys and values as they are stored: one value, from a cache to a kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jattn._core.grid import Grid, map_axes
from jattn._core.nan import split_finite
from jattn._engine.sharding.shards import repeat_shared_kv_heads


class Keys(struct.PyTreeNode):
    """What the queries read. `Keys(k, v)` is the plain case.

    In a `Call`, these arrays lie on the grid, and the positions have moved to `call.positions`.

    Attributes:
        k, v: [..., kv_heads, k_len, d].
        k_scale, v_scale: [..., kv_heads, k_len]. With them, k and v may have any narrow type, and
            stand for `k * k_scale` and `v * v_scale`.
        page_table: [..., pages of an example]. The four arrays above are then a pool,
            [kv_heads, pages, page_size, ...], and key i is row `i % page_size` of page
            `page_table[i // page_size]`. Several pools start with all of the batch's axes but one.
        positions: [..., k_len] or [..., kv_heads, k_len], if key i does not stand at position i.
            -1 is an empty slot, which no query reads and which may hold NaN.
        entry: one index, or one for each example. k, v and their scales then have one more axis
            in front, of which an example reads this entry in place: its layer in a stack of
            caches, or its cache in a packed step. On the grid, it is the first of their own axes.
    """

    k: Array
    v: Array
    k_scale: Array | None = struct.field(default=None, metadata={"public_name": "int8 cache"})
    v_scale: Array | None = None
    page_table: Array | None = struct.field(default=None, metadata={"public_name": "paged cache"})
    positions: Array | None = None
    entry: Array | None = struct.field(
        default=None, metadata={"public_name": "stacked cache or packed step"}
    )

    @property
    def is_quantized(self) -> bool:
        return self.k_scale is not None

    @property
    def is_paged(self) -> bool:
        return self.page_table is not None

    @property
    def is_indirect(self) -> bool:
        """Must an example's keys be looked up? `gathered` then copies them."""
        return self.is_paged or self.entry is not None

    @property
    def entries_differ(self) -> bool:
        return self.entry is not None and self.entry.size > 1

    @property
    def stored(self) -> dict[str, Array]:
        """The arrays with a row for each key, which are the pool if there are pages."""
        arrays = {"k": self.k, "v": self.v, "k_scale": self.k_scale, "v_scale": self.v_scale}
        return {name: x for name, x in arrays.items() if x is not None}

    def map_stored(self, fn: Callable[[Array], Any]) -> "Keys":
        return self.replace(**{name: fn(x) for name, x in self.stored.items()})

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Those of k and v as each example sees them, before they lie on the grid."""
        shapes = [x.shape[self.entry is not None :] for x in (self.k, self.v)]
        if (table := self.page_table) is not None:
            shapes = [(*table.shape[:-1], x[-4], table.shape[-1] * x[-2], x[-1]) for x in shapes]
        return list(map(jax.ShapeDtypeStruct, shapes, (self.k.dtype, self.v.dtype)))

    def on_grid(self, q: Array, grid: Grid) -> "Keys":
        """Devices that share a key/value head each get it, so there may be more than the grid's."""
        table, has_entries, batch = self.page_table, self.entry is not None, len(grid.batch)
        new_axes = [batch + 1, batch + 2]
        if table is not None:  # examples share their pool, whose pages are no axis of the grid
            table = jnp.clip(table, 0, self.k.shape[-3] - 1)[..., None, None, None, None, :]
            new_axes += [*range(self.k.ndim - has_entries - 4, batch), batch + 3]

        def place(x: Array) -> Array:
            x = lax.expand_dims(x, [axis + has_entries for axis in new_axes])
            return repeat_shared_kv_heads(q, jnp.moveaxis(x, 0, batch + 4) if has_entries else x)

        entry = self.entry
        if entry is not None:
            entry = grid.per_example("entry", jnp.clip(entry, 0, len(self.k) - 1))
        return self.map_stored(place).replace(page_table=table, positions=None, entry=entry)

    def gathered(self) -> "Keys":
        """On the grid: with a copy of each example's keys, in place of pages and entries."""
        if (index := self.entry if self.page_table is None else self.page_table) is None:
            return self

        def take(x: Array, entry: Array | None, table: Array | None) -> Array:
            within = () if entry is None else (entry.squeeze(),)
            if table is None:
                return x[:, :, :, :, *within]
            return lax.collapse(x[:, :, :, 0, *within, table.ravel()], 3, 5)

        each = map_axes(take, index.ndim - 4 - self.is_paged)
        copies = self.map_stored(lambda x: each(x, self.entry, self.page_table))
        return copies.replace(entry=None, page_table=None)

    def split_finite(self, rank: int, *names: str) -> tuple["Keys", Array]:
        """On the grid: `split_finite` of the named arrays, or of all, with one flag per key."""
        keys, flags = self, jnp.zeros((1,) * rank, bool)
        for name, x in self.stored.items():
            if name in (names or self.stored) and jnp.issubdtype(x.dtype, jnp.floating):
                x, spoilt = split_finite(x, rank)
                keys, flags = keys.replace(**{name: x}), flags | spoilt
        return keys, flags

    def zeroed_unless(self, kept: Array) -> "Keys":
        """On the grid: with zeros in the other keys. Integers cannot be NaN, so they stay."""

        def zero(x: Array) -> Array:
            flags = lax.expand_dims(kept, range(kept.ndim, x.ndim))
            return jnp.where(flags, x, 0) if jnp.issubdtype(x.dtype, jnp.floating) else x

        return self.map_stored(zero)
