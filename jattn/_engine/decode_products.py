"""Attention's two products as plain sums, for a step of decoding on a GPU.

For a matrix product, XLA first copies its part of the cache. A sum reads the cache where it lies,
and converts it on the way.
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jattn._core.checks import Shape

RUN = 64  # keys that are summed first; a number of keys should be a multiple of half of this
_MOST_ROWS = 16  # queries for each key/value head; more need the GPU's matrix units
_FEW_KEYS = 512  # a copy of so few costs less than the steps that avoid it


def suits(grid: Shape) -> bool:
    *_, group, q_len, k_len = grid
    return group * q_len <= _MOST_ROWS and k_len > _FEW_KEYS


def products(q: Array, k: Array) -> Array:
    return (q[..., None, :] * k[..., None, :, :]).sum(-1)


def weigh(weights: Array, v: Array) -> Array:
    """`weights @ v`, in which a weight of 0 cancels a NaN too. v is on the grid."""
    # XLA writes the products out if it finds too few sums to fill the GPU. So sum them in runs.
    count = v.shape[-2]
    run = math.gcd(count, RUN) if count % (RUN // 2) == 0 else count
    weights = weights.reshape(*weights.shape[:-1], -1, run, 1)
    v = _row_major(v.astype(weights.dtype).reshape(*v.shape[:-2], -1, run, v.shape[-1]))
    sums = _row_major(jnp.where(weights == 0, 0, weights * v)).sum(-2)
    return lax.optimization_barrier(sums).sum(-2, keepdims=True)


def _row_major(x: Array) -> Array:
    """Left to itself, XLA would transpose V in a copy, so as to sum along its last axis."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
