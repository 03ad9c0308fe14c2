"""The attention of language models, by `model_type`."""

from jattn.convert._config import Config
from jattn.convert._family import Family, always, separate

DECODER: dict[str, Family] = {}


def _gpt2_scale(config: Config, layer: int) -> float:
    d_k = config.size("hidden_size") / config.size("num_attention_heads")
    scale = d_k**-0.5 if config.get("scale_attn_weights", bool, True) else 1.0
    return scale / (layer + 1) if config.flag("scale_attn_by_inverse_layer_idx") else scale


def _smollm3_has_rope(config: Config, layer: int) -> bool:
    listed = config.entry("no_rope_layers", layer, (0, 1))  # despite its name, 1 means RoPE
    return bool((layer + 1) % config.size("no_rope_layer_interval") if listed is None else listed)


DECODER["gpt2"] = Family(
    "h.{}.attn",
    {"c_attn": "qkv", "c_proj": "o"},
    transposed=True,
    biases="qkvo",
    unused_weights="bias masked_bias",  # the causal mask, saved as buffers
    options={"attention_dropout": 0.1},
    keys={"hidden_size": "n_embd", "num_attention_heads": "n_head"}
    | {"num_hidden_layers": "n_layer", "attention_dropout": "attn_pdrop"},
    causal=always(True),
    scale=_gpt2_scale,
)
DECODER["opt"] = Family(
    "decoder.layers.{}.self_attn",
    separate("q_proj k_proj v_proj out_proj"),
    optional_biases="qkvo",
    options={"attention_bias": True},
    keys={"attention_bias": "enable_bias"},
    causal=always(True),
)
DECODER["bloom"] = Family(
    "h.{}.self_attention",
    {"query_key_value": "qkv", "dense": "o"},
    interleaved_heads=True,
    biases="qkvo",
    keys={"hidden_size": "n_embed|hidden_size", "num_attention_heads": "num_attention_heads|n_head"}
    | {"num_hidden_layers": "num_hidden_layers|n_layer"},
    unused_keys="attention_softmax_in_fp32 masked_softmax_fusion offset_alibi skip_bias_add_qkv",
    causal=always(True),
    alibi=True,
)

_ROTARY = Family(
    "layers.{}.self_attn",
    separate("q_proj k_proj v_proj o_proj"),
    optional_biases="qkvo",
    unused_weights="rotary_emb.inv_freq",  # a buffer that follows from the config
    options={"rope_theta": 1e4},
    causal=always(True),
)
_UNBIASED = _ROTARY.replace(optional_biases="")
DECODER["llama"] = _ROTARY
DECODER["mistral"] = _UNBIASED.replace(options={"sliding_window": 4096, "layer_types": None})
DECODER["ministral"] = DECODER["mistral"]
DECODER["mixtral"] = _UNBIASED.replace(options={"sliding_window": None, "rope_theta": 1e6})
DECODER["olmo2"] = _ROTARY.replace(qk_norm="full", options={"rms_norm_eps": 1e-5})
DECODER["granite"] = _ROTARY.replace(
    scale=lambda config, layer: config.get("attention_multiplier", float, 1.0)
)
DECODER["gpt_neox"] = _ROTARY.replace(
    module="layers.{}.attention",
    projections={"query_key_value": "qkv", "dense": "o"},
    interleaved_heads=True,
    unused_weights="bias masked_bias rotary_emb.inv_freq",
    options={"attention_bias": True, "partial_rotary_factor": 0.25},
    keys={"rope_theta": "rotary_emb_base|rope_theta"}
    | {"partial_rotary_factor": "rotary_pct|partial_rotary_factor"},
)
DECODER["phi3"] = _UNBIASED.replace(
    projections={"qkv_proj": "qkv", "o_proj": "o"},
    options={"sliding_window": None, "partial_rotary_factor": 1.0}
    | {"original_max_position_embeddings": 4096},
    unused_keys="full_attn_mod",
    rope_types={"su": "longrope", "yarn": "longrope"},
    upstreamed_classes=r"(microsoft/[\w.-]+--)?(configuration|modeling)_phi3\.Phi3\w+",
)
_YARN = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}
DECODER["gpt_oss"] = _ROTARY.replace(
    options={"attention_bias": True, "head_dim": 64, "sliding_window": 128, "layer_types": None}
    | {"rope_theta": 1.5e5, "rope_parameters": _YARN},
    has_window=lambda config, layer: layer % 2 == 0,
    sinks=True,
)
DECODER["smollm3"] = _ROTARY.replace(
    options={"rope_theta": 2e6, "no_rope_layer_interval": 4}
    | {"use_sliding_window": False, "sliding_window": None, "layer_types": None},
    has_window=lambda config, layer: not _smollm3_has_rope(config, layer),
    has_rope=_smollm3_has_rope,
)

_OPTIONAL_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN = _ROTARY.replace(
    options=_OPTIONAL_WINDOW | {"max_window_layers": 28, "layer_types": None},
    has_window=lambda config, layer: layer >= config.get("max_window_layers", int, 28),
)
DECODER["qwen2"] = _QWEN.replace(biases="qkv", optional_biases="")
DECODER["qwen2_moe"] = _QWEN.replace(
    optional_biases="qkv",
    options={"attention_bias": True},
    keys={"attention_bias": "qkv_bias"},
    has_window=lambda config, layer: (
        layer % 2 == 0 and layer < config.get("max_window_layers", int)
    ),
)
DECODER["qwen2_vl_text"] = DECODER["qwen2"].replace(
    options={"max_window_layers": 80, "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    rope_types={"mrope": "default"},
)
DECODER["qwen3"] = _QWEN.replace(qk_norm=True, options={"head_dim": 128})
DECODER["qwen3_moe"] = _ROTARY.replace(qk_norm=True, options=_OPTIONAL_WINDOW)
DECODER["qwen3_next"] = _ROTARY.replace(
    projections={"q_proj": "qg", "k_proj": "k", "v_proj": "v", "o_proj": "o"},
    interleaved_heads=True,
    options={"head_dim": 256, "partial_rotary_factor": 0.25}
    | {"layer_types": None, "full_attention_interval": 4},
    is_linear=lambda config, layer: (layer + 1) % config.size("full_attention_interval"),
    qk_norm=True,
    norm_offset=1.0,
)

DECODER["gemma"] = _ROTARY.replace(options={"head_dim": 256})
_LATER_GEMMA = DECODER["gemma"].replace(
    options={"query_pre_attn_scalar": 256, "sliding_window": 4096, "layer_types": None},
    scale=lambda config, layer: config.size("query_pre_attn_scalar", kind=float) ** -0.5,
)
DECODER["gemma2"] = _LATER_GEMMA.replace(
    options={"attn_logit_softcapping": 50.0},
    unused_keys="sliding_window_size",
    has_window=lambda config, layer: layer % 2 == 0,
)
DECODER["gemma3_text"] = _LATER_GEMMA.replace(
    options={"rope_theta": 1e6, "local_rope_theta": 1e4, "sliding_window_pattern": 6},
    keys={"local_rope_theta": "rope_local_base_freq"},
    unused_keys="attn_logit_softcapping",
    causal=lambda config, layer: not config.flag("use_bidirectional_attention"),
    has_window=lambda config, layer: (layer + 1) % config.size("sliding_window_pattern"),
    two_sided_images=always(True),
    qk_norm=True,
    norm_offset=1.0,
)
