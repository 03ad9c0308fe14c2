"""Rounding keys and values to int8."""

import jax.numpy as jnp
from jax import Array, lax

from jattn.functional import widen


def quantize(name: str, rows: Array) -> dict[str, Array]:
    """Each row in 255 levels, and its scale, under the names of a cache's fields."""
    rows = widen(lax.stop_gradient(rows))
    scale = jnp.abs(rows).max(-1, keepdims=True, initial=0) / 127
    levels = jnp.round(rows / jnp.where(scale == 0, 1, scale)).astype(jnp.int8)
    return {name: levels, f"{name}_scale": scale[..., 0].astype(jnp.float32)}
