"""What a layer is built from: its settings, and the parameters that they call for."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jattn._core.checks import check_count
from jattn._dispatch import choice
from jattn._dispatch.attention import MAX_WEIGHT_BYTES
from jattn._dispatch.options import check_dropout_rate
from jattn._layer.parameters import Initializer, Parameter, norm, projection
from jattn.rope import Rope

PROJECTIONS = ("query", "key", "value", "out")
LINEAR_MAPS = (*PROJECTIONS, "gate")

# The two kinds differ in name, so that a checkpoint of one does not load as the other.
_LAYER_NORMS, _RMS_NORMS = ("query_ln", "key_ln"), ("query_norm", "key_norm")
_LECUN_NORMAL = jax.nn.initializers.lecun_normal()


@dataclasses.dataclass(unsafe_hash=True)
class Settings:
    """The fields of both layers. `jattn.MultiHeadAttention` describes them."""

    num_heads: int
    d_k: int | None = None
    d_v: int | None = None
    num_kv_heads: int | None = None
    out_features: int | None = None
    use_bias: bool | tuple[str, ...] = False
    scale: float | None = None
    rope: Rope | None = None
    qk_norm: bool | str = False
    dropout_rate: float = 0.0
    sow_weights: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    backend: str | tuple[str, ...] = "auto"
    kernel_init: Initializer = _LECUN_NORMAL
    _: dataclasses.KW_ONLY
    out_kernel_init: Initializer | None = None
    bias_init: Initializer = jax.nn.initializers.zeros
    sinks: bool = False
    gate: bool = False
    norm_epsilon: float = 1e-6
    deterministic: bool | None = None
    logical_axes: bool = False
    max_weight_bytes: int = MAX_WEIGHT_BYTES
    sow_statistics: bool = False


def check(settings: Settings) -> None:
    check_count("num_heads", settings.num_heads)
    for name in ("d_k", "d_v", "num_kv_heads", "out_features"):
        if getattr(settings, name) is not None:
            check_count(name, getattr(settings, name))
    if settings.num_heads % (settings.num_kv_heads or 1):
        raise ValueError(
            f"num_heads={settings.num_heads} must be a multiple of "
            f"num_kv_heads={settings.num_kv_heads}."
        )
    check_dropout_rate(settings.dropout_rate)
    choice.check_name(settings.backend)
    if not settings.norm_epsilon >= 0:
        raise ValueError(f"norm_epsilon must be 0 or more, got {settings.norm_epsilon}.")
    biased = settings.use_bias
    if not isinstance(biased, bool) and not (
        isinstance(biased, tuple | list) and set(biased) <= set(LINEAR_MAPS)
    ):
        raise ValueError(
            f"use_bias must be a bool or a tuple of names from {LINEAR_MAPS}, got {biased!r}."
        )
    if settings.qk_norm not in (False, True, "layer", "full"):
        raise ValueError(
            f"qk_norm must be False, True (RMS norm), 'layer' or 'full', got {settings.qk_norm!r}."
        )
    if not isinstance(settings.gate, bool):
        raise TypeError(f"gate must be True or False, got {settings.gate!r}.")
    if not isinstance(biased, bool) and "gate" in biased and not settings.gate:
        raise ValueError("use_bias names 'gate', and there is none. Pass gate=True.")
    if not isinstance(settings.rope, Rope | None):
        raise TypeError(f"rope must be None or a jattn.Rope, got {settings.rope!r}.")
    if not isinstance(settings.sinks, bool):
        raise TypeError("sinks must be True or False. Their values are the parameter 'sinks'.")
    for name in ("dtype", "param_dtype"):
        dtype = getattr(settings, name)
        if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"{name} must be a floating type, got {jnp.dtype(dtype)}.")


def norm_names(settings: Settings) -> tuple[str, str]:
    return _LAYER_NORMS if settings.qk_norm == "layer" else _RMS_NORMS


def parameters(settings: Settings, features: int, context_features: int) -> dict[str, Any]:
    """The layer's parameter tree, which is Flax's, with a `Parameter` at each leaf."""
    heads, kv_heads = settings.num_heads, settings.num_kv_heads or settings.num_heads
    if settings.d_k is None and (features % heads or not features):
        raise ValueError(
            f"The input's {features} features do not split into num_heads={heads}. "
            "Change one of them, or set d_k."
        )
    d_k = settings.d_k or features // heads
    d_v = settings.d_v or d_k

    linear = partial(projection, settings)
    context, out = {"embed": context_features}, {"embed": settings.out_features or features}
    tree: dict[str, Any] = {
        "query": linear("query", {"embed": features}, {"heads": heads, "kv": d_k}),
        "key": linear("key", context, {"kv_heads": kv_heads, "kv": d_k}),
        "value": linear("value", context, {"kv_heads": kv_heads, "kv": d_v}),
        "out": linear("out", {"heads": heads, "kv": d_v}, out),
    }
    if settings.gate:
        tree["gate"] = linear("gate", {"embed": features}, {"heads": heads, "kv": d_v})
    over_heads = {"heads": heads}, {"kv_heads": kv_heads}
    for name, axes in zip(norm_names(settings), over_heads, strict=True):
        axes = (axes if settings.qk_norm == "full" else {}) | {"kv": d_k}
        if settings.qk_norm:
            tree[name] = norm(axes)
    if settings.sinks:
        tree["sinks"] = Parameter((heads,), jax.nn.initializers.zeros, ("heads",))
    return tree
