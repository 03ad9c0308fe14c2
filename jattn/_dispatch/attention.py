"""The fast path: check the arguments, pick a backend, run it."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jattn._backends import reference
from jattn._core.checks import Shape, concrete
from jattn._core.grid import ungroup_heads
from jattn._dispatch import choice
from jattn._dispatch.options import Options, as_qkv, grid_of
from jattn._engine import sharding
from jattn._engine.call import Call
from jattn._engine.tiling import Tiling
from jattn.masks._kinds import Mask
from jattn.scores import ScoreMod

MAX_WEIGHT_BYTES = 2**31


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: Mask | ArrayLike | None = None,
    bias: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    sinks: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    q_offset: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    rng: Array | None = None,
    precision: PrecisionLike = None,
    backend: str = "auto",
) -> Array:
    """`softmax(mask(score_mod(scale * Q K^T) + bias)) V`, in memory linear in length.

    Args:
        q: [..., heads, q_len, d_k].
        k: [..., kv_heads, k_len, d_k]. Query head i reads head `i // (heads // kv_heads)`.
        v: [..., kv_heads, k_len, d_v].
        mask: one from `jattn.masks`, or a boolean array in which True means "may read". An array
            is [q_len, k_len] or [..., heads, q_len, k_len], and any axis may have size 1.
        bias: floats to add to the scores, shaped like a mask array.
        score_mod: a modifier from `jattn.scores`.
        sinks: [heads], one logit per head that joins the softmax's denominator.
        scale: by default 1 / sqrt(d_k).
        q_offset: the key position of the first query, an int or one per example. It is required
            if q_len != k_len and the mask or modifier depends on position.
        dropout_rate: the share of weights to drop, drawn with `rng`.
        precision: that of the matrix products, as in `jax.lax.dot_general`.
        backend: "auto", "reference", "tiled", "native" or "cudnn". A named one never falls back.

    Returns:
        [..., heads, q_len, d_v] in q's dtype. A query with no key to read gives zeros.

    >>> q, k, v = jnp.ones((2, 8, 5, 64)), jnp.ones((2, 4, 7, 64)), jnp.ones((2, 4, 7, 32))
    >>> attention(q, k, v, mask=jattn.masks.causal(), q_offset=2).shape
    (2, 8, 5, 32)
    """
    options = Options.of(
        mask=mask,
        bias=bias,
        score_mod=score_mod,
        sinks=sinks,
        scale=scale,
        q_offset=q_offset,
        dropout_rate=dropout_rate,
        rng=rng,
        precision=precision,
        backend=backend,
    )
    return attend(*as_qkv(q, k, v), options)


@jax.jit
def attend(q: Array, k: Array, v: Array, options: Options) -> Array:
    with sharding.on_mesh_of((q, k, v, options)):
        call = options.call(q, k, v)
        shape = (*q.shape[:-1], v.shape[-1])
        if 0 in (*shape, k.shape[-2]):
            return jnp.zeros(shape, q.dtype)
        return ungroup_heads(choice.run(options.backend, call)).astype(q.dtype)


@partial(jax.jit, static_argnames="max_bytes")
def dense_steps(
    q: Array, k: Array, v: Array, options: Options, max_bytes: int = MAX_WEIGHT_BYTES
) -> reference.Steps:
    """The scores and weights in full, for those who want to see them."""
    call, shape = options.call(q, k, v), grid_of(q, k, v).scores_shape
    size = math.prod(shape) * call.dtype.itemsize
    if size > max_bytes:
        raise ValueError(
            f"The attention weights, of shape {shape}, would take {size:,} bytes, and the limit is "
            f"{max_bytes:,}. Use fewer or shorter sequences, or a jattn layer with a larger "
            "max_weight_bytes."
        )
    *scores, output = sharding.on_shards(reference.steps, call, call.cells.rank)
    output = ungroup_heads(output).astype(q.dtype)
    return reference.Steps._make([*(each.reshape(shape) for each in scores), output])


@dataclass(frozen=True)
class Explanation:
    """What `attention` would do.

    Attributes:
        backend: the one that runs.
        reasons: for each other backend, why it does not.
        skipped: the share of tiles that the mask lets it skip. None under `jax.jit`, and for
            cuDNN, which does not say.
    """

    backend: str
    reasons: dict[str, str]
    skipped: float | None

    def __repr__(self) -> str:
        skipped = "" if self.skipped is None else f", skipping {self.skipped:.0%} of the tiles"
        others = (f"  not {name}: {why}" for name, why in self.reasons.items())
        return "\n".join([f"{self.backend} runs{skipped}", *others])


def explain(q: Any, k: Any, v: Any, **options: Any) -> Explanation:
    """Say what `attention` would do with the same arguments, without computing it.

    q, k and v may be `jax.ShapeDtypeStruct`s.

    >>> q = jnp.ones((2, 2048, 16))
    >>> plan = explain(q, q, q, mask=jattn.masks.causal(), backend="tiled")
    >>> plan.backend, plan.skipped
    ('tiled', 0.375)
    """
    checked = Options.of(**options)
    shapes = jax.eval_shape(
        as_qkv, *(np.asarray(x) if isinstance(x, list) else x for x in (q, k, v))
    )
    call = jax.eval_shape(checked.call, *shapes)
    name, reasons = choice.choose(checked.backend, call)
    if name == "reference" or 0 in call.shape:
        return Explanation(name, reasons, 0.0)
    tile = choice.BACKENDS[name].tile(call)
    skipped = None if tile is None else concrete(_skipped(checked, shapes, tile))
    return Explanation(name, reasons, None if skipped is None else float(skipped.mean()))


def mask_picture(
    mask: Mask | ArrayLike,
    q_len: int,
    k_len: int,
    *,
    q_offset: ArrayLike | None = None,
    batch: Shape = (),
    heads: int = 1,
    tile: Shape | None = None,
) -> tuple[np.ndarray, np.ndarray, Shape]:
    """For each score: may it be read, and is it in a tile that `tiled` skips? Then the tile."""
    options = Options.of(mask=mask, q_offset=q_offset)
    q, k = jnp.zeros((*batch, heads, q_len, 1)), jnp.zeros((*batch, heads, k_len, 1))
    call = options.call(q, k, k)
    assert call.mask is not None
    rows, columns = (tile or choice.resolve("tiled", call).tile(call))[-2:]
    rows, columns = min(rows, q_len), min(columns, k_len)
    tiles = Tiling(call.shape, (1,) * (len(batch) + 2) + (rows, columns)).skipped(call)
    skipped = np.asarray(tiles).repeat(rows, -2).repeat(columns, -1)[..., :q_len, :k_len]
    allowed = np.broadcast_to(call.mask.allows(call.cells), call.shape)
    return allowed[..., 0, :, :], skipped[..., 0, :, :], (rows, columns)


def _skipped(options: Options, shapes: tuple[jax.ShapeDtypeStruct, ...], tile: Shape) -> Array:
    def plan(options: Options) -> Array:
        call: Call = options.call(*(jnp.zeros(each.shape, each.dtype) for each in shapes))
        return Tiling(call.shape, tile).skipped(call)

    return jax.jit(plan)(options)
