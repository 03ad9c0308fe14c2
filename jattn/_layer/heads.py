"""The compiled steps between the projections: norms, RoPE, attention and the gate.

Masked padding may hold NaN, or overflow. As 0 * NaN is NaN, that would reach the parameters'
gradients. So such tokens pass through the projections and norms as zeros. They become NaN again
before attention, so that the output is still NaN if the mask does not hide them.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jattn._core.grid import batch_axes
from jattn._core.nan import nan_where
from jattn._core.qwix import without_qwix
from jattn._core.statistics import Statistics
from jattn._dispatch.attention import attend, dense_steps
from jattn._dispatch.options import Options
from jattn._dispatch.statistics import attend_with_statistics
from jattn._engine.keys import Keys
from jattn._engine.sharding import shards
from jattn._engine.sharding.shards import replicate
from jattn._layer.padding import attend_with_real_statistics, real_statistics
from jattn.functional import widen
from jattn.positions import LogScale
from jattn.rope import Rope


class Projected(struct.PyTreeNode):
    """A projection's result, [..., seq, heads, d], and what remains to be done to it."""

    values: Array
    finite: Array | None  # [..., seq, 1]: which input tokens were finite, if any may be padding
    scale: Array | None = None  # of the norm
    bias: Array | None = None
    positions: Array | None = None  # by default they count from `start`, or else from 0
    start: Array | None = None
    norm: bool | str = struct.field(pytree_node=False, default=False)
    epsilon: float = struct.field(pytree_node=False, default=0.0)
    rope: Rope | None = struct.field(pytree_node=False, default=None)
    unrotated: int = struct.field(pytree_node=False, default=0)  # the features before RoPE's
    query_scale: LogScale | None = struct.field(pytree_node=False, default=None)

    def heads(self) -> Array:
        """[..., heads, seq, d], normalized and rotated."""
        x, finite = self.normalized()
        x = x.swapaxes(-2, -3)
        if self.rope is not None:
            turned = self.rope(x[..., self.unrotated :], self._positions())
            x = (
                jnp.concatenate([x[..., : self.unrotated], turned], -1)
                if self.unrotated
                else turned
            )
        if self.query_scale is not None:
            x = _times_per_token(x, self.query_scale(self._positions(), widen(x).dtype))
        return x if finite is None else nan_where(~finite.swapaxes(-2, -3), x)

    def normalized(self) -> tuple[Array, Array | None]:
        """The values after any norm, and which heads of which tokens are finite."""
        x, finite = self.values, None if self.finite is None else self.finite[..., None]
        if not self.norm:
            return x, finite
        if finite is not None:
            finite &= jnp.isfinite(jnp.square(widen(x)).sum(self._normed_axes, keepdims=True))
            x = jnp.where(finite, x, 0)
        return self._normalize(x), finite

    @property
    def _normed_axes(self) -> tuple[int, ...]:
        return (-2, -1) if self.norm == "full" else (-1,)

    def _normalize(self, x: Array) -> Array:
        wide = widen(x)
        if self.norm == "layer":
            wide -= wide.mean(-1, keepdims=True)
        mean_square = jnp.square(wide).mean(self._normed_axes, keepdims=True)
        wide *= jax.lax.rsqrt(mean_square + self.epsilon)
        for learned, apply in (self.scale, jnp.multiply), (self.bias, jnp.add):
            if learned is not None:
                learned = replicate(learned).astype(wide.dtype)
                wide = apply(wide, jnp.expand_dims(learned, range(x.ndim - learned.ndim)))
        return wide.astype(x.dtype)

    def _positions(self) -> Array:
        if self.positions is not None:
            return self.positions
        *batch, seq, _, _ = self.values.shape
        start = jnp.zeros((), jnp.int32) if self.start is None else self.start.astype(jnp.int32)
        start = start.reshape(batch_axes("q_offset", start.shape, tuple(batch)))
        positions = start[..., None] + jnp.arange(seq, dtype=jnp.int32)[(None,) * start.ndim]
        return positions[..., None] if self.rope and self.rope.sections else positions


