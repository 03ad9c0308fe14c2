"""NVIDIA's fused kernel through `jax.nn`, for the calls on which it is known to be right."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._engine.call import Call
from jattn._engine.device import Device
from jattn._engine.folded import fold, pad_axis, unfold
from jattn._engine.kernel import Takes
from jattn._engine.opaque import Opaque
from jattn._engine.residuals import SplitVjp
from jattn.masks import _kinds as kinds
from jattn.masks._normal_form import sort_terms

PLATFORM: str | None = "cuda"
MASK_BYTES = 2**29  # as a bias in half precision
MAX_EXAMPLES = 65_535  # with more, the launch fails
_KEY_TILE = 128
_KEYS_PER_QUERY = 16

_TAKES = Takes(
    dtypes=(jnp.bfloat16, jnp.float16),
    masks=(
        *(kinds.Window, kinds.Lengths),
        # These go in as an array:
        *(kinds.TracedWindow, kinds.Chunked, kinds.Dense, kinds.Padding, kinds.Segments),
        *(kinds.FromFn, kinds.Not, kinds.Or),
    ),
)


def make_kernel() -> Opaque:
    passes = SplitVjp(_attend, heads_axis=lambda rank: 2 if rank == 4 else 1)
    return Opaque(
        "cudnn", PLATFORM, device_refusal, _TAKES, _limits, _wasteful, passes, splits_by_rule=True
    )


def device_refusal(device: Device) -> str | None:
    if device.platform != "cuda":
        return "it needs an NVIDIA GPU"
    if (device.capability or 0) < 8:
        return f"it needs compute capability 8.0, and the GPU has {device.capability}"
    return _missing()


def _missing() -> str | None:
    """A machine that only compiles for a GPU may lack cuDNN, and JAX has no other way to ask."""
    x = jax.ShapeDtypeStruct((1, 2, 1, 8), jnp.bfloat16)
    try:
        jax.eval_shape(lambda x: jax.nn.dot_product_attention(x, x, x, implementation="cudnn"), x)
    except (RuntimeError, SystemError):  # without the CUDA plugin, and with it
        return "JAX finds no cuDNN library on this machine"
    return None


def _limits(call: Call) -> str | None:
    *batch, _, _, q_len, k_len = call.shape
    d_k = call.q.shape[-1]
    if not call.q.dtype == call.k.dtype == call.v.dtype:
        return "it takes q, k and v all in bfloat16 or all in float16"
    if d_k > 128 or d_k % 8 or call.v.shape[-1] != d_k:
        return "it takes d_k equal to d_v, a multiple of 8 up to 128"
    if min(q_len, k_len) < 2:
        return "it has no backward pass for a single query or key"
    if call.scale <= 0:  # fused kernels commonly mask, or take the peak, before they scale
        return "it takes only a positive scale"
    if math.prod(batch) > MAX_EXAMPLES:
        return f"it takes at most {MAX_EXAMPLES:,} examples, and there are {math.prod(batch):,}"
    if call.precision not in (None, lax.Precision.DEFAULT):
        return "it rounds the weights to half precision, and precision asks for more"
    if (why := _why_an_array(call)) is None:
        return None
    if call.q.dtype == jnp.float16:
        return f"{why}, and in float16 a large score could outweigh a mask array"
    size = 2 * math.prod(_array_shape(call))
    if size > MASK_BYTES:
        return (
            f"{why}, and as an array the mask would take {size / 2**20:,.1f} MiB, "
            f"above its limit of {MASK_BYTES >> 20}"
        )
    return None


def _wasteful(call: Call) -> str | None:
    if call.shape[-1] > _KEYS_PER_QUERY * call.shape[-2] and _why_an_array(call):
        return "with a mask array it skips no keys, and a few queries often read part of a cache"
    return None


def _why_an_array(call: Call) -> str | None:
    """Why the mask is not one of those that cuDNN has built in."""
    nodes = () if call.mask is None else call.mask.nodes()
    if any(type(each) not in (kinds.And, kinds.Window, kinds.Lengths) for each in nodes):
        return "it has only causal, window and lengths masks built in"
    terms = sort_terms(call.mask)
    if terms.window is None:
        return None
    if terms.window.right:
        return "its own windows end at the query"
    if not _is_square(call):
        return "its own causal mask needs as many queries as keys, and no q_offset"
    if terms.lengths and terms.window.left < call.shape[-1] - 1:
        return "its own window with lengths can leave rows empty"
    return None


def _even(length: int) -> int:
    """JAX refuses to differentiate cuDNN at an odd length, with or without a mask."""
    return length + length % 2


def _is_square(call: Call) -> bool:
    return call.aligned and call.shape[-2] == call.shape[-1]


def _array_shape(call: Call) -> tuple[int, int, int, int]:
    """[examples or 1, heads or 1, q_len, k_len], padded as cuDNN's backward pass needs."""
    *batch, kv_heads, group, q_len, k_len = call.shape
    own = jax.eval_shape(
        lambda mask, positions: mask.allows(positions), call.mask, call.positions
    ).shape
    return (
        math.prod(batch) if math.prod(own[:-4]) > 1 else 1,
        kv_heads * group if math.prod(own[-4:-2]) > 1 else 1,
        _even(q_len),
        k_len + -k_len % _KEY_TILE,
    )


