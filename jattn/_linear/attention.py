"""`linear_attention`: check the arguments, lay them out, and choose a backend."""

import math
import numbers
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jattn._core.checks import Shape, as_array
from jattn._core.qwix import without_qwix
from jattn._core.varying import match_varying_axes
from jattn._dispatch.options import as_precision
from jattn._engine import device
from jattn._engine.sharding import shards
from jattn._linear import arguments, native, primitive, reference
from jattn._linear.masking import Masking
from jattn._linear.operands import Arithmetic, Pair, Tokens, state_type
from jattn.masks._kinds import Mask

Backends = str | tuple[str, ...]
BACKENDS = "auto", "native", "tiled", "reference"


@without_qwix
def linear_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    log_decay: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    state: ArrayLike | None = None,
    mask: Mask | None = None,
    scale: ArrayLike | None = None,
    precision: PrecisionLike = None,
    backend: Backends = "auto",
    return_state: bool = False,
) -> Any:
    """Causal attention through a state of fixed size. For each head and token:

        S = exp(log_decay) * S                 if given: one number, or one for each of S's rows
        S = S + outer(k, beta * (v - k @ S))   with beta: the delta rule
        S = S + outer(k, v)                    without
        output = scale * q @ S

    >>> ones, v = jnp.ones((1, 3, 1)), jnp.array([[[2.0], [4.0], [6.0]]])
    >>> print(linear_attention(ones, ones, v, beta=0.5).ravel())
    [1.   2.5  4.25]

    Args:
        q, k, v: [..., heads, seq, d]. The state has v's heads. q may have a multiple of them, as
            in `attention`; or q and k a divisor, each serving adjacent value heads.
        log_decay: [..., v_heads, seq] or [..., v_heads, seq, d_k]. Axes of size 1 broadcast. It is
            a logarithm: 0 keeps the state, and a negative number shrinks it.
        beta: [..., v_heads, seq], likewise.
        state: [..., v_heads, d_k, d_v], from the tokens before these; by default zeros. The first
            segment goes on from it, whatever its id.
        mask: `segments`, `padding`, `lengths` and `causal`, joined by `&`. The state starts again
            from zeros wherever the segment's id changes. Padding leaves it as it is, and gives
            zeros.
        scale: by default 1 / sqrt(d_k).
        precision: that of the matrix products.
        backend: "auto", "native", "tiled" or "reference", or a tuple of them to try in turn.
        return_state: also return the state after the last token, in float32 at least.

    Returns:
        The output, [..., heads, seq, d_v] in q's type, or `(output, state)`.
    """
    q, k, v = as_array("q", q), as_array("k", k), as_array("v", v)
    arguments.check_heads(q, k, v)
    *batch, _, seq, d_k = q.shape
    per_token = (*batch, v.shape[-3], seq)
    tokens = Tokens(
        *(q, k, v),
        None if log_decay is None else arguments.as_log_decay(log_decay, per_token, d_k),
        None if beta is None else arguments.as_beta(beta, per_token),
    )
    if state is not None:
        state = arguments.as_state(state, (*per_token[:-1], d_k, v.shape[-1]))
    if scale is None:
        scale = jnp.float32(d_k) ** -0.5 if jax.export.is_symbolic_dim(d_k) else d_k**-0.5
    if isinstance(scale, numbers.Real):
        number, array_scale = float(scale), None
    else:
        number, array_scale = 1.0, arguments.as_scale(scale)
    if not math.isfinite(number):
        raise ValueError(f"scale must be finite, got {scale}.")
    masking, how = Masking.of(mask, tuple(batch), seq), Arithmetic(number, as_precision(precision))
    results = _attend(tokens, state, masking, array_scale, how, check_backend(backend))
    return results if return_state else results[0]


def check_backend(backend: Any) -> tuple[str, ...]:
    names = tuple(backend) if isinstance(backend, tuple | list) else (backend,)
    if not names or not all(isinstance(name, str) and name in BACKENDS for name in names):
        raise ValueError(
            f"For linear attention, backend must be one of {', '.join(map(repr, BACKENDS))}, or a "
            f"tuple of them, got {backend!r}."
        )
    return names


