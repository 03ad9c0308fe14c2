"""The whole layer as pure functions of its settings and parameters. Both Flax layers call these."""

import dataclasses
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jattn._core.checks import as_array
from jattn._core.grid import Grid
from jattn._dispatch.attention import MAX_WEIGHT_BYTES, attend, dense_steps
from jattn._dispatch.options import Options
from jattn._engine import sharding
from jattn._layer.inputs import Inputs, ProjectedContext, layer_call
from jattn._layer.settings import LINEAR_MAPS, Params, Settings, check, from_matrices, norm_names
from jattn._layer.trace import Trace
from jattn.cache import KVCache, append, head_sizes
from jattn.functional import merge_heads, project_output, project_qkv, split_heads, widen
from jattn.masks._kinds import Window
from jattn.rope import Rope

# The parameters and inputs already show these, and they may be new objects on every call.
_SPENT = ("kernel_init", "out_kernel_init", "bias_init", "use_bias", "scale", "deterministic")
_KEPT = [field.name for field in dataclasses.fields(Settings) if field.name not in _SPENT]


def _jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Compile once for equal settings, however often a layer is rebuilt."""

    @partial(jax.jit, static_argnums=0)
    @wraps(fn)
    def jitted(settings: Settings, *args: Any) -> Any:
        with sharding.on_mesh_of(args):
            return fn(settings, *args)

    def call(settings: Settings, *args: Any) -> Any:
        return jitted(Settings(**{name: getattr(settings, name) for name in _KEPT}), *args)

    return call


@_jit
def apply(settings: Settings, params: Params, inputs: Inputs) -> tuple[Array, Array | None]:
    """The output, and the attention weights if they are wanted."""
    params, inputs = _cast(settings, params, inputs)
    _, (q, k, v) = _heads(settings, params, inputs)
    return _attend(settings, params, q, k, v, inputs.options, inputs)


@_jit
def decode(
    settings: Settings, params: Params, inputs: Inputs, cache: KVCache, counts: Array
) -> tuple[Array, KVCache, Array | None]:
    """Like `apply` for the next tokens of each example, of which the first `counts` are real."""
    params, inputs = _cast(settings, params, inputs)
    index = jnp.arange(inputs.x.shape[-2], dtype=jnp.int32)
    real = (index < counts[..., None])[..., None]
    positions = inputs.positions
    if positions is None:
        positions = cache.lengths[..., None] + index
        positions = positions[..., None] if settings.rope and settings.rope.sections else positions
    inputs = inputs.replace(x=jnp.where(real, inputs.x, 0), positions=positions)
    _, (q, k, v) = _heads(settings, params, inputs)
    cache, k, v, options = append(cache, k, v, counts, inputs.options)
    y, weights = _attend(settings, params, q, k, v, options, inputs)
    y = jnp.where(cache.overflowed[..., None, None], jnp.nan, jnp.where(real, y, 0))
    return y, cache, weights


@_jit
def project_context(settings: Settings, params: Params, context: Array) -> ProjectedContext:
    no_queries = jnp.zeros((0, params["query"]["kernel"].shape[0]), context.dtype)
    inputs = Inputs(
        no_queries, context, None, None, Options.of((0,), q_offset=0), with_weights=False
    )
    _, (_, k, v) = _heads(settings, *_cast(settings, params, inputs))
    return ProjectedContext(k, v, context.shape[-1])


@_jit
def trace_layer(settings: Settings, params: Params, inputs: Inputs) -> Trace:
    params, inputs = _cast(settings, params, inputs)
    joined, (q, k, v) = _heads(settings, params, inputs)
    options = inputs.options.replace(sinks=params.get("sinks"))
    allowed, masked, weights, outputs = dense_steps(q, k, v, options, settings.max_weight_bytes)
    raw = options.replace(scale=1.0, array_scale=None).on_grid(q, k, v).scaled_scores()
    scaled = options.on_grid(q, k, v).scaled_scores()
    scores = raw.reshape(weights.shape), scaled.reshape(weights.shape), allowed, masked, weights
    output = _project_out(settings, params, outputs, inputs.x)
    steps = inputs.x, *joined, q, k, v, *scores, outputs, merge_heads(outputs), output
    return Trace(*steps)


def trace(
    x: ArrayLike,
    w_q: ArrayLike,
    w_k: ArrayLike,
    w_v: ArrayLike,
    w_o: ArrayLike,
    num_heads: int,
    *,
    context: ArrayLike | None = None,
    scale: float | None = None,
    rope: Rope | None = None,
    precision: PrecisionLike = None,
    max_weight_bytes: int = MAX_WEIGHT_BYTES,
    **options: Any,
) -> Trace:
    """Every step of attention with these four matrices, each [features in, features out].

    The other keywords are a layer call's: `mask`, `bias`, `score_mod`, `positions`, `q_offset`.

    >>> w = jnp.eye(512)
    >>> trace(jnp.ones((4, 16, 512)), w, w, w, w, num_heads=4).weights.shape
    (4, 4, 16, 16)
    """
    settings = Settings(
        num_heads, scale=scale, rope=rope, precision=precision, max_weight_bytes=max_weight_bytes
    )
    check(settings)
    inputs = layer_call(settings, None, x, context, **options)
    matrices = (as_array("A weight matrix", w) for w in (w_q, w_k, w_v, w_o))
    return trace_layer(settings, from_matrices(num_heads, *inputs.features, *matrices), inputs)


def _cast(settings: Settings, params: Params, inputs: Inputs) -> tuple[Params, Inputs]:
    """Bring the projections and their inputs to one type. Norms and sinks keep their own."""
    arrays = (
        {name: params[name] for name in LINEAR_MAPS if name in params},
        inputs.x,
        inputs.context,
    )
    dtype = settings.dtype or jnp.result_type(*jax.tree.leaves(arrays))
    projections, x, context = jax.tree.map(lambda array: array.astype(dtype), arrays)
    return {**params, **projections}, inputs.replace(x=x, context=context)


def _heads(settings: Settings, params: Params, inputs: Inputs) -> tuple[list[Array], list[Array]]:
    """Q, K and V as projected, and then split into heads and ready to be compared."""
    x, projected = inputs.x, inputs.projected
    context = x if inputs.context is None else inputs.context
    if projected is not None:  # leaves only the queries to project
        context = jnp.zeros((0, projected.features), x.dtype)
    # A NaN in masked padding would reach the parameters' gradients, as 0 * NaN. So such tokens are
    # projected as zeros and made NaN again afterwards, for the mask to hide or not.
    x_fine, context_fine = (_fine_tokens(each, inputs) for each in (x, context))
    x, context = jnp.where(x_fine, x, 0), jnp.where(context_fine, context, 0)

    projections = [params[name] for name in ("query", "key", "value")]
    w_q, w_k, w_v = (jax.lax.collapse(each["kernel"], 1) for each in projections)
    products = project_qkv(x, w_q, w_k, w_v, context, precision=settings.precision)
    joined = list(map(_add_bias, products, projections))
    q, k, v = map(split_heads, joined, (each["kernel"].shape[1] for each in projections))
    if settings.qk_norm:
        for_q, for_k = norm_names(settings)
        q, k = _normalize(settings, params[for_q], q), _normalize(settings, params[for_k], k)
    if settings.rope is not None:
        k_len = (k if projected is None else projected.k).shape[-2]
        at = _query_positions(inputs, k_len), _key_positions(inputs, k.shape[-2])
        if settings.rope.sections:
            at = tuple(each if each is inputs.positions else each[..., None] for each in at)
        q, k = settings.rope(q, at[0]), settings.rope(k, at[1])

    pairs = (q, x_fine), (k, context_fine), (v, context_fine)
    heads = [jnp.where(fine[..., None, :, :], each, jnp.nan) for each, fine in pairs]
    if projected is not None:
        _check_projected(projected, k, v)
        heads[1:] = projected.k, projected.v
        joined[1:] = merge_heads(projected.k), merge_heads(projected.v)
    return joined, heads


def _fine_tokens(x: Array, inputs: Inputs) -> Array:
    """[..., seq, 1]: the finite tokens. Plain self-attention has no padding to look for."""
    options = inputs.options
    parts = () if options.mask is None else options.mask.parts()
    others = (inputs.context, options.bias, options.q_offset)
    if all(isinstance(part, Window) for part in parts) and all(each is None for each in others):
        return jnp.ones((1,) * x.ndim, bool)
    return jnp.isfinite(x).all(-1, keepdims=True)


def _query_positions(inputs: Inputs, k_len: int) -> Array:
    if inputs.positions is not None:
        return inputs.positions
    batch, q_len, offset = inputs.x.shape[:-2], inputs.x.shape[-2], inputs.options.q_offset
    if offset is None and q_len != k_len:
        raise ValueError(
            f"There are {q_len} queries and {k_len} keys, so RoPE needs to know where the queries "
            "stand. Pass q_offset (0 if both start together) or positions."
        )
    return Grid(batch, 1, 1, q_len, k_len).cells(offset).query[..., 0, 0, :, 0]


def _key_positions(inputs: Inputs, k_len: int) -> Array:
    if inputs.context is None and inputs.projected is None and inputs.positions is not None:
        return inputs.positions
    return jnp.arange(k_len)


def _normalize(settings: Settings, norm: Params, x: Array) -> Array:
    wide = widen(x)
    if settings.qk_norm == "layer":
        wide -= wide.mean(-1, keepdims=True)
    over = (-3, -1) if settings.qk_norm == "full" else -1
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(over, keepdims=True) + settings.norm_epsilon)
    return (wide * jnp.broadcast_to(widen(norm["scale"])[..., None, :], x.shape)).astype(x.dtype)


def _check_projected(projected: ProjectedContext, k: Array, v: Array) -> None:
    got, own = head_sizes(projected.k, projected.v), head_sizes(k, v)
    if got != own:
        raise ValueError(
            f"The context was projected to (num_kv_heads, d_k, d_v) = {got}, but this layer has "
            f"{own}. Call project_context on the layer that reads it."
        )


def _attend(
    settings: Settings,
    params: Params,
    q: Array,
    k: Array,
    v: Array,
    options: Options,
    inputs: Inputs,
) -> tuple[Array, Array | None]:
    options = options.replace(sinks=params.get("sinks"))
    y = _project_out(settings, params, attend(q, k, v, options), inputs.x)
    if not inputs.with_weights:
        return y, None
    # Worked out on the side, so that asking for them leaves the output as it is.
    return y, dense_steps(q, k, v, options, settings.max_weight_bytes).weights


def _project_out(settings: Settings, params: Params, heads: Array, x: Array) -> Array:
    if settings.gate:
        w_g = jax.lax.collapse(params["gate"]["kernel"], 1)
        gate = _add_bias(jnp.matmul(x, w_g, precision=settings.precision), params["gate"])
        heads *= split_heads(jax.nn.sigmoid(gate), heads.shape[-3])
    w_o = jax.lax.collapse(params["out"]["kernel"], 0, 2)
    y = project_output(merge_heads(heads), w_o, precision=settings.precision)
    return _add_bias(y, params["out"])


def _add_bias(x: Array, projection: Params) -> Array:
    if "bias" not in projection:
        return x
    return x + projection["bias"].reshape(*[1] * (x.ndim - 1), -1)
