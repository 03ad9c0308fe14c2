"""Dropout on the weights that needs no [q_len, k_len] array of random numbers.

Each query row draws a seed, and a weight's fate is a hash of that seed and the key's position.
Any tile can work that out alone, so backends and tile sizes all agree.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jattn._core.grid import Grid, Positions


class Dropout(struct.PyTreeNode):
    seeds: Array
    rate: float = struct.field(pytree_node=False)

    @classmethod
    def draw(cls, rng: Array, rate: float, grid: Grid) -> "Dropout":
        rows = (*grid.batch, grid.kv_heads, grid.group, grid.q_len, 1)
        return cls(jax.random.bits(rng, (*rows, 2), jnp.uint32), rate)

    def factor(self, positions: Positions) -> Array:
        """What a weight is multiplied by."""
        return self.apply(jnp.float32(1), positions)

    def apply(self, weights: Array, positions: Positions) -> Array:
        bits = jattn_murmur(self.seeds[..., 0] + positions.key.astype(jnp.uint32))
        bits = jattn_murmur(bits ^ self.seeds[..., 1])
        keep = bits >= np.uint32(self.rate * 2**32)
        return jnp.where(keep, weights / (1 - self.rate), 0)


@jax.jit  # so that a trace shows it by name, and a kernel can run it as one operation
def jattn_murmur(x: Array) -> Array:
    """A bijection in which every bit affects every other. The constants are MurmurHash3's."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
