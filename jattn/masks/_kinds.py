"""What each kind of mask does for a backend: evaluate a tile, or bound it without evaluating."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jattn._core.checks import INT32_MAX, Shape, as_array, check_boolean
from jattn._core.export import register_for_export
from jattn._core.functions.user_function import UserFunction, type_of
from jattn._core.grid import Grid, Positions, batch_axes
from jattn.masks._renumber import in_order_of_appearance

UNBOUNDED = INT32_MAX

Bounds = tuple[Array, Array]
"""For some tiles: is each surely full, and may it hold anything?"""


class Comparison(NamedTuple):
    """A mask as `first <= keys <= last`. The extremes of the three say which tiles it leaves."""

    first: Array  # these two may vary by query
    last: Array
    keys: Array  # and this by key


class Mask(struct.PyTreeNode):
    """Which keys each query may read. Make one with the functions of `jattn.masks`."""

    public_name: ClassVar[str] = ""
    uses_position: ClassVar[bool] = True  # of the query; if so, q_offset may be required
    has_entry_per_key: ClassVar[bool] = False  # so in a cache it goes by slot, not by position
    __array_ufunc__: ClassVar[None] = None  # so that `numpy_array & mask` comes to __rand__

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "allows" in vars(cls) and "comparison" not in vars(cls):  # its parent's would be wrong
            cls.comparison = Mask.comparison  # type: ignore[method-assign]

    def traced(self, batch: Shape) -> "Mask":
        """The same mask with each of the user's functions replaced by its trace."""
        return self

    def on_grid(self, grid: Grid) -> "Mask":
        """The same mask with its arrays checked and laid on the grid."""
        return self

    def check_known(self, k_len: int) -> None:
        """Raise if its values are known, not traced, and do not suit this many keys."""

    def in_range(self, k_len: int) -> Iterator[Array]:
        """For each example: are its traced values valid? If not, the example's output is NaN."""
        yield from ()

    def allows(self, positions: Positions) -> Array:
        raise NotImplementedError

    def comparison(self, positions: Positions) -> Comparison | None:
        """Without one, the mask is evaluated to find the empty tiles."""
        return None

    def bounds(self, of_part: Callable[["Mask"], Bounds]) -> Bounds:
        """From those of its simple masks."""
        return of_part(self)

    def nodes(self) -> Iterator["Mask"]:
        """This mask, and all that it is made of."""
        yield self

    def parts(self) -> Iterator["Mask"]:
        """The simple masks that this one is made of."""
        return (each for each in self.nodes() if not isinstance(each, Not | _Pair))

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
    public_name: ClassVar[str] = "array"
    uses_position: ClassVar[bool] = False
    has_entry_per_key: ClassVar[bool] = True
    array: Array

    def on_grid(self, grid: Grid) -> Mask:
        return self.replace(array=grid.per_score("mask", self.array))

    def allows(self, positions: Positions) -> Array:
        return self.array

    def comparison(self, positions: Positions) -> Comparison | None:
        flags, one = self.array.astype(jnp.int32), jnp.ones((1,) * self.array.ndim, jnp.int32)
        if self.array.shape[-1] == 1:
            return Comparison(2 - flags, flags, one)
        if self.array.shape[-2] > 1:
            return None
        # 0 before the first valid key, and 2 for later padding, so that the values mostly rise.
        first = lax.argmax(flags, flags.ndim - 1, jnp.int32)[..., None]
        later = lax.broadcasted_iota(jnp.int32, flags.shape, flags.ndim - 1) > first
        return Comparison(one, one, jnp.where(later, 2 - flags, flags))


class Padding(Dense):
    public_name: ClassVar[str] = "padding"

    def on_grid(self, grid: Grid) -> Mask:
        return self.replace(array=grid.per_key("padding's valid", self.array))


class Interval(Mask):
    """Gives each query one run of key positions."""

    def span(self, positions: Positions) -> tuple[Array, Array]:
        """The first and the last position that each query reads."""
        raise NotImplementedError

    def allows(self, positions: Positions) -> Array:
        first, last = self.span(positions)
        return (positions.key >= first) & (positions.key <= last)

    def comparison(self, positions: Positions) -> Comparison:
        return Comparison(*self.span(positions), positions.key)


class Lengths(Interval):
    public_name: ClassVar[str] = "lengths"
    uses_position: ClassVar[bool] = False
    n: Array

    def on_grid(self, grid: Grid) -> Mask:
        return self.replace(n=grid.per_example("The number of keys", self.n).astype(jnp.int32))

    def span(self, positions: Positions) -> tuple[Array, Array]:
        return jnp.zeros_like(self.n), jnp.maximum(self.n, 0) - 1


class Window(Interval):
    public_name: ClassVar[str] = "causal, window"
    left: int = struct.field(pytree_node=False)
    right: int = struct.field(pytree_node=False)
    # It is the union of a causal window and one with two sides, which `decode` has to know.
    widens_causal: bool = struct.field(pytree_node=False, default=False)

    def span(self, positions: Positions) -> tuple[Array, Array]:
        return _around(positions.query, self.left, self.right)


class TracedWindow(Interval):
    public_name: ClassVar[str] = "traced window"
    left: Array
    right: Array

    def on_grid(self, grid: Grid) -> Mask:
        left, right = (grid.per_example("window's side", x) for x in (self.left, self.right))
        return self.replace(left=left, right=right)

    def in_range(self, k_len: int) -> Iterator[Array]:
        yield from (self.left >= 0, self.right >= 0)

    def span(self, positions: Positions) -> tuple[Array, Array]:
        return _around(positions.query, self.left, self.right)


