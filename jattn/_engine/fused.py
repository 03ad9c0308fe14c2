"""Attention's two products as plain sums, for a step of decoding on a GPU.

For a matrix product, XLA first copies its part of the cache. A sum reads the cache where it lies,
and converts it on the way.
"""

import jax.numpy as jnp
from jax import Array, lax

MOST_ROWS = 16  # queries for each key/value head; more need the GPU's matrix units


def products(q: Array, k: Array) -> Array:
    return (q[..., None, :] * k[..., None, :, :]).sum(-1)


def weigh(weights: Array, v: Array) -> Array:
    """`weights @ v`, in which a weight of 0 cancels a NaN too."""
    *leading, group, q_len, _ = weights.shape
    # Row by row, side by side. Were V broadcast over the rows, XLA would transpose it in a copy.
    rows = jnp.unstack(lax.collapse(weights, len(leading), len(leading) + 2)[..., None], axis=-3)
    sums = jnp.concatenate([jnp.where(x == 0, 0, x * v[..., 0, :, :]) for x in rows], -1).sum(-2)
    return sums.reshape(*sums.shape[:-1], group, q_len, 1, v.shape[-1])
