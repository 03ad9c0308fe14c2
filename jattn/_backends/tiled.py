"""The engine's loops in pure JAX. All that is left to say here is how large their tiles are."""

import math
from collections.abc import Sequence

from jattn._backends.reference import too_large_at_once
from jattn._core.checks import Shape
from jattn._engine import decode_products
from jattn._engine.call import FEW_QUERIES, Call
from jattn._engine.loops.online import Tiled
from jattn._engine.loops.visit import ACCELERATOR_SCORES, STRIPS, suits_strips
from jattn._engine.primitive.kernel import Kernel
from jattn.masks._normal_form import sort_terms

_CPU_SIDE = 512  # a float32 tile of 512 x 512 scores stays in the second-level cache
_ACCELERATOR_SIDE = 1024
_SMALLEST_SIDE = 128
_FEWEST_SCORES = 2**23  # in an accelerator's step; with fewer, launching it would cost more


def tile_for(call: Call, platform: str) -> Shape:
    return cpu_tile(call) if platform == "cpu" else accelerator_tile(call)


def cpu_tile(call: Call) -> Shape:
    """Few heads at a time, so that a tile stays in the cache."""
    *leading, q_len, k_len = call.shape
    side = _side(call, _CPU_SIDE)
    queries, keys = _even_split(q_len, side), _even_split(call.key_count, side)
    room = _CPU_SIDE**2 // (max(queries, call.q.shape[-1]) * keys)
    if call.key_list is not None:  # a group shares its gathered keys
        room *= leading[-1]
    elif keys < k_len:  # examples apart, as each may skip other tiles
        leading[:-2] = [1] * len(leading[:-2])
    return (*_largest_part(leading, room), queries, keys)


def accelerator_tile(call: Call) -> Shape:
    """All examples and heads at once: few large steps, and no loop over a sharded batch."""
    *leading, q_len, k_len = call.within_one_entry(call.shape)
    heads = math.prod(leading)
    if call.key_list is not None:  # each head of the grid gathers keys of its own
        queries, room = _even_split(q_len, _ACCELERATOR_SIDE), ACCELERATOR_SCORES // 8
        keys = max(room // (heads * max(queries, call.q.shape[-1] // leading[-1])), 1)
        return (*leading, queries, min(keys, call.key_count))
    decodes = q_len <= FEW_QUERIES and (call.mask is not None or call.keys.is_quantized)
    if decodes or call.keys.entries_differ:
        return (*leading, q_len, _even_split(k_len, _decoding_keys(call, heads)))
    if suits_strips(call):
        side = max(math.ceil(q_len / STRIPS), _SMALLEST_SIDE)
        return (*leading, _even_split(q_len, side), _even_split(k_len, side))
    side = _side(call, _ACCELERATOR_SIDE)
    while side < _ACCELERATOR_SIDE and heads * side**2 < _FEWEST_SCORES:
        side *= 2
    while side > _SMALLEST_SIDE and heads * min(q_len, side) * side > ACCELERATOR_SCORES // 2:
        side //= 2
    queries = _even_split(q_len, side)
    # A chunk of a prompt has few queries, so it takes more keys, but still skips an empty cache.
    keys = max(side, min(_FEWEST_SCORES // (heads * queries), k_len // 8))
    return (*leading, queries, _even_split(k_len, keys))


def _decoding_keys(call: Call, heads: int) -> int:
    """As many as leave a step's temporaries under a tenth of the cache."""
    *_, group, q_len, _ = call.shape
    stored = sum(x.size * x.dtype.itemsize for x in (call.k, call.v))
    if call.keys.entry is not None and not call.keys.entries_differ:  # one layer of a stack
        stored //= call.k.shape[call.positions.rank]
    floats = 3 * heads * q_len  # for each key: XLA keeps up to three arrays of scores
    if call.fused_products:  # and the sums of runs of values
        floats += heads * q_len * call.v.shape[-1] // decode_products.RUN
    else:  # and a copy of K or V
        floats += heads // group * max(call.k.shape[-1], call.v.shape[-1])
    return max(stored // 12 // (4 * floats), 2 * _SMALLEST_SIDE)


def _largest_part(sizes: Sequence[int], room: int) -> list[int]:
    """Divisors of the sizes whose product fits, filling the last axes first."""
    part: list[int] = []
    for size in reversed(sizes):
        part.insert(0, max(n for n in range(1, max(min(size, room), 1) + 1) if size % n == 0))
        room //= part[0]
    return part


def _side(call: Call, largest: int) -> int:
    """A narrow window wastes most of a large tile."""
    window, side = sort_terms(call.mask).window, largest
    while side > largest // 4 and window is not None and 2 * side > window.left + window.right:
        side //= 2
    return side


def _even_split(length: int, side: int) -> int:
    """The size, a multiple of 16, that covers `length` in as few tiles as `side` does."""
    return min(length, 16 * math.ceil(length / math.ceil(length / side) / 16))


def with_kernel(kernel: Kernel) -> Tiled:
    return Tiled(tile_for, (kernel,), falls_back=False)


def _one_tile_if_small(call: Call, platform: str) -> Shape:
    return tile_for(call, platform) if too_large_at_once(call, platform) else call.shape


BACKEND = Tiled(tile_for)
# `reference` as `auto` runs it. The tile is chosen at lowering, when `vmap`'s axes show.
ALL_AT_ONCE = Tiled(_one_tile_if_small)
