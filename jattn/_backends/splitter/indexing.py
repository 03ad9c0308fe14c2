"""The primitives that move elements: by fixed indices, or by those that each score computes."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._backends.splitter.values import Value
from jattn._core.checks import Shape


def rearrangement(name: str, params: Mapping[str, Any], shape: Shape) -> Callable[..., Any] | None:
    """The primitive as a NumPy function that gives a list of results, if it only moves elements."""

    def broadcast(x: np.ndarray) -> list[np.ndarray]:
        new = tuple(set(range(len(shape))) - set(params["broadcast_dimensions"]))
        return [np.broadcast_to(np.expand_dims(x, new), shape)]

    def cut(x: np.ndarray) -> list[np.ndarray]:
        steps = params["strides"] or [1] * x.ndim
        return [x[tuple(map(slice, params["start_indices"], params["limit_indices"], steps))]]

    if name in ("squeeze", "copy", "stop_gradient"):
        return lambda x: [x.reshape(shape)]
    rules: dict[str, Any] = {
        "broadcast_in_dim": broadcast,
        "slice": cut,
        "reshape": lambda x: [x.transpose(params["dimensions"] or range(x.ndim)).reshape(shape)],
        "transpose": lambda x: [x.transpose(params["permutation"])],
        "rev": lambda x: [np.flip(x, params["dimensions"])],
        "concatenate": lambda *xs: [np.concatenate(xs, params["dimension"])],
        "stack": lambda *xs: [np.stack(xs, params["axis"])],
        "unstack": lambda x: list(np.moveaxis(x, params["axis"], 0)),
        "split": lambda x: np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"]),
    }
    return rules.get(name)


def flat_indices(value: Value, *indices: Array) -> tuple[Array, Array]:
    """For a `gather` or `dynamic_slice`: where each result lies in the flattened table.

    Also whether its index was in range.
    """
    shape, sizes = value.inputs[0].shape, value.params["slice_sizes"]
    if value.name == "gather":
        return _gathered(shape, value.shape, value.params, *indices)
    flat, inside = _flat(shape, sizes, dict(enumerate(indices)))
    return flat + _offsets(shape, sizes), inside


def _flat(shape: Shape, sizes: Shape, starts: dict[int, Array]) -> tuple[Array, Array]:
    """Where a slice begins once XLA has moved it inside the table, and whether it lay inside."""
    flat: Any = np.int32(0)
    inside: Any = np.True_
    for axis, start in starts.items():
        last = min(shape[axis] - sizes[axis], jnp.iinfo(start.dtype).max)
        moved = jnp.clip(start, 0, last)
        flat = flat + moved.astype(jnp.int32) * math.prod(shape[axis + 1 :])
        inside = inside & (moved == start)
    return flat, inside


def _offsets(shape: Shape, sizes: Shape) -> np.ndarray:
    """Of each element of a slice, from its first."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return np.tensordot(strides, np.indices(sizes), 1).astype(np.int32)


def _gathered(
    shape: Shape, result: Shape, params: Mapping[str, Any], indices: Array
) -> tuple[Array, Array]:
    numbers, sizes, batch = params["dimension_numbers"], params["slice_sizes"], indices.shape[:-1]
    starts = {axis: indices[..., i] for i, axis in enumerate(numbers.start_index_map)}
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts |= {axis: lax.broadcasted_iota(jnp.int32, batch, along) for axis, along in pairs}
    flat, inside = (
        jnp.broadcast_to(jnp.expand_dims(jnp.broadcast_to(x, batch), numbers.offset_dims), result)
        for x in _flat(shape, sizes, starts)
    )
    within = [n if axis in numbers.offset_dims else 1 for axis, n in enumerate(result)]
    return flat + _offsets(shape, sizes).reshape(within), inside
