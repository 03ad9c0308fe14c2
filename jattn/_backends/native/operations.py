"""The kernel's table of operations: JAX's primitives in terms of those in src/operations.h."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jattn._backends.native.graph import Graph
from jattn._backends.splitter.values import Value


def _table(text: str) -> dict[str, dict[str, str]]:
    rows = (line.split() for line in text.strip().splitlines())
    return {
        name: {kind: x for kind, x in zip("fiub", row, strict=True) if x != "-"}
        for name, *row in rows
    }


# For floats, signed integers, unsigned ones and booleans.
_DIRECT = _table("""
    add                     add_f    add_i    add_i    -
    sub                     sub_f    sub_i    sub_i    -
    mul                     mul_f    mul_i    mul_i    -
    div                     div_f    div_i    div_u    -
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
    jattn_murmur            -        -        murmur_u -
""")
_FUNCTIONS = ("rem", "floor", "sqrt", "exp", "log", "tanh", "sin", "cos", "pow", "atan2")
_DIRECT |= {name: {"f": f"{name}_f"} for name in _FUNCTIONS}

# These give one of their inputs, so they are right for types narrower than the kernel's too.
_CHOOSING = ("max", "min", "select_n", "look_up")


def kind_of(dtype: Any) -> str:
    """One of "fiub", or "" for a type that 32 bits cannot hold."""
    kinds = {"f": jnp.floating, "i": jnp.signedinteger, "u": jnp.unsignedinteger, "b": jnp.bool_}
    found = (kind for kind, family in kinds.items() if jnp.issubdtype(dtype, family))
    return next(found, "") if dtype.itemsize <= 4 else ""


def lacks(value: Value) -> str | None:
    """What keeps the kernel from computing a value from its inputs, in a few words."""
    name, first, to = value.name, value.inputs[0].dtype, value.dtype
    wrong = [x.dtype for x in (*value.inputs, value) if not kind_of(x.dtype)]
    if to.itemsize < 4 and to != jnp.bool_ and name not in _CHOOSING:
        wrong.append(to)
    if name == "bitcast_convert_type" and first.itemsize != 4:
        wrong.append(first)
    if name == "look_up":
        table = value.params["table"]
        too_large = math.prod(table.grid + table.shape) >= 2**31
        return "a look-up in an array of 2**31 entries or more" if too_large else None
    if wrong:
        return f"{name} in {wrong[0]}"
    if name == "convert_element_type" and (kind_of(first), kind_of(to)) == ("f", "u"):
        return "a conversion from floats to unsigned integers"
    return None if rule(Graph(), value) else name


def rule(graph: Graph, value: Value) -> Callable[..., int] | None:
    """A function that adds the value to the graph, given the nodes of its inputs."""
    add, constant = graph.add, graph.constant
    name, kinds, to = value.name, [kind_of(x.dtype) for x in value.inputs], kind_of(value.dtype)
    kind = kinds[0]
    if (operation := _DIRECT.get(name, {}).get(kind)) and {*kinds} == {kind} and to in (kind, "b"):
        return lambda *inputs: add(operation, *inputs)
    if name == "select_n" and kinds == ["b", to, to]:
        return lambda which, if_false, if_true: add("select", which, if_true, if_false)
    if name == "round" and value.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return lambda x: add("nearest_f", x)

    def convert(x: int) -> int:
        if kind == to or {kind, to} == {"i", "u"}:
            return x
        if kind == "b":
            return add("and_i", x, constant(1.0 if to == "f" else 1))
        if to == "b":
            return add("ne_f" if kind == "f" else "ne_i", x, constant(0))
        return add("integer_f" if kind == "f" else f"float_{kind}", x)

    def negate(x: int) -> int:
        return add("mul_f", x, constant(-1.0)) if kind == "f" else add("sub_i", constant(0), x)

    rules: dict[str, Callable[..., int]] = {
        "convert_element_type": convert,
        "bitcast_convert_type": lambda x: x,
        "neg": negate,
        "not": lambda x: add("xor_i", x, constant(True)),
        "abs": lambda x: add("and_i", x, constant(np.iinfo(np.int32).max)),
    }
    return rules.get(name)
