"""The one layout that every array takes on its way to a backend.

The scores form a grid with axes [*batch, kv_heads, group, q_len, k_len]. Every array gets all of
these axes, with size 1 where it does not vary, followed by any axes of its own:

    q        [*batch, kv_heads, group, q_len, 1,     d_k]
    k        [*batch, kv_heads, 1,     1,     k_len, d_k]
    padding  [*batch, 1,        1,     1,     k_len]

An array's shape thus says how to cut a tile from it, how to shard it and how to sum its gradient,
and masks and modifiers are plain broadcasting. `jax.vmap` adds one more batch axis.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.checks import Shape, check_fits


class Positions(NamedTuple):
    """Where the scores stand. Positions are data, so a cache or a device may hold any of them."""

    head: Array
    query: Array
    key: Array

    @property
    def rank(self) -> int:
        return self.key.ndim


@dataclass(frozen=True)
class Grid:
    """The sizes of one call. The methods check a caller's array and lay it on the grid."""

    batch: Shape
    kv_heads: int
    group: int
    q_len: int
    k_len: int
    copies: int = 1  # of each of the caller's key/value heads, when devices share one

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def scores_shape(self) -> Shape:
        return (*self.batch, self.heads, self.q_len, self.k_len)

    def positions(self, q_offset: Array | None, key_positions: Array | None = None) -> Positions:
        query = self.per_query("positions", jnp.arange(self.q_len, dtype=jnp.int32))
        if q_offset is not None:
            query += self.per_example("q_offset", q_offset.astype(jnp.int32))
        if key_positions is None:
            key_positions = jnp.arange(self.k_len, dtype=jnp.int32)
        head = self.per_head("heads", jnp.arange(self.heads, dtype=jnp.int32))
        if key_positions.ndim == len(self.batch) + 2:  # [*batch, kv_heads or 1, k_len]
            return Positions(
                head, query, self.group_heads(key_positions, len(self.batch))[..., None, :]
            )
        return Positions(head, query, self.per_key("positions", key_positions))

    def shared(self, x: Array) -> Array:
        return x.reshape((1,) * (len(self.batch) + 4) + x.shape)

    def per_example(self, name: str, x: Array) -> Array:
        return x.reshape(*batch_axes(name, x.shape, self.batch), 1, 1, 1, 1)

    def per_query(self, name: str, x: Array) -> Array:
        return x.reshape(*self._along(name, x, self.q_len, "query"), 1, 1, self.q_len, 1)

    def per_key(self, name: str, x: Array) -> Array:
        return x.reshape(*self._along(name, x, self.k_len, "key"), 1, 1, 1, self.k_len)

    def per_head(self, name: str, x: Array) -> Array:
        """x is [heads, *own axes]."""
        if x.shape[:1] != (self.heads,):
            raise ValueError(
                f"{name} is for {x.shape[0] if x.ndim else 0} heads, "
                f"but there are {self.heads} query heads."
            )
        rank = len(self.batch)
        return jnp.expand_dims(self.group_heads(x, 0), (*range(rank), rank + 2, rank + 3))

    def per_score(self, name: str, x: Array) -> Array:
        full = self.scores_shape
        if x.ndim < 2:
            raise ValueError(
                f"{name} has shape {x.shape}, but needs rank 2 or the scores' rank: {full}. "
                f"For one value per key, write {name}[None, :]."
            )
        if 2 < x.ndim < len(full) and x.shape[0] != 1:
            raise ValueError(
                f"{name} has shape {x.shape} and the scores {full}, so its first axis could mean "
                f"batch or heads. Write {name}[:, None] for one per example, or {name}[None] for "
                f"one per head, until it has rank {len(full)}."
            )
        per_kv_head = x.ndim > 2 and x.shape[-3] == self.kv_heads // self.copies
        check_fits(name, x.shape, (*self.batch, x.shape[-3], *full[-2:]) if per_kv_head else full)
        return self.group_heads(jnp.expand_dims(x, range(len(full) - x.ndim)), len(self.batch))

    def group_heads(self, x: Array, axis: int) -> Array:
        """Split one axis into [kv_heads, group]. A sharded array allows no more in one reshape."""
        if self.copies > 1 and x.shape[axis] not in (1, self.heads):
            x = jnp.repeat(x, self.copies, axis)
        grouped = (self.kv_heads, self.group) if x.shape[axis] == self.heads else (x.shape[axis], 1)
        return x.reshape(*x.shape[:axis], *grouped, *x.shape[axis + 1 :])

    def _along(self, name: str, x: Array, length: int, what: str) -> Shape:
        if x.shape[-1:] != (length,):
            raise ValueError(
                f"{name} has shape {x.shape}, but needs one entry per {what} on its last axis: "
                f"{(*self.batch, length)}."
            )
        return batch_axes(name, x.shape[:-1], self.batch)


def batch_axes(name: str, leading: Shape, batch: Shape) -> Shape:
    """Check the axes that an array has in place of the batch's."""
    if len(leading) <= len(batch) and all(size == 1 for size in leading):
        return (1,) * len(batch)
    if len(leading) != len(batch) or any(
        size not in (1, full) for size, full in zip(leading, batch, strict=True)
    ):
        raise ValueError(
            f"{name} has batch axes {leading}, but the inputs have {batch}. "
            "Give it the same ones, or size 1 for an axis along which it is shared."
        )
    return leading


def ungroup_heads(output: Array) -> Array:
    """From a backend's output to [*batch, heads, q_len, d_v]."""
    return jax.lax.collapse(output[..., 0, :], output.ndim - 5, output.ndim - 3)


def grid_shape(arrays: Any, rank: int) -> Shape:
    return jnp.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves(arrays)))


def sum_to(x: Array, shape: Shape) -> Array:
    """Sum a gradient over the axes along which its array, of this shape, is shared."""
    axes = tuple(axis for axis, size in enumerate(shape) if size != x.shape[axis])
    return x.sum(axes, keepdims=True) if axes else x


def map_axes(fn: Callable[..., Any], count: int) -> Callable[..., Any]:
    """`jax.vmap` over the first `count` axes, where an axis of size 1 is shared, not copied."""
    if count == 0:
        return fn

    def mapped(*args: Any) -> Any:
        axes = jax.tree.map(lambda x: None if x.shape[0] == 1 else 0, args)
        squeezed = jax.tree.map(lambda x: x[0] if x.shape[0] == 1 else x, args)
        (size,) = grid_shape(args, 1)
        return jax.vmap(map_axes(fn, count - 1), axes, axis_size=size)(*squeezed)

    return mapped
