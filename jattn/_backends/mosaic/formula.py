"""What happens to one score, traced from the call's own masks, modifiers and dropout."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends.mosaic.operations import PARAMETERS, lacks
from jattn._backends.mosaic.program import Instruction, Program
from jattn._backends.splitter.derivatives import derivatives
from jattn._backends.splitter.split import Splitter
from jattn._backends.splitter.values import Unsupported, Value, evaluate, inputs_first
from jattn._engine.call import Call

_MOST_INPUTS = 32  # each takes registers, of which a tile leaves few


class Formula:
    """Raises `Unsupported` if the kernel cannot compute it.

    Attributes:
        results: "score" and each array of `extras`. Where the call has them, also "allowed",
            "keep" (dropout's factor) and "slope" (the modifier's derivative).
        inputs: the values that XLA computes beforehand.
        operations: those that the kernel computes on each tile.
    """

    def __init__(self, call: Call, extras: dict[str, Array] | None = None, *, slope: bool = False):
        self._leaves, splitter = jax.tree.leaves((call, extras)), Splitter(call.shape, lacks)
        arrays = splitter.arrays((call, extras or {}))
        one_score = functools.partial(_one_score, slope=slope)
        score = splitter.supplied("score", jnp.float32)
        self.results: dict[str, Value] = splitter.call(one_score, score, *arrays)

        self._steps = list(inputs_first(self.results.values(), _runs_in_kernel))
        needed = [x for x in self._steps if x.name not in ("score", "constant")]
        self.operations = [x for x in needed if _runs_in_kernel(x)]
        self.inputs = [x for x in needed if not _runs_in_kernel(x)]
        if len(self.inputs) - len(extras or {}) > _MOST_INPUTS:
            raise Unsupported(f"a function of more than {_MOST_INPUTS} arrays or vector elements")

    def arrays(self) -> list[Array]:
        """The inputs, on the grid."""
        return [evaluate(value, self._leaves) for value in self.inputs]

    def program(self) -> Program:
        numbers = {value: number for number, value in enumerate(self._steps)}

        def instruction(value: Value) -> Instruction:
            if value.name == "constant":
                return Instruction("number", (), {"number": value.params["value"]})
            if value in self.inputs:
                params = {"index": self.inputs.index(value), "boolean": value.dtype == bool}
                return Instruction("input", (), params)
            params = {name: x for name, x in value.params.items() if name in PARAMETERS}
            return Instruction(value.name, tuple(numbers[x] for x in value.inputs), params)

        results = {
            name: [numbers[x] for x in inputs_first([value], _runs_in_kernel)]
            for name, value in self.results.items()
        }
        return Program(list(map(instruction, self._steps)), results)


def _runs_in_kernel(value: Value) -> bool:
    if value.in_kernel:
        return True
    if not value.inputs or any(x.shape for x in value.inputs) or value.shape or lacks(value):
        return False
    # The compiler folds constants. When decoding, a group's heads are a tile's rows, so what varies
    # with them and the key is as large as the scores.
    group, _, keys = value.grid[-3:]
    return not value.sources or value.per_score or (group > 1 and keys > 1)


def _one_score(score: Array, call: Call, extras: dict[str, Array], slope: bool) -> dict[str, Array]:
    results, score = dict(extras), score * call.scale
    results["score"] = call.modified(score)
    if slope and call.score_mod is not None:
        results["slope"] = derivatives(call, score, jnp.ones_like(score), {})[0]
    if call.bias is None:
        # A score must end in a sum. A last product would fuse, unrounded, with subtracting the
        # peak, and a huge score would then miss its own peak. Adding 0 would be optimised away.
        results["score"] += 2.0**-100
    if (allowed := call.allowed()) is not None:
        results["allowed"] = allowed
    if call.dropout is not None:
        results["keep"] = call.dropout.factor(call.positions)
    return results
