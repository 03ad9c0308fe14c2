"""NVIDIA's fused kernel through `jax.nn`, for the calls on which it is known to be right."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.grid import ungroup_heads
from jattn._engine import sharding
from jattn._engine.call import Call
from jattn._engine.device import Device
from jattn._engine.kernel import Takes
from jattn._engine.opaque import first_order
from jattn.masks._kinds import UNBOUNDED, Lengths, Window
from jattn.masks._reading import read

IMPLEMENTATION: Literal["cudnn", "xla"] = "cudnn"


TAKES = Takes(dtypes=(jnp.bfloat16, jnp.float16), masks=(Window, Lengths))


def refusal(call: Call, device: Device) -> str | None:
    return (
        device_refusal(device)
        or TAKES.refusal(call)
        or _array_refusal(call)
        or _option_refusal(call)
        or _mask_refusal(call)
    )


def device_refusal(device: Device) -> str | None:
    if device.platform != "cuda":
        return "it needs an NVIDIA GPU"
    if (device.capability or 0) < 8:
        return f"it needs compute capability 8.0, and the GPU has {device.capability}"
    return None


def _array_refusal(call: Call) -> str | None:
    dtypes, d_k = {x.dtype.name for x in (call.q, call.k, call.v)}, call.q.shape[-1]
    if dtypes not in ({"bfloat16"}, {"float16"}):
        return "it takes q, k and v all in bfloat16 or all in float16, and a Python float as scale"
    if d_k > 128 or d_k % 8 or call.v.shape[-1] != d_k:
        return "it takes d_k equal to d_v, a multiple of 8 up to 128"
    if min(call.shape[-2:]) < 2:
        return "it has no backward pass for a single query or key"
    query_axis = call.cells.rank - 2
    if any(any(sharding.type_spec(x)[query_axis:]) for x in jax.tree.leaves(call)):
        return "the sequence is sharded"
    return None


def _option_refusal(call: Call) -> str | None:
    if call.precision not in (None, lax.Precision.DEFAULT):
        return "it rounds the weights to half precision, and precision asks for more"
    return None


def _mask_refusal(call: Call) -> str | None:
    reading = read(call.mask)
    window, lengths = reading.window, reading.lengths
    if window is None:
        return None
    if window.right:
        return "it takes only windows that end at the query"
    if not call.aligned or call.shape[-2] != call.shape[-1]:
        return "its causal mask needs as many queries as keys, and no q_offset"
    if lengths and window.left < call.shape[-1] - 1:
        return "a window with lengths can leave rows empty, which it gets wrong"
    return None


def table(call: Call, device: Device) -> None:
    return None


def run(call: Call) -> Array:
    *batch, kv_heads, group, _, k_len = call.shape
    reading = read(call.mask)
    window, extra = reading.window, []
    if (n := reading.key_count()) is not None:
        # cuDNN masks with a finite constant, so padding and empty examples are made harmless here.
        call = call.without_unread(Lengths(n).allows(call.cells))
        extra = [jnp.broadcast_to(jnp.clip(n, 1, k_len), (*batch, 1, 1, 1, 1)).reshape(-1)]

    def flat(x: Array) -> Array:
        """[examples, seq, heads, d], one reshape at a time as a sharded array requires."""
        x = ungroup_heads(jnp.broadcast_to(x, (*batch, *x.shape[len(batch) :])))
        return x.reshape(-1, *x.shape[-3:]).swapaxes(1, 2)

    q, k, v = flat(call.q), flat(call.k.swapaxes(-2, -3)), flat(call.v.swapaxes(-2, -3))
    left = UNBOUNDED if window is None else window.left
    attend = partial(_attend, call.scale, window is not None, left if left < k_len - 1 else None)
    output = first_order(attend, q, k, v, *extra).swapaxes(1, 2)
    output = output.reshape(-1, kv_heads, group, *output.shape[-2:])
    return output.reshape(*batch, *output.shape[1:])[..., None, :]


def _attend(
    scale: float,
    causal: bool,
    left: int | None,
    q: Array,
    k: Array,
    v: Array,
    n: Array | None = None,
) -> Array:
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        scale=scale,
        is_causal=causal,  # without it, a window lets later keys through
        local_window_size=None if left is None else (left, 0),
        key_value_seq_lengths=n,
        implementation=IMPLEMENTATION,
    )
