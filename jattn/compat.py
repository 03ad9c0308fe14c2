"""Drop-ins for JAX's and Flax's attention functions, in their layout: [..., seq, heads, d]."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jattn import masks
from jattn._core.checks import as_array, as_counts
from jattn._core.qwix import without_qwix
from jattn._dispatch.attention import attend, dense_steps
from jattn._dispatch.options import Options, as_qkv, grid_of, queries_of
from jattn.masks._kinds import depends_on_position

if TYPE_CHECKING:
    from flax.nnx import Module as NnxModule
else:
    NnxModule = Any

__all__ = ["dot_product_attention", "flax_attention_fn"]

_BACKENDS = {None: "auto", "xla": "tiled", "cudnn": "cudnn"}


@without_qwix
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: masks.Mask | ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    backend: str | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, computed by jattn's backends.

    As there, the first query stands at the first key, and a mask or bias of rank 3 starts with
    the heads. Unlike there, a query with no key to read gives zeros. `implementation` None is the
    backend "auto" and "xla" is "tiled". In its place, `backend` names any of jattn's.

    >>> q = jnp.ones((2, 16, 4, 8))  # [batch, seq, heads, d]
    >>> dot_product_attention(q, q, q, is_causal=True).shape
    (2, 16, 4, 8)
    """
    if implementation not in _BACKENDS:
        raise ValueError(f"implementation must be None, 'xla' or 'cudnn', got {implementation!r}.")
    if implementation is not None and backend is not None:
        raise ValueError(
            f"Got implementation={implementation!r} and backend={backend!r}, which both choose "
            "the backend. Leave one out."
        )
    query, key, value = as_qkv(query, key, value)
    q, k, v = _heads_first(*(_with_rank(4, x) for x in (query, key, value)))
    _check_placed(mask, q, k)
    terms = [] if mask is None else [_with_rank(q.ndim, mask)]
    if is_causal:
        terms.append(masks.causal())
    if local_window_size is not None:
        terms.append(_window(local_window_size))
    if key_value_seq_lengths is not None:
        terms.append(masks.lengths(_per_example("key_value_seq_lengths", key_value_seq_lengths, q)))

    # Clearing padded queries before and after keeps the mask simple enough for every backend.
    real: ArrayLike = True
    if query_seq_lengths is not None:
        lengths = _per_example("query_seq_lengths", query_seq_lengths, q)
        real = (
            _with_rank(q.ndim, jnp.arange(q.shape[-2], dtype=jnp.int32)[:, None])
            < lengths[..., None, None, None]
        )
        q = jnp.where(real, q, 0)
    options = Options.of(
        queries_of(q),
        mask=functools.reduce(operator.and_, terms) if terms else None,
        bias=_as_bias(bias, q.ndim),
        scale=scale,
        q_offset=0,
        backend=_BACKENDS[implementation] if backend is None else backend,
        return_lse=return_residual,
    )
    result = attend(q, k, v, options.replace(seq_major=True))
    output = jnp.where(real, result[0] if return_residual else result, 0)
    output = output.swapaxes(-2, -3).reshape(*query.shape[:-1], v.shape[-1])
    if not return_residual:
        return output
    residual = jax.lax.stop_gradient(result[1])[..., None]
    residual = jnp.where(real, residual, -jnp.inf).swapaxes(-2, -3)
    return output, residual.reshape(query.shape[:-1]).astype(q.dtype)


def _promote_dtype(arrays: tuple[Array, ...], *, dtype: DTypeLike | None) -> list[Array]:
    """Linen's promotion, called as NNX calls its own."""
    return nn.dtypes.promote_dtype(*arrays, dtype=dtype)


