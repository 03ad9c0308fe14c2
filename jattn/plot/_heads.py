"""Reads a `Trace`, an array of weights or a `Statistics` into one form, head by head."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from jattn._core.statistics import Statistics
from jattn._layer.trace import Trace
from jattn.plot._inputs import check_weights, map_block, reduce_blocks, weights_shape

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
        for index in indices:
            yield Head(block=map_block(layer), **{name: x[index] for name, x in fields.items()})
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
        array = np.asarray(layer).reshape(shape)
        check_weights(array)
        for index in indices:
            yield _summarize(array[index], None)


def _summarize(weights: np.ndarray, allowed: np.ndarray | None) -> Head:
    weights = np.asarray(weights, np.float32)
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
