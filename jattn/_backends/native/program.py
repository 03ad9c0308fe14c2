"""All that a call does to a score besides the softmax, as a short program for the kernel.

Masks, modifiers, the bias, dropout and an int8 cache's scales all come the same way: their own JAX
code is traced on a tile of one score, and the trace is translated. So does their derivative.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jattn._backends.native.graph import Graph, Node, Unsupported
from jattn._backends.native.hoisted import Hoisted, Operand
from jattn._backends.native.translate import Translator
from jattn._core.checks import Shape
from jattn._engine.call import Call
from jattn.masks._normal_form import sort_terms

Differentiated = tuple[tuple[int, Shape], ...]
"""Leaves of a call by their position, each with the shape of its gradient."""


class Stages(NamedTuple):
    """The values that each stage computes, its result last. See `Stage` in src/call.h."""

    mask: Sequence[int] = ()
    modify: Sequence[int] = ()
    factor: Sequence[int] = ()
    gradient: Sequence[int] = ()


@dataclass(frozen=True)
class Program:
    stages: list[tuple[int, int, int]]  # each one's first instruction, its end, and its result
    code: list[tuple[str, int, int, int, int]]  # as `Instruction` in src/call.h
    registers: int
    arrays: list[Operand]  # what it reads; of the call's leaves
    gradients: list[Operand]  # what it adds to; of those and, after them, the moving ones' tangents


def translate(call: Call, differentiated: Differentiated | None = None) -> Program:
    """For the forward pass, or for a backward pass that also differentiates the `moving` leaves."""
    leaves, tree = jax.tree.flatten(call)
    types = tuple((x.shape, x.dtype) for x in leaves)
    widest = jax.dtypes.canonicalize_dtype(int)
    return _translate(tree, types, call.positions.rank, call.in_order, differentiated, widest)


def _allowed(key: Array, call: Call) -> Array:
    sorted_terms, positions = sort_terms(call.readable()), call.positions
    terms = [sorted_terms.valid_keys(), sorted_terms.array()]
    terms += [
        x.allows(positions) for x in (*sorted_terms.segments, sorted_terms.rest) if x is not None
    ]
    if span := sorted_terms.span(positions):
        terms += [span[0] <= key, key <= span[1]]
    return functools.reduce(jnp.logical_and, [x for x in terms if x is not None])


def _factor(_: Array, call: Call) -> Array:
    one = jnp.ones((1,) * call.positions.rank, jnp.float32)
    factors = [] if call.dropout is None else [call.dropout.apply(one, call.positions)]
    factors += [] if call.v_scale is None else [call.v_scale]
    return functools.reduce(jnp.multiply, factors).astype(jnp.float32)


def _modified(score: Array, call: Call) -> Array:
    if call.k_scale is not None:
        score *= call.k_scale.astype(score.dtype)
    if call.score_mod is not None:
        score = call.score_mod.modify(score, call.positions)
    return score if call.bias is None else score + call.bias.astype(score.dtype)


@functools.lru_cache(maxsize=256)
def _translate(
    tree: Any, types: Any, rank: int, in_order: bool, differentiated: Differentiated | None, _: Any
) -> Program:
    """The last argument keeps a trace with 64-bit types apart from one without."""
    translator, cell = Translator(rank), (1,) * rank
    graph, count, positions = translator.graph, len(types), [i for i, _ in differentiated or ()]
    tangents = [(shape, types[i][1]) for i, shape in differentiated or ()]
    leaves = [
        Hoisted(cell + shape[rank:], dtype, shape[:rank], frozenset([i]), tangent=i >= count)
        for i, (shape, dtype) in enumerate([*types, *tangents])
    ]
    call, score = jax.tree.unflatten(tree, leaves[:count]), np.full(cell, graph.add("score"))
    # The kernel counts the keys itself, so a step of decoding needs no flag for each slot.
    key = np.full(cell, graph.add("key")) if in_order else call.positions.key

    def trace(function: Callable[..., Any], *inputs: Any) -> list[int]:
        like = [
            x if isinstance(x, Hoisted) else jax.ShapeDtypeStruct(cell, "i4" if x is key else "f4")
            for x in inputs
        ]
        results = translator.call(function, *inputs, types=like)
        return [translator.values(x).item() for x in results]

    def stage(function: Callable[[Array, Call], Array], first: Any, *needs: Any) -> list[int]:
        if all(each is None for each in needs):
            return []
        return trace(lambda x, *xs: function(x, tree.unflatten(xs)), first, *leaves[:count])

    def linearized(score: Array, d_score: Array, *arrays: Array) -> tuple[Array, Array]:
        def modified(score: Array, *moved: Array) -> Array:
            given = dict(enumerate(arrays[:count])) | dict(zip(positions, moved, strict=True))
            return _modified(score, tree.unflatten(given.values()))

        try:
            result, derivative = jax.linearize(modified, score, *(arrays[i] for i in positions))
        except (NotImplementedError, TypeError, ValueError) as error:  # it may still run forward
            raise Unsupported(f"a derivative that JAX cannot take ({error})") from error
        return result, derivative(d_score, *arrays[count:])

    stages = Stages(
        stage(_allowed, key, call.mask, call.bias),
        stage(_modified, score, call.k_scale, call.score_mod, call.bias),
        stage(_factor, score, call.dropout, call.v_scale),
    )
    if differentiated is not None and stages.modify:
        tangent = np.full(cell, graph.add("tangent", tangent=True))
        result, d_result = trace(linearized, score, tangent, *leaves)
        stages = stages._replace(modify=[result], gradient=_gradient(graph, d_result))
    return _assemble(graph, stages, translator.operands)


def _gradient(graph: Graph, d_result: int) -> list[int]:
    d_score, zero = graph.add("d_score"), graph.constant(0.0)
    d_product, additions = zero, []
    for source, cotangent in graph.pull_back(d_result, d_score):
        if cotangent != d_score:  # a masked score's gradient is 0, but may have met a NaN since
            cotangent = graph.add("select", graph.add("ne_f", d_score, zero), cotangent, zero)
        if source.operation == "tangent":
            d_product = cotangent
        else:
            operation = "scatter" if source.operation == "gather" else "accumulate"
            additions.append(graph.add(operation, cotangent, *source.inputs, number=source.number))
    return [d_score, *additions, d_product] if additions or d_product != d_score else []


def _assemble(graph: Graph, stages: Stages, operands: list[Operand]) -> Program:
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
        if operation in ("load", "gather", "accumulate", "scatter"):
            numbers = arrays if operation in ("load", "gather") else gradients
            c = numbers.setdefault(operands[number], len(numbers))
        elif operation == "constant":
            c = number
        register = 0
        if inputs and operation not in ("accumulate", "scatter"):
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