def _times_per_token(x: Array, factors: Array) -> Array:
    """x is [..., heads, seq, d], and the factors have the shape of the caller's positions."""
    tokens = (*x.shape[:-3], x.shape[-2])
    pairs = zip(factors.shape[::-1], tokens[::-1], strict=False)
    fits = factors.ndim <= len(tokens) and all(size in (1, full) for size, full in pairs)
    if not fits or factors.shape[-1:] != tokens[-1:]:
        raise ValueError(f"positions must have shape {tokens}, one a token, got {factors.shape}.")
    factors = jnp.expand_dims(factors, range(len(tokens) - factors.ndim))[..., None, :, None]
    return (widen(x) * factors).astype(x.dtype)


QKV = tuple[Projected | Array, ...]  # an array comes from `project_context`, ready to use
Intermediates = dict[str, Any]  # what the layer sows, by name

TOP, MAP_SIZE = 8, 256  # the defaults of `jattn.statistics`


class Sow(NamedTuple):
    """Which intermediates a call is to return."""

    weight_bytes: int | None  # the limit on the weights' size, or None if they are not wanted
    statistics: bool


def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, on the arguments' mesh. Keyword arguments are static."""

    def on_mesh(*args: Any, **static: Any) -> Any:
        with shards.on_mesh_of(args):
            return fn(*args, **static)

    on_mesh.__name__ = fn.__name__
    parameters = inspect.signature(fn).parameters.values()
    static = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    return without_qwix(jax.jit(on_mesh, static_argnames=static))


@compiled
def zero_nonfinite_tokens(x: Array) -> tuple[Array, Array]:
    """x with zeros for the tokens that are not finite, and which ones are."""
    finite = jnp.isfinite(x).all(-1, keepdims=True)
    return jnp.where(finite, x, 0), finite


@compiled
def to_heads(qkv: QKV) -> tuple[Array, ...]:
    """q, k and v as attention takes them."""
    return tuple(each.heads() if isinstance(each, Projected) else each for each in qkv)


@compiled
def apply_gate(heads: Array, gate: Projected | None) -> Array:
    """From attention's output to the output projection's input, [..., seq, heads, d_v]."""
    heads = heads.swapaxes(-2, -3)
    if gate is None:
        return heads
    logits = gate.values
    if gate.finite is not None:
        logits = nan_where(~gate.finite[..., None], logits)
        # A padded query that read nothing must stay zero, whatever its gate.
        logits = jnp.where(jnp.isnan(logits) & (heads == 0), 0, logits)
    return heads * jax.nn.sigmoid(logits).astype(heads.dtype)


@compiled
def attend_heads(
    qkv: QKV, gate: Projected | None, options: Options, *, sow: Sow, is_self: bool
) -> tuple[Array, Intermediates]:
    """The output projection's input, and what to sow. `is_self` marks self-attention."""
    q, k, v = to_heads(qkv)
    options = options.replace(seq_major=isinstance(qkv[1], Projected))
    sown = sown_weights(q, Keys(k, v), options, sow)
    if sow.statistics:
        both = attend_with_real_statistics if is_self else attend_with_statistics
        heads, sown["attention_statistics"] = both(q, Keys(k, v), options, TOP, MAP_SIZE)
    else:
        heads = attend(q, Keys(k, v), options)
    return apply_gate(heads, gate), sown


@compiled
def statistics(qkv: QKV, options: Options, *, top: int, map_size: int, is_self: bool) -> Statistics:
    # Unlike `statistics_of`, this takes any backend that the layer may attend with.
    q, k, v = to_heads(qkv)
    if is_self:
        return real_statistics(q, Keys(k, v), options, top, map_size)
    return attend_with_statistics(q, Keys(k, v), options, top, map_size)[1]


@compiled
def trace_heads(
    q: Array, k: Array, v: Array, options: Options, *, weight_bytes: int
) -> tuple[Array, ...]:
    """A `Trace`'s steps from the raw scores to the heads' outputs."""
    allowed, masked, weights, outputs = dense_steps(q, Keys(k, v), options, weight_bytes)
    raw, scaled = (
        each.on_grid(q, Keys(k, v)).scaled_scores().reshape(weights.shape)
        for each in (options.replace(scale=1.0, array_scale=None), options)
    )
    return raw, scaled, allowed, masked, weights, outputs


def sown_weights(q: Array, keys: Keys, options: Options, sow: Sow) -> Intermediates:
    # Computed separately, so that asking for them does not change the output.
    if sow.weight_bytes is None:
        return {}
    return {"attention_weights": dense_steps(q, keys, options, sow.weight_bytes).weights}
