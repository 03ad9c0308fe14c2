"""The operations that the kernel can do on a tile of scores, by the name of JAX's primitive.

Some are spelled in other terms, where Mosaic GPU lacks them or differs from XLA. The interpreter
would not show such a difference, as it runs XLA's.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.splitter.values import Value

_NUMBERS = ("float32", "int32", "uint32")
_FLOATS = ("float32",)
_INTEGERS = ("int32", "uint32")
_BITS = ("bool", *_INTEGERS)
# These may be read, compared and converted, but arithmetic on them is not relied on.
_STORED = (*_NUMBERS, "bool", "bfloat16", "float16", "int8", "uint8", "int16", "uint16")
PARAMETERS = ("new_dtype", "rounding_method")  # all of theirs that matter for one number


def _compare(compare: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """Mosaic compares only some narrow types."""
    if x.dtype.itemsize < 4:
        wide = jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32
        x, y = x.astype(wide), y.astype(wide)
    return compare(x, y)


def _convert(x: Array, *, new_dtype: Any) -> Array:
    if new_dtype == jnp.bool_ and x.dtype != jnp.bool_:  # Mosaic keeps only the lowest bit
        return _compare(lax.ne, x, lax.full_like(x, 0))
    return lax.convert_element_type(x, new_dtype)


def _not(x: Array) -> Array:
    if x.dtype == jnp.bool_:
        return x.astype(jnp.int32) == 0
    return x ^ lax.full_like(x, ~x.dtype.type(0))


def _shift(shift: Callable[[Array, Array], Array], x: Array, count: Array) -> Array:
    """Mosaic leaves a shift by 32 or more undefined."""
    within = (count >> 5) == 0
    shifted = shift(x, lax.select(within, count, lax.full_like(x, 31)))
    return lax.select(within, shifted, shift(shifted, lax.full_like(x, 1)))


def _floor(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return lax.select(nearest > x, nearest - 1, nearest)


def _same(names: str, dtypes: Sequence[str], through: Any = operator.call) -> dict[str, Any]:
    """Operations that `lax` has a function of the same name for."""
    return {name: (partial(through, getattr(lax, name)), dtypes) for name in names.split()}


OPERATIONS: dict[str, tuple[Callable[..., Array], Sequence[str]]] = {
    **_same("add sub mul div max min neg abs square clamp", _NUMBERS),
    **_same("exp exp2 log tanh logistic sqrt rsqrt", _FLOATS),
    **_same("rem", _INTEGERS),
    **_same("bitcast_convert_type", _NUMBERS),
    **_same("sign", ("float32", "int32")),
    **_same("eq ne lt le gt ge", _STORED, _compare),
    **_same("select_n", (*_NUMBERS, "bool")),
    **{name: (getattr(lax, f"bitwise_{name}"), _BITS) for name in ("and", "or", "xor")},
    **_same("shift_left shift_right_logical shift_right_arithmetic", _INTEGERS, _shift),
    "not": (_not, _BITS),
    "convert_element_type": (_convert, _STORED),
    "round": (lax.round, _FLOATS),
    "floor": (_floor, _FLOATS),
}


def lacks(value: Value) -> str | None:
    """What keeps the kernel from computing a value from its inputs, in a few words."""
    name = value.name
    if name not in OPERATIONS:
        return "a look-up in an array" if name == "look_up" else name
    if name == "select_n" and (value.inputs[0].dtype != jnp.bool_ or len(value.inputs) != 3):
        return "select_n by an integer"
    dtypes = [x.dtype.name for x in (*value.inputs, value)]
    others = [x for x in dtypes if x not in OPERATIONS[name][1]]
    return f"{name} on {others[0]}" if others else None
