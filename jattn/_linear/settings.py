"""What `LinearAttention` is built from: its settings, and the parameters that they call for."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jattn._core.checks import Shape, check_count
from jattn._layer.parameters import Axes, Initializer, Parameter, lecun_normal, norm, projection
from jattn._linear.attention import Backends, check_backend

GATE_ACTIVATIONS = {"silu": jax.nn.silu, "sigmoid": jax.nn.sigmoid}


@dataclasses.dataclass(unsafe_hash=True)
class LinearSettings:
    """The fields of both layers. `jattn.LinearAttention` describes them."""

    num_heads: int
    _: dataclasses.KW_ONLY
    d_k: int | None = None
    d_v: int | None = None
    num_key_heads: int | None = None
    out_features: int | None = None
    conv_size: int = 4
    decay: str = "head"
    max_beta: float = 1.0
    gate_activation: str = "silu"
    gate_rank: int | None = None
    norm_epsilon: float = 1e-6
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    backend: Backends = "auto"
    kernel_init: Initializer = lecun_normal
    out_kernel_init: Initializer | None = None
    logical_axes: bool = False

    use_bias: ClassVar[bool] = False


def check(settings: LinearSettings) -> None:
    for name in ("num_heads", "conv_size"):
        check_count(name, getattr(settings, name))
    for name in ("d_k", "d_v", "num_key_heads", "out_features", "gate_rank"):
        if getattr(settings, name) is not None:
            check_count(name, getattr(settings, name))
    if settings.num_heads % (settings.num_key_heads or 1):
        raise ValueError(
            f"num_heads={settings.num_heads}, which counts the value heads, must be a multiple of "
            f"num_key_heads={settings.num_key_heads}."
        )
    for name, known in ("decay", ("head", "feature")), ("gate_activation", (*GATE_ACTIVATIONS,)):
        if (value := getattr(settings, name)) not in known:
            raise ValueError(f"{name} must be {known[0]!r} or {known[1]!r}, got {value!r}.")
    if not 0 < settings.max_beta <= 2:
        raise ValueError(
            f"max_beta must be above 0 and at most 2, beyond which the state grows without bound, "
            f"got {settings.max_beta}."
        )
    if not settings.norm_epsilon > 0:
        raise ValueError(f"norm_epsilon must be above 0, got {settings.norm_epsilon}.")
    check_backend(settings.backend)
    for name in ("dtype", "param_dtype"):
        dtype = getattr(settings, name)
        if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"{name} must be a floating type, got {jnp.dtype(dtype)}.")


def parameters(settings: LinearSettings, features: int) -> dict[str, Any]:
    """The layer's parameter tree, with a `Parameter` at each leaf."""
    if settings.d_k is None and (features % settings.num_heads or not features):
        raise ValueError(
            f"The input's {features} features do not split into num_heads={settings.num_heads}. "
            "Change one of them, or set d_k."
        )
    d_k, heads = settings.d_k or features // settings.num_heads, {"heads": settings.num_heads}
    keys = {"kv_heads": settings.num_key_heads or settings.num_heads, "kv": d_k}
    values = heads | {"kv": settings.d_v or d_k}
    decays = heads | ({"kv": d_k} if settings.decay == "feature" else {"one": 1})
    embed = {"embed": features}
    narrow = embed if settings.gate_rank is None else {"rank": settings.gate_rank}
    maps: dict[str, tuple[Axes, Axes]] = {
        "query": (embed, keys),
        "key": (embed, keys),
        "value": (embed, values),
        "beta": (embed, heads | {"one": 1}),
        "decay": (narrow, decays),
        "gate": (narrow, values),
        "out": (values, {"embed": settings.out_features or features}),
    }
    if settings.gate_rank is not None:
        maps |= dict.fromkeys(("decay_down", "gate_down"), (embed, {"one": 1} | narrow))
    tree: dict[str, Any] = {name: projection(settings, name, *axes) for name, axes in maps.items()}
    for name in ("query", "key", "value"):
        tree[f"{name}_conv"] = Parameter.of({"taps": settings.conv_size} | maps[name][1], _taps)
    return tree | {
        "A_log": Parameter.of(heads, _log_rates),
        "dt_bias": Parameter.of(decays, _step_biases),
        "out_norm": norm({"kv": values["kv"]}),
    }


def _taps(key: Array, shape: Shape, dtype: DTypeLike) -> Array:
    return jax.random.uniform(key, shape, dtype, -(shape[0] ** -0.5), shape[0] ** -0.5)


# These two are Mamba 2's: at first, a head remembers for anything from one token to a thousand.


def _log_rates(key: Array, shape: Shape, dtype: DTypeLike) -> Array:
    return jnp.log(jax.random.uniform(key, shape, jnp.float32, 1, 16)).astype(dtype)


def _step_biases(key: Array, shape: Shape, dtype: DTypeLike) -> Array:
    steps = jnp.exp(jax.random.uniform(key, shape, jnp.float32, math.log(1e-3), math.log(1e-1)))
    return jnp.log(jnp.expm1(steps)).astype(dtype)  # softplus gives the steps back
