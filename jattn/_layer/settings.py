"""What a layer is built from: its settings, and the parameters that they call for."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jattn._core.checks import check_count
from jattn._dispatch import choice
from jattn._dispatch.attention import MAX_WEIGHT_BYTES
from jattn._dispatch.options import check_dropout_rate
from jattn._layer.parameters import Initializer, Parameter, lecun_normal, norm, projection
from jattn.positions import LogScale
from jattn.rope import Rope

PROJECTIONS = ("query", "key", "value", "out")
LINEAR_MAPS = (*PROJECTIONS, "gate")

# The two kinds differ in name, so that a checkpoint of one does not load as the other.
_LAYER_NORMS, _RMS_NORMS = ("query_ln", "key_ln"), ("query_norm", "key_norm")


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
    kernel_init: Initializer = lecun_normal
    _: dataclasses.KW_ONLY
    out_kernel_init: Initializer | None = None
    bias_init: Initializer = jax.nn.initializers.zeros
    sinks: bool = False
    gate: bool | str = False
    norm_epsilon: float = 1e-6
    deterministic: bool | None = None
    logical_axes: bool = False
    max_weight_bytes: int = MAX_WEIGHT_BYTES
    sow_statistics: bool = False
    value_norm: bool | str = False
    values_from_keys: bool = False
    query_scale: LogScale | None = None
    shared_kv: bool = False


def check(settings: Settings) -> None:
    check_common(settings, ("d_k", "d_v", "num_kv_heads"), LINEAR_MAPS)
    if settings.num_heads % (settings.num_kv_heads or 1):
        raise ValueError(
            f"num_heads={settings.num_heads} must be a multiple of "
            f"num_kv_heads={settings.num_kv_heads}."
        )
    if settings.qk_norm not in (False, True, "layer", "full", "unscaled"):
        raise ValueError(
            "qk_norm must be False, True (RMS norm), 'layer', 'full' or 'unscaled', "
            f"got {settings.qk_norm!r}."
        )
    if settings.value_norm not in (False, True, "unscaled"):
        raise ValueError(
            f"value_norm must be False, True (RMS norm) or 'unscaled', got {settings.value_norm!r}."
        )
    if not isinstance(settings.gate, bool | str) or settings.gate not in (False, True, "head"):
        raise TypeError(f"gate must be True or False, or 'head', got {settings.gate!r}.")
    if not isinstance(settings.sinks, bool):
        raise TypeError("sinks must be True or False. Their values are the parameter 'sinks'.")
    for name in ("values_from_keys", "shared_kv"):
        if not isinstance(flag := getattr(settings, name), bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}.")
    if settings.shared_kv and (settings.value_norm or settings.values_from_keys):
        raise ValueError(
            "With shared_kv=True the values come ready from another layer. "
            "Give value_norm and values_from_keys to that one."
        )
    for name in () if isinstance(settings.use_bias, bool) else settings.use_bias:
        if name not in _projections(settings):
            remedy = "Pass gate=True" if name == "gate" else "Leave it out"
            raise ValueError(f"use_bias names {name!r}, and there is none. {remedy}.")


def check_common(settings: Any, optional_sizes: tuple[str, ...], biased: tuple[str, ...]) -> None:
    """The settings that `MultiHeadAttention` and `LatentAttention` both have."""
    check_count("num_heads", settings.num_heads)
    for name in (*optional_sizes, "out_features"):
        if getattr(settings, name) is not None:
            check_count(name, getattr(settings, name))
    check_dropout_rate(settings.dropout_rate)
    choice.check_name(settings.backend)
    if not settings.norm_epsilon >= 0:
        raise ValueError(f"norm_epsilon must be 0 or more, got {settings.norm_epsilon}.")
    names = settings.use_bias
    if not isinstance(names, bool) and not (
        isinstance(names, tuple | list) and set(names) <= set(biased)
    ):
        raise ValueError(
            f"use_bias must be a bool or a tuple of names from {biased}, got {names!r}."
        )
    if not isinstance(settings.rope, Rope | None):
        raise TypeError(f"rope must be None or a jattn.Rope, got {settings.rope!r}.")
    if not isinstance(settings.query_scale, LogScale | None):
        raise TypeError(
            f"query_scale must be None or a jattn.positions.LogScale, got "
            f"{settings.query_scale!r}. For a constant, set scale."
        )
    if settings.query_scale and settings.rope and settings.rope.sections:
        raise ValueError(
            "query_scale needs one position for each token, and a rope with sections has several. "
            "Scale the queries yourself, between project_heads and jattn.attention."
        )
    for name in ("dtype", "param_dtype"):
        dtype = getattr(settings, name)
        if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"{name} must be a floating type, got {jnp.dtype(dtype)}.")


def _projections(settings: Settings) -> list[str]:
    absent = {
        "key": settings.shared_kv,
        "value": settings.shared_kv or settings.values_from_keys,
        "gate": not settings.gate,
    }
    return [name for name in LINEAR_MAPS if not absent.get(name)]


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

    if settings.values_from_keys and d_v != d_k:
        raise ValueError(
            f"With values_from_keys, d_v must equal d_k={d_k}, got {d_v}. Leave d_v out."
        )
    x, context = {"embed": features}, {"embed": context_features}
    shapes = {
        "query": (x, {"heads": heads, "kv": d_k}),
        "key": (context, {"kv_heads": kv_heads, "kv": d_k}),
        "value": (context, {"kv_heads": kv_heads, "kv": d_v}),
        "out": ({"heads": heads, "kv": d_v}, {"embed": settings.out_features or features}),
        "gate": (x, {"heads": heads, "kv": 1 if settings.gate == "head" else d_v}),
    }
    tree: dict[str, Any] = {
        name: projection(settings, name, *shapes[name]) for name in _projections(settings)
    }
    for name, normed in zip(norm_names(settings), ("query", "key"), strict=True):
        if settings.qk_norm not in (False, "unscaled") and normed in tree:
            tree[name] = norm(shapes[normed][1] if settings.qk_norm == "full" else {"kv": d_k})
    if settings.value_norm not in (False, "unscaled"):
        tree["value_norm"] = norm({"kv": d_v})
    if settings.sinks:
        tree["sinks"] = Parameter((heads,), jax.nn.initializers.zeros, ("heads",))
    return tree
