"""Builds a `Converted` from PyTorch's matrices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jattn.convert._converted import Converted
from jattn.linen import MultiHeadAttention


class Linear(NamedTuple):
    """A projection as PyTorch stores it: `weight` is [outputs, inputs], all heads joined."""

    weight: np.ndarray
    bias: np.ndarray | None


def assemble(
    projections: Mapping[str, Linear],
    num_heads: int,
    param_dtype: DTypeLike | None,
    others: Mapping[str, Any] | None = None,
    **options: Any,
) -> Converted:
    """Builds the layer from its "query", "key", "value", "out" and maybe "gate", and `others`."""
    d_k = len(projections["query"].weight) // num_heads
    params: dict[str, dict[str, np.ndarray]] = {}
    for name, (weight, bias) in projections.items():
        outputs, inputs = weight.shape
        shape = (num_heads, d_k, outputs) if name == "out" else (inputs, outputs // d_k, d_k)
        params[name] = {"kernel": weight.T.reshape(shape)}
        if bias is not None:
            params[name]["bias"] = bias if name == "out" else bias.reshape(shape[1:])
    biased = tuple(name for name in params if "bias" in params[name])
    params |= others or {}

    dtype = _storage_dtype(projections["query"].weight, param_dtype)
    module = MultiHeadAttention(
        num_heads=num_heads,
        d_k=d_k,
        num_kv_heads=len(projections["key"].weight) // d_k,
        use_bias=biased if 0 < len(biased) < len(projections) else bool(biased),
        gate="gate" in projections,
        param_dtype=dtype,
        **options,
    )
    return Converted(module, {"params": jax.tree.map(lambda w: jnp.array(w, dtype), params)})


def _storage_dtype(weight: ArrayLike, param_dtype: DTypeLike | None) -> np.dtype:
    """The type asked for, or else float32, or float64 if both the weight and JAX have it."""
    if param_dtype is None:
        return jnp.dtype(jnp.float64 if jnp.result_type(weight) == jnp.float64 else jnp.float32)
    if not jnp.issubdtype(param_dtype, jnp.floating):
        raise TypeError(f"param_dtype must be a float type such as jnp.float32, got {param_dtype}.")
    return jnp.dtype(param_dtype)


def check_weight(name: str, weight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if not jnp.issubdtype(weight.dtype, jnp.floating):
        raise TypeError(f"Weight {name!r} must be floating, got {weight.dtype}. Dequantize it.")
    if weight.shape != shape:
        raise ValueError(
            f"Weight {name!r} has shape {weight.shape}, but the layer's sizes call for {shape}. "
            "Check that the weights and their configuration belong to the same model."
        )
    return weight
