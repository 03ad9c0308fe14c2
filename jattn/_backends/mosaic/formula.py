"""What happens to one score, traced from the call's own masks, modifiers and dropout.

The trace is split in two. Whatever depends on the query alone or the key alone is linear in size,
so XLA computes it beforehand, with any operation: `slopes[head]`, `document[key]`. Only the rest is
replayed on each tile, and only the rest is limited to what `operations` lists.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._backends.mosaic.operations import PARAMETERS, obstacle
from jattn._backends.mosaic.program import Instruction, Program
from jattn._core.grid import map_axes
from jattn._core.jax_internals import Literal, constants_of, jaxpr_of
from jattn._core.varying import call_unmarked
from jattn._engine.call import Call

_WRAPPERS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_AXES = ("group", "query", "key")


@dataclass(eq=False)
class Value:
    """A variable of the trace: an array of the call, a literal, or an operation's result."""

    type: Any  # for one score
    varies: frozenset[str] = frozenset()  # of _AXES, "array" and "score"
    source: Any = None
    primitive: Any = None
    operands: Sequence["Value"] = ()
    params: dict[str, Any] = field(default_factory=dict)
    output: int = 0  # which of the operation's results it is

    @property
    def per_score(self) -> bool:
        return self.varies >= {"query", "key"}

    @property
    def obstacle(self) -> str | None:
        return obstacle(self.primitive.name, [x.type for x in self.operands], self.type)


class Formula:
    """Gives "score", and where the call has them "allowed", "keep" (dropout's factor) and "slope"
    (the modifier's derivative), as well as each array of `extras` by its name.
    """

    def __init__(self, call: Call, extras: dict[str, Array] | None = None, *, slope: bool = False):
        self.rank = call.positions.rank
        arrays = (call, extras or {})
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[self.rank :], x.dtype), arrays)
        score = jax.ShapeDtypeStruct((), jnp.float32)
        traced, results = jax.make_jaxpr(
            functools.partial(_one_score, slope=slope), return_shape=True
        )(score, *types)

        self.score = Value(score, frozenset({"score", *_AXES}))
        leaves = map(self._leaf, jax.tree.leaves(arrays), jax.tree.leaves(types))
        values = _replay(traced, [self.score, *leaves])
        self.results: dict[str, Value] = jax.tree.unflatten(jax.tree.structure(results), values)

        self.inputs: list[Value] = []
        self.obstacles: list[str] = []
        self.operations: list[Value] = []
        for value in self.results.values():
            self._place(value)

    def arrays(self) -> list[Array]:
        """The inputs, on the grid."""

        @functools.cache
        def compute(value: Value) -> Array:
            if value.primitive is None and value.varies:
                return value.source

            def bind(*operands: Array) -> Array:
                result = value.primitive.bind(*operands, **value.params)
                return result[value.output] if value.primitive.multiple_results else result

            if value.operands:
                return call_unmarked(map_axes(bind, self.rank), list(map(compute, value.operands)))
            constant = bind() if value.primitive else jnp.asarray(value.source, value.type.dtype)
            return lax.expand_dims(constant, range(self.rank))

        return [compute(value) for value in self.inputs]

    def program(self) -> Program:
        instructions: list[Instruction] = []

        @functools.cache
        def add(value: Value) -> int:
            if value is self.score:
                instruction = Instruction("score", (), {})
            elif value in self.inputs:
                params = {"index": self.inputs.index(value), "boolean": value.type.dtype == bool}
                instruction = Instruction("input", (), params)
            elif value.primitive is None:
                number = np.asarray(value.source, value.type.dtype)
                instruction = Instruction("number", (), {"number": number})
            else:
                params = {name: x for name, x in value.params.items() if name in PARAMETERS}
                operands = tuple(map(add, value.operands))
                instruction = Instruction(value.primitive.name, operands, params)
            instructions.append(instruction)
            return len(instructions) - 1

        return Program(instructions, {name: add(value) for name, value in self.results.items()})

    def _leaf(self, array: Array, type_: Any) -> Value:
        sizes = array.shape[self.rank - 3 : self.rank]
        axes = (axis for axis, size in zip(_AXES, sizes, strict=True) if size > 1)
        return Value(type_, frozenset({"array", *axes}), array)

    def _place(self, value: Value) -> None:
        if value is self.score or value in self.inputs or value in self.operations:
            return
        if value.primitive is None:
            if value.varies:
                self.inputs.append(value)
            return
        # Constants are folded by the compiler. When decoding, a group's heads are a tile's rows.
        better_inside = not value.varies or value.varies >= {"group", "key"}
        if not value.per_score and (value.obstacle or not better_inside):
            self.inputs.append(value)
            return
        self.operations.append(value)
        for operand in value.operands:
            self._place(operand)
        if value.obstacle:
            self.obstacles.append(value.obstacle)


def _one_score(score: Array, call: Call, extras: dict[str, Array], slope: bool) -> dict[str, Array]:
    results = dict(extras)
    score *= call.scale
    if call.score_mod is not None:
        modify = functools.partial(call.score_mod.modify, positions=call.positions)
        if slope:
            score, results["slope"] = jax.value_and_grad(modify)(score)
        else:
            score = modify(score)
    # A score must end in a sum. A last product would fuse, unrounded, with subtracting the peak,
    # and a huge score would then miss its own peak. Adding 0 would be optimised away.
    results["score"] = score + (2.0**-100 if call.bias is None else call.bias.astype(score.dtype))
    if (mask := call.readable()) is not None:
        results["allowed"] = mask.allows(call.positions)
    if call.dropout is not None:
        results["keep"] = call.dropout.apply(jnp.ones((), score.dtype), call.positions)
    return results


def _replay(traced: Any, arguments: Iterable[Value]) -> list[Value]:
    """The results of a jaxpr, with nested ones opened."""
    jaxpr = jaxpr_of(traced)
    constants = zip(jaxpr.constvars, constants_of(traced), strict=True)
    known = {variable: Value(variable.aval, source=x) for variable, x in constants}
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def find(atom: Any) -> Value:
        return Value(atom.aval, source=atom.val) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        operands, params = [find(atom) for atom in equation.invars], equation.params
        if equation.primitive.name in _WRAPPERS:
            results = _replay(params.get("jaxpr", params.get("call_jaxpr")), operands)
        else:
            results = [
                _operation(variable.aval, equation.primitive, operands, params, output)
                for output, variable in enumerate(equation.outvars)
            ]
        known.update(zip(equation.outvars, results, strict=True))
    return [find(atom) for atom in jaxpr.outvars]


def _operation(
    type_: Any, primitive: Any, operands: list[Value], params: dict[str, Any], output: int = 0
) -> Value:
    if primitive is lax.div_p and type_.dtype == jnp.float32:
        dividend, divisor = operands
        # A division takes ten instructions. Masks keep theirs, where a rounding could move an edge.
        if "score" in dividend.varies and not divisor.per_score:
            inverse = _operation(divisor.type, lax.integer_pow_p, [divisor], {"y": -1})
            return _operation(type_, lax.mul_p, [dividend, inverse], {})
    varies = frozenset().union(*(x.varies for x in operands))
    return Value(type_, varies, None, primitive, operands, params, output)