@without_qwix
def flax_attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: ArrayLike | None = None,
    mask: masks.Mask | ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: nn.Module | NnxModule | None = None,
    *,
    is_causal: bool = False,
    backend: str = "auto",
    promote_dtype: Callable[..., Any] = _promote_dtype,
    # Linen drops any option that is not named here, so even those to be refused are.
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Array] | None = None,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
) -> Array:
    """An `attention_fn` for Flax's linen and NNX attention layers.

    As in Flax, a mask may have any dtype and hides the keys where it is 0. One from `jattn.masks`
    works too, and lets the backend skip what it hides. The softmax is always in float32 at
    least, and a query with no key to read gives zeros. To choose the backend, give the layer
    `functools.partial(flax_attention_fn, backend=...)`.

    >>> import flax.linen as nn
    >>> layer = nn.MultiHeadDotProductAttention(num_heads=4, attention_fn=flax_attention_fn)
    >>> x = jnp.ones((2, 16, 32))
    >>> layer.apply(layer.init(jax.random.key(0), x), x, mask=jattn.masks.causal()).shape
    (2, 16, 32)
    """
    _refuse_products(
        einsum_dot_general=einsum_dot_general,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )
    q, k, v = _heads_first(*promote_dtype((query, key, value), dtype=dtype))
    _check_placed(mask, q, k)
    if mask is not None and not isinstance(mask, masks.Mask):
        mask = _with_rank(q.ndim, as_array("mask", mask).astype(bool))
    if is_causal:
        if q.shape[-2] == 1 < k.shape[-2]:
            raise ValueError(
                f"is_causal=True would let the only query read just the first key of "
                f"{k.shape[-2]}. When decoding, leave it out: Flax's cache is causal already."
            )
        mask = masks.causal() if mask is None else masks.causal() & mask
    drops = bool(dropout_rate) and not deterministic
    if drops and dropout_rng is None:
        raise ValueError(f"dropout_rate={dropout_rate} needs a dropout_rng, or deterministic=True.")
    options = Options.of(
        queries_of(q),
        mask=mask,
        bias=_as_bias(bias, q.ndim),
        q_offset=0 if is_causal else None,
        dropout_rate=dropout_rate if drops else 0.0,
        rng=dropout_rng,
        precision=precision,
        backend=backend,
    )

    if module is not None:
        weights = dense_steps(q, k, v, options).weights
        _sow(module, weights if force_fp32_for_softmax else weights.astype(q.dtype))
    options = options.replace(one_dropout_pattern=drops and bool(broadcast_dropout))
    return attend(q, k, v, options.replace(seq_major=True)).swapaxes(-2, -3)


def _sow(module: nn.Module | NnxModule, weights: Array) -> None:
    if isinstance(module, nn.Module):
        module.sow("intermediates", "attention_weights", weights)
    else:
        from flax import nnx  # only here, as it can fail to import where linen works

        module.sow(nnx.Intermediate, "attention_weights", weights)


def _heads_first(query: Array, key: Array, value: Array) -> tuple[Array, Array, Array]:
    try:
        q, k, v = (x.swapaxes(-2, -3) for x in (query, key, value))
        grid_of(q, k, v)
    except (IndexError, ValueError):
        raise ValueError(
            "Expected query [..., q_len, heads, d_k], key [..., k_len, kv_heads, d_k] and value "
            "[..., k_len, kv_heads, d_v], with heads a multiple of kv_heads. "
            f"Got {query.shape}, {key.shape} and {value.shape}."
        ) from None
    return q, k, v


def _check_placed(mask: Any, q: Array, k: Array) -> None:
    if q.shape[-2] != k.shape[-2] and isinstance(mask, masks.Mask) and depends_on_position(mask):
        raise ValueError(
            f"The mask depends on position, and nothing says where the {q.shape[-2]} queries stand "
            f"among the {k.shape[-2]} keys. Pass an array, or call jattn.attention with q_offset."
        )


def _with_rank(rank: int, x: Any) -> Any:
    """Spells out NumPy's broadcasting, which the core does not assume."""
    if isinstance(x, masks.Mask):
        return x
    x = jnp.asarray(x)
    return x.reshape((1,) * (rank - x.ndim) + x.shape)


def _as_bias(bias: ArrayLike | None, rank: int) -> Array | None:
    if bias is None:
        return None
    bias = _with_rank(rank, as_array("bias", bias))
    return bias.astype(float) if jnp.issubdtype(bias.dtype, jnp.integer) else bias


def _window(size: Any) -> masks.Mask:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(hasattr(side, "__index__") and side >= 0 for side in sides):
        raise ValueError(
            f"local_window_size must be an int or a pair (left, right), 0 or more, got {size!r}."
        )
    return masks.window(*map(operator.index, sides))


def _per_example(name: str, lengths: ArrayLike, q: Array) -> Array:
    lengths = as_counts(name, lengths)
    if lengths.shape != q.shape[:-3]:
        raise ValueError(
            f"{name} must have shape {q.shape[:-3]}, one per example, got {lengths.shape}."
        )
    return lengths


def _refuse_products(**overrides: object) -> None:
    if given := [name for name, override in overrides.items() if override is not None]:
        raise ValueError(
            f"flax_attention_fn fuses its matrix products, so it cannot use {' or '.join(given)}. "
            "Leave that unset, or keep Flax's own attention_fn for this layer."
        )
