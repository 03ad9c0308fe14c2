"""Attention over all keys, from attention over disjoint sets of them."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jattn._core.checks import as_array, check_floating
from jattn._core.qwix import without_qwix
from jattn._engine.rows import Rows, finite, log_sum_exp, merge


@without_qwix
def merge_attention(*parts: tuple[ArrayLike, ArrayLike]) -> tuple[Array, Array]:
    """Join `(output, lse)` pairs, as `attention(..., return_lse=True)` gives them.

    The parts have the same queries and disjoint keys. Give sinks to one part only. The output has
    the first part's dtype.

    >>> q, k, v = jax.random.normal(jax.random.key(0), (3, 2, 6, 8))
    >>> halves = [slice(0, 2), slice(2, 6)]
    >>> parts = [jattn.attention(q, k[:, each], v[:, each], return_lse=True) for each in halves]
    >>> bool(jnp.allclose(merge_attention(*parts)[0], jattn.attention(q, k, v), atol=1e-2))
    True
    """
    pairs = all(isinstance(part, tuple | list) and len(part) == 2 for part in parts)
    if not parts or not pairs or isinstance(parts[0][0], tuple):
        raise TypeError(
            "merge_attention takes one or more (output, lse) pairs, each as an argument of its "
            "own. Make them with attention(..., return_lse=True)."
        )
    outputs = [as_array("A part's output", output) for output, _ in parts]
    lses = [as_array("A part's lse", lse) for _, lse in parts]
    for output, lse in zip(outputs, lses, strict=True):
        check_floating(output=output, lse=lse)
        if output.shape != outputs[0].shape or lse.shape != output.shape[:-1]:
            raise ValueError(
                f"Every part needs an output of shape {outputs[0].shape} and an lse of shape "
                f"{outputs[0].shape[:-1]}, got {output.shape} and {lse.shape}."
            )
    return _merge(outputs, lses)


@jax.jit
def _merge(outputs: list[Array], lses: list[Array]) -> tuple[Array, Array]:
    wide = jnp.float64 if any(x.dtype == jnp.float64 for x in (*outputs, *lses)) else jnp.float32

    def as_rows(output: Array, lse: Array) -> Rows:
        lse = lse.astype(wide)[..., None]
        peak = finite(jax.lax.stop_gradient(lse))
        return Rows(output[..., None, :], peak, jnp.exp(lse - peak))

    rows = merge(*map(as_rows, outputs, lses))
    return rows.output[..., 0, :].astype(outputs[0].dtype), log_sum_exp(rows)[..., 0]