def _attend(call: Call) -> Array:
    """cuDNN masks with a finite number, so unread keys and empty rows are made harmless here."""
    if _why_an_array(call):
        return _with_array(call)
    *batch, _, _, q_len, k_len = call.shape
    terms, options = sort_terms(call.mask), dict[str, Any]()
    if (window := terms.window) is not None:
        options["is_causal"] = True  # without it, a window lets later keys through
        if window.left < k_len - 1:
            options["local_window_size"] = (window.left, 0)
    if (n := terms.key_count()) is not None:
        call = call.zero_unread(kinds.Lengths(n).allows(call.positions))
    elif window is None and (k_len % 2 or k_len % _KEY_TILE == _KEY_TILE // 2):
        # Lengths hide the key that is added below. They also keep cuDNN before 9.26 on Hopper from
        # reading the rest of a half-full tile, which gives a row of very low scores NaN in dq.
        n = jnp.full((1,) * call.positions.rank, k_len, jnp.int32)
    if n is not None:
        n = jnp.broadcast_to(jnp.clip(n, 1, k_len), (*batch, 1, 1, 1, 1))
        options["key_value_seq_lengths"] = n.reshape(-1)
    return _fused(call, _even(q_len), _even(k_len), **options)


def _with_array(call: Call) -> Array:
    assert call.mask is not None
    examples, heads, q_len, k_len = _array_shape(call)
    allowed = call.mask.allows(call.positions)
    reads = allowed.any(-1, keepdims=True)
    batch = call.shape[:-4] if examples > 1 else (1,) * (call.positions.rank - 4)
    shape = (*batch, *(call.shape[-4:-2] if heads > 1 else (1, 1)), *call.shape[-2:])
    # Empty and padded rows read every key, and are cleared afterwards.
    array = jnp.broadcast_to(allowed | ~reads, shape).reshape(examples, heads, *shape[-2:])
    array = pad_axis(pad_axis(array, 3, k_len, False), 2, q_len, True)
    window = sort_terms(call.mask).window
    causal = window is not None and window.right == 0 and _is_square(call)
    if causal:  # which lets it skip half of the tiles, and needs a square
        q_len, array = k_len, pad_axis(array, 2, k_len, True)
    output = _fused(call.zero_unread(allowed), q_len, k_len, mask=array, is_causal=causal)
    return jnp.where(reads[..., None], output, 0)


def _fused(call: Call, q_len: int, k_len: int, **options: Any) -> Array:
    q, k, v = (
        pad_axis(fold(x), 2, length).swapaxes(1, 2)
        for x, length in ((call.q, q_len), (call.k, k_len), (call.v, k_len))
    )
    output = jax.nn.dot_product_attention(
        q, k, v, scale=call.scale, implementation="cudnn", **options
    )
    return unfold(output.swapaxes(1, 2), call.shape)
