"""Position times frequency, as an angle that is as exact at position 2**30 as at position 1.

In float32 the product itself would be off by a radian at position 10,000,000. But only its
remainder after whole turns matters. Counted in 2**-32 of a turn, that remainder is what a product
of 32-bit integers leaves when it wraps around.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

_UNIT = math.tau / 2**32  # radians


def angles(positions: jax.Array, frequencies: np.ndarray, dtype: jnp.dtype) -> jax.Array:
    """`positions` is [..., pairs or 1], and `frequencies` is [pairs], in float64."""
    frequencies = frequencies[(None,) * (positions.ndim - 1)]
    if dtype == jnp.float64:
        return positions.astype(dtype) * frequencies
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        positions = positions if positions.dtype == jnp.float64 else positions.astype(dtype)
        whole = jnp.clip(jnp.round(positions), -(2.0**31), 2.0**31 - 128)  # the last float32 below
        fraction = (positions - whole).astype(dtype) * frequencies.astype(dtype)
        return angles(whole.astype(jnp.int32), frequencies.ravel(), dtype) + fraction
    units = np.round(frequencies / _UNIT)
    wrapped = positions.astype(jnp.uint32) * (units % 2**32).astype(np.uint32)
    reduced = jax.lax.bitcast_convert_type(wrapped, jnp.int32).astype(dtype) * _UNIT
    return reduced + positions.astype(dtype) * (frequencies - units * _UNIT).astype(dtype)
