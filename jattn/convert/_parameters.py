"""Turns PyTorch's matrices into a layer's parameters, and those into a `Converted`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jattn.convert._converted import Converted
from jattn.convert._weights import Weights

Params = dict[str, Any]


class Plan(NamedTuple):
    """What the config says about a layer. No weights are needed until `read` is called."""

    layer: type
    settings: dict[str, Any]
    module: str
    read: Callable[[Weights], Params]
    unused_weights: str = ""


class Kernel(NamedTuple):
    """A projection of the layer: its name there, and the shapes of its input and output."""

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def params(self, weight: np.ndarray, bias: np.ndarray | None) -> Params:
        """From PyTorch's [outputs, inputs], in which all heads are joined."""
        kernel = {"kernel": weight.T.reshape(*self.inputs, *self.outputs)}
        return {self.name: kernel | ({} if bias is None else {"bias": bias.reshape(self.outputs)})}


def read_projections(
    module: Weights,
    projections: Mapping[str, str],
    kernels: Mapping[str, Kernel],
    *,
    groups: Callable[[str], int] = lambda letters: 1,
    biased: str = "",
    transposed: bool = False,
) -> Params:
    """Reads the `kernels`. `projections` says which of their letters each matrix holds.

    A fused matrix holds its letters' rows in turn, once for each of its `groups`. A matrix may be
    absent if later ones hold the same letters.
    """
    params: Params = {}
    for index, (spellings, letters) in enumerate(projections.items()):
        name, later = module.spelling(spellings), "".join([*projections.values()][index + 1 :])
        parts = [kernels[letter] for letter in letters if letter in kernels]
        is_replaced = set(letters) <= set(later) and not module.has(f"{name}.weight")
        if not parts or parts[0].name in params or is_replaced:
            continue
        rows, inputs = [math.prod(part.outputs) for part in parts], math.prod(parts[0].inputs)
        if transposed:
            matrix = module.take(f"{name}.weight", inputs, sum(rows)).T
        else:
            matrix = module.take(f"{name}.weight", sum(rows), inputs)
        count = groups(letters) if len(parts) > 1 else 1
        biases: list[Any] = [None] * len(parts)
        if letters[0] in biased:
            biases = _split(module.take(f"{name}.bias", sum(rows)), rows, count)
        for part, weight, bias in zip(parts, _split(matrix, rows, count), biases, strict=True):
            params |= part.params(weight, bias)
    return params


def _split(joined: np.ndarray, rows: list[int], groups: int) -> list[np.ndarray]:
    grouped = joined.reshape(groups, -1, *joined.shape[1:])
    parts = np.split(grouped, np.cumsum(rows)[:-1] // groups, axis=1)
    return [part.reshape(-1, *joined.shape[1:]) for part in parts]


def _use_bias(params: Params) -> bool | tuple[str, ...]:
    """The layer's setting for the biases that these projections have."""
    kernels = [name for name, each in params.items() if isinstance(each, dict) and "kernel" in each]
    biased = tuple(name for name in kernels if "bias" in params[name])
    return biased if 0 < len(biased) < len(kernels) else bool(biased)


def build(layer: type, params: Params, param_dtype: DTypeLike | None, **settings: Any) -> Converted:
    dtype = _storage_dtype(params["query"]["kernel"], param_dtype)
    if biased := _use_bias(params):
        settings["use_bias"] = biased
    variables = {"params": jax.tree.map(lambda weight: jnp.array(weight, dtype), params)}
    return Converted(layer(param_dtype=dtype, **settings), variables)


def _storage_dtype(weight: ArrayLike, param_dtype: DTypeLike | None) -> np.dtype:
    """The type asked for, or else float32, or float64 if both the weight and JAX have it."""
    if param_dtype is None:
        return jnp.dtype(jnp.float64 if jnp.result_type(weight) == jnp.float64 else jnp.float32)
    if not jnp.issubdtype(param_dtype, jnp.floating):
        raise TypeError(f"param_dtype must be a float type such as jnp.float32, got {param_dtype}.")
    return jnp.dtype(param_dtype)
