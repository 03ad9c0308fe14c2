"""A picture of a mask, and of the work that it saves."""

from collections.abc import Iterable

import numpy as np
from jax.typing import ArrayLike
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from jattn._core.checks import check_count
from jattn._dispatch.explain import mask_picture
from jattn.masks import Mask
from jattn.plot import _panels, _text

_COLORS = {"skipped": "white", "masked but computed": _panels.MASKED, "may be read": "#31688e"}
_MOST_SCORES = 2**28
_MOST_TILE_LINES = 64


def mask(
    mask: Mask | ArrayLike,
    q_len: int,
    k_len: int,
    *,
    q_offset: ArrayLike | None = None,
    tile: int | tuple[int, int] | None = None,
    batch: int | None = None,
    example: int = 0,
    num_heads: int = 1,
    head: int = 0,
    queries: Iterable[object] | None = None,
    keys: Iterable[object] | None = None,
    title: str | None = None,
) -> Figure:
    """Draws the keys that each query may read, and the tiles that the tiled backend skips.

    Args:
        mask, q_len, k_len, q_offset: as in a call of `jattn.attention`.
        tile: a side, or (queries, keys); by default the backend's own, which for a short
            sequence is all of it.
        batch, example: for a mask with data per example, their number and the one to draw.
        num_heads, head: the same for a mask that differs between heads.
        queries, keys, title: as in `heads`.
    """
    batch_shape = () if batch is None else (batch,)
    counts = {"q_len": q_len, "k_len": k_len, "num_heads": num_heads}
    for name, count in (counts | {"batch": 1 if batch is None else batch}).items():
        check_count(name, count)
    if mask is None:
        raise TypeError("mask must be a boolean array or a mask from jattn.masks, got None.")
    if (size := (batch or 1) * num_heads * q_len * k_len) > _MOST_SCORES:
        raise ValueError(
            f"This mask has {size:,} cells, and the limit for a picture is {_MOST_SCORES:,}. "
            "Draw a shorter sequence, or one example's mask."
        )
    index = _panels.pick(example, batch_shape, "example") + _panels.pick(head, (num_heads,), "head")
    text = _text.prepare(queries, keys, title, (q_len, k_len))
    try:
        allowed, skipped, sides = mask_picture(
            mask,
            q_len,
            k_len,
            q_offset=q_offset,
            batch=batch_shape,
            heads=num_heads,
            tile=_as_tile(tile),
        )
    except ValueError as error:
        error.add_note("For a mask with data per example or head, pass batch= or num_heads=.")
        raise
    allowed, skipped = allowed[index], skipped[index]

    figure, (panel,) = _panels.grid(1, 1, allowed.shape, text, least_inches=4.5)
    kinds = _panels.pool(allowed, np.maximum) + _panels.pool(~skipped, np.maximum).astype(int)
    colors = ListedColormap(list(_COLORS.values()))
    _panels.show(panel, kinds, allowed.shape, cmap=colors, vmin=0, vmax=2)
    tiles = skipped[:: sides[0], :: sides[1]]
    if max(tiles.shape) <= _MOST_TILE_LINES:
        panel.hlines(np.arange(0, q_len, sides[0]) - 0.5, -0.5, k_len - 0.5, colors="0.35", lw=0.5)
        panel.vlines(np.arange(0, k_len, sides[1]) - 0.5, -0.5, q_len - 0.5, colors="0.35", lw=0.5)
    summary = f"{tiles.sum()} of {tiles.size} tiles skipped, each {sides[0]} by {sides[1]}"
    panel.set_title(summary, fontsize=10)
    _panels.legend(figure, dict(reversed(_COLORS.items())))
    return figure


def _as_tile(tile: int | tuple[int, int] | None) -> tuple[int, ...] | None:
    if tile is None:
        return None
    sides = tuple(tile) if isinstance(tile, tuple | list) else (tile, tile)
    if len(sides) != 2:
        raise ValueError(f"tile must be one size or a pair (queries, keys), got {tile!r}.")
    for side in sides:
        check_count("tile", side)
    return sides
