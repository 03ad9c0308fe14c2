"""How each of JAX's elementwise primitives is made of the kernel's operations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._backends.native.graph import Graph, Unsupported


def _table(text: str) -> dict[str, dict[str, str]]:
    rows = (line.split() for line in text.strip().splitlines())
    return {
        name: {kind: x for kind, x in zip("fiub", row, strict=True) if x != "-"}
        for name, *row in rows
    }


# For floats, signed integers, unsigned ones and booleans.
_DIRECT = _table("""
    add                     add_f    add_i    add_i    -
    add_any                 add_f    -        -        -
    sub                     sub_f    sub_i    sub_i    -
    mul                     mul_f    mul_i    mul_i    -
    div                     div_f    div_i    div_u    -
    rem                     rem_f    -        -        -
    max                     max_f    max_i    max_u    or_i
    min                     min_f    min_i    min_u    and_i
    abs                     -        abs_i    -        -
    eq                      eq_f     eq_i     eq_i     eq_i
    ne                      ne_f     ne_i     ne_i     ne_i
    lt                      lt_f     lt_i     lt_u     lt_u
    le                      le_f     le_i     le_u     le_u
    and                     -        and_i    and_i    and_i
    or                      -        or_i     or_i     or_i
    xor                     -        xor_i    xor_i    xor_i
    shift_left              -        left_i   left_i   -
    shift_right_logical     -        right_u  right_u  -
    shift_right_arithmetic  -        right_i  right_i  -
""")
_FUNCTIONS = ("floor", "sqrt", "exp", "log", "tanh", "sin", "cos", "pow", "atan2", "erf", "expm1")
_DIRECT |= {name: {"f": f"{name}_f"} for name in _FUNCTIONS}

# These give one of their inputs, so they are right for types narrower than the kernel's too.
_CHOOSING = ("max", "min", "select_n", "clamp")


def _log1p(x: Array) -> Array:
    rounded = 1 + x  # the quotient below makes up for what this loses
    return lax.select((rounded == 1) | (x == jnp.inf), x, lax.log(rounded) * (x / (rounded - 1)))


def _integer_pow(x: Array, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, -y)
    if y < 2:
        return x if y else lax.full_like(x, 1)
    root = _integer_pow(x * x, y // 2)
    return root * x if y % 2 else root


def _sign(x: Array) -> Array:
    return lax.select(x > 0, lax.full_like(x, 1), lax.select(x < 0, -lax.full_like(x, 1), x))


def _round_away(x: Array) -> Array:
    whole = lax.floor(abs(x))
    return _sign(x) * (whole + (abs(x) - whole >= 0.5).astype(x.dtype))


def rewritten(name: str, params: dict[str, Any], dtypes: list[Any]) -> Callable[..., Any] | None:
    """The primitive as a function of simpler ones, if it needs to be."""
    if name == "round" and params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO:
        return _round_away
    if name == "rem" and kind_of(dtypes[0]) != "f":
        return lambda x, y: x - lax.div(x, y) * y
    if name == "pow" and dtypes[0] != dtypes[1]:
        return lambda x, y: lax.pow(x, y.astype(x.dtype))
    simpler: dict[str, Callable[..., Any]] = {
        "gt": lambda x, y: lax.lt(y, x),
        "ge": lambda x, y: lax.le(y, x),
        "clamp": lambda low, x, high: lax.min(lax.max(low, x), high),
        "square": lambda x: x * x,
        "integer_pow": lambda x: _integer_pow(x, params["y"]),
        "sign": _sign,
        "ceil": lambda x: -lax.floor(-x),
        "is_finite": lambda x: abs(x) < jnp.inf,
        "rsqrt": lambda x: 1 / lax.sqrt(x),
        "exp2": lambda x: lax.exp(x * math.log(2)),
        "log1p": _log1p,
        "log2": lambda x: lax.log(x) / math.log(2),
        "fmuladd": lambda x, y, z: x * y + z,
        "polynomial": lambda x, *terms: functools.reduce(lambda y, a: y * x + a, terms[::-1]),
        "logistic": lambda x: 1 / (1 + lax.exp(-x)),
        "one_minus_square": lambda x: (1 + x) * (1 - x),
        "tan": lambda x: lax.sin(x) / lax.cos(x),
    }
    return simpler.get(name)


def kind_of(dtype: Any) -> str:
    """One of "fiub", or "" for a type that 32 bits cannot hold."""
    kinds = {"f": jnp.floating, "i": jnp.signedinteger, "u": jnp.unsignedinteger, "b": jnp.bool_}
    found = (kind for kind, family in kinds.items() if jnp.issubdtype(dtype, family))
    return next(found, "") if dtype.itemsize <= 4 else ""


def elementwise(graph: Graph, name: str, dtypes: list[Any], to: Any) -> Callable[..., int]:
    """A function from the values of one element's inputs to that of its result."""
    rule = _rule(graph, name, kind_of(dtypes[0]), kind_of(to))
    wrong = [x for x in (*dtypes, to) if not kind_of(x)]
    if to.itemsize < 4 and to != jnp.bool_ and name not in _CHOOSING:
        wrong.append(to)
    if name == "bitcast_convert_type" and dtypes[0].itemsize != 4:
        wrong.append(dtypes[0])
    if wrong:
        raise Unsupported(f"{name} in {wrong[0]}")
    if rule is None:
        raise Unsupported(name)
    return rule


def _rule(graph: Graph, name: str, kind: str, to: str) -> Callable[..., int] | None:
    add, constant = graph.add, graph.constant
    if (operation := _DIRECT.get(name, {}).get(kind)) and to in (kind, "b"):
        return lambda *values: add(operation, *values)

    def select(which: int, *cases: int) -> int:
        if kind == "b":
            return add("select", which, cases[-1], cases[0])
        result = cases[0]
        for number, case in enumerate(cases[1:]):
            result = add("select", add("lt_i", constant(number), which), case, result)
        return result

    def convert(x: int) -> int:
        if kind == to or {kind, to} == {"i", "u"}:
            return x
        if kind == "b":
            return add("and_i", x, constant(1.0 if to == "f" else 1))
        if to == "b":
            return add("ne_f" if kind == "f" else "ne_i", x, constant(0))
        if (kind, to) == ("f", "u"):
            raise Unsupported("a conversion from floats to unsigned integers")
        return add("integer_f" if kind == "f" else f"float_{kind}", x)

    def negate(x: int) -> int:
        return add("mul_f", x, constant(-1.0)) if kind == "f" else add("sub_i", constant(0), x)

    rules: dict[str, Callable[..., int]] = {
        "select_n": select,
        "convert_element_type": convert,
        "bitcast_convert_type": lambda x: x,
        "neg": negate,
        "not": lambda x: add("xor_i", x, constant(True)),
        "abs": lambda x: add("and_i", x, constant(np.iinfo(np.int32).max)),
        "round": lambda x: add("nearest_f", x),
    }
    return rules.get(name)
