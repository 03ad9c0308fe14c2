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
from jattn._core.checks import Shape, as_array, as_counts
from jattn._core.grid import Grid
from jattn._core.qwix import without_qwix
from jattn._dispatch.attention import attend, dense_weights
from jattn._dispatch.options import Options, as_qkv, grid_of
from jattn._engine.device import target
from jattn._engine.keys import Keys
from jattn._engine.sharding import shards
from jattn.masks._kinds import depends_on_position
from jattn.masks._normal_form import normalize
from jattn.scores._kinds import ScoreMod, as_score_mod

if TYPE_CHECKING:
    from flax.nnx import Module as NnxModule
else:
    NnxModule = Any

__all__ = ["dot_product_attention", "flax_attention_fn"]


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
    score_mod: ScoreMod | None = None,
    sinks: ArrayLike | None = None,
    q_offset: ArrayLike | None = None,
    backend: str | tuple[str, ...] | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, computed by jattn's backends.

    As there, the first query stands at the first key, and a mask or bias of rank 3 starts with
    the heads. Unlike there, a query with no key to read gives zeros.

    `score_mod`, `sinks`, `q_offset` and `backend` are those of `jattn.attention`. `q_offset` moves
    the queries for `is_causal` and `local_window_size` too. `implementation="xla"` means any
    backend but cuDNN.

    >>> q = jnp.ones((2, 16, 4, 8))  # [batch, seq, heads, d]
    >>> dot_product_attention(q[:, 10:], q, q, is_causal=True, q_offset=10).shape
    (2, 6, 4, 8)
    """
    query, key, value = as_qkv(query, key, value)
    grid = _grid_of(query, key, value, min_rank=4)
    if q_offset is None:
        modifier = None if score_mod is None else as_score_mod(score_mod)
        _check_needs_no_offset(grid, "Pass q_offset.", mask, modifier)
    terms = [] if mask is None else [_per_score("mask", mask, grid)]
    if is_causal:
        terms.append(masks.causal())
    if local_window_size is not None:
        terms.append(_window(local_window_size))
    if key_value_seq_lengths is not None:
        k_lengths = _per_example("key_value_seq_lengths", key_value_seq_lengths, grid)
        terms.append(masks.lengths(k_lengths))
    if query_seq_lengths is not None:
        query_seq_lengths = _per_example("query_seq_lengths", query_seq_lengths, grid)
    options = Options.of(
        (*grid.batch, grid.q_len),
        grid.k_len,
        mask=functools.reduce(operator.and_, terms) if terms else None,
        bias=_as_bias(bias, grid),
        score_mod=score_mod,
        sinks=sinks,
        scale=scale,
        q_offset=0 if q_offset is None else q_offset,
        backend=_backend(implementation, backend, (query, key, value)),
        return_lse=return_residual,
    )
    return _attend_as_jax_nn(query, key, value, options, query_seq_lengths)


@jax.jit
def _attend(query: Array, key: Array, value: Array, options: Options) -> Any:
    """`attend` in the caller's layout. Compiled as one, the kernel's swaps cancel these."""
    q, k, v = _heads_first(query, key, value)
    result = attend(q, Keys(k, v), options.replace(seq_major=True))
    if options.return_lse:
        return result[0].swapaxes(-2, -3), result[1].swapaxes(-1, -2)
    return result.swapaxes(-2, -3)


@jax.jit
def _attend_as_jax_nn(
    query: Array, key: Array, value: Array, options: Options, q_lengths: Array | None
) -> Any:
    with shards.on_mesh_of((query, key, value, options, q_lengths)):
        q, k, v = (x.reshape(_with_rank(4, x.shape)) for x in (query, key, value))
        # Zeroing padded queries before and after keeps the mask simple enough for every backend.
        real = jnp.ones((1,) * (q.ndim - 1), bool)
        if q_lengths is not None:
            index = jnp.arange(q.shape[-3], dtype=jnp.int32)[:, None]
            real = index.reshape(_with_rank(real.ndim, index.shape)) < q_lengths[..., None, None]
        result = _attend(jnp.where(real[..., None], q, 0), k, v, options)
        output, lse = result if options.return_lse else (result, None)
        output = jnp.where(real[..., None], output, 0).reshape(*query.shape[:-1], v.shape[-1])
        if lse is None:
            return output
        residual = jnp.where(real, jax.lax.stop_gradient(lse), -jnp.inf)
        return output, residual.reshape(query.shape[:-1]).astype(q.dtype)


def _backend(implementation: str | None, backend: Any, arrays: tuple[Array, ...]) -> Any:
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation must be None, 'xla' or 'cudnn', got {implementation!r}.")
    if implementation is None:
        return "auto" if backend is None else backend
    if backend is not None:
        raise ValueError(
            f"Got implementation={implementation!r} and backend={backend!r}, which both choose "
            "the backend. Leave one out."
        )
    if implementation == "xla":  # only on an NVIDIA GPU could "auto" take cuDNN
        return "tiled" if target(arrays).platform == "cuda" else "auto"
    return "cudnn"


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
    backend: str | tuple[str, ...] = "auto",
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
    query, key, value = promote_dtype((query, key, value), dtype=dtype)
    grid = _grid_of(query, key, value)
    _check_needs_no_offset(grid, "Pass an array, or call jattn.attention with q_offset.", mask)
    if mask is not None and not isinstance(mask, masks.Mask):
        mask = _per_score("mask", as_array("mask", mask).astype(bool), grid)
    if is_causal:
        if grid.q_len == 1 < grid.k_len:
            raise ValueError(
                f"is_causal=True would let the only query read just the first key of "
                f"{grid.k_len}. When decoding, leave it out: Flax's cache is causal already."
            )
        mask = masks.causal() if mask is None else masks.causal() & mask
    drops = bool(dropout_rate) and not deterministic
    if drops and dropout_rng is None:
        raise ValueError(f"dropout_rate={dropout_rate} needs a dropout_rng, or deterministic=True.")
    options = Options.of(
        (*grid.batch, grid.q_len),
        grid.k_len,
        mask=mask,
        bias=_as_bias(bias, grid),
        q_offset=0 if is_causal else None,
        dropout_rate=dropout_rate if drops else 0.0,
        rng=dropout_rng,
        precision=precision,
        backend=backend,
    )

    if module is not None:
        q, k, v = _heads_first(query, key, value)
        weights = dense_weights(q, Keys(k, v), options)
        _sow(module, weights if force_fp32_for_softmax else weights.astype(query.dtype))
    options = options.replace(one_dropout_pattern=drops and bool(broadcast_dropout))
    return _attend(query, key, value, options)


def _sow(module: nn.Module | NnxModule, weights: Array) -> None:
    if isinstance(module, nn.Module):
        module.sow("intermediates", "attention_weights", weights)
    else:
        from flax import nnx  # only here, as it can fail to import where linen works

        module.sow(nnx.Intermediate, "attention_weights", weights)


def _heads_first(*arrays: Array) -> tuple[Array, ...]:
    return tuple(x.swapaxes(-2, -3) for x in arrays)


def _grid_of(query: Array, key: Array, value: Array, min_rank: int = 0) -> Grid:
    """The sizes of the call, from shapes alone: swapping a large cache's axes would copy it."""

    def heads_first(x: Array) -> Any:
        *batch, seq, heads, d = _with_rank(min_rank, x.shape)
        return jax.ShapeDtypeStruct((*batch, heads, seq, d), x.dtype)

    try:
        return grid_of(*map(heads_first, (query, key, value)))
    except ValueError:
        raise ValueError(
            "Expected query [..., q_len, heads, d_k], key [..., k_len, kv_heads, d_k] and value "
            "[..., k_len, kv_heads, d_v], with heads a multiple of kv_heads. "
            f"Got {query.shape}, {key.shape} and {value.shape}."
        ) from None


