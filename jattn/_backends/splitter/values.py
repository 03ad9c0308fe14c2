"""The values in the trace of one score, and how XLA computes those that are hoisted."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jattn._core.checks import Shape
from jattn._core.grid import map_axes
from jattn._core.varying import call_unmarked


class Unsupported(Exception):
    """A trace has something that the kernel lacks. The message names it."""


@dataclass(frozen=True, eq=False)
class Value:
    """One node of the trace. Unless it is `in_kernel`, it can be hoisted: XLA computes it first.

    Its name is that of a JAX primitive, that of an input that the kernel supplies, or one of:
        array: number `index` of the call's arrays.
        constant: `params["value"]`.
        element: entry `index` of its flattened input.
        vector: its inputs, which are scalars, in this shape.
        look_up: the entry of the flattened `params["table"]` that its input names.
        unsupported: an error, `params["reason"]`, if a result turns out to need it.
    """

    name: str
    shape: Shape  # as the function of one score sees it
    dtype: Any
    grid: Shape  # its size along each axis of the scores: 1 where it does not vary
    inputs: tuple["Value", ...] = field(default=(), repr=False)
    params: Mapping[str, Any] = field(default_factory=dict)
    primitive: Any = None
    index: int = 0  # which of the primitive's results
    sources: frozenset[str] = frozenset()  # of "array", "tangent", "score" and "query block"
    in_kernel: bool = False
    by_distance: bool = False  # it depends on the positions only through `query - key`

    @property
    def per_score(self) -> bool:
        return self.grid[-1] > 1 and self._by_query

    @property
    def ignores_positions(self) -> bool:
        return self.grid[-1] == 1 and not self._by_query and not self.in_kernel

    @property
    def _by_query(self) -> bool:
        return self.grid[-2] > 1 or "query block" in self.sources


def inputs_first(results: Iterable[Value], descend: Callable[[Value], bool]) -> Iterator[Value]:
    """Each value that the results need, once. It follows the inputs only where `descend` says so.

    There is no recursion, as users write chains of hundreds of operations.
    """
    seen, waiting = set(), [(value, False) for value in results][::-1]
    while waiting:
        value, ready = waiting.pop()
        if value.name == "unsupported":
            raise Unsupported(value.params["reason"])
        if ready:
            yield value
        elif value not in seen:
            seen.add(value)
            waiting.append((value, True))
            waiting += [(each, False) for each in value.inputs[::-1] if descend(value)]


def evaluate(value: Value, arrays: Sequence[Array]) -> Array:
    """A hoisted value as [*grid, *shape]. One by distance has a grid of [..., 1, distances]."""
    if value.name == "array":
        return arrays[value.index]
    steps, rank = list(inputs_first([value], lambda _: True)), len(value.grid)
    leaves = [each for each in steps if each.name == "array"]

    def for_one_score(*given: Array) -> Array:
        done: dict[Value, Any] = dict(zip(leaves, given, strict=True))
        for step in steps:
            if step not in done:
                done[step] = _compute(step, *(done[each] for each in step.inputs))
        return jnp.asarray(done[value])

    if not leaves:
        return for_one_score()[(None,) * rank]
    given = [arrays[each.index] for each in leaves]
    if value.by_distance:
        given = [_at_each_distance(x, rank, *value.grid[-2:]) for x in given]
    return call_unmarked(map_axes(for_one_score, rank), given)


def _compute(step: Value, *inputs: Any) -> Any:
    if step.name == "constant":
        return step.params["value"]
    if step.name == "element":
        return jnp.ravel(inputs[0])[step.index]
    result = step.primitive.bind(*inputs, **step.params)
    return result[step.index] if step.primitive.multiple_results else result


def _at_each_distance(x: Array, rank: int, q_len: int, k_len: int) -> Array:
    """Replaces the positions by one pair for each distance: the scores' first row and column.

    Entry `i - j + k_len - 1` stands for the query of index i and the key of index j.
    """
    if x.shape[rank - 2 : rank] == (1, 1):
        return x
    distance = jnp.arange(1 - k_len, q_len, dtype=np.int32)[(None,) * (rank - 1)]
    is_query = x.shape[-2] > 1
    return x[..., :1, :1] + jnp.maximum(distance if is_query else -distance, 0)
