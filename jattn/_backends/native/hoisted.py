"""The values of a trace that do not depend on both the query and the key.

There is at most one for each query or each key, so XLA computes them before the kernel runs, with
any operation it has. The kernel reads them as arrays on the grid.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from jattn._core.checks import Shape
from jattn._core.grid import map_axes
from jattn._core.varying import call_unmarked


@dataclass(frozen=True, eq=False)
class Hoisted:
    """A leaf of the call, a constant, or result `index` of an equation on other hoisted values."""

    shape: Shape  # as the trace of one score sees it
    dtype: Any
    grid: Shape  # how it varies from score to score
    leaves: frozenset[int] = frozenset()  # that it depends on
    tangent: bool = False
    constant: Any = None
    equation: Any = None
    inputs: tuple["Hoisted", ...] = field(default=(), repr=False)
    index: int = 0

    def evaluate(self, leaves: Sequence[Array]) -> Array:
        """[*grid, *shape]"""
        rank, used = len(self.grid), sorted(self.leaves)
        if self.equation is None and used:
            return leaves[used[0]].reshape(self.grid + self.shape)

        def one(*cell: Array) -> Array:
            given = {i: x[(None,) * rank] for i, x in zip(used, cell, strict=True)}
            return jnp.asarray(self._value(given, {}))

        if not used:
            return one()[(None,) * rank]
        return call_unmarked(map_axes(one, rank), [leaves[i] for i in used])

    def _value(self, leaves: dict[int, Array], done: dict[Any, Any]) -> Any:
        if self.equation is None:
            return leaves[min(self.leaves)] if self.leaves else self.constant
        key = id(self.equation), self.inputs
        if key not in done:
            primitive, inputs = self.equation.primitive, self.inputs
            found = primitive.bind(
                *(x._value(leaves, done) for x in inputs), **self.equation.params
            )
            done[key] = found if primitive.multiple_results else [found]
        return done[key][self.index]


class Operand(NamedTuple):
    """An array that the kernel's program reads."""

    value: Hoisted
    # One of the value's elements; or all of them, flat; or where in that each score's own begin.
    part: int | Literal["table", "start"]

    def evaluate(self, leaves: Sequence[Array]) -> Array:
        """On the grid, and of 32 bits unless it is an array of flags."""
        grid, size = self.value.grid, math.prod(self.value.shape)
        if self.part == "start":
            return (jnp.arange(math.prod(grid), dtype=jnp.int32) * size).reshape(grid)
        x = self.value.evaluate(leaves)
        if x.dtype == jnp.bool_:
            x = -x.astype(jnp.int32) if self.part == "table" else x
        elif x.dtype.itemsize < 4:
            x = x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)
        if self.part == "table":
            return x.reshape(*[1] * len(grid), x.size)
        return x.reshape(*grid, size)[..., self.part]
