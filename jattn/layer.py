"""The whole layer as pure functions of its settings and parameters. Both Flax layers call these."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jattn.backends import sharding
from jattn.cache import KVCache, append
from jattn.checks import as_array, check_floating
from jattn.dispatch import MAX_WEIGHT_BYTES, attend, dense_steps
from jattn.functional import merge_heads, project_output, project_qkv, split_heads, widen
from jattn.grid import Grid
from jattn.options import Options
from jattn.rope import Rope
from jattn.settings import Params, Settings, check, from_matrices, norm_names
from jattn.tracing import Trace


class ProjectedContext(struct.PyTreeNode):
    """A context's keys and values, from `project_context`. Pass it as `context` to reuse them."""

    k: Array
    v: Array
    features: int = struct.field(pytree_node=False)


class Inputs(struct.PyTreeNode):
    x: Array
    context: Array | ProjectedContext | None
    positions: Array | None
    options: Options
    with_weights: bool = struct.field(pytree_node=False)

    @property
    def features(self) -> tuple[int, int]:
        """Those of x and of the context."""
        context = self.x if self.context is None else self.context
        projected = isinstance(context, ProjectedContext)
        return self.x.shape[-1], context.features if projected else context.shape[-1]  # type: ignore[union-attr]


def gather_inputs(
    settings: Settings,
    x: ArrayLike,
    context: Any,
    deterministic: bool | None,
    dropout_rng: Callable[[], Array] | None,
    /,
    *,
    mask: Any = None,
    bias: Any = None,
    score_mod: Any = None,
    positions: ArrayLike | None = None,
    q_offset: ArrayLike | None = None,
) -> Inputs:
    """Check a call's arguments, and join them with the settings that `attention` takes."""
    x = as_sequence("x", x)
    if context is not None and not isinstance(context, ProjectedContext):
        context = as_sequence("context", context)
    if context is not None and x.size:
        batch = (
            context.k.shape[:-3] if isinstance(context, ProjectedContext) else context.shape[:-2]
        )
        if len(batch) != x.ndim - 2 or any(
            n not in (1, m) for n, m in zip(batch, x.shape, strict=False)
        ):
            raise ValueError(
                f"The context has batch axes {batch}, but x has {x.shape[:-2]}. Give it the same "
                "ones, or size 1 for an axis along which it is shared: context[None]."
            )
    if positions is not None:
        if settings.rope is None:
            raise ValueError(
                "positions only turn RoPE, and this layer has none. Give it rope=jattn.Rope(...). "
                "To move the queries for masks and modifiers, pass q_offset."
            )
        positions = as_array("positions", positions)
    options = {"mask": mask, "bias": bias, "score_mod": score_mod, "q_offset": q_offset}
    if settings.dropout_rate:
        if deterministic is None:
            raise ValueError(
                f"With dropout_rate={settings.dropout_rate}, say whether to drop: pass "
                "deterministic=False in training and deterministic=True otherwise."
            )
        if not deterministic:
            assert dropout_rng is not None
            options |= {"dropout_rate": settings.dropout_rate, "rng": dropout_rng()}
    options |= {name: getattr(settings, name) for name in ("scale", "precision", "backend")}
    return Inputs(x, context, positions, Options.of(**options), settings.sow_weights)


def as_sequence(name: str, value: ArrayLike) -> Array:
    x = as_array(name, value)
    check_floating(**{name: x})
    if x.ndim < 2:
        raise ValueError(f"{name} must have shape [..., seq, features], got {x.shape}.")
    return x


