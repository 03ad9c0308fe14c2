"""Compresses each head's arrays for the page, and chooses how much detail fits in it.

assets/data.js reads what is written here.
"""

import base64
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jattn.plot._heads import Head

_TARGET_BYTES = 24 * 2**20  # of packed arrays; the text and the scripts come on top
_LEAST_MAP_BYTES = 8 * 2**20  # the maps get this much, even if the rest has used up the target
_MOST_CELLS = 18_000_000  # in all maps together, at about a byte each
_MOST_FINE_CELLS = 2_400_000  # at two bytes each, and four times that for a Trace
_LARGEST_SIDE = 2048
_THUMBNAIL_SIDE = 48

# Bits kept of float32's mantissa: all, enough for three digits, and enough for a colour (6%).
_EXACT, _FINE, _COARSE = 23, 11, 3


def pack(values: np.ndarray, bits: int) -> str:
    """Rounds to float32 with `bits` of mantissa, then deflates, then encodes as base64."""
    floats = np.ascontiguousarray(values, "<f4").ravel()
    words, unit = floats.view("<u4"), 1 << (23 - bits)
    words = np.where(np.isfinite(floats), (words + unit // 2) & (2**32 - unit), words)
    # All first bytes, then all second bytes, and so on: like bytes compress better together.
    planes = words.astype("<u4").view(np.uint8).reshape(-1, 4).T
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)
    parts = [deflate.compress(plane.tobytes()) + deflate.flush(zlib.Z_BLOCK) for plane in planes]
    return base64.b64encode(b"".join([*parts, deflate.flush()])).decode()


def pack_heads(heads: list[Head]) -> list[dict[str, Any]]:
    """Each head's lists, and the most detailed maps that fit in the room that the lists leave."""
    lists = [_pack_lists(head) for head in heads]
    thumbnails = [_pack_map(head, _THUMBNAIL_SIDE, _COARSE) for head in heads]
    room = max(_TARGET_BYTES - _size(lists + thumbnails), _LEAST_MAP_BYTES)
    for side, bits in _details(heads):
        maps = [_pack_map(head, side, bits) for head in heads]
        if _size(maps) <= room:
            break
    names = "lists", "thumbnail", "map"
    return [
        dict(zip(names, each, strict=True)) for each in zip(lists, thumbnails, maps, strict=True)
    ]


def _details(heads: list[Head]) -> Iterator[tuple[int, int]]:
    """The maps' side and bits, from the most detailed that is worth a try to the least."""
    if sum(head.weight_map.size for head in heads) <= _MOST_FINE_CELLS:
        yield _LARGEST_SIDE, _FINE
    longest = max(max(head.weight_map.shape) for head in heads)
    largest = min(_LARGEST_SIDE, math.isqrt(_MOST_CELLS // len(heads)))
    for factor in range(math.ceil(longest / largest), longest + 1):
        yield math.ceil(longest / factor), _COARSE


def _pack_lists(head: Head) -> dict[str, Any]:
    arrays = {"entropy": head.entropy, "keyMass": head.key_mass, "weights": head.top_weights}
    if head.max_score is not None:
        arrays["maxScore"] = head.max_score
    for stage, scores in head.scores.items():
        arrays[stage] = np.take_along_axis(scores, head.top_keys, -1)
    packed = {name: pack(array, _FINE) for name, array in arrays.items()}
    return {"arrays": packed | {"keys": pack(head.top_keys, _EXACT)}}


def _pack_map(head: Head, side: int, bits: int) -> dict[str, Any]:
    cells, block = head.merged(side)
    has_scores = bits == _FINE and block == (1, 1)
    arrays = {"weights": cells} | (head.scores if has_scores else {})
    return {
        "shape": cells.shape,
        "block": block,
        "coarse": bits == _COARSE,
        "arrays": {stage: pack(array, bits) for stage, array in arrays.items()},
    }


def _size(packed: list[dict[str, Any]]) -> int:
    return sum(len(text) for each in packed for text in each["arrays"].values())
