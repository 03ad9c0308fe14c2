"""Telling when a finite bias stands for a mask, as it does in most other libraries."""

import jax.numpy as jnp
from jax import Array

# From here on a bias may be a mask. Use this only where taking it for one loses nothing.
SUPPRESSING = -100.0
# Masks are -10,000 or lower, less rounding. ALiBi gets this low too, but not in all heads.
_MASKING = -9000.0


def highest_of_heads(bias: Array) -> Array:
    return bias.max(-3, keepdims=True) if bias.ndim > 2 else bias


def is_masked(bias: Array) -> Array:
    return (bias == -jnp.inf) | (highest_of_heads(bias) <= _MASKING)
