"""Read any sharding that XLA chose as one over a mesh.

Four devices along one axis may split two key/value heads and, within each, two query heads. The
user's mesh cannot say that, but the same mesh with each axis cut into its prime factors can.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh


def on_fine_mesh(mesh: Mesh, arrays: Sequence[Any]) -> tuple[Mesh, list[list[tuple[str, ...]]]]:
    """The finer mesh, and for each axis of each array the names that split it."""
    count = arrays[0].sharding.num_devices
    # Every device gets a block of an array with this many entries along each axis.
    blocks = [x.sharding.devices_indices_map((count,) * x.ndim) for x in arrays]
    sizes = [prime for size in mesh.axis_sizes or [count] for prime in _primes(size)]
    names = [f"factor{i}" for i in range(len(sizes))]
    devices = np.array(list(blocks[0])).reshape(sizes)
    neighbours = [devices[tuple(step)] for step in np.eye(len(sizes), dtype=int)]

    def splitting(block: Any, axis: int) -> tuple[str, ...]:
        starts = zip((block[each][axis].start for each in neighbours), names, strict=True)
        return tuple(name for _, name in sorted((x for x in starts if x[0]), reverse=True))

    pairs = zip(blocks, arrays, strict=True)
    return Mesh(devices, names), [[splitting(b, i) for i in range(x.ndim)] for b, x in pairs]


def _primes(n: int) -> Iterator[int]:
    for factor in range(2, n + 1):
        while n % factor == 0:
            n //= factor
            yield factor
