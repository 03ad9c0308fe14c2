"""Attention's two products as plain sums, for a step of decoding on a GPU.

For a matrix product, XLA first copies its part of the cache. A sum reads the cache where it lies,
and converts it on the way.
"""

import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

from jattn._core.checks import Shape

_MOST_ROWS = 16  # queries for each key/value head; more need the GPU's matrix units
_FEW_KEYS = 512  # a copy of so few costs less than the steps that avoid it


def suits(grid: Shape) -> bool:
    *_, group, q_len, k_len = grid
    return group * q_len <= _MOST_ROWS and k_len > _FEW_KEYS


def products(q: Array, k: Array) -> Array:
    return (q[..., None, :] * k[..., None, :, :]).sum(-1)


def weigh(weights: Array, v: Array) -> Array:
    """`weights @ v`, in which a weight of 0 cancels a NaN too. v is on the grid."""
    weights, v = weights[..., None], _row_major(v.astype(weights.dtype))
    return _row_major(jnp.where(weights == 0, 0, weights * v)).sum(-2, keepdims=True)


def _row_major(x: Array) -> Array:
    """Left to itself, XLA would transpose V in a copy, so as to sum along its last axis."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
