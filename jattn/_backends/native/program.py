"""All that a call does to a score besides the softmax, as a short program for the kernel.

Masks, modifiers, the bias and dropout all come the same way: their own JAX code is traced for one
score, and the trace is translated. So does their derivative.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends.native import operations
from jattn._backends.native.assembler import TRANSPOSES, Operand, Program, Stages, assemble
from jattn._backends.native.graph import Graph
from jattn._backends.splitter.derivatives import derivatives
from jattn._backends.splitter.distance import DistanceFinder
from jattn._backends.splitter.split import Splitter
from jattn._backends.splitter.values import Unsupported, Value, inputs_first
from jattn._core.checks import Shape
from jattn._core.dropout import jattn_murmur
from jattn._core.functions.user_function import type_of
from jattn._engine.call import FEW_QUERIES, Call
from jattn.masks._kinds import And, FromFn, intersect
from jattn.masks._normal_form import operands, sort_terms

Differentiated = tuple[tuple[int, Shape], ...]
"""Leaves of a call by their position, each with the shape of its gradient."""

# A row by distance has q_len + k_len entries. It is used only where that is small beside the
# queries themselves, so that no step of decoding costs in proportion to the cache's capacity.
_MOST_KEYS_PER_QUERY = 32
_FAINT_BIAS = -(2.0**15)


def translate(
    call: Call, differentiated: Differentiated | None = None, *, by_distance: bool = True
) -> Program:
    """The forward program, or the backward one that also gives these leaves' gradients."""
    q_len, k_len = call.shape[-2:]
    parts = () if call.mask is None else call.mask.parts()
    by_distance &= call.score_mod is not None or any(isinstance(x, FromFn) for x in parts)
    by_distance &= call.in_order and q_len > FEW_QUERIES and k_len <= _MOST_KEYS_PER_QUERY * q_len
    leaves, tree = jax.tree.flatten(call)
    widest = jax.dtypes.canonicalize_dtype(int)
    return _translate(tree, tuple(map(type_of, leaves)), differentiated, by_distance, widest)


def _allowed(call: Call, key: Array) -> Array:
    """`key` is the position that the kernel counts itself, with no array as long as the cache."""
    terms = list(operands(call.readable(), And))
    ranges = sort_terms(intersect(*(x for x in terms if not x.has_entry_per_key)))
    others = [x for x in terms if not any(x is each for each in ranges.intervals)]
    flags = [x.allows(call.positions) for x in others]
    if span := ranges.span(call.positions):
        flags += [span[0] <= key, key <= span[1]]
    allowed = functools.reduce(jnp.logical_and, flags)
    if call.bias is None or call.score_mod is not None:
        return allowed
    # Only the sign bit for a readable score with a very low bias: see NegligibleBias in plan.h.
    bits = jnp.where(call.bias.astype(jnp.float32) <= _FAINT_BIAS, jnp.int32(-(2**31)), -1)
    return jnp.where(allowed, bits, 0)


@functools.lru_cache(maxsize=256)
def _translate(
    tree: Any, types: Any, differentiated: Differentiated | None, by_distance: bool, _: Any
) -> Program:
    """The last argument keeps a trace with 64-bit types apart from one without."""
    like = tree.unflatten(types)
    splitter, builder = Splitter(like.shape, operations.lacks), _GraphBuilder()
    splitter.has_query_blocks = like.key_list is not None
    splitter.whole_calls = (cast(Any, jattn_murmur).__name__,)
    call = splitter.arrays(like)
    if by_distance:
        positions = call.positions
        splitter.distances = DistanceFinder(positions.query, positions.key, like.known_offset)
    score = splitter.supplied("score", jnp.float32)
    key = splitter.supplied("key", jnp.int32, "array") if like.in_order else call.positions.key

    def stage(function: Callable[..., Array], *inputs: Value, needs: Sequence[Any]) -> list[int]:
        if all(each is None for each in needs):
            return []
        return [builder.node(splitter.call(function, call, *inputs))]

    stages = Stages(
        stage(_allowed, key, needs=(call.mask, call.bias)),
        stage(Call.modified, score, needs=(call.score_mod, call.bias)),
        stage(lambda call: call.dropout.factor(call.positions), needs=(call.dropout,)),
    )
    if differentiated is not None and stages.modify:
        tangents = {
            i: splitter.array(number, types[i].update(shape=shape), "tangent")
            for number, (i, shape) in enumerate(differentiated, len(types))
        }
        d_score = splitter.supplied("d_score", jnp.float32)
        found = splitter.call(derivatives, call, score, d_score, tangents)
        stages = stages._replace(gradient=_gradient(builder.graph, *map(builder.node, found)))
    return assemble(builder.graph, stages, list(builder.operands))


def _gradient(graph: Graph, d_product: int, tangent: int) -> list[int]:
    d_score, zero = graph.add("d_score"), graph.constant(0.0)

    def if_unmasked(x: int) -> int:  # a masked score's gradient is 0, but may have met a NaN since
        return x if x == d_score else graph.add("select", graph.add("ne_f", d_score, zero), x, zero)

    additions = [
        graph.add(TRANSPOSES[read.operation], if_unmasked(x), *read.inputs, number=read.number)
        for read, x in graph.pull_back(tangent, d_score)
    ]
    return [*additions, if_unmasked(d_product)] if additions or d_product != d_score else []


class _GraphBuilder:
    """Turns the splitter's values into the kernel's nodes. Hoisted ones become arrays to read."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.operands: dict[Operand, int] = {}  # with their numbers
        self._nodes: dict[Value, int] = {}

    def node(self, result: Value) -> int:
        for value in inputs_first([result], lambda x: x.in_kernel and x not in self._nodes):
            if value not in self._nodes:
                self._nodes[value] = self._add(value)
        return self._nodes[result]

    def _add(self, value: Value) -> int:
        if value.name == "constant":
            return self.graph.constant(value.params["value"])
        if not value.in_kernel:
            return self._read("load_by_distance" if value.by_distance else "load", Operand(value))
        inputs = [self._nodes[x] for x in value.inputs]
        if value.name == "look_up":
            table, (index,) = value.params["table"], inputs
            if max(table.grid) > 1:
                index = self.graph.add("add_i", index, self._read("load", Operand(table, "start")))
            return self._read("gather", Operand(table, "table"), index)
        rule = operations.rule(self.graph, value) if inputs else None
        return rule(*inputs) if rule else self.graph.add(value.name)  # as "score" is

    def _read(self, operation: str, operand: Operand, *inputs: int) -> int:
        if not operations.kind_of(operand.value.dtype):
            raise Unsupported(f"an array of {operand.value.dtype}")
        tangent = "tangent" in operand.value.sources and operand.role != "start"
        number = self.operands.setdefault(operand, len(self.operands))
        return self.graph.add(operation, *inputs, number=number, tangent=tangent)
