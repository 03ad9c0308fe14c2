"""The C++ kernel for CPUs, standing in for `tiled`'s forward and backward loops."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._backends.native import kernel
from jattn._core.checks import Shape
from jattn._engine.call import Call
from jattn._engine.device import Device
from jattn._engine.kernel import Kernel, Takes
from jattn._engine.rows import Rows
from jattn.masks import _kinds as kinds
from jattn.masks._reading import read
from jattn.scores._kinds import SoftCap

_NEVER = np.iinfo(np.int32).min  # the position that the kernel takes for padding
_INTERVALS = kinds.Window, kinds.TracedWindow, kinds.Chunked, kinds.Lengths, kinds.Or
_TAKES = Takes(
    dtypes=(jnp.float32, jnp.bfloat16, jnp.float16),
    masks=(*_INTERVALS, kinds.Dense, kinds.Padding, kinds.Segments),
    modifiers=(SoftCap,),
    options=("bias",),
)


def record() -> Kernel:
    return Kernel("native", "cpu", _TAKES, _tile, _forward, _backward, limits=_limits)


def _limits(call: Call, device: Device) -> str | None:
    reading = read(call.mask)
    if call.score_mod is not None and len(call.score_mod.parts()) > 1:
        return "the only score modifier it has is one soft_cap"
    if isinstance(call.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "it multiplies in float32, and precision names another algorithm"
    if reading.rest is not None:
        return "it takes one segments mask at most, and no | but that of prefix_lm"
    if any(x.dtype.itemsize > 4 for x in jax.tree.leaves(reading.segments)):
        return "it takes segment ids of 32 bits"
    return kernel.missing()


def _tile(call: Call) -> Shape:
    *leading, q_len, k_len = call.shape
    return (*[1] * len(leading), min(q_len, kernel.TILE[0]), min(k_len, kernel.TILE[1]))


def _inputs(call: Call) -> kernel.Inputs:
    inputs = kernel.Inputs(call.q[..., 0, :], call.k[..., 0, :, :], call.v[..., 0, :, :])
    reading = read(call.mask)
    span, valid, position = reading.span(call.cells), reading.valid_keys(), call.cells.key
    if valid is not None:
        position = jnp.where(valid, position, _NEVER)
        span = span or kinds.Window(kinds.UNBOUNDED, kinds.UNBOUNDED).span(call.cells)
    if span is not None:
        inputs = inputs._replace(
            first=span[0][..., 0], last=span[1][..., 0], key_position=position[..., 0, :]
        )
    if reading.segments is not None:
        inputs = inputs._replace(
            q_segment=reading.segments.q_ids[..., 0].astype(jnp.int32),
            k_segment=reading.segments.k_ids[..., 0, :].astype(jnp.int32),
        )
    if call.bias is not None:
        inputs = inputs._replace(bias=call.bias.astype(jnp.float32))
    for modifier in () if call.score_mod is None else call.score_mod.parts():
        assert isinstance(modifier, SoftCap)
        inputs = inputs._replace(cap=modifier.cap[..., 0, 0].astype(jnp.float32))
    return inputs._replace(allowed=reading.array())


def _forward(call: Call) -> Rows:
    output, peak, total = kernel.forward(_inputs(call), call.scale)
    return Rows(output[..., None, :], peak[..., None], total[..., None])


def _backward(
    call: Call, wanted: Call, peak: Array, total: Array, d_output: Array, d_total: Array
) -> Call:
    rows = peak[..., 0], total[..., 0], d_output[..., 0, :], d_total[..., 0]
    dq, dk, dv = kernel.backward(_inputs(call), *rows, call.scale)
    return call.replace(q=dq[..., None, :], k=dk[..., None, :, :], v=dv[..., None, :, :])
