"""The engine's loops in pure JAX. All that is left to say here is how large their tiles are."""

import math

from jattn._core.checks import Shape
from jattn._engine.call import Call
from jattn._engine.online import Tiled
from jattn.masks._normal_form import sort_terms

_CPU_SIDE = 512  # a float32 tile of 512 x 512 scores stays in the second-level cache
_ACCELERATOR_SIDE = 1024
_ACCELERATOR_SCORES = 2**27  # half a GiB of float32 in one step
_SMALLEST_SIDE = 128


def tile_for(call: Call, platform: str) -> Shape:
    return cpu_tile(call) if platform == "cpu" else accelerator_tile(call)


def cpu_tile(call: Call) -> Shape:
    """Few heads at a time, so that a tile stays in the cache."""
    (*leading, q_len, _), k_len = call.shape, call.key_count
    side = _side(call, _CPU_SIDE)
    queries, keys = _even_split(q_len, side), _even_split(k_len, side)
    room = _CPU_SIDE**2 // (max(queries, call.q.shape[-1]) * keys)
    sizes: list[int] = []
    for axis, size in enumerate(reversed(leading)):
        if axis >= 2 and keys < k_len:  # examples apart, as each may skip other tiles
            room = 1
        sizes.insert(0, max(n for n in range(1, max(min(size, room), 1) + 1) if size % n == 0))
        room //= sizes[0]
    return (*sizes, queries, keys)


def accelerator_tile(call: Call) -> Shape:
    """All examples and heads at once: few large steps, and no loop over a sharded batch."""
    *leading, q_len, k_len = call.shape
    side = _side(call, _ACCELERATOR_SIDE)
    while side > _SMALLEST_SIDE and math.prod(leading) * min(q_len, side) * side > (
        _ACCELERATOR_SCORES
    ):
        side //= 2
    return (*leading, _even_split(q_len, side), _even_split(k_len, side))


def _side(call: Call, largest: int) -> int:
    """A narrow window wastes most of a large tile."""
    window, side = sort_terms(call.mask).window, largest
    while side > largest // 4 and window is not None and 2 * side > window.left + window.right:
        side //= 2
    return side


def _even_split(length: int, side: int) -> int:
    """The size, a multiple of 16, that covers `length` in as few tiles as `side` does."""
    return min(length, 16 * math.ceil(length / math.ceil(length / side) / 16))


BACKEND = Tiled(tile_for)