@partial(jax.jit, static_argnums=(4, 5), inline=True)
def _attend(
    tokens: Tokens,
    state: Array | None,
    masking: Masking,
    scale: Array | None,
    how: Arithmetic,
    backends: tuple[str, ...],
) -> Pair:
    with shards.on_mesh_of((tokens, state)):
        q, valid = tokens.q, masking.real_tokens(tokens.seq)
        if scale is not None:
            wide = state_type(q.dtype)
            real = q if valid is None else jnp.where(valid[..., None, :, None], q, 0)
            tokens = tokens._replace(q=real.astype(wide) * scale.astype(wide))
        output, state = recur(tokens, state, valid, masking.starts(valid), how, backends)
        return masking.nan_if_refused(output.astype(q.dtype)), masking.nan_if_refused(state)


def recur(
    heads: Tokens,
    state: Array | None,
    valid: Array | None,
    starts: Array | None,
    how: Arithmetic,
    backends: tuple[str, ...],
) -> Pair:
    """For checked arrays of [*batch, heads, seq, width], and flags of [*batch, seq]."""
    *batch, key_heads, seq, d_k = (*heads.q.shape[:-3], *heads.k.shape[-3:])
    states, queries = heads.v.shape[-3] // key_heads, heads.q.shape[-3] // key_heads
    wide = state_type(*(x.dtype for x in (*heads[:3], state) if x is not None))
    state = jnp.zeros((1,) * heads.q.ndim, wide) if state is None else state.astype(wide)
    flags = jax.tree.map(lambda x: x[..., None, :, None], (valid, starts))
    gates = jax.tree.map(lambda x: x.astype(wide) if x.dtype == jnp.float64 else x, heads[3:5])
    tokens = Tokens(
        _group(heads.q, (key_heads, queries)),
        _group(heads.k, (key_heads, 1)),
        *jax.tree.map(partial(_group, grouped=(key_heads, states)), (heads.v, *gates)),
        *jax.tree.map(partial(_group, grouped=(1, 1)), flags),
    )

    def on_device(arrays: tuple[Tokens, Array]) -> Pair:
        """Gates and flags that are shared are small, so they are simply repeated."""
        (q, k, v, *gates, valid, starts), state = arrays
        outer = jnp.broadcast_shapes(*(x.shape[:-3] for x in jax.tree.leaves(arrays)))

        def whole(x: Array, group: int = states) -> Array:
            return jnp.broadcast_to(x, (*outer, group, seq, x.shape[-1]))

        k, valid, starts = jax.tree.map(partial(whole, group=1), (k, valid, starts))
        log_decay, beta = jax.tree.map(whole, gates)
        tokens = Tokens(whole(q, queries), k, whole(v), log_decay, beta, valid, starts)
        state = jnp.broadcast_to(state, (*outer, states, d_k, v.shape[-1]))
        tokens, state = match_varying_axes((tokens, state))
        return _run(tokens, state, how, backends)

    state = _group(state, (key_heads, states))
    results = shards.on_shards(on_device, (tokens, state), len(batch) + 2)
    output, state = (lax.collapse(x, len(batch), len(batch) + 2) for x in results)
    return output, state


def _group(x: Array, grouped: Shape) -> Array:
    """Split the axis of heads in two. Devices can only share out whole key heads."""
    sharding, axis = jax.typeof(x).sharding, x.ndim - 3
    if grouped[0] % math.prod(sharding.mesh.shape[n] for n in shards.names_in(sharding.spec[axis])):
        x = jax.reshard(x, sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:axis])))
    return x.reshape(*x.shape[:axis], *((1, 1) if x.shape[axis] == 1 else grouped), *x.shape[-2:])


def _run(tokens: Tokens, state: Array, how: Arithmetic, backends: tuple[str, ...]) -> Pair:
    """By the first of the backends that takes the call."""
    sizes = [n for x in jax.tree.leaves(tokens) for n in x.shape]
    symbolic = any(map(jax.export.is_symbolic_dim, sizes))
    reasons, falls_back = [], not {"auto", "tiled"}.isdisjoint(backends)
    for name in backends:
        if name == "reference" or (name == "auto" and symbolic):
            return reference.forward(tokens, state, how)
        reason = "its chunks need sizes that are known, not symbolic" if symbolic else None
        no_kernel = reason or native.refusal(state.dtype, how)
        if name == "native":
            platform = device.target(tokens).platform
            reason = no_kernel or (None if platform == "cpu" else f"the device is {platform}")
        if reason is None and 0 in sizes:
            return match_varying_axes((jnp.zeros(tokens.output_shape, tokens.q.dtype), state))
        if reason is None:
            kernel = name != "tiled" and not no_kernel
            return primitive.forward(tokens, state, how, kernel, falls_back)
        reasons.append(f"backend={name!r} cannot take this call: {reason}.")
    raise ValueError(f"{' '.join(reasons)} Use backend='auto', which takes it.")
