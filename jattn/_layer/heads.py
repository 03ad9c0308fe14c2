"""What lies between the projections, compiled: norms, RoPE, attention and the gate.

NaN or overflow in masked padding would reach the parameters' gradients, as 0 * NaN. So such tokens
go through each step as zeros, and are made NaN again afterwards, for the mask to hide or not.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jattn._core.grid import batch_axes
from jattn._core.qwix import without_qwix
from jattn._dispatch.attention import attend, dense_steps
from jattn._dispatch.options import Options
from jattn._engine import sharding
from jattn._engine.sharding import replicate
from jattn.cache import KVCache
from jattn.cache._decode import advance
from jattn.cache._slots import count_from
from jattn.cache._step import Step
from jattn.functional import widen
from jattn.rope import Rope


class Projected(struct.PyTreeNode):
    """A projection's result, [..., seq, heads, d], and what remains to be done to it."""

    values: Array
    finite: Array | None  # [..., seq, 1], for an input that may hold padding
    scale: Array | None = None  # of the norm
    positions: Array | None = None  # by default they count from `start`, or else from 0
    start: Array | None = None
    norm: bool | str = struct.field(pytree_node=False, default=False)
    epsilon: float = struct.field(pytree_node=False, default=0.0)
    rope: Rope | None = struct.field(pytree_node=False, default=None)

    def heads(self) -> Array:
        """[..., heads, seq, d], normalized and turned."""
        x, fine = self.values, None if self.finite is None else self.finite[..., None]
        if self.scale is not None:
            if fine is not None:
                fine &= jnp.isfinite(jnp.square(widen(x)).sum(self._normed_axes, keepdims=True))
                x = jnp.where(fine, x, 0)
            x = self._normalize(x, self.scale)
        x = x.swapaxes(-2, -3)
        if self.rope is not None:
            x = self.rope(x, self._positions(self.rope))
        return x if fine is None else jnp.where(fine.swapaxes(-2, -3), x, jnp.nan)

    @property
    def _normed_axes(self) -> tuple[int, ...]:
        return (-2, -1) if self.norm == "full" else (-1,)

    def _normalize(self, x: Array, scale: Array) -> Array:
        wide = widen(x)
        if self.norm == "layer":
            wide -= wide.mean(-1, keepdims=True)
        mean_square = jnp.square(wide).mean(self._normed_axes, keepdims=True)
        scale = jnp.expand_dims(replicate(scale), range(x.ndim - scale.ndim)).astype(wide.dtype)
        return (wide * jax.lax.rsqrt(mean_square + self.epsilon) * scale).astype(x.dtype)

    def _positions(self, rope: Rope) -> Array:
        if self.positions is not None:
            return self.positions
        *batch, seq, _, _ = self.values.shape
        start = jnp.zeros((), jnp.int32) if self.start is None else self.start.astype(jnp.int32)
        start = start.reshape(batch_axes("q_offset", start.shape, tuple(batch)))
        positions = count_from(start, seq)
        return positions if rope.sections is None else positions[..., None]


QKV = tuple[Projected | Array, ...]  # an array is finished: it comes from `project_context`


def _compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, on the arguments' mesh. Keyword arguments are static."""

    def on_mesh(*args: Any, **static: Any) -> Any:
        with sharding.on_mesh_of(args):
            return fn(*args, **static)

    on_mesh.__name__ = fn.__name__
    return without_qwix(jax.jit(on_mesh, static_argnames="weight_bytes"))


@_compiled
def zero_nonfinite_tokens(x: Array) -> tuple[Array, Array]:
    """x with zeros for the tokens that are not finite, and which ones are."""
    finite = jnp.isfinite(x).all(-1, keepdims=True)
    return jnp.where(finite, x, 0), finite


@_compiled
def finish(qkv: QKV) -> tuple[Array, ...]:
    return tuple(each.heads() if isinstance(each, Projected) else each for each in qkv)


@_compiled
def gather(heads: Array, gate: Projected | None) -> Array:
    """[..., seq, heads, d_v], gated, for the output's projection."""
    heads = heads.swapaxes(-2, -3)
    if gate is None:
        return heads
    logits = gate.values
    if gate.finite is not None:
        logits = jnp.where(gate.finite[..., None], logits, jnp.nan)
        logits = jnp.where(jnp.isnan(logits) & (heads == 0), 0, logits)  # these read nothing
    return heads * jax.nn.sigmoid(logits).astype(heads.dtype)


@_compiled
def mix(
    qkv: QKV, gate: Projected | None, options: Options, *, weight_bytes: int | None
) -> tuple[Array, Array | None]:
    """The input of the output's projection, and the weights if `weight_bytes` allows for them."""
    q, k, v = finish(qkv)
    options = options.replace(seq_major=isinstance(qkv[1], Projected))
    return gather(attend(q, k, v, options), gate), _weights(q, k, v, options, weight_bytes)


@_compiled
def mix_with_cache(
    qkv: tuple[Projected, ...],
    gate: Projected | None,
    options: Options,
    cache: KVCache,
    step: Step,
    *,
    weight_bytes: int | None,
) -> tuple[Array, KVCache, Array | None]:
    q, k, v = finish(tuple(each.replace(start=step.own(cache.lengths)) for each in qkv))
    heads, cache, reading = advance(q, k, v, cache, step, options)
    return gather(heads, gate), cache, _weights(q, *reading, weight_bytes)


@_compiled
def zero_padding(y: Array, step: Step, overflowed: Array) -> Array:
    """Take the output's bias off the padding again. An overflowed example stays NaN."""
    real = step.real(y.shape[-2]) | step.own(overflowed)[..., None]
    return jnp.where(real[..., None], y, 0)


@_compiled
def dense(
    q: Array, k: Array, v: Array, options: Options, *, weight_bytes: int
) -> tuple[Array, ...]:
    """A `Trace`'s steps from the raw scores to the heads' outputs."""
    allowed, masked, weights, outputs = dense_steps(q, k, v, options, weight_bytes)
    raw, scaled = (
        each.on_grid(q, k, v).scaled_scores().reshape(weights.shape)
        for each in (options.replace(scale=1.0, array_scale=None), options)
    )
    return raw, scaled, allowed, masked, weights, outputs


def _weights(q: Array, k: Array, v: Array, options: Options, limit: int | None) -> Array | None:
    # Worked out on the side, so that asking for them leaves the output as it is.
    return None if limit is None else dense_steps(q, k, v, options, limit).weights
