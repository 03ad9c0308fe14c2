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

# Numbers are rounded here, once and in decimal, so the page prints exactly what it holds.
# A fine number keeps three digits. A coarse one keeps enough for a colour (7%): the nearest of
# these two-digit levels. They lie evenly about 15, 25 and so on, so the first digit rounds right.
_FINE, _COARSE = 3, 2
_LEVELS = np.array(
    [*range(10, 14), *range(14, 27, 2), 29, 33, 37, 40, *range(43, 97, 10), *range(47, 98, 10), 100]
)
_NEAREST_LEVEL = _LEVELS[np.abs(np.arange(0.25, 101, 0.5)[:, None] - _LEVELS).argmin(-1)]
_EXPONENT_BIAS = 128  # so that the high byte of a usual exponent is zero
_NOT_FINITE = 2**15 - 1  # as the exponent of 1, -1 or 0, it gives inf, -inf or NaN
_POWERS_OF_TEN = 10.0 ** np.arange(-323, 309)


def _pack_numbers(values: np.ndarray, digits: int) -> str:
    """Each as a 16-bit mantissa and a 16-bit power of ten."""
    values = values.ravel()
    pairs = np.zeros((len(values), 2), "<i2")
    finite = np.isfinite(values)
    pairs[:, 1] = np.where(finite, 0, _NOT_FINITE)
    pairs[:, 0] = (values > 0).astype(np.int8) - (values < 0)
    rounded = finite & (values != 0)
    sizes = np.abs(values[rounded], dtype=np.float64)
    exponents = np.maximum(np.floor(np.log10(sizes)).astype(int) - (digits - 1), -323)
    sizes /= _POWERS_OF_TEN[exponents + 323]
    mantissas = np.rint(sizes) if digits == _FINE else _NEAREST_LEVEL[(2 * sizes).astype(int)]
    pairs[:, 0][rounded] *= mantissas.astype(np.int16)
    pairs[:, 1][rounded] = exponents + _EXPONENT_BIAS
    return _deflate(pairs)


def _pack_positions(positions: np.ndarray) -> str:
    return _deflate(np.ascontiguousarray(positions, "<i4"))


def _deflate(words: np.ndarray) -> str:
    """Compresses items of four bytes, and encodes them as base64."""
    # All first bytes, then all second bytes, and so on: like bytes compress better together.
    planes = words.view(np.uint8).reshape(-1, 4).T
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)
    parts = [deflate.compress(plane.tobytes()) + deflate.flush(zlib.Z_BLOCK) for plane in planes]
    return base64.b64encode(b"".join([*parts, deflate.flush()])).decode()


def pack_heads(heads: list[Head]) -> list[dict[str, Any]]:
    """Each head's lists, and the most detailed maps that fit in the room that the lists leave."""
    lists = [_pack_lists(head) for head in heads]
    thumbnails = [_pack_map(head, _THUMBNAIL_SIDE, _COARSE) for head in heads]
    room = max(_TARGET_BYTES - _size(lists + thumbnails), _LEAST_MAP_BYTES)
    for side, digits in _details(heads):
        maps = [_pack_map(head, side, digits) for head in heads]
        if _size(maps) <= room:
            break
    names = "lists", "thumbnail", "map"
    return [
        dict(zip(names, each, strict=True)) for each in zip(lists, thumbnails, maps, strict=True)
    ]


def _details(heads: list[Head]) -> Iterator[tuple[int, int]]:
    """The maps' side and digits, from the most detailed that is worth a try to the least."""
    if sum(head.weight_map.size for head in heads) <= _MOST_FINE_CELLS:
        yield _LARGEST_SIDE, _FINE
    longest = max(max(head.weight_map.shape) for head in heads)
    largest = min(_LARGEST_SIDE, math.isqrt(_MOST_CELLS // len(heads)))
    for factor in range(math.ceil(longest / largest), longest + 1):
        yield math.ceil(longest / factor), _COARSE


def _pack_lists(head: Head) -> dict[str, Any]:
    arrays = {"entropy": head.entropy, "keyMass": head.key_mass, "weights": head.top_weights}
    arrays["listedWeight"] = head.top_weights.sum(-1)
    if head.max_score is not None:
        arrays["maxScore"] = head.max_score
    for stage, scores in head.scores.items():
        arrays[stage] = np.take_along_axis(scores, head.top_keys, -1)
    first, end = head.key_range()
    positions = {"keys": head.top_keys, "firstKey": first, "endKey": end}
    return {
        "arrays": {name: _pack_numbers(array, _FINE) for name, array in arrays.items()},
        "positions": {name: _pack_positions(array) for name, array in positions.items()},
    }


def _pack_map(head: Head, side: int, digits: int) -> dict[str, Any]:
    cells, block = head.merged(side)
    has_scores = digits == _FINE and block == (1, 1)
    arrays = {"weights": cells} | (head.scores if has_scores else {})
    return {
        "shape": cells.shape,
        "block": block,
        "coarse": digits == _COARSE,
        "arrays": {stage: _pack_numbers(array, digits) for stage, array in arrays.items()},
    }


def _size(packed: list[dict[str, Any]]) -> int:
    groups = (each.get(kind, {}) for each in packed for kind in ("arrays", "positions"))
    return sum(len(text) for group in groups for text in group.values())
