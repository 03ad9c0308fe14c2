"""The part of a formula that runs on tiles, as plain data that can be pickled."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jattn._backends.mosaic.operations import OPERATIONS


class Instruction(NamedTuple):
    name: str  # of an operation; or "score", "input" or "number", which the kernel supplies
    operands: tuple[int, ...]  # earlier instructions
    params: dict[str, Any]


class Program(NamedTuple):
    instructions: list[Instruction]
    results: dict[str, list[int]]  # the instructions that each needs, its own last

    def on_tile(self, **supplied: Callable[..., Array]) -> Callable[[str], Array]:
        """Emits a result when it is asked for, so that a full tile pays nothing for the mask."""
        done: dict[int, Array] = {}

        def emit(result: str) -> Array:
            for index in self.results[result]:
                if index not in done:
                    name, operands, params = self.instructions[index]
                    fn = supplied.get(name) or OPERATIONS[name][0]
                    done[index] = fn(*(done[each] for each in operands), **params)
            return done[index]

        return emit
