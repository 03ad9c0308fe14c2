"""NaN as a signal, in a way that JAX's debugging flags notice only when it is given."""

import jax.numpy as jnp
from jax import Array


def nan_where(flags: Array, x: Array) -> Array:
    # The root of -1, as a constant NaN trips jax.debug_nans when jit is disabled, used or not.
    return jnp.where(flags, jnp.sqrt(-flags.astype(x.dtype)), x)