def _jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Compile once per setting that matters to the result, however often a layer is rebuilt."""

    @partial(jax.jit, static_argnums=0)
    @wraps(fn)
    def jitted(settings: Settings, *args: Any) -> Any:
        with sharding.on_mesh_of(args):
            return fn(settings, *args)

    names = ("rope", "qk_norm", "norm_epsilon", "dtype", "precision", "max_weight_bytes")

    def call(settings: Settings, *args: Any) -> Any:
        kept = {name: getattr(settings, name) for name in names}
        return jitted(Settings(settings.num_heads, **kept), *args)

    return call


@_jit
def apply(settings: Settings, params: Params, inputs: Inputs) -> tuple[Array, Array | None]:
    """The output, and the attention weights if they are wanted."""
    params, inputs = _cast(settings, params, inputs)
    _, (q, k, v) = _heads(settings, params, inputs)
    return _attend(settings, params, q, k, v, inputs.options, inputs.with_weights)


@_jit
def decode(
    settings: Settings, params: Params, inputs: Inputs, cache: KVCache, counts: Array
) -> tuple[Array, KVCache, Array | None]:
    """Like `apply` for the next tokens of each example, of which the first `counts` are real."""
    params, inputs = _cast(settings, params, inputs)
    index = jnp.arange(inputs.x.shape[-2], dtype=jnp.int32)
    real = (index < counts[..., None])[..., None]
    positions = cache.lengths[..., None] + index if inputs.positions is None else inputs.positions
    inputs = inputs.replace(x=jnp.where(real, inputs.x, 0), positions=positions)
    _, (q, k, v) = _heads(settings, params, inputs)
    cache, k, v, options = append(cache, k, v, counts, inputs.options)
    y, weights = _attend(settings, params, q, k, v, options, inputs.with_weights)
    y = jnp.where(cache.overflowed[..., None, None], jnp.nan, jnp.where(real, y, 0))
    return y, cache, weights


@_jit
def project_context(settings: Settings, params: Params, inputs: Inputs) -> ProjectedContext:
    """The keys and values of `inputs.context`. `inputs.x` is empty."""
    params, inputs = _cast(settings, params, inputs)
    _, (_, k, v) = _heads(settings, params, inputs)
    return ProjectedContext(k, v, inputs.features[1])


@_jit
def trace_layer(settings: Settings, params: Params, inputs: Inputs) -> Trace:
    params, inputs = _cast(settings, params, inputs)
    joined, (q, k, v) = _heads(settings, params, inputs)
    options = inputs.options.replace(sinks=params.get("sinks"))
    allowed, masked, weights, outputs = dense_steps(q, k, v, options, settings.max_weight_bytes)
    raw = options.replace(scale=1.0, array_scale=None).call(q, k, v).scaled_scores()
    scaled = options.call(q, k, v).scaled_scores()
    raw, scaled = raw.reshape(weights.shape), scaled.reshape(weights.shape)
    scores = raw, scaled, allowed, masked, weights
    output = _project_out(settings, params, outputs)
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
    max_weight_bytes: int = MAX_WEIGHT_BYTES,
    **options: Any,
) -> Trace:
    """Every step of attention with these four matrices, each [features in, features out].

    The other keywords are a layer call's: `mask`, `bias`, `score_mod`, `positions`, `q_offset`.

    >>> w = jnp.eye(512)
    >>> trace(jnp.ones((4, 16, 512)), w, w, w, w, num_heads=4).weights.shape
    (4, 4, 16, 16)
    """
    settings = Settings(num_heads, scale=scale, rope=rope, max_weight_bytes=max_weight_bytes)
    check(settings)
    inputs = gather_inputs(settings, x, context, True, None, **options)
    matrices = (as_array("A weight matrix", w) for w in (w_q, w_k, w_v, w_o))
    return trace_layer(settings, from_matrices(num_heads, *inputs.features, *matrices), inputs)


def _cast(settings: Settings, params: Params, inputs: Inputs) -> tuple[Params, Inputs]:
    """Bring the projections and their inputs to one type. Norms and sinks keep their own."""
    context = None if isinstance(inputs.context, ProjectedContext) else inputs.context
    arrays = {name: params[name] for name in ("query", "key", "value", "out")}, inputs.x, context
    dtype = settings.dtype or jnp.result_type(*jax.tree.leaves(arrays))
    projections, x, context = jax.tree.map(lambda array: array.astype(dtype), arrays)
    inputs = inputs.replace(x=x, context=inputs.context if context is None else context)
    return {**params, **projections}, inputs


def _heads(
    settings: Settings, params: Params, inputs: Inputs
) -> tuple[list[Array], tuple[Array, Array, Array]]:
    """Q, K and V as projected, and then split into heads and ready to be compared."""
    x, context = inputs.x, inputs.context
    projected = context if isinstance(context, ProjectedContext) else None
    kernels = [params[name]["kernel"] for name in ("query", "key", "value")]
    if projected is not None:  # leaves only the queries to project
        context = jnp.zeros((0, projected.features), x.dtype)
    matrices = (kernel.reshape(kernel.shape[0], -1) for kernel in kernels)
    joined = list(project_qkv(x, *matrices, context, precision=settings.precision))  # type: ignore[arg-type,call-arg,misc]
    for i, name in enumerate(("query", "key", "value")):
        joined[i] = _add_bias(joined[i], params[name])
    q, k, v = (split_heads(each, w.shape[1]) for each, w in zip(joined, kernels, strict=True))

    if settings.qk_norm:
        norm = partial(
            _normalize, centre=settings.qk_norm == "layer", epsilon=settings.norm_epsilon
        )
        for_q, for_k = norm_names(settings)
        q, k = norm(q, params[for_q]["scale"]), norm(k, params[for_k]["scale"])
    if settings.rope is not None:
        k_len = k.shape[-2] if projected is None else projected.k.shape[-2]
        shared = inputs.context is None and inputs.positions is not None
        q = settings.rope(q, _query_positions(inputs, k_len))
        k = settings.rope(k, inputs.positions if shared else jnp.arange(k.shape[-2]))  # type: ignore[arg-type]
    if projected is not None:
        k, v = projected.k, projected.v
        joined[1:] = merge_heads(k), merge_heads(v)
    return joined, (q, k, v)


def _query_positions(inputs: Inputs, k_len: int) -> Array:
    if inputs.positions is not None:
        return inputs.positions
    batch, q_len, offset = inputs.x.shape[:-2], inputs.x.shape[-2], inputs.options.q_offset
    if offset is None and q_len not in (0, k_len):
        raise ValueError(
            f"There are {q_len} queries and {k_len} keys, so RoPE needs to know where the queries "
            "stand. Pass q_offset (0 if both start together) or positions."
        )
    return Grid(batch, 1, 1, q_len, k_len).cells(offset).query[..., 0, 0, :, 0]


def _normalize(x: Array, scale: Array, centre: bool, epsilon: float) -> Array:
    wide = widen(x)
    if centre:
        wide -= wide.mean(-1, keepdims=True)
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)
    return (wide * jnp.broadcast_to(scale, x.shape)).astype(x.dtype)


def _attend(
    settings: Settings,
    params: Params,
    q: Array,
    k: Array,
    v: Array,
    options: Options,
    with_weights: bool,
) -> tuple[Array, Array | None]:
    options = options.replace(sinks=params.get("sinks"))
    # The weights are worked out on the side, so that asking for them leaves the output as it is.
    weights = (
        dense_steps(q, k, v, options, settings.max_weight_bytes).weights if with_weights else None
    )
    return _project_out(settings, params, attend(q, k, v, options)), weights


def _project_out(settings: Settings, params: Params, heads: Array) -> Array:
    kernel = params["out"]["kernel"]
    matrix = kernel.reshape(-1, kernel.shape[-1])
    y = project_output(merge_heads(heads), matrix, precision=settings.precision)
    return _add_bias(y, params["out"])


def _add_bias(x: Array, projection: Params) -> Array:
    if "bias" not in projection:
        return x
    return x + projection["bias"].reshape(*[1] * (x.ndim - 1), -1)
