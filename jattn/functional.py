"""Multi-head attention, one step at a time. Read from top to bottom.

    Q = X W_Q    K = X W_K    V = X W_V
    weights = softmax(Q K^T / sqrt(d_k) + M)     M is 0 where a key may be read, -inf elsewhere
    output  = concat_heads(weights V) W_O

`...` in a shape stands for any leading axes, such as a batch.

>>> x = jnp.ones((4, 16, 512))
>>> w_q = w_k = w_v = w_o = jnp.eye(512)
>>> q, k, v = (split_heads(part, 4) for part in project_qkv(x, w_q, w_k, w_v))
>>> heads, weights = scaled_dot_product_attention(q, k, v)
>>> q.shape, weights.shape, project_output(merge_heads(heads), w_o).shape
((4, 4, 16, 128), (4, 4, 16, 16), (4, 16, 512))
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike

from jattn._core.checks import check_boolean, check_fits, check_floating
from jattn._core.qwix import without_qwix


def project_qkv(
    x: Array,
    w_q: Array,
    w_k: Array,
    w_v: Array,
    context: Array | None = None,
    *,
    precision: PrecisionLike = None,
) -> tuple[Array, Array, Array]:
    """Turn each token into a query (what it seeks), a key (what it has) and a value (what it says).

    x is [..., q_len, d_model]. Keys and values come from `context`, by default x itself.
    """
    context = x if context is None else context
    chex.assert_shape(w_q, (x.shape[-1], None))
    chex.assert_shape([w_k, w_v], (context.shape[-1], None))
    q = jnp.matmul(x, w_q, precision=precision)
    k = jnp.matmul(context, w_k, precision=precision)
    v = jnp.matmul(context, w_v, precision=precision)
    return q, k, v


def split_heads(x: Array, num_heads: int) -> Array:
    """Give each head its own slice of the features: [..., seq, heads*d] -> [..., heads, seq, d]."""
    chex.assert_shape(x, (..., None, None))
    chex.assert_is_divisible(x.shape[-1], num_heads)
    return x.reshape(*x.shape[:-1], num_heads, x.shape[-1] // num_heads).swapaxes(-2, -3)


@without_qwix
def attention_scores(
    q: Array, k: Array, scale: float | Array | None = None, *, precision: PrecisionLike = None
) -> Array:
    """Compare all queries and keys: [..., q_len, d_k], [..., k_len, d_k] -> [..., q_len, k_len].

    A sum of d_k products of unit variance has standard deviation sqrt(d_k). The default scale
    brings that back to 1, so that the softmax does not saturate.
    """
    check_floating(q=q, k=k)
    chex.assert_shape([q, k], (..., None, q.shape[-1]))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return jnp.einsum("...qd,...kd->...qk", widen(q) * scale, widen(k), precision=precision)


def masked_softmax(scores: Array, mask: Array | None = None) -> Array:
    """Turn each row of scores into weights that sum to 1 over the keys where `mask` is True.

    exp(-inf) is 0, so a masked weight is exactly 0. A row with nothing to read is all zeros.
    """
    scores = widen(scores)
    if mask is not None:
        check_boolean(mask)
        check_fits("mask", mask.shape, scores.shape)
        scores = jnp.where(mask, scores, -jnp.inf)
    # Shifting a row leaves its softmax as it is, and keeps exp from overflowing.
    peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    weights = jnp.exp(scores - jnp.where(peak == -jnp.inf, 0, peak))
    total = weights.sum(-1, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


@without_qwix
def scaled_dot_product_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    scale: float | Array | None = None,
    precision: PrecisionLike = None,
) -> tuple[Array, Array]:
    """Average the values by how well their keys match each query.

    q is [..., q_len, d_k], k is [..., k_len, d_k] and v is [..., k_len, d_v]. Returns the output,
    [..., q_len, d_v], and the weights, [..., q_len, k_len], to whose shape `mask` broadcasts.
    """
    check_floating(q=q, k=k, v=v)
    chex.assert_shape([k, v], (..., k.shape[-2], None))
    reads = read = jnp.array(True)  # the queries that read a key, and the keys that are read
    if mask is not None:
        check_boolean(mask)
        leading = jnp.broadcast_shapes(q.shape[:-2], k.shape[:-2])
        check_fits("mask", mask.shape, (*leading, q.shape[-2], k.shape[-2]))
        reads, read = (jnp.atleast_2d(mask).any(axis)[..., None] for axis in (-1, -2))
    # 0 * NaN is NaN, so a zero weight alone would let rubbish in the padding through.
    q, k, v = jnp.where(reads, q, 0), jnp.where(read, k, 0), jnp.where(read, v, 0)

    weights = masked_softmax(attention_scores(q, k, scale, precision=precision), mask)
    output = jnp.matmul(weights, widen(v), precision=precision)
    return jnp.where(reads, output, 0).astype(q.dtype), weights


def merge_heads(x: Array) -> Array:
    """Put the heads side by side again: [..., heads, seq, d] -> [..., seq, heads*d]."""
    chex.assert_shape(x, (..., None, None, None))
    *leading, heads, seq, d = x.shape
    return x.swapaxes(-2, -3).reshape(*leading, seq, heads * d)


def project_output(x: Array, w_o: Array, *, precision: PrecisionLike = None) -> Array:
    """Mix what the heads found: [..., seq, heads*d_v] -> [..., seq, d_model]."""
    chex.assert_shape(w_o, (x.shape[-1], None))
    return jnp.matmul(x, w_o, precision=precision)


def widen(x: Array) -> Array:
    """Half precision rounds scores too coarsely (513 becomes 512), so use float32 at least."""
    x = jnp.asarray(x)
    return x if x.dtype in (jnp.float32, jnp.float64) else x.astype(jnp.float32)
