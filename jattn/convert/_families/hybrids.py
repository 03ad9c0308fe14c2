"""Models in which some layers are of linear attention, Mamba or convolutions. See also qwen.py."""

from typing import Any

from jattn.convert._config import Config
from jattn.convert._families.deepseek import LATENT
from jattn.convert._families.llama import GRANITE, ROTARY, UNBIASED, usual_scale, windows
from jattn.convert._families.qwen import GATED_DELTA, linear_sizes
from jattn.convert._family import (
    FULL,
    LINEAR,
    OTHER,
    SLIDING,
    Family,
    LinearFamily,
    Rule,
    always,
    is_sliding,
    separate,
)

DECODER: dict[str, Family] = {}


def _olmo_type(config: Config, layer: int) -> str:
    return FULL if (layer + 1) % min(4, config.size("num_hidden_layers")) == 0 else LINEAR


def _olmo_sizes(config: Config, layer: int) -> dict[str, Any]:
    heads = config.size("num_attention_heads")
    sizes = {
        f"linear_num_{n}_heads": config.size(f"linear_num_{n}_heads", heads)
        for n in ("key", "value")
    }
    d_k = int(0.75 * config.size("hidden_size") / sizes["linear_num_key_heads"])
    sizes["linear_key_head_dim"] = d_k = config.size("linear_key_head_dim", d_k)
    return sizes | {"linear_value_head_dim": config.size("linear_value_head_dim", 2 * d_k)}


def _olmo_has_rope(config: Config, layer: int) -> bool:
    """A base of null turns RoPE off, where a base that is left out does not."""
    section = config.get("rope_scaling", dict, None) or config.get("rope_parameters", dict, {})
    return section.get("rope_theta", config.values.get("rope_theta", True)) is not None


DECODER["olmo_hybrid"] = ROTARY.replace(
    qk_norm="full",
    options=linear_sizes(None, None, None) | {"linear_allow_neg_eigval": True},
    derived=_olmo_sizes,
    layer_type=_olmo_type,
    type_names={LINEAR: LINEAR},
    has_rope=_olmo_has_rope,
    linear=LinearFamily(
        "layers.{}.linear_attn",
        {f"{letter}_proj": letter for letter in "qkvgbao"},
        norm="o_norm",
        settings=lambda config, layer: (
            {
                "norm_epsilon": 1e-5,
                "max_beta": 2.0 if config.flag("linear_allow_neg_eigval") else 1.0,
            }
        ),
    ),
)


def _kimi_section(config: Config) -> Config:
    """The published file keeps the options of linear attention apart."""
    section = config.get("linear_attn_config", dict, {})
    return Config(section, f"{config.where}'s linear_attn_config")


def _kimi_type(config: Config, layer: int) -> str:
    section = _kimi_section(config)
    linear, full = (section.get(name, list, None) for name in ("kda_layers", "full_attn_layers"))
    if linear is None or full is None:
        return FULL if layer and layer % 4 == 0 else LINEAR
    if layer + 1 not in linear + full:
        raise section.refusal("kda_layers", "lists that name every layer, counting from 1")
    return LINEAR if layer + 1 in linear else FULL


def _kimi_sizes(config: Config, layer: int) -> dict[str, Any]:
    section = _kimi_section(config)
    heads = section.size("num_heads", config.size("linear_num_heads"))
    d = section.size("head_dim", config.size("linear_head_dim"))
    taps = section.size("short_conv_kernel_size", config.size("linear_conv_kernel_dim"))
    section.understood |= {"kda_layers", "full_attn_layers"}
    section.refuse_unread((), strict=True)
    sizes = linear_sizes(heads, heads, d) | {"linear_conv_kernel_dim": taps}
    return {name: size for name, size in sizes.items() if size}


DECODER["kimi_linear"] = LATENT.replace(
    options={"linear_num_heads": 32, "linear_head_dim": 128, "linear_conv_kernel_dim": 4}
    | {"layer_types": None, "rms_norm_eps": 1e-5},
    fixed={"mla_use_nope": True},
    derived=_kimi_sizes,
    unused_keys=f"{LATENT.unused_keys} rope_theta rope_scaling rope_parameters",
    upstreamed_classes=r"(moonshotai/[\w.-]+--)?(configuration|modeling)_kimi\.KimiLinear\w+",
    layer_type=_kimi_type,
    type_names={LINEAR: LINEAR},
    linear=LinearFamily(
        "layers.{}.self_attn",
        {f"{letter}_proj": letter for letter in "qkvbo"}
        | {"g_a_proj": "G", "g_b_proj": "g"}
        | {"f_a_proj|forget_gate.f_a_proj": "A", "f_b_proj|forget_gate.f_b_proj": "a"},
        norm="o_norm",
        settings=lambda config, layer: (
            {"decay": "feature", "gate_activation": "sigmoid"}
            | {"gate_rank": config.size("linear_key_head_dim")}
        ),
    ),
)
DECODER["lara_mini"] = ROTARY.replace(
    qk_norm=True,
    options=windows(512) | linear_sizes(8, 16, 128) | {"head_dim": 128},
    layer_type=lambda config, layer: (LINEAR, SLIDING, LINEAR, FULL, SLIDING)[layer % 5],
    type_names={LINEAR: LINEAR},
    has_rope=is_sliding,
    linear=GATED_DELTA,
)


