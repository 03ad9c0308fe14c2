"""From a function of one score to scalar operations that a kernel has, on hoisted values.

What does not depend on both positions, or does so only through their distance, is linear in size.
XLA computes that beforehand, with any operation. The rest is unrolled into scalars for the kernel.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jattn._backends.splitter import indexing
from jattn._backends.splitter.distance import DistanceFinder
from jattn._backends.splitter.rewrites import rewrite
from jattn._backends.splitter.values import Unsupported, Value
from jattn._core.checks import Shape
from jattn._core.functions.user_function import type_of
from jattn._core.jax_internals import Literal, called_trace, constants_of, jaxpr_of

# Of a value for each query, key or score. Without a limit, memory would not be linear in length.
_MOST_ELEMENTS = 256
_IDENTITIES = ("convert_element_type", "copy", "stop_gradient", "broadcast_in_dim", "squeeze")


class Splitter:
    """Makes each value once, however many of the traced functions compute it.

    Args:
        grid: the shape of the scores.
        lacks: the kernel's table of operations. It names what it lacks to compute a value.
    """

    def __init__(self, grid: Shape, lacks: Callable[[Value], str | None]) -> None:
        self.distances: DistanceFinder | None = None  # set it if the kernel reads rows by distance
        self.has_query_blocks = False  # in place of the key/value heads, as with a key list
        self.whole_calls: Collection[str] = ()  # the jitted functions that the kernel has, by name
        self._grid, self._lacks, self._uniform = grid, lacks, (1,) * len(grid)
        self._made: dict[Any, Value] = {}

    def array(self, index: int, like: Any, source: str = "array") -> Value:
        """Stands for one of the arrays on the grid that `evaluate` will be given."""
        grid, shape = like.shape[: len(self._grid)], like.shape[len(self._grid) :]
        sources = [source, "query block"] if self.has_query_blocks and grid[-4] > 1 else [source]
        return Value("array", shape, like.dtype, grid, index=index, sources=frozenset(sources))

    def arrays(self, tree: Any) -> Any:
        """The same for all leaves of a pytree, numbered in order."""
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, [self.array(i, x) for i, x in enumerate(leaves)])

    def supplied(self, name: str, dtype: Any, source: str = "score") -> Value:
        """A scalar that only the kernel has."""
        sources = frozenset([source])
        return Value(name, (), np.dtype(dtype), self._grid, sources=sources, in_kernel=True)

    def call(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """The function's results as values. It takes and gives pytrees."""
        # With no mesh in it, a trace can run on any device's share.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            types = jax.tree.map(type_of, inputs)
            trace, results = jax.make_jaxpr(function, return_shape=True)(*types)
        values = self._run(trace, jax.tree.leaves(inputs))
        return jax.tree.unflatten(jax.tree.structure(results), values)

    def _run(self, trace: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = jaxpr_of(trace)
        constants = zip(jaxpr.constvars, constants_of(trace), strict=True)
        known = {name: self._constant(x, name.aval) for name, x in constants}
        known |= zip(jaxpr.invars, inputs, strict=True)

        def find(x: Any) -> Value:
            return self._constant(x.val, x.aval) if isinstance(x, Literal) else known[x]

        for equation in jaxpr.eqns:
            if equation.effects:
                raise Unsupported(f"{equation.primitive.name} with a side effect")
            operands = tuple(map(find, equation.invars))
            name, params = equation.primitive.name, equation.params
            if name == "jit" and params["name"] in self.whole_calls:
                name = params["name"]
            elif (inner := called_trace(equation)) is not None:
                known |= zip(equation.outvars, self._run(inner, operands), strict=True)
                continue
            if name == "optimization_barrier":  # as in the derivative of `jax.checkpoint`
                known |= zip(equation.outvars, operands, strict=True)
                continue
            for index, result in enumerate(equation.outvars):
                fields = {"params": params, "primitive": equation.primitive, "index": index}
                known[result] = self._place(self._new(name, result.aval, operands, **fields))
        return [find(x) for x in jaxpr.outvars]

    def _new(self, name: str, like: Any, inputs: Sequence[Value], **fields: Any) -> Value:
        grid = tuple(map(max, self._uniform, self._uniform, *(x.grid for x in inputs)))
        fields.setdefault("sources", frozenset().union(*(x.sources for x in inputs)))
        return Value(name, like.shape, like.dtype, grid, tuple(inputs), **fields)

    def _constant(self, x: Any, like: Any) -> Value:
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.extended):  # a random key
            return self._new("constant", like, (), params={"value": x})
        x = np.asarray(x, like.dtype)
        value = self._new("constant", x, (), params={"value": x})
        return self._made.setdefault((x.dtype, x.shape, x.tobytes()), value)

    def _place(self, value: Value) -> Value:
        key: Any = value.name, value.inputs, value.index, value.dtype, *value.params.items()
        try:
            hash(key)
        except TypeError:  # a few primitives have lists among their parameters
            key = value
        if key not in self._made:
            try:
                self._made[key] = self._hoisted(value) or self._in_kernel(value)
            except Unsupported as error:
                reason = {"reason": str(error)}
                self._made[key] = replace(value, name="unsupported", params=reason, in_kernel=True)
        return self._made[key]

    def _hoisted(self, value: Value) -> Value | None:
        name, inputs, size = value.name, value.inputs, math.prod(value.shape)
        for each in inputs:
            if each.name == "unsupported":
                raise Unsupported(each.params["reason"])
        if name.startswith("custom_"):
            through = "a parameter's gradient through custom_vjp"
            raise Unsupported(through if name == "custom_lin" else name)
        if name in _IDENTITIES and (inputs[0].shape, inputs[0].dtype) == (value.shape, value.dtype):
            return inputs[0]
        if name == "convert_element_type" and size == 1 and _is_whole_number(inputs[0]):
            return self._constant(inputs[0].params["value"].astype(value.dtype), value)
        hoistable = not any(each.in_kernel for each in inputs)
        if hoistable and value.ignores_positions:
            return value
        if size > _MOST_ELEMENTS:
            raise Unsupported(f"{name} that gives {size} numbers for each position")
        if not hoistable:
            return None
        if not value.per_score:
            if self.distances:
                self.distances.follow(value)
            return value
        if self.distances and self.distances.is_by_distance(name, inputs):
            return replace(value, by_distance=True)
        # An array with an entry for each score can be converted whole, from any type.
        return value if name == "convert_element_type" and inputs[0].name == "array" else None

    def _in_kernel(self, value: Value) -> Value:
        name, inputs = value.name, value.inputs
        if any(0 in x.shape for x in inputs):
            raise Unsupported(f"{name} of an empty array")
        if name in ("gather", "dynamic_slice"):
            return self._look_up(value)
        if name == "cond":  # every branch runs, as under `vmap`
            if "tangent" in value.sources:  # a branch that is not taken could add 0 / 0 to it
                raise Unsupported("cond on a parameter with a gradient")
            cases = [self._run(x, inputs[1:])[value.index] for x in value.params["branches"]]
            return self.call(lax.select_n, inputs[0], *cases)
        if rearrange := indexing.rearrangement(name, value.params, value.shape):
            return self._vector(rearrange(*map(self._elements, inputs))[value.index], value)
        if name == "div" and value.dtype == np.float32 and (product := self._as_product(*inputs)):
            return product
        if missing := self._lacks(value):
            if (simpler := rewrite(value)) is None:
                raise Unsupported(missing)
            return self.call(simpler, *inputs)
        scalar = replace(value, shape=(), in_kernel=True)
        elements = np.broadcast(*map(self._elements, inputs))
        return self._vector([replace(scalar, inputs=each) for each in elements], value)

    def _as_product(self, x: Value, divisor: Value) -> Value | None:
        """A division is slow. Masks mostly keep theirs, as a rounding could move an edge."""
        if divisor.name == "constant":  # as XLA does, so `floor(x / 41)` steps at the same places
            with np.errstate(all="ignore"):
                return self.call(lax.mul, x, self._constant(1 / divisor.params["value"], divisor))
        is_small = divisor.by_distance or not (divisor.per_score or divisor.in_kernel)
        if is_small and "score" in x.sources:
            return self.call(lambda x, y: x * (1 / y), x, divisor)
        return None

    def _look_up(self, value: Value) -> Value:
        table, *indices = value.inputs
        entry = replace(value, name="look_up", shape=(), params={"table": table}, in_kernel=True)
        if table.in_kernel or table.by_distance:
            raise Unsupported(f"{value.name} from an array that depends on both query and key")
        if missing := self._lacks(entry):
            raise Unsupported(missing)
        flat, inside = self.call(functools.partial(indexing.flat_indices, value), *indices)
        found = self._vector(
            [replace(entry, inputs=(i,)) for i in self._elements(flat).flat], value
        )
        if value.params.get("mode") != lax.GatherScatterMode.FILL_OR_DROP:
            return found
        fill = self._constant(np.full(value.shape, value.params["fill_value"], value.dtype), value)
        return self.call(lax.select, inside, found, fill)

    def _elements(self, value: Value) -> np.ndarray:
        """An array of its scalar values."""
        if value.name == "unsupported":
            raise Unsupported(value.params["reason"])
        if value.name == "vector" or not value.shape:
            found = list(value.inputs) if value.shape else [value]
        elif value.name == "constant":
            found = [self._constant(x, value) for x in value.params["value"].flat]
        else:
            element = replace(value, name="element", shape=(), inputs=(value,), params={})
            found = [
                self._made.setdefault((value, i), replace(element, index=i))
                for i in range(math.prod(value.shape))
            ]
        return np.array(found, object).reshape(value.shape)

    def _vector(self, elements: Any, like: Value) -> Value:
        scalars = tuple(np.array(elements, object).flat)
        if not like.shape:
            return scalars[0]
        return replace(like, name="vector", inputs=scalars, in_kernel=True)


def _is_whole_number(value: Value) -> bool:
    """NumPy converts these as XLA does, which is not true of floats."""
    return value.name == "constant" and value.dtype.kind in "biu"