def _check_needs_no_offset(grid: Grid, advice: str, *given: Any) -> None:
    ours = (  # only its trace shows whether a user's function reads the query
        normalize(each).traced(grid.batch) if isinstance(each, masks.Mask) else each.traced()
        for each in given
        if isinstance(each, masks.Mask | ScoreMod)
    )
    if grid.q_len != grid.k_len and depends_on_position(*ours):
        raise ValueError(
            "The mask or modifier depends on position, and nothing says where the "
            f"{grid.q_len} queries stand among the {grid.k_len} keys. {advice}"
        )


def _with_rank(rank: int, shape: Shape) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _per_score(name: str, x: Any, grid: Grid) -> Any:
    """A mask or bias with leading axes added by NumPy's rules, as JAX and Flax add them."""
    if isinstance(x, masks.Mask):
        return x
    x, scores = as_array(name, x), grid.scores_shape
    shape = _with_rank(len(scores), x.shape)
    # An axis for the key/value heads is taken only at full rank, where it cannot mean the batch.
    per_kv_head = x.shape[:-2] == (*shape[:-3], grid.kv_heads)
    sizes = (*grid.batch, grid.kv_heads, *scores[-2:]) if per_kv_head else scores
    if len(shape) > len(sizes) or any(
        n not in (1, full) for n, full in zip(shape, sizes, strict=True)
    ):
        hint = "Each axis must have the scores' size or size 1."
        if grid.batch and x.shape[:-2] == grid.batch:
            index = ":, " * len(grid.batch) + "None"
            hint = f"For one {name} per example, add an axis for the heads: {name}[{index}]."
        raise ValueError(
            f"{name} has shape {x.shape}, which does not broadcast to the scores' "
            f"[..., heads, q_len, k_len] = {scores}. {hint}"
        )
    return x.reshape(shape)


def _as_bias(bias: ArrayLike | None, grid: Grid) -> Array | None:
    if bias is None:
        return None
    array = _per_score("bias", as_array("bias", bias), grid)
    return array.astype(float) if jnp.issubdtype(array.dtype, jnp.integer) else array


def _window(size: Any) -> masks.Mask:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(hasattr(side, "__index__") and side >= 0 for side in sides):
        raise ValueError(
            f"local_window_size must be an int or a pair (left, right), 0 or more, got {size!r}."
        )
    return masks.window(*map(operator.index, sides))


def _per_example(name: str, lengths: ArrayLike, grid: Grid) -> Array:
    lengths = as_counts(name, lengths)
    if lengths.shape != grid.batch:
        raise ValueError(
            f"{name} must have shape {grid.batch}, one per example, got {lengths.shape}."
        )
    return lengths


def _refuse_products(**overrides: object) -> None:
    if given := [name for name, override in overrides.items() if override is not None]:
        raise ValueError(
            f"flax_attention_fn fuses its matrix products, so it cannot use {' or '.join(given)}. "
            "Leave that unset, or keep Flax's own attention_fn for this layer."
        )