# In the rest, only the layers of softmax attention load.
def _among(option: str, if_unset: str) -> Rule:
    """The type of a layer, where an option lists those that have attention."""

    def layer_type(config: Config, layer: int) -> str:
        listed = config.get(option, list, None)
        return if_unset if listed is None else FULL if layer in listed else OTHER

    return layer_type


def _jamba_type(config: Config, layer: int) -> str:
    place = layer % config.size("attn_layer_period")
    return FULL if place == config.get("attn_layer_offset", int) else OTHER


def _nemotron_type(config: Config, layer: int) -> str:
    """The pattern has a sign for each layer: * for attention, or M, E or - for the others."""
    sign = config.get("hybrid_override_pattern", str, "ME*-")[layer : layer + 1]
    if sign not in [*"ME*-"]:
        raise config.refusal("hybrid_override_pattern", f"M, E, * or - for layer {layer}")
    return FULL if sign == "*" else OTHER


_MAMBA = {"attention": FULL, "mamba": OTHER, LINEAR: OTHER}
DECODER["bamba"] = ROTARY.replace(
    options={"partial_rotary_factor": 0.5},
    fixed={"partial_rotary_factor": 0.5},
    unused_keys="attn_rotary_emb",
    layer_type=_among("attn_layer_indices", OTHER),
)
DECODER["falcon_h1"] = ROTARY.replace(
    # Its block applies the other multipliers, and has a Mamba beside attention in every layer.
    unused_keys="attention_in_multiplier attention_out_multiplier attn_layer_indices",
    scale=lambda config, layer: config.get("key_multiplier", float, 1.0) * usual_scale(config),
)
DECODER["granitemoehybrid"] = GRANITE.replace(
    options={"layer_types": None},
    layer_type=always(OTHER),
    type_names=_MAMBA,
    has_rope=lambda config, layer: config.get("position_embedding_type", str, None) == "rope",
)
DECODER["jamba"] = Family(
    ROTARY.module,
    ROTARY.projections,
    options={"attn_layer_period": 8, "attn_layer_offset": 4},
    layer_type=_jamba_type,
    causal=always(True),
)
DECODER["nemotron_h"] = Family(
    "layers.{}.mixer",
    ROTARY.projections,
    options={"head_dim": 128, "layer_types": None},
    keys={"layer_types": "layers_block_type|layer_types"},
    unused_keys="chunk_size rope_theta partial_rotary_factor",  # it has no RoPE, whatever these say
    layer_type=_nemotron_type,
    type_names=_MAMBA | {"moe": OTHER, "mlp": OTHER},
    causal=always(True),
)
DECODER["lfm2"] = DECODER["lfm2_moe"] = UNBIASED.replace(
    projections=separate("q_proj k_proj v_proj out_proj"),
    qk_norm=True,
    norms="q_layernorm k_layernorm",
    options={"rope_theta": 1e6, "rms_norm_eps": 1e-5, "layer_types": None, "full_attn_idxs": None},
    keys={"rms_norm_eps": "norm_eps"},
    unused_keys="num_heads use_pos_enc block_ffn_dim_multiplier",
    layer_type=_among("full_attn_idxs", FULL),
    type_names={"conv": OTHER},
)
_HALF_TURNS = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5}}
DECODER["lfm3"] = ROTARY.replace(
    projections={**ROTARY.projections, "gate_proj|g_proj": "g"},
    qk_norm=True,
    options=windows(256)
    | {"head_dim": 128, "rms_norm_eps": 1e-5, "use_attention_gate": True}
    | {"rope_theta": 1e6, "local_rope_theta": 1e4, "rope_parameters": _HALF_TURNS},
    keys={"rms_norm_eps": "rms_norm_eps|norm_eps"},
    layer_type=lambda config, layer: (SLIDING if layer else OTHER, OTHER, FULL, OTHER)[layer % 4],
    type_names={"conv": OTHER},
    settings=lambda config, layer: {"gate": config.flag("use_attention_gate") and "head"},
)
