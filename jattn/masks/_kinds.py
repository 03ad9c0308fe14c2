"""What each kind of mask does for a backend: evaluate a tile, or bound it without evaluating."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jattn._core.checks import as_array, check_boolean
from jattn._core.grid import Cells, Grid, map_axes
from jattn._core.user_function import CellFunction

UNBOUNDED = 2**30  # wider than any sequence, yet a position can be added to it in int32

Extremes = Callable[[Array], tuple[Array, Array]]
"""Gives an array's smallest and largest value within each tile."""


class Mask(struct.PyTreeNode):
    """Which keys each query may read. Make one with the functions of `jattn.masks`."""

    uses_position: ClassVar[bool] = False
    __array_ufunc__: ClassVar[None] = None  # so that `numpy_array & mask` comes to __rand__

    def on_grid(self, grid: Grid) -> "Mask":
        """The same mask with its arrays checked and laid on the grid."""
        return self

    def allows(self, cells: Cells) -> Array:
        raise NotImplementedError

    def bounds(self, cells: Cells, extremes: Extremes) -> tuple[Array, Array]:
        """Per tile: is it surely full, and may it hold anything? (False, True) is always safe."""
        return extremes(self.allows(cells))

    def parts(self) -> Iterator["Mask"]:
        """The simple masks that this one is made of."""
        yield self

    def terms(self) -> Iterator["Mask"]:
        """The masks that this one joins with `&`."""
        yield self

    def __and__(self, other: Any) -> "Mask":
        return And(self, as_mask(other))

    def __or__(self, other: Any) -> "Mask":
        return Or(self, as_mask(other))

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> "Mask":
        return Not(self)

    def __bool__(self) -> bool:
        raise TypeError("A mask has no truth value. Write &, | and ~ in place of and, or and not.")


def as_mask(value: Any) -> Mask:
    if isinstance(value, Mask):
        return value
    if callable(value):
        raise TypeError(
            f"mask must be a boolean array or a mask from jattn.masks, got {value!r}. Call a "
            "constructor, as in masks.causal(), or wrap a function of your own in masks.from_fn."
        )
    array = as_array("mask", value)
    check_boolean(array)
    return Dense(array)


class Dense(Mask):
    array: Array

    def on_grid(self, grid: Grid) -> Mask:
        return Dense(grid.per_score("mask", self.array))

    def allows(self, cells: Cells) -> Array:
        return self.array


class Padding(Dense):
    def on_grid(self, grid: Grid) -> Mask:
        return Padding(grid.per_key("padding's valid", self.array))


class Lengths(Mask):
    n: Array

    def on_grid(self, grid: Grid) -> Mask:
        return Lengths(grid.per_example("The number of keys", self.n).astype(jnp.int32))

    def allows(self, cells: Cells) -> Array:
        return cells.key < self.n


class Window(Mask):
    uses_position: ClassVar[bool] = True
    left: int = struct.field(pytree_node=False)
    right: int = struct.field(pytree_node=False)

    def allows(self, cells: Cells) -> Array:
        return (cells.key >= cells.query - self.left) & (cells.key <= cells.query + self.right)

    def bounds(self, cells: Cells, extremes: Extremes) -> tuple[Array, Array]:
        (q_min, q_max), (k_min, k_max) = extremes(cells.query), extremes(cells.key)
        return (
            (k_min >= q_max - self.left) & (k_max <= q_min + self.right),
            (k_max >= q_min - self.left) & (k_min <= q_max + self.right),
        )


class Segments(Mask):
    q_ids: Array
    k_ids: Array

    def on_grid(self, grid: Grid) -> Mask:
        return Segments(
            grid.per_query("segments' ids", self.q_ids),
            grid.per_key("segments' kv_ids (by default, its ids)", self.k_ids),
        )

    def allows(self, cells: Cells) -> Array:
        return self.q_ids == self.k_ids

    def bounds(self, cells: Cells, extremes: Extremes) -> tuple[Array, Array]:
        (q_min, q_max), (k_min, k_max) = extremes(self.q_ids), extremes(self.k_ids)
        return (q_min == k_max) & (q_max == k_min), (q_min <= k_max) & (q_max >= k_min)


class FromFn(Mask):
    uses_position: ClassVar[bool] = True
    arrays: tuple[Array, ...]
    fn: CellFunction = struct.field(pytree_node=False)

    def on_grid(self, grid: Grid) -> Mask:
        rank = len(grid.batch)
        placed = []
        for x in self.arrays:
            batch = grid.batch_axes("An array given to masks.from_fn", x.shape[:rank])
            placed.append(x.reshape(*batch, 1, 1, 1, 1, *x.shape[rank:]))
        index = jax.ShapeDtypeStruct((), jnp.int32)
        examples = (jax.ShapeDtypeStruct(x.shape[rank:], x.dtype) for x in self.arrays)
        self.fn.check("masks.from_fn", jnp.bool_, index, index, index, *examples)
        return FromFn(tuple(placed), self.fn)

    def allows(self, cells: Cells) -> Array:
        return map_axes(self.fn, cells.rank)(*cells, *self.arrays)


class Not(Mask):
    mask: Mask

    def on_grid(self, grid: Grid) -> Mask:
        return Not(self.mask.on_grid(grid))

    def allows(self, cells: Cells) -> Array:
        return ~self.mask.allows(cells)

    def bounds(self, cells: Cells, extremes: Extremes) -> tuple[Array, Array]:
        full, needed = self.mask.bounds(cells, extremes)
        return ~needed, ~full

    def parts(self) -> Iterator[Mask]:
        return self.mask.parts()


class _Pair(Mask):
    first: Mask
    second: Mask

    def join(self, first: Array, second: Array) -> Array:
        raise NotImplementedError

    def on_grid(self, grid: Grid) -> Mask:
        return type(self)(self.first.on_grid(grid), self.second.on_grid(grid))

    def allows(self, cells: Cells) -> Array:
        return self.join(self.first.allows(cells), self.second.allows(cells))

    def bounds(self, cells: Cells, extremes: Extremes) -> tuple[Array, Array]:
        first, second = self.first.bounds(cells, extremes), self.second.bounds(cells, extremes)
        return self.join(first[0], second[0]), self.join(first[1], second[1])

    def parts(self) -> Iterator[Mask]:
        yield from self.first.parts()
        yield from self.second.parts()


class And(_Pair):
    def join(self, first: Array, second: Array) -> Array:
        return first & second

    def terms(self) -> Iterator[Mask]:
        yield from self.first.terms()
        yield from self.second.terms()


class Or(_Pair):
    def join(self, first: Array, second: Array) -> Array:
        return first | second


def depends_on_position(*given: Any) -> bool:
    """Does any of these masks or score modifiers read the queries' positions? None does not."""
    return any(part.uses_position for each in given if each is not None for part in each.parts())


def intersect(*masks: Mask | None) -> Mask | None:
    """The `&` of those that are not None."""
    result = None
    for mask in masks:
        if mask is not None:
            result = mask if result is None else result & mask
    return result
