"""Reads a `MultiHeadAttention`."""

import math
from collections.abc import Collection
from typing import Any

from jattn.convert._config import Config
from jattn.convert._family import Family
from jattn.convert._parameters import Kernel, Params, Plan, read_projections
from jattn.convert._rope import read_query_scale, read_rope
from jattn.convert._weights import Weights
from jattn.linen import MultiHeadAttention
from jattn.rope import LongRopeScaling, YarnScaling

# Some checkpoints keep these in a layer that reads another layer's keys.
_OWN_KEYS = " k_proj.weight k_proj.bias v_proj.weight v_proj.bias k_norm.weight"


def plan_multi_head(
    family: Family, config: Config, layer: int, shared_kv: bool, ignore: Collection[str]
) -> Plan:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads, d_k = (
        config.size("num_key_value_heads", heads),
        config.size("head_dim", width // heads),
    )
    if heads % kv_heads:
        raise config.refusal("num_key_value_heads", f"a divisor of the {heads} query heads")
    is_switched_off = "use_qk_norm" in family.options and not config.flag("use_qk_norm")
    settings: dict[str, Any] = {
        "num_heads": heads,
        "d_k": d_k,
        "num_kv_heads": kv_heads,
        "scale": family.scale(config, layer),
        "qk_norm": False if is_switched_off else family.qk_norm,
        "sinks": bool(family.sinks),
        "gate": "g" in "".join(family.projections.values()),
        "dropout_rate": config.get("attention_dropout", float, 0.0),
        "deterministic": True,  # as in transformers, until the caller trains
    }
    if "rope_theta" in family.options:
        settings["rope"] = read_rope(family, config, layer, d_k, ignore)
    if "llama_4_scaling_beta" in family.options:
        settings["query_scale"] = read_query_scale(config)
    settings |= family.settings(config, layer)
    if shared_kv:
        settings |= {"shared_kv": True, "value_norm": False, "values_from_keys": False}
    if settings["qk_norm"]:
        settings["norm_epsilon"] = config.get("rms_norm_eps", float, 1e-6)
    scaling = getattr(settings.get("rope"), "scaling", None)
    if settings["qk_norm"] == "unscaled" and isinstance(scaling, YarnScaling | LongRopeScaling):
        # Such a norm follows RoPE in its model. The order matters only if RoPE changes lengths.
        raise config.refusal("use_qk_norm", "False with this scaling of RoPE")
    biased = read_biases(family, config)

    def groups(letters: str) -> int:
        return (kv_heads if "k" in letters else heads) if family.interleaved_heads else 1

    def read(module: Weights) -> Params:
        how: Any = {"groups": groups, "biased": biased, "transposed": family.transposed}
        params = read_projections(module, family.projections, _kernels(width, settings), **how)
        return params | _sinks_and_norms(family, module, settings)

    unused = family.unused_weights + _OWN_KEYS * shared_kv
    return Plan(MultiHeadAttention, settings, family.module, read, unused)


def read_biases(family: Family, config: Config) -> str:
    """The letters of the projections that have a bias."""
    if not family.optional_biases:
        config.require("attention_bias", "q" in family.biases)
    biased = family.biases + (family.optional_biases if config.flag("attention_bias") else "")
    has_own_switch = "attention_out_bias" in family.options
    return biased + ("o" if has_own_switch and config.flag("attention_out_bias") else "")


def _kernels(width: int, settings: dict[str, Any]) -> dict[str, Kernel]:
    heads, kv_heads, d_k = (settings[name] for name in ("num_heads", "num_kv_heads", "d_k"))
    kernels = {"q": Kernel("query", (width,), (heads, d_k))}
    if not settings.get("shared_kv"):
        kernels["k"] = Kernel("key", (width,), (kv_heads, d_k))
        if not settings.get("values_from_keys"):
            kernels["v"] = Kernel("value", (width,), (kv_heads, d_k))
    if gate := settings["gate"]:
        kernels["g"] = Kernel("gate", (width,), (heads, 1 if gate == "head" else d_k))
    return kernels | {"o": Kernel("out", (heads, d_k), (width,))}


def _sinks_and_norms(family: Family, module: Weights, settings: dict[str, Any]) -> Params:
    params: Params = {}
    if family.sinks:
        params["sinks"] = module.take(module.spelling(family.sinks, ""), settings["num_heads"])
    if settings["qk_norm"] in (False, "unscaled"):
        return params
    (query, key), d_k = family.norms.split(), settings["d_k"]
    norms = {"query_norm": (query, settings["num_heads"])}
    if not settings.get("shared_kv"):
        norms["key_norm"] = key, settings["num_kv_heads"]
    for name, (spellings, heads) in norms.items():
        shape = (heads, d_k) if settings["qk_norm"] == "full" else (d_k,)
        scale = module.take(f"{module.spelling(spellings)}.weight", math.prod(shape))
        params[name] = {"scale": scale.reshape(shape).astype(float) + family.norm_offset}
    return params
