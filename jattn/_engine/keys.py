"""Keys and values as they are stored: one value, from a cache to a kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jattn._core.grid import map_axes


class Keys(struct.PyTreeNode):
    """What the queries read. `Keys(k, v)` is the plain case.

    In a `Call`, these arrays lie on the grid, and the positions have moved to `call.positions`.

    Attributes:
        k, v: [..., kv_heads, k_len, d].
        k_scale, v_scale: [..., kv_heads, k_len]. With them, k and v may have any narrow type, and
            stand for `k * k_scale` and `v * v_scale`.
        page_table: [..., pages of an example]. The four arrays above are then a pool,
            [kv_heads, pages, page_size, ...], and key i is entry `i % page_size` of page
            `page_table[i // page_size]`.
        positions: [..., k_len] or [..., kv_heads, k_len], if key i does not stand at position i.
            -1 is an empty slot, which no query reads and which may hold NaN.
        stacked: `jax.vmap` runs the call on each layer of a stack, and only one layer reads keys.
    """

    k: Array
    v: Array
    k_scale: Array | None = struct.field(default=None, metadata={"public_name": "int8 cache"})
    v_scale: Array | None = None
    page_table: Array | None = struct.field(default=None, metadata={"public_name": "paged cache"})
    positions: Array | None = None
    stacked: bool = struct.field(pytree_node=False, default=False)

    @property
    def is_quantized(self) -> bool:
        return self.k_scale is not None

    @property
    def is_paged(self) -> bool:
        return self.page_table is not None

    @property
    def stored(self) -> dict[str, Array]:
        """The arrays with an entry for each key, which are the pool if there are pages."""
        arrays = {"k": self.k, "v": self.v, "k_scale": self.k_scale, "v_scale": self.v_scale}
        return {name: x for name, x in arrays.items() if x is not None}

    def map_stored(self, fn: Callable[[Array], Any]) -> "Keys":
        return self.replace(**{name: fn(x) for name, x in self.stored.items()})

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Those of k and v as each example sees them, before they lie on the grid."""
        leading = [x.shape[:-1] for x in (self.k, self.v)]
        if (table := self.page_table) is not None:
            leading = [(*table.shape[:-1], x[0], table.shape[-1] * x[2]) for x in leading]
        pairs = zip(leading, (self.k, self.v), strict=True)
        return [jax.ShapeDtypeStruct((*axes, *x.shape[-1:]), x.dtype) for axes, x in pairs]

    def without_pages(self) -> "Keys":
        """On the grid: with each example's keys gathered into a copy."""
        if (table := self.page_table) is None:
            return self
        gather = map_axes(lambda x, pages: lax.collapse(x[0][pages[0]], 0, 2), table.ndim - 2)
        return self.map_stored(lambda pool: gather(pool, table)).replace(page_table=None)

    def zeroed_unless(self, kept: Array) -> "Keys":
        """On the grid: with zeros in the other keys. Integers cannot be NaN, so they stay."""

        def zero(x: Array) -> Array:
            flags = lax.expand_dims(kept, range(kept.ndim, x.ndim))
            return jnp.where(flags, x, 0) if jnp.issubdtype(x.dtype, jnp.floating) else x

        return self.map_stored(zero)
