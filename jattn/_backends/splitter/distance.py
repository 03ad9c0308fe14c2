"""Finds the operations whose result stays the same when the query and the key move together."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jattn._backends.splitter.values import Value

# Up to these sizes, sums of whole numbers neither wrap around nor round.
_EXACT_UP_TO = {"int32": 2**31 - 1, "float32": 2**24}
_ORDERINGS = ("lt", "le", "gt", "ge")
_LOOK_UPS = ("gather", "dynamic_slice")


class Linear(NamedTuple):
    """`slope * position + offset`, of the query or of the key. It is whole, from low to high."""

    slope: int
    low: float = -math.inf
    high: float = math.inf

    def times(self, factor: float) -> "Linear":
        return Linear(self.slope * int(factor), *sorted([self.low * factor, self.high * factor]))

    def plus(self, other: "Linear") -> "Linear":
        return Linear(self.slope + other.slope, self.low + other.low, self.high + other.high)

    def is_exact_in(self, dtype: str) -> bool:
        return -_EXACT_UP_TO[dtype] <= self.low and self.high <= _EXACT_UP_TO[dtype]


class DistanceFinder:
    """Follows each position through sums until it meets the other, as in `j + 8 > i`."""

    def __init__(self, query: Value, key: Value, q_offset: int | None) -> None:
        largest, q_len, k_len = _EXACT_UP_TO["int32"], query.grid[-2], key.grid[-1]
        queries = (-largest, largest) if q_offset is None else (q_offset, q_offset + q_len - 1)
        self._linear = {query: Linear(1, *queries), key: Linear(1, 0, k_len - 1)}

    def is_by_distance(self, name: str, inputs: Sequence[Value]) -> bool:
        """For an operation on hoisted inputs that, between them, depend on both positions."""
        # A masked distance has a gradient of 0, which arithmetic could turn into NaN: 0 * inf.
        # So that is left to the kernel, which knows the mask.
        if any("tangent" in x.sources for x in inputs) and name not in _LOOK_UPS:
            return False
        if all(x.by_distance or x.ignores_positions for x in inputs):
            return True
        match name, [self._linear.get(x) for x in inputs]:
            case "add", [Linear() as x, Linear() as y]:
                return x.slope == -y.slope
            case "sub" | "eq" | "ne", [Linear() as x, Linear() as y]:  # wrapping changes nothing
                return x.slope == y.slope
            case _, [Linear() as x, Linear() as y] if name in _ORDERINGS:
                return x.slope == y.slope and x.is_exact_in("int32") and y.is_exact_in("int32")
        return False

    def follow(self, value: Value) -> None:
        """Note a value that depends on one position, if it is linear in it."""
        if any(x.shape or x.dtype.name not in _EXACT_UP_TO for x in (value, *value.inputs)):
            return
        match value.name, [self._as_linear(x) for x in value.inputs]:
            case "add", [Linear() as x, Linear() as y]:
                found = x.plus(y)
            case "sub", [Linear() as x, Linear() as y]:
                found = x.plus(y.times(-1))
            case "neg", [Linear() as x]:
                found = x.times(-1)
            case "mul", [Linear() as x, Linear(0, n, m)] | [Linear(0, n, m), Linear() as x] if (
                n == m
            ):
                found = x.times(n)
            case "convert_element_type", [Linear() as x]:
                found = x
            case _:
                return
        if value.dtype == np.int32 or found.is_exact_in("float32"):
            self._linear[value] = found

    def _as_linear(self, value: Value) -> Linear | None:
        if value.name == "constant" and float(number := value.params["value"]).is_integer():
            return Linear(0, int(number), int(number))
        return Linear(0) if value.ignores_positions else self._linear.get(value)
