"""Llama, and the many language models that differ from it in a few options."""

from typing import Any

from jattn.convert._config import Config
from jattn.convert._family import (
    CHUNKED,
    Family,
    all_but_last_of,
    always,
    is_sliding,
    separate,
)
from jattn.positions import LogScale

DECODER: dict[str, Family] = {}

ROTARY = Family(
    "layers.{}.self_attn",
    separate("q_proj k_proj v_proj o_proj"),
    optional_biases="qkvo",
    unused_weights="rotary_emb.inv_freq",  # a buffer that follows from the config
    options={"rope_theta": 1e4},
    causal=always(True),
)
UNBIASED = ROTARY.replace(optional_biases="")
_NORMED = ROTARY.replace(qk_norm=True, options={"rms_norm_eps": 1e-5})
_WIDE = {"head_dim": 128}


def windows(size: int | None) -> dict[str, Any]:
    """The options of a family in which each layer has a window or not."""
    return {"sliding_window": size, "layer_types": None}


def usual_scale(config: Config) -> float:
    share = config.size("hidden_size") // config.size("num_attention_heads")
    return config.size("head_dim", share) ** -0.5


def _llama3_rope(base: float, factor: float) -> dict[str, Any]:
    scaling = {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": 8192}
    scaling |= {"rope_theta": base, "low_freq_factor": 1, "high_freq_factor": 4}
    return {"rope_theta": base, "rope_parameters": scaling}


def _listed_rope(config: Config, layer: int) -> bool:
    listed = config.entry("no_rope_layers", layer, (0, 1))  # despite its name, 1 means RoPE
    return bool((layer + 1) % config.size("no_rope_layer_interval") if listed is None else listed)


def _llama4_type(config: Config, layer: int) -> str | None:
    has_chunks = config.size("attention_chunk_size", None) and _listed_rope(config, layer)
    return CHUNKED if has_chunks else None


def _llama4_settings(config: Config, layer: int) -> dict[str, Any]:
    if _listed_rope(config, layer):
        return {}
    scale = LogScale(config.get("attn_scale", float), config.size("floor_scale"), 1)
    is_tuned = config.values.get("attn_temperature_tuning", True)  # the first files have a 4
    return {"qk_norm": False, "query_scale": scale if is_tuned else None}


def _cohere_has_window(config: Config, layer: int) -> bool:
    """The first layers, which have no experts, follow a pattern of their own."""
    if layer < (dense := config.get("first_k_dense_replace", int, 0)):
        return all_but_last_of("prefix_dense_sliding_window_pattern")(config, layer)
    return all_but_last_of("sliding_window_pattern")(config, layer - dense)


def _cohere_has_rope(config: Config, layer: int) -> bool:
    mlp = config.entry("mlp_layer_types", layer, ("dense", "sparse"))
    is_dense = mlp == "dense" if mlp else layer < config.get("first_k_dense_replace", int, 0)
    period = config.size("prefix_dense_sliding_window_pattern")
    return is_sliding(config, layer) or (is_dense and period == 1)


def _multiplier(config: Config, layer: int) -> float:
    return config.get("attention_multiplier", float, usual_scale(config))


DECODER["llama"] = DECODER["arcee"] = DECODER["aria_text"] = DECODER["olmo"] = ROTARY
DECODER["llama4_text"] = ROTARY.replace(
    qk_norm="unscaled",
    options=_WIDE
    | {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "use_qk_norm": True, "layer_types": None}
    | {"no_rope_layer_interval": 4, "attention_chunk_size": 8192}
    | {"attn_temperature_tuning": True, "attn_scale": 0.1, "floor_scale": 8192},
    unused_keys="for_llm_compressor",
    layer_type=_llama4_type,
    type_names={CHUNKED: CHUNKED},
    has_rope=_listed_rope,
    pairing="interleaved",
    settings=_llama4_settings,
)
DECODER["smollm3"] = ROTARY.replace(
    options=windows(None)
    | {"rope_theta": 2e6, "no_rope_layer_interval": 4, "use_sliding_window": False},
    has_window=lambda config, layer: not _listed_rope(config, layer),
    has_rope=_listed_rope,
)

# Mistral
DECODER["mistral"] = DECODER["ministral"] = UNBIASED.replace(options=windows(4096))
DECODER["mixtral"] = UNBIASED.replace(options={"sliding_window": None, "rope_theta": 1e6})
_MINISTRAL3_ROPE = {"type": "yarn", "rope_theta": 1e6, "factor": 16, "llama_4_scaling_beta": 0.1}
_MINISTRAL3_ROPE |= {"original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1}
DECODER["ministral3"] = UNBIASED.replace(
    options=_WIDE
    | {"sliding_window": None, "rope_parameters": _MINISTRAL3_ROPE, "llama_4_scaling_beta": None}
)

# OLMo
DECODER["olmo2"] = DECODER["olmoe"] = _NORMED.replace(qk_norm="full")
DECODER["flex_olmo"] = DECODER["olmo2"].replace(options={"rope_theta": 5e5, "rms_norm_eps": 1e-6})
DECODER["olmo3"] = DECODER["olmo2"].replace(
    options=windows(4096) | {"rope_theta": 5e5, "local_rope_theta": 5e5},
    keys={"local_rope_theta": "rope_theta"},
    has_window=all_but_last_of(4),
)

# Granite
DECODER["hyperclovax"] = ROTARY.replace(scale=_multiplier)
GRANITE = DECODER["hyperclovax"].replace(options={"attention_multiplier": 1.0})
DECODER["granite"] = DECODER["granitemoe"] = DECODER["granitemoeshared"] = GRANITE
DECODER["granite_swa"] = DECODER["granitemoe_swa"] = GRANITE.replace(
    options=windows(128) | {"layer_rope_theta": None},
    has_window=lambda config, layer: layer % 4,
    sinks="sinks",
)

# Phi
DECODER["phi"] = UNBIASED.replace(
    projections=separate("q_proj k_proj v_proj dense"),
    biases="qkvo",
    options={"partial_rotary_factor": 0.5},
    fixed={"qk_layernorm": False},
)
DECODER["phi3"] = UNBIASED.replace(
    projections={"qkv_proj": "qkv", "o_proj": "o"},
    options={"sliding_window": None, "partial_rotary_factor": 1.0}
    | {"original_max_position_embeddings": 4096},
    unused_keys="full_attn_mod",
    rope_types={"su": "longrope", "yarn": "longrope"},
    upstreamed_classes=r"(microsoft/[\w.-]+--)?(configuration|modeling)_phi3\.Phi3\w+",
)

# GLM, and the models that are built like it
_HALF_ROTARY = ROTARY.replace(optional_biases="qkv", options={"partial_rotary_factor": 0.5})
DECODER["glm"] = DECODER["glm4"] = _HALF_ROTARY.replace(
    options=_WIDE | {"attention_bias": True}, pairing="interleaved"
)
DECODER["glm4_moe"] = _HALF_ROTARY.replace(
    qk_norm=True, options={"use_qk_norm": False, "rms_norm_eps": 1e-5}
)
DECODER["param2moe"] = DECODER["glm4_moe"].replace(
    module="layers.{}.attention|layers.{}.self_attn",
    projections={"query_key_value": "qkv"} | separate("q_proj k_proj v_proj dense|o_proj"),
    norms="query_layernorm|q_norm key_layernorm|k_norm",
    options={"use_qk_norm": True, "rms_norm_eps": 1e-6, "head_dim": 64}
    | {"rope_theta": 5e5, "partial_rotary_factor": 1.0},
    keys={"attention_bias": "use_qkv_bias|attention_bias"},
)
DECODER["sarvam_moe"] = DECODER["param2moe"].replace(options={"rope_theta": 8e6})

# Cohere and ERNIE
DECODER["cohere"] = ROTARY.replace(options={"rope_theta": 5e5}, pairing="interleaved")
DECODER["cohere2"] = ROTARY.replace(
    options=windows(4096) | {"sliding_window_pattern": 4},
    fixed={"position_embedding_type": "rope_gptj"},
    unused_keys="order_of_interleaved_layers",
    has_window=all_but_last_of("sliding_window_pattern"),
    has_rope=is_sliding,
    pairing="interleaved",
)
DECODER["cohere2_moe"] = DECODER["cohere2"].replace(
    options=_WIDE | {"prefix_dense_sliding_window_pattern": 1},
    has_window=_cohere_has_window,
    has_rope=_cohere_has_rope,
)
DECODER["ernie4_5_moe"] = DECODER["cohere"].replace(keys={"attention_bias": "use_bias"})
DECODER["ernie4_5"] = DECODER["ernie4_5_moe"].replace(options=_WIDE)

# EXAONE, and a model that is built like it
DECODER["exaone"] = ROTARY.replace(
    module="h.{}.attn.attention|layers.{}.self_attn",
    projections=separate("q_proj k_proj v_proj out_proj|o_proj"),
    options={"rope_theta": 5e5},
    keys={"num_hidden_layers": "num_layers|num_hidden_layers"},
)
DECODER["exaone4"] = DECODER["exaone_moe"] = _NORMED.replace(
    optional_biases="",
    options=windows(4096) | {"sliding_window_pattern": 4},
    has_window=all_but_last_of("sliding_window_pattern"),
    has_rope=lambda config, layer: (
        is_sliding(config, layer) or not config.size("sliding_window", None)
    ),
)
DECODER["kolibri1"] = DECODER["exaone4"].replace(
    options=_WIDE | windows(513) | {"rms_norm_eps": 1e-6}, has_window=all_but_last_of(5)
)

# Others, by name
DECODER["afmoe"] = _NORMED.replace(
    projections={**ROTARY.projections, "gate_proj": "g"},
    options=_WIDE | windows(1024) | {"global_attn_every_n_layers": 4},
    unused_keys="mup_enabled",
    has_window=all_but_last_of("global_attn_every_n_layers"),
    has_rope=is_sliding,
)
DECODER["apertus"] = _NORMED.replace(options=_llama3_rope(1.2e7, 8), fixed={"qk_norm": True})
DECODER["apertus1p5_text"] = DECODER["apertus"]
DECODER["cwm"] = UNBIASED.replace(
    options=_WIDE | windows(8192) | _llama3_rope(1e6, 16),
    has_window=lambda config, layer: layer % 4,
)
DECODER["flint"] = ROTARY.replace(
    qk_norm=True,
    sinks="softmax_offset|sinks",
    has_rope=is_sliding,
    options=_WIDE | windows(513),
    has_window=lambda config, layer: (
        layer % 4 != 1 and 2 <= layer < config.size("num_hidden_layers") - 1
    ),
)
_YARN = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}
DECODER["gpt_oss"] = ROTARY.replace(
    options=windows(128)
    | {"attention_bias": True, "head_dim": 64, "rope_theta": 1.5e5, "rope_parameters": _YARN},
    has_window=lambda config, layer: layer % 2 == 0,
    sinks="sinks",
)
DECODER["helium"] = ROTARY.replace(
    optional_biases="qkv", options=_WIDE | {"rope_theta": 1e5}, pairing="interleaved"
)
DECODER["hy_v3"] = _NORMED.replace(options=_WIDE | {"rope_theta": 11158840.0})
DECODER["internlm3"] = ROTARY.replace(
    options=_WIDE, keys={"attention_bias": "qkv_bias|attention_bias"}
)
DECODER["iquestcoder"] = ROTARY.replace(options=_WIDE)
DECODER["jais2"] = ROTARY.replace(options={"attention_bias": True})
DECODER["mellum"] = ROTARY.replace(
    qk_norm=True,
    options=_WIDE | windows(1024) | {"rope_theta": 5e5, "local_rope_theta": 1e4},
    has_window=always(False),
)
DECODER["minicpm5_moe"] = ROTARY.replace(
    projections={"q_proj|q_gate_proj": "qg", "k_proj": "k", "v_proj": "v", "o_proj": "o"},
    interleaved_heads=True,
    options=_WIDE | {"rope_theta": 5e6},
)
DECODER["minimax_m2"] = UNBIASED.replace(
    qk_norm="full",
    options=_WIDE | {"rope_theta": 5e6, "partial_rotary_factor": None, "rotary_dim": None},
    fixed={"use_qk_norm": True, "qk_norm_type": "per_layer"},
)
DECODER["nemotron"] = ROTARY.replace(options={"partial_rotary_factor": 0.5})
DECODER["seed_oss"] = ROTARY.replace(
    optional_biases="qkv",
    options=_WIDE | {"attention_bias": True, "attention_out_bias": False, "attention_dropout": 0.1},
)
DECODER["solar_open"] = ROTARY.replace(optional_biases="qkv", options=_WIDE | {"rope_theta": 1e6})
DECODER["stablelm"] = ROTARY.replace(
    optional_biases="qkv",
    options={"partial_rotary_factor": 0.25},
    keys={"attention_bias": "use_qkv_bias"},
    fixed={"qk_layernorm": False},
)
DECODER["starcoder2"] = ROTARY.replace(
    options={"attention_bias": True, "sliding_window": None},
    keys={"attention_bias": "use_bias"},
)
