"""The fast path: check the arguments, pick a backend, run it."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jattn._backends import reference
from jattn._core.grid import ungroup_heads
from jattn._core.nan import nan_where
from jattn._core.qwix import without_qwix
from jattn._dispatch import choice
from jattn._dispatch.options import Options, as_qkv, length_of, queries_of
from jattn._engine.call import Call, Output
from jattn._engine.keys import Keys
from jattn._engine.rows import Rows, finish
from jattn._engine.sharding import shards
from jattn.masks._kinds import Mask
from jattn.scores import ScoreMod

MAX_WEIGHT_BYTES = 2**31


@without_qwix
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
    backend: str | tuple[str, ...] = "auto",
    return_lse: bool = False,
) -> Any:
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
        backend: "auto", "reference", "tiled", "native", "cudnn", "mosaic" or "splash". A named one
            never falls back. Of a tuple of names, the first that takes the call runs.
        return_lse: also return the log of each softmax's denominator, for `merge_attention`.

    Returns:
        [..., heads, q_len, d_v] in q's dtype. A query with no key to read gives zeros. With
        `return_lse`, a pair of that and the log-sum-exp, [..., heads, q_len] in float32 at least.

    >>> q, k, v = jnp.ones((2, 8, 5, 64)), jnp.ones((2, 4, 7, 64)), jnp.ones((2, 4, 7, 32))
    >>> attention(q, k, v, mask=jattn.masks.causal(), q_offset=2).shape
    (2, 8, 5, 32)
    """
    q, k, v = as_qkv(q, k, v)
    options = Options.of(
        queries_of(q),
        length_of(k),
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
        return_lse=return_lse,
    )
    return attend(q, Keys(k, v), options)


@jax.jit
def attend(q: Array, keys: Keys, options: Options) -> Any:
    with shards.on_mesh_of((q, keys, options)):
        call = options.on_grid(q, keys)
        if 0 in (*q.shape, call.shape[-1]) or (call.v.shape[-1] == 0 and not call.with_lse):
            rows = jnp.zeros(call.q.shape[:-1], call.dtype)
            nothing = Rows(jnp.zeros((*rows.shape, call.v.shape[-1]), call.dtype), rows, rows)
            return off_grid(finish(nothing, call), call, q, options)
        return off_grid(choice.run(options.backend, call), call, q, options)


def off_grid(result: Output, call: Call, q: Array, options: Options) -> Any:
    """What `attention` returns, from what a backend does."""
    result = jax.tree.map(ungroup_heads, result)
    for valid in options.in_range(*call.shape[-2:]):
        valid = valid.reshape(valid.shape + (1,) * (q.ndim - valid.ndim))
        result = jax.tree.map(partial(_nan_unless, valid), result)
    if options.return_lse:
        return result[0].astype(q.dtype), result[1][..., 0]
    return result.astype(q.dtype)


def _nan_unless(valid: Array, x: Array) -> Array:
    return x * nan_where(~valid, jnp.ones((), x.dtype))


@jax.jit
def dense_weights(q: Array, keys: Keys, options: Options) -> Array:
    """Without the masked scores, whose -inf `jax.debug_infs` would take for an error."""
    return dense_steps(q, keys, options).weights


@partial(jax.jit, static_argnames="max_bytes")
def dense_steps(
    q: Array, keys: Keys, options: Options, max_bytes: int = MAX_WEIGHT_BYTES
) -> reference.Steps:
    """The scores and weights in full, for those who want to see them."""
    call = options.on_grid(q, keys)
    shape = (*q.shape[:-1], call.positions.key.shape[-1])
    size = math.prod(shape) * call.dtype.itemsize
    if not jax.export.is_symbolic_dim(size) and size > max_bytes:
        raise ValueError(
            f"The attention weights, of shape {shape}, would take {size:,} bytes, and the limit is "
            f"{max_bytes:,}. Use fewer or shorter sequences, or a jattn layer with a larger "
            "max_weight_bytes."
        )
    *scores, output = shards.on_shards(reference.steps, call, call.positions.rank)
    output = ungroup_heads(output).astype(q.dtype)
    return reference.Steps._make([*(each.reshape(shape) for each in scores), output])
