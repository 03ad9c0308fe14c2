"""Checks the weights and labels that the figures and the page are given."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from jattn._core.statistics import Statistics


def as_array(values: Any) -> np.ndarray:
    """Also takes a PyTorch tensor that needs gradients, is on a GPU, or has a type NumPy lacks."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()
    return np.asarray(values)


def check_weights(weights: np.ndarray) -> None:
    if not np.can_cast(weights.dtype, np.float64):
        raise TypeError(
            f"weights must be a Trace, a Statistics or an array of numbers, got {weights.dtype}."
        )
    check_shape(weights.shape)


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) < 2 or 0 in shape:
        raise ValueError(
            f"weights must have shape [..., heads, q_len, k_len] with no empty axis, got {shape}."
        )


def weights_shape(statistics: Statistics) -> tuple[int, ...]:
    """The shape of the weights that were summarized: [..., heads, q_len, k_len]."""
    return (*statistics.entropy.shape, statistics.key_mass.shape[-1])


def map_block(statistics: Statistics) -> tuple[int, int]:
    """How many queries and keys one cell of `weight_map` stands for."""
    *_, q_len, k_len = weights_shape(statistics)
    *_, rows, columns = statistics.weight_map.shape
    return math.ceil(q_len / rows), math.ceil(k_len / columns)


def reduce_blocks(values: np.ndarray, block: tuple[int, ...], combine: np.ufunc) -> np.ndarray:
    """Combines each block of the last two axes into one cell. The last blocks may be smaller."""
    for axis, side in zip((-1, -2), reversed(block), strict=True):
        if side > 1:
            values = combine.reduceat(values, np.arange(0, values.shape[axis], side), axis)
    return values


def as_labels(labels: Iterable[object] | None, length: int, name: str) -> list[str] | None:
    if labels is None:
        return None
    if isinstance(labels, bytes):
        labels = [bytes([byte]) for byte in labels]
    elif hasattr(labels, "tolist"):  # or a tensor's ids would read "tensor(7)"
        labels = labels.tolist()
    # A token may hold only part of a character. Those bytes show as escapes, such as \xe7.
    texts = [
        label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
        for label in labels
    ]
    if len(texts) != length:
        raise ValueError(f"Got {len(texts)} labels for {length} {name}. Give one label a token.")
    return texts