def _around(query: Array, left: Any, right: Any) -> tuple[Array, Array]:
    """`query - left` and `query + right`, stopping at 0 and at the end of int32."""
    room = INT32_MAX - (max(right, 0) if isinstance(right, int) else jnp.maximum(right, 0))
    return jnp.maximum(query, left) - left, jnp.minimum(query, room) + right


class Chunked(Interval):
    public_name: ClassVar[str] = "chunked"
    size: int = struct.field(pytree_node=False)

    def span(self, positions: Positions) -> tuple[Array, Array]:
        query = jnp.maximum(positions.query, 0)
        return query - jnp.fmod(query, self.size), positions.query


class Segments(Mask):
    public_name: ClassVar[str] = "segments"
    uses_position: ClassVar[bool] = False
    has_entry_per_key: ClassVar[bool] = True
    q_ids: Array
    k_ids: Array

    def on_grid(self, grid: Grid) -> Mask:
        return self.replace(
            q_ids=grid.per_query("segments' ids", self.q_ids),
            k_ids=grid.per_key("segments' kv_ids (by default, its ids)", self.k_ids),
        )

    def allows(self, positions: Positions) -> Array:
        return self.q_ids == self.k_ids

    def comparison(self, positions: Positions) -> Comparison:
        q_ids, k_ids = in_order_of_appearance(self.q_ids, self.k_ids)
        return Comparison(q_ids, q_ids, k_ids)


class FromFn(Mask):
    public_name: ClassVar[str] = "from_fn"
    arrays: tuple[Array, ...]
    fn: Any = struct.field(pytree_node=False)  # a UserFunction, and from the call on its Traced

    @property
    def uses_position(self) -> bool:  # type: ignore[override]
        return bool(self.fn.reads_query)

    def traced(self, batch: Shape) -> Mask:
        if not isinstance(self.fn, UserFunction):
            return self
        for x in self.arrays:
            batch_axes("An array given to masks.from_fn", x.shape[: len(batch)], batch)
        types = [type_of(x, without=len(batch)) for x in self.arrays]
        fn, constants = self.fn.trace(types, takes_score=False)
        shared = (x.reshape((1,) * len(batch) + x.shape) for x in constants)
        return self.replace(arrays=(*self.arrays, *shared), fn=fn)

    def on_grid(self, grid: Grid) -> Mask:
        def placed(x: Array) -> Array:
            rank = len(grid.batch)
            batch = batch_axes("An array given to masks.from_fn", x.shape[:rank], grid.batch)
            return x.reshape(*batch, 1, 1, 1, 1, *x.shape[rank:])

        return self.replace(arrays=tuple(map(placed, self.arrays)))

    def allows(self, positions: Positions) -> Array:
        return self.fn(None, positions, self.arrays)


class Not(Mask):
    public_name: ClassVar[str] = "~"
    mask: Mask

    def traced(self, batch: Shape) -> Mask:
        return self.replace(mask=self.mask.traced(batch))

    def on_grid(self, grid: Grid) -> Mask:
        return self.replace(mask=self.mask.on_grid(grid))

    def allows(self, positions: Positions) -> Array:
        return ~self.mask.allows(positions)

    def bounds(self, of_part: Callable[[Mask], Bounds]) -> Bounds:
        full, needed = self.mask.bounds(of_part)
        return ~needed, ~full

    def nodes(self) -> Iterator[Mask]:
        yield from (self, *self.mask.nodes())


class _Pair(Mask):
    first: Mask
    second: Mask

    def join(self, first: Array, second: Array) -> Array:
        raise NotImplementedError

    def traced(self, batch: Shape) -> Mask:
        return type(self)(self.first.traced(batch), self.second.traced(batch))

    def on_grid(self, grid: Grid) -> Mask:
        return type(self)(self.first.on_grid(grid), self.second.on_grid(grid))

    def allows(self, positions: Positions) -> Array:
        return self.join(self.first.allows(positions), self.second.allows(positions))

    def bounds(self, of_part: Callable[[Mask], Bounds]) -> Bounds:
        first, second = self.first.bounds(of_part), self.second.bounds(of_part)
        return self.join(first[0], second[0]), self.join(first[1], second[1])

    def nodes(self) -> Iterator[Mask]:
        yield from (self, *self.first.nodes(), *self.second.nodes())


class And(_Pair):
    public_name: ClassVar[str] = "&"

    def join(self, first: Array, second: Array) -> Array:
        return first & second


class Or(_Pair):
    public_name: ClassVar[str] = "|"

    def join(self, first: Array, second: Array) -> Array:
        return first | second


def depends_on_position(*given: Any) -> bool:
    """Does any of these masks or score modifiers read the queries' positions? None does not."""
    return any(part.uses_position for each in given if each is not None for part in each.parts())


def has_entry_per_key(mask: Mask | None) -> bool:
    return mask is not None and any(part.has_entry_per_key for part in mask.parts())


def intersect(*masks: Mask | None) -> Mask | None:
    """The `&` of those that are not None."""
    result = None
    for mask in masks:
        if mask is not None:
            result = mask if result is None else result & mask
    return result


register_for_export(Dense, Padding, Lengths, Window, TracedWindow, Chunked, prefix="jattn.masks")
register_for_export(Segments, FromFn, Not, And, Or, prefix="jattn.masks")
