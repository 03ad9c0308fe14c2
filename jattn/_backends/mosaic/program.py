"""The part of a formula that runs on tiles, as plain data."""

import functools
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
    results: dict[str, int]

    def on_tile(self, **supplied: Callable[..., Array]) -> Callable[[str], Array]:
        """Emits a result when it is asked for, so that a full tile pays nothing for the mask."""

        @functools.cache
        def emit(index: int) -> Array:
            name, operands, params = self.instructions[index]
            fn = supplied.get(name) or OPERATIONS[name][0]
            return fn(*map(emit, operands), **params)

        return lambda name: emit(self.results[name])
