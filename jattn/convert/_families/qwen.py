"""Qwen's language models, with and without linear attention."""

from typing import Any

from jattn.convert._config import Config
from jattn.convert._families.llama import ROTARY, windows
from jattn.convert._family import LINEAR, Family, LinearFamily

DECODER: dict[str, Family] = {}


def _linear_but_last(config: Config, layer: int) -> str | None:
    return LINEAR if (layer + 1) % config.size("full_attention_interval") else None


def linear_sizes(key_heads: int | None, value_heads: int | None, d: int | None) -> dict[str, Any]:
    """The options of a family with linear attention."""
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    widths = {"linear_key_head_dim": d, "linear_value_head_dim": d}
    return heads | widths | {"linear_conv_kernel_dim": 4, "layer_types": None}


_OPTIONAL_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_LATE_WINDOWS = ROTARY.replace(
    options=windows(4096) | {"max_window_layers": 28},
    has_window=lambda config, layer: layer >= config.get("max_window_layers", int, 28),
)
_QWEN = _LATE_WINDOWS.replace(options=_OPTIONAL_WINDOW)
DECODER["qwen2"] = _QWEN.replace(biases="qkv", optional_biases="")
DECODER["qwen2_moe"] = _QWEN.replace(
    optional_biases="qkv",
    options={"attention_bias": True},
    keys={"attention_bias": "qkv_bias"},
    has_window=lambda config, layer: (
        layer % 2 == 0 and layer < config.get("max_window_layers", int)
    ),
)
DECODER["qwen2_vl_text"] = DECODER["qwen2_5_vl_text"] = DECODER["qwen2"].replace(
    options={"max_window_layers": 80, "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    rope_types={"mrope": "default"},
)
DECODER["qwen3"] = _QWEN.replace(qk_norm=True, options={"head_dim": 128})
DECODER["dots1"] = _LATE_WINDOWS.replace(qk_norm=True, options={"max_window_layers": 62})
DECODER["qwen3_moe"] = ROTARY.replace(qk_norm=True, options=_OPTIONAL_WINDOW)
DECODER["qwen3_vl_moe_text"] = ROTARY.replace(
    qk_norm=True,
    options={"rope_theta": 5e5, "mrope_section": [24, 20, 20], "mrope_interleaved": True},
)
DECODER["qwen3_vl_text"] = DECODER["qwen3_vl_moe_text"].replace(options={"head_dim": 128})

DECODER["qwen3_next"] = ROTARY.replace(
    projections={"q_proj": "qg", "k_proj": "k", "v_proj": "v", "o_proj": "o"},
    interleaved_heads=True,
    qk_norm=True,
    norm_offset=1.0,
    options=linear_sizes(16, 32, 128)
    | {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4},
    fixed={"attn_output_gate": True, "output_gate_type": "swish"},
    layer_type=_linear_but_last,
    type_names={LINEAR: LINEAR},
    linear=LinearFamily(
        "layers.{}.linear_attn",
        {"in_proj_qkvz": "qkvg", "in_proj_ba": "ba", "out_proj": "o"},
        norm="norm",
        interleaved_heads=True,
    ),
)
GATED_DELTA = LinearFamily(
    "layers.{}.linear_attn",
    {"in_proj": "qkvgba", "in_proj_qkv": "qkv", "in_proj_z": "g"}
    | {"in_proj_b": "b", "in_proj_a": "a", "out_proj": "o"},
    norm="norm|out_norm",
)
DECODER["qwen3_5_text"] = DECODER["qwen3_5_moe_text"] = DECODER["qwen3_next"].replace(
    options={"mrope_section": [11, 11, 10], "mrope_interleaved": True}, linear=GATED_DELTA
)
