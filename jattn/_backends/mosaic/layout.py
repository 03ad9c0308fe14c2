"""How arrays of the grid are handed to a kernel: their leading axes flattened into one."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jattn._backends.mosaic.blocks import padded_width
from jattn._core.checks import Shape


class Flat(struct.PyTreeNode):
    """An array, or inside the kernel a reference to it."""

    data: Any
    leading: Shape = struct.field(pytree_node=False)

    @classmethod
    def of(cls, x: Array, count: int) -> "Flat":
        return cls(x.reshape(math.prod(x.shape[:count]), *x.shape[count:]), x.shape[:count])

    def index(self, place: Sequence[Array]) -> Array:
        """Where a place in the leading axes is stored. An axis of size 1 is shared."""
        index = jnp.int32(0)
        for size, coordinate in zip(self.leading, place, strict=True):
            if size > 1:
                index = index * size + coordinate
        return index


def unravel(index: Array, shape: Shape) -> list[Array]:
    place = []
    for size in reversed(shape):
        place.append(lax.rem(index, jnp.int32(size)))
        index = lax.div(index, jnp.int32(size))
    return place[::-1]


def pad_to(x: Array, *sizes: int) -> Array:
    """Extend the last axes with zeros."""
    shape = (*x.shape[: x.ndim - len(sizes)], *sizes)
    return jnp.pad(x, [(0, size - now) for size, now in zip(shape, x.shape, strict=True)])


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def matrix(x: Array, tile: int) -> Flat:
    """[*leading, length, width], for the copy engine. That reads zeros beyond the end, so x is
    only copied if it is shorter than a tile, or not whole groups of 8 rows and 64 features.
    """
    length, width = x.shape[-2:]
    return Flat.of(pad_to(x, max(tile, round_up(length, 8)), padded_width(width)), x.ndim - 2)


def per_score(x: Array, rows: int, columns: int) -> Flat:
    """[*leading, rows or 1, columns or 1], for plain loads. Nothing checks their bounds, so x is
    padded to whole tiles. An axis of size 1 is dropped, and booleans become integers.
    """
    *leading, x_rows, x_columns = x.shape
    if x.dtype == jnp.bool_:
        x = x.astype(jnp.int8 if x_rows > 1 and x_columns > 1 else jnp.int32)
    sizes = [(now, full) for now, full in ((x_rows, rows), (x_columns, columns)) if now > 1]
    x = x.reshape(*leading, *(now for now, _ in sizes))
    return Flat.of(pad_to(x, *(full for _, full in sizes)), len(leading))
