"""A graph as the kernel takes it: instructions with registers, and the arrays that they read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from jattn._backends.native.graph import Graph, Node
from jattn._backends.splitter.values import Unsupported, Value, evaluate

# Each operation that reads an array, and the one that adds to the same entry of its gradient.
TRANSPOSES = {
    "load": "accumulate",
    "load_by_distance": "accumulate_by_distance",
    "gather": "scatter",
}


class Operand(NamedTuple):
    """An array that the program reads."""

    value: Value
    # A scalar for each score; or a whole table, flat; or where in that each score's part begins.
    role: Literal["scalar", "table", "start"] = "scalar"

    def evaluate(self, leaves: Sequence[Array]) -> Array:
        """On the grid, and of 32 bits unless it is an array of flags."""
        grid, size = self.value.grid, math.prod(self.value.shape)
        if self.role == "start":
            return (jnp.arange(math.prod(grid), dtype=jnp.int32) * size).reshape(grid)
        x = evaluate(self.value, leaves)
        if x.dtype == jnp.bool_:
            x = -x.astype(jnp.int32) if self.role == "table" or self.value.by_distance else x
        elif x.dtype.itemsize < 4:
            x = x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)
        if self.role == "table":
            return x.reshape(*[1] * len(grid), x.size)
        return x[..., None, :] if self.value.by_distance else x


class Stages(NamedTuple):
    """The nodes that each stage computes, its result last. See `Stage` in src/call.h."""

    mask: Sequence[int] = ()
    modify: Sequence[int] = ()
    factor: Sequence[int] = ()
    gradient: Sequence[int] = ()


@dataclass(frozen=True)
class Program:
    stages: list[tuple[int, int, int]]  # each one's first instruction, its end, and its result
    code: list[tuple[str, int, int, int, int]]  # as `Instruction` in src/call.h
    registers: int
    arrays: list[Operand]  # what it reads; computed from the call's leaves
    gradients: list[Operand]  # what it adds to; from those and, after them, their tangents


def assemble(graph: Graph, stages: Stages, operands: list[Operand]) -> Program:
    """Lists the nodes that each stage needs, in order, and gives each a register."""
    nodes: list[Node] = []  # whose inputs are now places in this list
    in_modify: dict[int, int] = {}
    routines = []
    for name, values in stages._asdict().items():
        places = in_modify if name in ("modify", "gradient") else {}
        begin = len(nodes)
        for value in sorted(_needed(graph, values) - places.keys()):
            if value in graph.tangents:
                raise Unsupported("a derivative that is not linear")
            node, places[value] = graph.nodes[value], len(nodes)
            nodes.append(node._replace(inputs=tuple(places[x] for x in node.inputs)))
        routines.append((begin, len(nodes), places[values[-1]] if values else 0))

    last_use = {x: place for place, node in enumerate(nodes) for x in node.inputs}
    last_use |= {result: len(nodes) for begin, end, result in routines[1:] if begin < end}
    arrays: dict[Operand, int] = {}
    gradients: dict[Operand, int] = {}
    busy_until: list[int] = []  # for each register
    code = []
    for place, (operation, inputs, number) in enumerate(nodes):
        a, b, c = (inputs * 3 or (0, 0, 0))[:3]  # an unused one must still be readable
        adds = operation in TRANSPOSES.values()
        if adds or operation in TRANSPOSES:
            numbers = gradients if adds else arrays
            c = numbers.setdefault(operands[number], len(numbers))
        elif operation == "constant":
            c = number
        register = 0
        if (inputs and not adds) or operation == "load_by_distance":
            register = next((i for i, x in enumerate(busy_until) if x <= place), len(busy_until))
            busy_until[register : register + 1] = [last_use.get(place, place)]
        code.append((operation, register, a, b, c))
    return Program(routines, code, len(busy_until), list(arrays), list(gradients))


def _needed(graph: Graph, values: Sequence[int]) -> set[int]:
    needed = set(values)
    for value in range(max(values, default=-1), -1, -1):
        if value in needed:
            needed.update(graph.nodes[value].inputs)
    return needed
