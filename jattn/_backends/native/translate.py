"""From the trace of one score to a graph for the kernel, and arrays for XLA to compute first.

A value that depends on both the query and the key belongs to the kernel. It is a NumPy array of
the graph's values, so a short vector, such as a pair of coordinates, is simply unrolled.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jattn._backends.native import indexing, primitives
from jattn._backends.native.graph import Graph, Unsupported
from jattn._backends.native.hoisted import Hoisted, Operand
from jattn._core.jax_internals import Literal, constants_of, jaxpr_of

Value = Hoisted | np.ndarray

# Of a value for each query, key or score. Without a limit, memory would not be linear in length.
_MOST_ELEMENTS = 256
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "checkpoint", "remat2")
_REDUCTIONS = {f"reduce_{x}": x for x in ("max", "min", "and", "or", "xor")}
_REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}


class Translator:
    def __init__(self, rank: int) -> None:
        self.graph = Graph()
        self.operands: list[Operand] = []
        self._uniform = (1,) * rank

    def call(self, function: Callable[..., Any], *inputs: Value, types: Sequence[Any]) -> Any:
        """The values of a function's results. `types` have the inputs' shapes and dtypes."""
        structs = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types)
        # With no mesh in it, a trace can run on any device's share.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return self._run(jax.make_jaxpr(function)(*structs), inputs)

    def values(self, x: Value) -> np.ndarray:
        """As the kernel's values. Reading an array costs nothing until a result needs it."""
        if not isinstance(x, Hoisted):
            return x
        if x.constant is not None:
            found = [self.graph.constant(each) for each in np.ravel(x.constant)]
        else:
            found = [self.read("load", Operand(x, i)) for i in range(math.prod(x.shape))]
        return np.array(found, int).reshape(x.shape)

    def read(self, operation: str, operand: Operand, *inputs: int) -> int:
        if not primitives.kind_of(operand.value.dtype):
            raise Unsupported(f"an array of {operand.value.dtype}")
        if operand not in self.operands:
            self.operands.append(operand)
        tangent = operand.value.tangent and operand.part != "start"
        number = self.operands.index(operand)
        return self.graph.add(operation, *inputs, number=number, tangent=tangent)

    def _run(self, trace: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = jaxpr_of(trace)
        constants = zip(jaxpr.constvars, constants_of(trace), strict=True)
        known: dict[Any, Value] = {name: self._constant(x, name.aval) for name, x in constants}
        known |= zip(jaxpr.invars, inputs, strict=True)

        def value(x: Any) -> Value:
            return self._constant(x.val, x.aval) if isinstance(x, Literal) else known[x]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [value(x) for x in equation.invars])
            known |= zip(equation.outvars, results, strict=True)
        return [value(x) for x in jaxpr.outvars]

    def _constant(self, x: Any, like: Any) -> Hoisted:
        if jnp.issubdtype(like.dtype, jax.dtypes.extended):
            raise Unsupported(f"a constant of {like.dtype}")
        return Hoisted(like.shape, like.dtype, self._uniform, constant=np.asarray(x, like.dtype))

    def _equation(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        types = [x.aval for x in equation.outvars]
        if name in _CALLS:
            return self._run(params.get("jaxpr") or params["call_jaxpr"], inputs)
        if equation.effects or name.startswith("custom_"):
            raise Unsupported(name)
        hoisted = [x for x in inputs if isinstance(x, Hoisted)]
        grid = np.broadcast_shapes(self._uniform, *(x.grid for x in hoisted))
        # An array with an entry for each score is converted whole, as the kernel lacks some types.
        early = len(hoisted) == len(inputs) and (1 in grid[-2:] or name == "convert_element_type")
        size = max((math.prod(x.shape) for x in types), default=0)
        if size > _MOST_ELEMENTS and not (early and grid[-2:] == (1, 1)):
            raise Unsupported(f"{name} that gives {size} numbers for each position")
        if not early:
            return self._per_score(equation, inputs)
        if size == 1 and hoisted and _keeps_constant(name, hoisted[0].constant, types[0]):
            return [self._constant(np.reshape(hoisted[0].constant, types[0].shape), types[0])]
        leaves = frozenset().union(*(x.leaves for x in hoisted))
        tangent = any(x.tangent for x in hoisted)
        return [
            Hoisted(x.shape, x.dtype, grid, leaves, tangent, None, equation, tuple(hoisted), i)
            for i, x in enumerate(types)
        ]

    def _per_score(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        types, result = [x.aval for x in equation.invars], equation.outvars[0].aval
        dtypes = [x.dtype for x in types]
        if rewritten := primitives.rewritten(name, params, dtypes) or _rewritten(name, params):
            return list(self.call(rewritten, *inputs, types=types))
        if any(0 in x.shape for x in types):
            raise Unsupported(f"{name} of an empty array")
        if name == "div" and dtypes[1] == np.float32 and (divisor := _known(inputs[1])) is not None:
            # As XLA does, so that `floor(x / 41)` steps at the same places on every backend.
            with np.errstate(all="ignore"):
                name, inputs = "mul", [inputs[0], self._constant(1 / divisor, types[1])]
        if name in ("gather", "dynamic_slice"):
            return [indexing.look_up(self, equation, inputs)]
        if name == "cond":  # every branch runs, as under `vmap`
            if any(map(self._is_tangent, inputs)):  # a branch not taken could give it 0 / 0
                raise Unsupported("cond on a value with a gradient")
            branches = zip(*(self._run(x, inputs[1:]) for x in params["branches"]), strict=True)
            return [
                self._map("select_n", [inputs[0], *cases], dtypes[:1], x.aval.dtype)
                for cases, x in zip(branches, equation.outvars, strict=True)
            ]
        if name in _REDUCTIONS:
            axes = params["axes"]
            terms = np.moveaxis(self.values(inputs[0]), axes, range(len(axes)))
            return [
                functools.reduce(
                    lambda *pair: self._map(_REDUCTIONS[name], pair, dtypes, result.dtype),
                    map(np.asarray, terms.reshape(-1, *result.shape)),
                )
            ]
        if rearrange := indexing.rearrangement(name, params, result.shape):
            return [np.asarray(x) for x in rearrange(*map(self.values, inputs))]
        return [self._map(name, inputs, dtypes, result.dtype)]

    def _is_tangent(self, x: Value) -> bool:
        return x.tangent if isinstance(x, Hoisted) else not self.graph.tangents.isdisjoint(x.flat)

    def _map(self, name: str, inputs: Sequence[Value], dtypes: list[Any], to: Any) -> np.ndarray:
        rule = primitives.elementwise(self.graph, name, dtypes, to)
        elements = np.broadcast(*map(self.values, inputs))
        return np.array([rule(*map(int, each)) for each in elements], int).reshape(elements.shape)


def _known(x: Value) -> np.ndarray | None:
    return x.constant if isinstance(x, Hoisted) else None


def _rewritten(name: str, params: dict[str, Any]) -> Callable[..., Any] | None:
    """A product of short vectors or matrices, as a sum."""
    if name != "dot_general" or any(params["dimension_numbers"][1]):
        return None
    (left, right), _ = params["dimension_numbers"]

    def product(x: jax.Array, y: jax.Array) -> jax.Array:
        count = len(left)
        x, y = jnp.moveaxis(x, left, range(-count, 0)), jnp.moveaxis(y, right, range(-count, 0))
        x = lax.expand_dims(x, range(x.ndim - count, x.ndim + y.ndim - 2 * count))
        y = lax.expand_dims(y, range(x.ndim - y.ndim))
        dtype = params["preferred_element_type"] or x.dtype
        return (x.astype(dtype) * y.astype(dtype)).sum(tuple(range(-count, 0)), dtype)

    return product


def _keeps_constant(name: str, constant: np.ndarray | None, to: Any) -> bool:
    """Does it only reshape or convert a known number? XLA converts floats in a way of its own."""
    if constant is None or name not in ("broadcast_in_dim", "convert_element_type"):
        return False
    return not jnp.issubdtype(constant.dtype, jnp.inexact) or to.dtype == constant.dtype
