"""Reads a `Trace`, an array of weights or a `Statistics` into one form, head by head."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from jattn._core.statistics import Statistics
from jattn._layer.trace import Trace
from jattn.plot._inputs import as_array, check_weights, map_block, reduce_blocks, weights_shape

Layer = Trace | Statistics | np.ndarray

TOP = 8  # keys listed for each query, where the whole matrix is given


@dataclasses.dataclass(frozen=True)
class Head:
    """The fields of `Statistics` for one head, and what a `Trace` knows besides."""

    entropy: np.ndarray
    key_mass: np.ndarray
    top_keys: np.ndarray
    top_weights: np.ndarray
    weight_map: np.ndarray
    block: tuple[int, int] = (1, 1)  # queries and keys in one cell of weight_map
    max_score: np.ndarray | None = None
    allowed: np.ndarray | None = None
    scores: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # [q_len, k_len] each
    seems_causal: bool = False  # a guess, where neither the mask nor the single weights are known

    def key_range(self) -> tuple[np.ndarray, np.ndarray]:
        """For each query, a first key and an end, outside of which it reads nothing."""
        q_len, k_len = len(self.entropy), len(self.key_mass)
        if self.block == (1, 1):
            read = self.weight_map != 0 if self.allowed is None else self.allowed
            return read.argmax(-1), np.where(read.any(-1), k_len - read[:, ::-1].argmax(-1), 0)
        end = _own_keys(q_len, k_len) + 1 if self.seems_causal else np.full(q_len, k_len)
        listed = self.top_keys >= 0
        is_whole = ~listed[:, -1] & np.isfinite(self.entropy)  # the list has room to spare
        first = self.top_keys.min(-1, where=listed, initial=k_len)
        return np.where(is_whole, first, 0), np.where(is_whole, self.top_keys.max(-1) + 1, end)

    def merged(self, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        """The map with at most `side` cells each way and -inf where masked, and its block."""
        down, across = (math.ceil(length / side) for length in self.weight_map.shape)
        starts = np.arange(len(self.weight_map), dtype=np.float32)[:, None] * self.block[0]
        queries = np.minimum(len(self.entropy) - starts, self.block[0])  # in each row of cells
        cells = reduce_blocks(self.weight_map * queries, (down, across), np.add)
        cells /= reduce_blocks(queries, (down, 1), np.add)
        if self.allowed is not None:
            cells[~reduce_blocks(self.allowed, (down, across), np.maximum)] = -np.inf
        return cells, (down * self.block[0], across * self.block[1])


def shape_of(layer: Layer) -> tuple[int, ...]:
    """[..., heads, q_len, k_len], without copying anything from a device."""
    if isinstance(layer, Statistics):
        shape = weights_shape(layer)
    else:
        shape = tuple(layer.weights.shape if isinstance(layer, Trace) else layer.shape)
    return (1, *shape) if len(shape) == 2 else shape


def heads_of(layer: Layer) -> Iterator[Head]:
    """The heads of the layer's first example."""
    *batch, count, _, _ = shape = shape_of(layer)
    indices = [(*[0] * len(batch), head) for head in range(count)]
    if isinstance(layer, Statistics):
        names = "entropy", "key_mass", "top_keys", "top_weights", "weight_map", "max_score"
        fields = {name: np.asarray(getattr(layer, name)) for name in names}
        block = map_block(layer)
        heads = [Head(block=block, **{n: x[index] for n, x in fields.items()}) for index in indices]
        seems_causal = block != (1, 1) and all(_shows_no_later_key(head) for head in heads)
        for head in heads:
            yield dataclasses.replace(head, seems_causal=seems_causal)
    elif isinstance(layer, Trace):
        steps = layer.raw_scores, layer.scaled_scores, layer.masked_scores, layer.weights
        arrays = [np.asarray(step) for step in steps]
        for index in indices:
            raw, scaled, masked, weights = (array[index] for array in arrays)
            yield dataclasses.replace(
                _summarize(weights, masked != -np.inf),
                max_score=masked.max(-1),
                scores={"raw": raw, "scaled": scaled, "masked": masked},
            )
    else:
        array = as_array(layer).reshape(shape)
        check_weights(array)
        for index in indices:
            yield _summarize(array[index], None)


def _own_keys(q_len: int, k_len: int) -> np.ndarray:
    """Each query's position among the keys, if the queries are the last tokens."""
    return np.arange(k_len - q_len, k_len)


def _shows_no_later_key(head: Head) -> bool:
    """Whether no query lists a later key, and the map has such keys' cells, all exactly zero."""
    q_len, k_len = len(head.entropy), len(head.key_mass)
    own = _own_keys(q_len, k_len)
    last_in_row = reduce_blocks(own[:, None], (head.block[0], 1), np.maximum)
    later = np.arange(0, k_len, head.block[1]) > last_in_row
    lists_later = (head.top_keys > own[:, None]).any()
    return bool(later.any() and not head.weight_map[later].any() and not lists_later)


def _summarize(weights: np.ndarray, allowed: np.ndarray | None) -> Head:
    weights = np.asarray(weights, np.float64 if weights.dtype == np.float64 else np.float32)
    if (weights < 0).any():
        raise ValueError(
            f"Weights cannot be negative, got {np.nanmin(weights):g}. If these are scores, take "
            "their softmax, or pass the Trace."
        )
    ranked = np.where(weights != 0 if allowed is None else allowed, weights, -1)
    top = min(TOP, weights.shape[-1])
    keys = np.argpartition(ranked, -top)[:, -top:]
    keys = np.take_along_axis(keys, np.lexsort((keys, -np.take_along_axis(ranked, keys, -1))), -1)
    best = np.take_along_axis(ranked, keys, -1)
    return Head(
        entropy=-(weights * np.log(np.where(weights > 0, weights, 1))).sum(-1),
        key_mass=weights.sum(0),
        top_keys=np.where(best < 0, -1, keys),
        top_weights=np.maximum(best, 0),
        weight_map=weights,
        allowed=allowed,
    )
