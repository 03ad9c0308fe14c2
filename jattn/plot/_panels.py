"""Lays out and draws panels of queries by keys, of any length."""

import io
import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from jattn.plot._inputs import reduce_blocks
from jattn.plot._text import Text

MASKED, NOT_FINITE = "#d4d4d4", "#ff00c8"
_MOST_CELLS = 256  # on a side; fewer than a panel has pixels, so that no cell is lost in drawing
_MOST_LABELS = 40
_DPI = 120


class _InlineFigure(Figure):
    """Shows in a notebook without pyplot, whose global list would keep every figure alive."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def grid(
    count: int, columns: int, shape: tuple[int, ...], text: Text, least_inches: float = 2.6
) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels for `shape` [..., q_len, k_len], labelled along its edges."""
    rows = math.ceil(count / columns)
    q_len, k_len = shape[-2:]
    height, width = (
        max(least_inches, 0.14 * min(len(labels or []), _MOST_LABELS))
        for labels in (text.queries, text.keys)
    )
    below, beside = (  # the longest labels, in inches
        0.08 * max(map(len, labels or ["0000"])) for labels in (text.keys, text.queries)
    )
    size = (columns * (width + 0.2) + beside + 1.3, rows * (height + 0.35) + below + 0.9)
    figure = _InlineFigure(figsize=size, dpi=_DPI, layout="constrained")
    if text.title:
        figure.suptitle(text.title, **text.style)
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for index, panel in enumerate(panels):
        panel.set(xlim=(-0.5, k_len - 0.5), ylim=(q_len - 0.5, -0.5), xticks=[], yticks=[])
        panel.grid(False)
        if index % columns == 0:
            _label(panel.yaxis, "query", text.queries, text.style)
        if index + columns >= count:
            upright = below * min(k_len, _MOST_LABELS) < width
            style = text.style | {"rotation": 0 if upright else 90}
            _label(panel.xaxis, "key", text.keys, style)
    return figure, panels


def _label(axis: Axis, name: str, labels: list[str] | None, style: dict[str, Any]) -> None:
    axis.set_tick_params(labelsize=8, length=2)
    if labels is None:
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axis.set_major_formatter("{x:.0f}")
    else:
        step = math.ceil(len(labels) / _MOST_LABELS)
        axis.set_ticks(range(0, len(labels), step), labels[::step], **style)
        name += f" (one label in {step})" if step > 1 else ""
    axis.set_label_text(name)


def draw(
    panel: Axes,
    values: np.ndarray,
    allowed: np.ndarray,
    colors: str,
    norm: Normalize,
    block: tuple[int, int] = (1, 1),
) -> AxesImage:
    """Draws `values`, with one colour for masked cells and another for NaN and infinity.

    Each value stands for a `block` of queries and keys.
    """
    finite = np.isfinite(values)
    shown = np.where(allowed & finite, values, np.nan)
    high, low = pool(shown, np.fmax), pool(shown, np.fmin)
    cells = np.ma.masked_invalid(np.where(-low > high, low, high))
    colormap = matplotlib.colormaps[colors].with_extremes(bad=MASKED)
    image = show(panel, cells, values.shape, block, cmap=colormap, norm=norm)
    if (broken := pool(allowed & ~finite, np.maximum)).any():
        overlay = np.ma.masked_array(broken, ~broken)
        show(panel, overlay, values.shape, block, cmap=ListedColormap([NOT_FINITE]))
    return image


def pool(values: np.ndarray, keep: np.ufunc) -> np.ndarray:
    """Merges neighbouring cells of a long sequence. Averaging would fade a sharp diagonal."""
    return reduce_blocks(values, tuple(map(_step, values.shape)), keep)


def show(
    panel: Axes,
    cells: np.ndarray,
    shape: tuple[int, ...],
    block: tuple[int, int] = (1, 1),
    **style: Any,
) -> AxesImage:
    """Stretches pooled `cells` over the positions that they came from."""
    height, width = (cells.shape[axis] * _step(shape[axis]) * block[axis] for axis in (0, 1))
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    return panel.imshow(
        cells, extent=extent, origin="upper", aspect="auto", interpolation="nearest", **style
    )


def _step(length: int) -> int:
    return math.ceil(length / _MOST_CELLS)


def legend(figure: Figure, colors: dict[str, str]) -> None:
    if colors:
        patches = [Patch(fc=color, ec="0.4", label=label) for label, color in colors.items()]
        figure.legend(handles=patches, loc="outside lower center", ncols=len(colors), frameon=False)


def pick(index: int, shape: tuple[int, ...], name: str) -> tuple[int, ...]:
    """Checks an index into axes of `shape`. A single number counts through all of them."""
    if isinstance(index, int | np.integer) and -math.prod(shape) <= index < math.prod(shape):
        return tuple(map(int, np.unravel_index(index % math.prod(shape), shape)))
    raise ValueError(f"{name} must be an integer from 0 to {math.prod(shape) - 1}, got {index!r}.")
