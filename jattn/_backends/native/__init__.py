"""The C++ kernel for CPUs, standing in for `tiled`'s forward and backward loops."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._backends.native import kernel
from jattn._backends.tiled import CpuKernel, Rows, Tiled, tile_for
from jattn._core.checks import Shape
from jattn._engine.call import Call
from jattn._engine.primitive import Arrays
from jattn.masks._kinds import UNBOUNDED, Dense, Lengths, Mask, Or, Segments, Window
from jattn.scores import SoftCap

_NEVER = np.iinfo(np.int32).min  # the position that the kernel takes for padding


@dataclass(frozen=True)
class Native(Tiled):
    def refusal(self, call: Call) -> str | None:
        terms = [] if call.mask is None else list(call.mask.terms())
        modifiers = () if call.score_mod is None else call.score_mod.parts()
        if call.dtype == jnp.float64:
            return "it computes in float32, and the inputs are float64"
        if call.dropout is not None:
            return "it has no dropout"
        if len(modifiers) > 1 or not all(isinstance(each, SoftCap) for each in modifiers):
            return "the only score modifier it has is one soft_cap"
        if isinstance(call.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
            return "it multiplies in float32, and precision names another algorithm"
        if not all(isinstance(each, Dense | Segments) or _is_interval(each) for each in terms):
            return "it takes masks joined with &, but not from_fn, ~ or (prefix_lm aside) |"
        ids = jax.tree.leaves([each for each in terms if isinstance(each, Segments)])
        if len(ids) > 2 or any(x.dtype.itemsize > 4 for x in ids):
            return "it takes one segments mask at most, with ids of 32 bits"
        return kernel.missing()

    def tile(self, call: Call) -> Shape:
        *leading, q_len, k_len = call.shape
        return (*[1] * len(leading), min(q_len, kernel.TILE[0]), min(k_len, kernel.TILE[1]))


def _is_interval(mask: Mask) -> bool:
    """Does it give each query one run of key positions?"""
    return isinstance(mask, Window | Lengths) or _is_prefix(mask)


def _is_prefix(mask: Mask) -> bool:
    """Does it give each query all keys up to some position?"""
    if isinstance(mask, Or):
        return _is_prefix(mask.first) and _is_prefix(mask.second)
    return isinstance(mask, Lengths) or (isinstance(mask, Window) and mask.left == UNBOUNDED)


def _last_key(mask: Mask, query: Array) -> Array:
    if isinstance(mask, Or):
        return jnp.maximum(_last_key(mask.first, query), _last_key(mask.second, query))
    if isinstance(mask, Window):
        return query + mask.right
    assert isinstance(mask, Lengths)
    return jnp.maximum(mask.n, 0) - 1


def _inputs(call: Call) -> kernel.Inputs:
    """Boil the mask down to an interval per query, segment ids and at most one dense array."""
    inputs = kernel.Inputs(call.q[..., 0, :], call.k[..., 0, :, :], call.v[..., 0, :, :])
    query, position = call.cells.query, call.cells.key
    first, last = jnp.full_like(query, _NEVER + 1), jnp.full_like(query, -(_NEVER + 1))
    bounded = False
    for term in () if call.mask is None else call.mask.terms():
        if isinstance(term, Segments):
            inputs = inputs._replace(
                q_segment=term.q_ids[..., 0].astype(jnp.int32),
                k_segment=term.k_ids[..., 0, :].astype(jnp.int32),
            )
        elif not isinstance(term, Dense):
            last, bounded = jnp.minimum(last, _last_key(term, query)), True
            if isinstance(term, Window):
                first = jnp.maximum(first, query - term.left)
        elif term.array.shape[-2] == 1:
            position, bounded = jnp.where(term.array, position, _NEVER), True
        else:
            allowed = term.array if inputs.allowed is None else term.array & inputs.allowed
            inputs = inputs._replace(allowed=allowed)
    if bounded:
        inputs = inputs._replace(
            first=first[..., 0], last=last[..., 0], key_position=position[..., 0, :]
        )
    if call.bias is not None:
        inputs = inputs._replace(bias=call.bias.astype(jnp.float32))
    for modifier in () if call.score_mod is None else call.score_mod.parts():
        assert isinstance(modifier, SoftCap)
        inputs = inputs._replace(cap=modifier.cap[..., 0, 0].astype(jnp.float32))
    return inputs


def _forward(call: Call) -> Rows:
    output, peak, total = kernel.forward(_inputs(call), call.scale)
    return Rows(output[..., None, :], peak[..., None], total[..., None])


def _backward(call: Call, peak: Array, total: Array, d_output: Array, d_total: Array) -> Arrays:
    rows = peak[..., 0], total[..., 0], d_output[..., 0, :], d_total[..., 0]
    dq, dk, dv = kernel.backward(_inputs(call), *rows, call.scale)
    return dq[..., None, :], dk[..., None, :, :], dv[..., None, :, :]


def _cpu_only_tile(call: Call, platform: str) -> Shape:
    if platform != "cpu":
        raise ValueError(
            "backend='native' runs only on a CPU, and this program is for another device. "
            "Use backend='auto', which adapts to the device."
        )
    return tile_for(call, platform)


BACKEND = Native(_cpu_only_tile, CpuKernel(_forward, _backward))
PORTABLE = Native(tile_for, BACKEND.kernel)  # for `auto`: becomes `tiled` on other devices
