"""What the kernel computes for one score, as a graph of the operations in src/operations.h."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jattn._backends.splitter.values import Unsupported

_INT32 = (-(2**31), 2**31 - 1)


class Node(NamedTuple):
    operation: str
    inputs: tuple[int, ...]  # earlier nodes
    number: int  # a constant's bits, or which array


class Graph:
    """A value is its node's index in `nodes`. Equal nodes are made once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.tangents: set[int] = set()  # the values that are linear in some tangent
        self._indices: dict[Node, int] = {}
        self._ranges: list[tuple[int, int]] = []  # of each value, read as an int32

    def add(self, operation: str, *inputs: int, number: int = 0, tangent: bool = False) -> int:
        node = Node(operation, inputs, number)
        if (known := self._indices.get(node, self._settled(node))) is not None:
            return known
        index = self._indices[node] = len(self.nodes)
        self.nodes.append(node)
        self._ranges.append(self._range(node))
        if tangent or self.tangents.intersection(inputs):
            self.tangents.add(index)
        return index

    def constant(self, value: Any) -> int:
        """A float becomes a float32, and an integer keeps its low 32 bits."""
        value = np.asarray(value)
        if value.dtype.kind in "biu":
            bits = -value.astype(np.int32) if value.dtype == bool else value.astype(np.int32)
        else:
            bits = value.astype(np.float32).view(np.int32)
        return self.add("constant", number=int(bits))

    def pull_back(self, result: int, cotangent: int) -> Iterator[tuple[Node, int]]:
        """Transposes `result`, which is linear in the tangents: gives each one's cotangent."""
        found = {result: cotangent}
        for index in sorted(self.tangents, reverse=True):
            if index not in found:
                continue
            node = self.nodes[index]
            if not self.tangents.intersection(node.inputs):
                yield node, found[index]
                continue
            for value, share in self._shares(node, found[index]):
                found[value] = self.add("add_f", found[value], share) if value in found else share

    def _shares(self, node: Node, cotangent: int) -> list[tuple[int, int]]:
        linear = [value in self.tangents for value in node.inputs]
        match node.operation, node.inputs, linear:
            case "add_f", (a, b), _:
                return [(a, cotangent), (b, cotangent)]
            case "sub_f", (a, b), _:
                return [(a, cotangent), (b, self.add("mul_f", cotangent, self.constant(-1.0)))]
            case (("mul_f" | "div_f"), (a, b), [True, False]) | ("mul_f", (b, a), [False, True]):
                return [(a, self.add(node.operation, cotangent, b))]
            case "select", (which, a, b), [False, _, _]:
                zero = self.constant(0.0)
                return [
                    (a, self.add("select", which, cotangent, zero)),
                    (b, self.add("select", which, zero, cotangent)),
                ]
        raise Unsupported("a derivative that is not linear")

    # Indexing wraps and clamps indices that their user has mostly clipped already. Ranges show when
    # those steps change nothing.

    def _range(self, node: Node) -> tuple[int, int]:
        match node.operation, [self._ranges[value] for value in node.inputs]:
            case "constant", _:
                return node.number, node.number
            case "max_i", [a, b]:
                return max(a[0], b[0]), max(a[1], b[1])
            case "min_i", [a, b]:
                return min(a[0], b[0]), min(a[1], b[1])
            case "add_i", [a, b] if _INT32[0] <= a[0] + b[0] and a[1] + b[1] <= _INT32[1]:
                return a[0] + b[0], a[1] + b[1]
        return _INT32

    def _settled(self, node: Node) -> int | None:
        """An earlier value that the node always equals."""
        match node.operation, [self._ranges[value] for value in node.inputs]:
            case "max_i" | "min_i", [a, b] if a[1] <= b[0] or b[1] <= a[0]:
                return node.inputs[(a[1] <= b[0]) == (node.operation == "max_i")]
            case "lt_i", [a, b] if b[1] <= a[0]:
                return self.constant(False)
            case "select", [(0, 0), _, _]:
                return node.inputs[2]
            case "add_i", [(0, 0), _]:
                return node.inputs[1]
            case ("add_i", [_, (0, 0)]) | ("mul_i", [_, (1, 1)]):
                return node.inputs[0]
        return None
