"""The mask that lists, for each block of queries, the blocks of keys that it reads."""

import functools
from collections.abc import Iterator
from typing import ClassVar

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jattn._core.checks import concrete
from jattn._core.grid import Grid, Positions, batch_axes, map_axes
from jattn.masks._kinds import Dense, Mask

_INDICES_AT_ONCE = 2**18


class Selected(Mask):
    public_name: ClassVar[str] = "selected"
    uses_position: ClassVar[bool] = False
    has_entry_per_key: ClassVar[bool] = True
    indices: Array  # [..., heads, blocks of queries, n]
    q_block: int = struct.field(pytree_node=False)
    k_block: int = struct.field(pytree_node=False)
    # On the grid: each query's row of `indices`, and each key's block.
    rows: Array | None = None
    blocks: Array | None = None
    sizes: tuple[int, int] = struct.field(pytree_node=False, default=(0, 0))  # q_len, k_len

    def on_grid(self, grid: Grid) -> Mask:
        *batch, heads, rows, n = self.indices.shape
        if len(batch) < len(grid.batch) and max(self.indices.shape[:-2]) > 1:
            raise ValueError(
                f"selected's indices have shape {self.indices.shape} and the scores "
                f"{grid.scores_shape}, so their first axis could mean batch or heads. Write "
                "indices[:, None] for one list per example, or indices[None] for one per head."
            )
        wanted = -(-grid.q_len // self.q_block)
        if heads not in (1, grid.kv_heads // grid.copies, grid.heads) or rows != wanted:
            raise ValueError(
                f"selected's indices have shape {self.indices.shape}. With {grid.q_len} queries "
                f"and q_block={self.q_block} they need [..., heads, {wanted}, n], where heads is "
                f"{grid.heads}, {grid.kv_heads} (one for each key/value head) or 1."
            )
        leading = batch_axes("selected's indices", tuple(batch), grid.batch)
        indices = grid.group_heads(self.indices.reshape(*leading, heads, rows, n), len(leading))
        queries, keys = (jnp.arange(n, dtype=jnp.int32) for n in (grid.q_len, grid.k_len))
        return self.replace(
            indices=indices[..., None, None, :, :],
            rows=grid.per_query("rows", queries // self.q_block),
            blocks=grid.per_key("blocks", keys // self.k_block),
            sizes=(grid.q_len, grid.k_len),
        )

    def of_rows(self, rows: Array) -> Array:
        """[..., len(rows), 1, n]: the indices that serve the queries with these rows."""
        # A kernel traces this for one score, with no grid axes at all.
        take = functools.partial(jnp.take, axis=0, mode="clip")
        return map_axes(take, rows.ndim)(self.indices, rows)

    def allows(self, positions: Positions) -> Array:
        assert self.rows is not None and self.blocks is not None
        return (self.of_rows(self.rows) == self.blocks[..., None]).any(-1)

    def as_array(self) -> Dense:
        """The same mask with a flag for every pair of the grid, or of a device's share of it."""
        assert self.rows is not None and self.blocks is not None
        q_len, k_len = self.sizes

        def mark(blocks: Array) -> Array:
            none = jnp.zeros(-(-k_len // self.k_block), bool)
            return none.at[blocks].set(True, mode="drop", wrap_negative_indices=False)

        lists = self.indices[..., 0, 0, :, :]
        # A few rows at a time, as XLA writes out a place for each index before it scatters.
        rows = max(1, _INDICES_AT_ONCE // lists.shape[-1])
        flags = map_axes(functools.partial(lax.map, mark, batch_size=rows), lists.ndim - 2)(lists)
        if (self.rows.shape[-2], self.blocks.shape[-1]) != self.sizes:
            own = self.replace(indices=flags[..., None, None, :, :]).of_rows(self.rows)
            return Dense(jnp.take_along_axis(own[..., 0, :], self.blocks, -1, mode="clip"))
        flags = flags.repeat(min(self.q_block, q_len), -2).repeat(min(self.k_block, k_len), -1)
        return Dense(flags[..., :q_len, :k_len])

    def check_known(self, k_len: int) -> None:
        known, count = concrete(self.indices), -(-k_len // self.k_block)
        if known is not None and known.size and not -1 <= known.min() <= known.max() < count:
            raise ValueError(
                f"selected's indices must be -1 or name one of the {count} blocks of "
                f"k_block={self.k_block} among {k_len} keys, got {known.min()} to {known.max()}."
            )

    def in_range(self, k_len: int) -> Iterator[Array]:
        # By the extremes, as XLA would write out a flag for each index.
        least, most = (fn(self.indices, (-3, -2, -1), initial=-1) for fn in (jnp.min, jnp.max))
        yield (least >= -1) & (most < -(-k_len // self.k_block))
