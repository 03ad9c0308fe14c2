"""Pictures of attention weights, and of the scores that lead to them."""

import math
from collections.abc import Iterable

import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from jattn._core.checks import check_fits
from jattn._core.statistics import Statistics
from jattn._layer.trace import Trace
from jattn.plot import _panels, _text
from jattn.plot._inputs import as_array, check_weights, map_block, reduce_blocks, weights_shape

_MOST_HEADS = 128
_MOST_NUMBERED = 8  # cells on a side that still have room for their values
_SMALLEST_LOG_WEIGHT = 1e-6


def heads(
    weights: ArrayLike | Trace | Statistics,
    *,
    queries: Iterable[object] | None = None,
    keys: Iterable[object] | None = None,
    mask: ArrayLike | None = None,
    example: int = 0,
    title: str | None = None,
    log: bool = False,
) -> Figure:
    """Draws one panel a head, on one colour scale, with masked cells in grey.

    Args:
        weights: a `Trace`, an array [q_len, k_len] or [..., heads, q_len, k_len], or a
            `Statistics`, whose `weight_map` is drawn.
        queries: one label a query; positions by default.
        keys: one label a key; positions by default.
        mask: booleans that broadcast to the weights, False where masked. A `Trace` has its own.
        example: which example of a batch to draw.
        title: a line above the panels.
        log: use a logarithmic scale, which suits the small weights of long sequences.
    """
    allowed: ArrayLike = True
    if isinstance(weights, Trace):
        allowed, weights = np.asarray(weights.mask), weights.weights
    array = as_array(weights.weight_map if isinstance(weights, Statistics) else weights)
    check_weights(array)
    shape, block = array.shape, (1, 1)
    if isinstance(weights, Statistics):
        shape, block = weights_shape(weights), map_block(weights)
    if mask is not None:
        given = _as_mask(mask, shape)
        given = np.broadcast_to(given, (*given.shape[:-2], *shape[-2:]))
        allowed = allowed & reduce_blocks(given, block, np.maximum)
    allowed = np.broadcast_to(allowed, array.shape)
    index = _panels.pick(example, array.shape[:-3], "example")
    values, allowed = (x[index].reshape(-1, *x.shape[-2:]) for x in (array, allowed))
    values = values.astype(np.float32)
    text = _text.prepare(queries, keys, title, shape)

    count = len(values)
    if count > _MOST_HEADS:
        raise ValueError(
            f"weights of shape {shape} have {count} heads, and the limit for a picture is "
            f"{_MOST_HEADS}. Pass a slice of [..., heads, q_len, k_len]."
        )
    rows = math.ceil(count / max(4, math.ceil(math.sqrt(count))))
    columns = math.ceil(count / rows)
    figure, panels = _panels.grid(count, columns, shape, text)
    top = _largest(values, allowed)
    if log:
        norm: Normalize = LogNorm(top * _SMALLEST_LOG_WEIGHT, top)
        values = np.maximum(values, top * _SMALLEST_LOG_WEIGHT)  # zero would look masked
    else:
        norm = Normalize(0, top)
    for head, panel in enumerate(panels):
        image = _panels.draw(panel, values[head], allowed[head], "viridis", norm, block)
        panel.set_title(f"head {head}", fontsize=10)
    label = "weight" if block == (1, 1) else f"sum of {block[1]} keys, mean of {block[0]} queries"
    figure.colorbar(image, ax=panels, label=label, aspect=20 * rows, pad=0.02)
    _explain_colors(figure, values, allowed)
    return figure


def steps(
    trace: Trace,
    *,
    queries: Iterable[object] | None = None,
    keys: Iterable[object] | None = None,
    head: int = 0,
    example: int = 0,
    title: str | None = None,
) -> Figure:
    """Draws one head's raw, scaled and masked scores and its weights, side by side.

    Up to 8 tokens, each cell shows its value. The other arguments are those of `heads`.
    """
    if not isinstance(trace, Trace):
        raise TypeError(
            f"steps needs a jattn.Trace, got {type(trace).__name__}. "
            'Get one from layer.apply(variables, x, method="trace").'
        )
    shape = trace.weights.shape
    check_weights(np.asarray(trace.weights))
    index = _panels.pick(example, shape[:-3], "example") + _panels.pick(head, shape[-3:-2], "head")
    raw, scaled, masked, weights = (
        np.asarray(step)[index].astype(np.float32)
        for step in (trace.raw_scores, trace.scaled_scores, trace.masked_scores, trace.weights)
    )
    allowed, everything = np.asarray(trace.mask)[index], np.ones(shape[-2:], bool)
    text = _text.prepare(queries, keys, title, shape)
    figure, panels = _panels.grid(4, 4, shape, text, least_inches=2.8)

    raw_top = _largest(raw, everything)
    top = max(_largest(scaled, everything), _largest(masked, allowed))
    contents = {
        "raw scores": (raw, everything, "RdYlBu_r", Normalize(-raw_top, raw_top)),
        "scaled scores": (scaled, everything, "RdYlBu_r", Normalize(-top, top)),
        "masked scores": (masked, allowed, "RdYlBu_r", Normalize(-top, top)),
        "softmax weights": (weights, allowed, "viridis", Normalize(0, _largest(weights, allowed))),
    }
    for panel, (name, (values, shown, colors, norm)) in zip(panels, contents.items(), strict=True):
        image = _panels.draw(panel, values, shown, colors, norm)
        panel.set_title(name, fontsize=10)
        figure.colorbar(image, ax=panel, pad=0.02).ax.tick_params(labelsize=8)
        if max(shape[-2:]) <= _MOST_NUMBERED:
            _write_values(panel, image, values, shown)
    figure.set_figwidth(figure.get_figwidth() + 1.5)  # three more colour bars than `grid` expects
    _explain_colors(figure, weights, allowed)
    return figure


def _as_mask(mask: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = as_array(mask)
    if array.dtype != bool:
        raise TypeError(
            f"mask must be a boolean array, got {type(mask).__name__} of {array.dtype}. Use "
            "mask.astype(bool) for 0 and 1; for a mask from jattn.masks, plot a Trace."
        )
    if 2 < array.ndim < len(shape) and len(array) != 1:
        raise ValueError(
            f"mask has shape {array.shape} and the weights {shape}, so its first axis could mean "
            "batch or heads. Write mask[:, None] or mask[None]."
        )
    check_fits("mask", array.shape, shape)
    return array


def _largest(values: np.ndarray, allowed: np.ndarray) -> float:
    return float(np.max(np.abs(values), where=allowed & np.isfinite(values), initial=0)) or 1.0


def _write_values(panel: Axes, image: AxesImage, values: np.ndarray, shown: np.ndarray) -> None:
    for (row, column), value in np.ndenumerate(values):
        is_dark = shown[row, column] and np.dot(image.to_rgba(value)[:3], (0.3, 0.6, 0.1)) < 0.5
        color = "white" if is_dark else "black"
        panel.text(column, row, _label(value), ha="center", va="center", fontsize=7, color=color)


def _label(value: float) -> str:
    if 0 < abs(value) <= 0.005:  # "0.00" would read as nothing at all
        return f"{value:.0e}".replace("e-0", "e-")
    return f"{value:.2f}" if abs(value) < 10 else f"{value:.3g}"


def _explain_colors(figure: Figure, values: np.ndarray, allowed: np.ndarray) -> None:
    colors = {} if allowed.all() else {"masked": _panels.MASKED}
    if (allowed & ~np.isfinite(values)).any():
        colors["NaN or infinite"] = _panels.NOT_FINITE
    _panels.legend(figure, colors)
