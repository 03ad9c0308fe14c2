"""The attention of language models, by `model_type`."""

from jattn.convert._config import Config
from jattn.convert._declaration import Attention, always, separate, sizes

DECODER: dict[str, Attention] = {}


def _gpt2_scale(config: Config, layer: int) -> float:
    d_k = config.size("hidden_size") / config.size("num_attention_heads")
    scale = d_k**-0.5 if config.get("scale_attn_weights", bool, True) else 1.0
    return scale / (layer + 1) if config.flag("scale_attn_by_inverse_layer_idx") else scale


def _smollm3_rotates(config: Config, layer: int) -> bool:
    listed = config.entry("no_rope_layers", layer, (0, 1))  # despite its name, 1 means RoPE
    return bool((layer + 1) % config.size("no_rope_layer_interval") if listed is None else listed)


DECODER["gpt2"] = Attention(
    "h.{}.attn",
    {"c_attn": "qkv", "c_proj": "o"},
    transposed=True,
    biases="qkvo",
    spare_weights="bias masked_bias",  # the causal mask, saved as buffers
    options={"attention_dropout": 0.1},
    keys={"hidden_size": "n_embd", "num_attention_heads": "n_head"}
    | {"num_hidden_layers": "n_layer", "attention_dropout": "attn_pdrop"},
    causal=always(True),
    scale=_gpt2_scale,
)
DECODER["opt"] = Attention(
    "decoder.layers.{}.self_attn",
    separate("q_proj k_proj v_proj out_proj"),
    optional_biases="qkvo",
    options={"attention_bias": True},
    keys={"attention_bias": "enable_bias"},
    causal=always(True),
)
DECODER["bloom"] = Attention(
    "h.{}.self_attention",
    {"query_key_value": "qkv", "dense": "o"},
    by_head=True,
    biases="qkvo",
    keys={"hidden_size": "n_embed|hidden_size", "num_attention_heads": "num_attention_heads|n_head"}
    | {"num_hidden_layers": "num_hidden_layers|n_layer"},
    spare_keys="attention_softmax_in_fp32 masked_softmax_fusion offset_alibi skip_bias_add_qkv",
    causal=always(True),
    alibi=True,
)

_ROTARY = Attention(
    "layers.{}.self_attn",
    separate("q_proj k_proj v_proj o_proj"),
    optional_biases="qkvo",
    spare_weights="rotary_emb.inv_freq",  # a buffer that follows from the config
    options={"rope_theta": 1e4},
    causal=always(True),
)
_UNBIASED = _ROTARY.but(optional_biases="")
DECODER["llama"] = _ROTARY.but(options=sizes(4096, 32, 32))
DECODER["mistral"] = _UNBIASED.but(options={"sliding_window": 4096, "layer_types": None})
DECODER["ministral"] = DECODER["mistral"]
DECODER["mixtral"] = _UNBIASED.but(options={"sliding_window": None, "rope_theta": 1e6})
DECODER["olmo2"] = _ROTARY.but(qk_norm="full", options={"rms_norm_eps": 1e-5})
DECODER["granite"] = _ROTARY.but(
    scale=lambda config, layer: config.get("attention_multiplier", float, 1.0)
)
DECODER["gpt_neox"] = _ROTARY.but(
    module="layers.{}.attention",
    projections={"query_key_value": "qkv", "dense": "o"},
    by_head=True,
    spare_weights="bias masked_bias rotary_emb.inv_freq",
    options={"attention_bias": True, "partial_rotary_factor": 0.25},
    keys={"rope_theta": "rotary_emb_base|rope_theta"}
    | {"partial_rotary_factor": "rotary_pct|partial_rotary_factor"},
)
DECODER["phi3"] = _UNBIASED.but(
    projections={"qkv_proj": "qkv", "o_proj": "o"},
    options={"sliding_window": None, "partial_rotary_factor": 1.0}
    | {"original_max_position_embeddings": 4096},
    spare_keys="full_attn_mod",
    rope_types={"su": "longrope", "yarn": "longrope"},
    merged_code=r"(microsoft/[\w.-]+--)?(configuration|modeling)_phi3\.Phi3\w+",
)
_YARN = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}
DECODER["gpt_oss"] = _ROTARY.but(
    options={"attention_bias": True, "head_dim": 64, "sliding_window": 128, "layer_types": None}
    | {"rope_theta": 1.5e5, "rope_parameters": _YARN},
    slides=lambda config, layer: layer % 2 == 0,
    sinks=True,
)
DECODER["smollm3"] = _ROTARY.but(
    options={"rope_theta": 2e6, "no_rope_layer_interval": 4}
    | {"use_sliding_window": False, "sliding_window": None, "layer_types": None},
    slides=lambda config, layer: not _smollm3_rotates(config, layer),
    rotates=_smollm3_rotates,
)

_SWITCHED_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN = _ROTARY.but(
    options=_SWITCHED_WINDOW | {"max_window_layers": 28, "layer_types": None},
    slides=lambda config, layer: layer >= config.get("max_window_layers", int, 28),
)
DECODER["qwen2"] = _QWEN.but(biases="qkv", optional_biases="")
DECODER["qwen2_moe"] = _QWEN.but(
    optional_biases="qkv",
    options={"attention_bias": True},
    keys={"attention_bias": "qkv_bias"},
    slides=lambda config, layer: layer % 2 == 0 and layer < config.get("max_window_layers", int),
)
DECODER["qwen2_vl_text"] = DECODER["qwen2"].but(
    options={**sizes(8192, 64, 80), "num_key_value_heads": 8, "max_window_layers": 80}
    | {"rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    rope_types={"mrope": "default"},
)
DECODER["qwen3"] = _QWEN.but(qk_norm=True, options={"head_dim": 128})
DECODER["qwen3_moe"] = _ROTARY.but(qk_norm=True, options=_SWITCHED_WINDOW)
DECODER["qwen3_next"] = _ROTARY.but(
    projections={"q_proj": "qg", "k_proj": "k", "v_proj": "v", "o_proj": "o"},
    by_head=True,
    options={"head_dim": 256, "partial_rotary_factor": 0.25}
    | {"layer_types": None, "full_attention_interval": 4},
    is_linear=lambda config, layer: (layer + 1) % config.size("full_attention_interval"),
    qk_norm=True,
    norm_offset=1.0,
)

DECODER["gemma"] = _ROTARY.but(options={"head_dim": 256})
_LATER_GEMMA = DECODER["gemma"].but(
    options={**sizes(2304, 8, 26), "num_key_value_heads": 4, "query_pre_attn_scalar": 256}
    | {"sliding_window": 4096, "layer_types": None},
    scale=lambda config, layer: config.size("query_pre_attn_scalar", kind=float) ** -0.5,
)
DECODER["gemma2"] = _LATER_GEMMA.but(
    options={"attn_logit_softcapping": 50.0},
    spare_keys="sliding_window_size",
    slides=lambda config, layer: layer % 2 == 0,
)
DECODER["gemma3_text"] = _LATER_GEMMA.but(
    options={"rope_theta": 1e6, "local_rope_theta": 1e4, "sliding_window_pattern": 6},
    keys={"local_rope_theta": "rope_local_base_freq"},
    spare_keys="attn_logit_softcapping",
    causal=lambda config, layer: not config.flag("use_bidirectional_attention"),
    slides=lambda config, layer: (layer + 1) % config.size("sliding_window_pattern"),
    qk_norm=True,
    norm_offset=1.0,
)
