"""A row for each tiny model: its `model_type`, and its options as published configs spell them."""

DEPTH = 4
_SIZES = {"hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": DEPTH}
_BLOCK = _SIZES | {"intermediate_size": 20}
_TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = _BLOCK | _TOKENS
_GROUPED = _TEXT | {"num_key_value_heads": 2}
_WIDE = _GROUPED | {"head_dim": 16}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 8}
_LOCAL_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_IMAGE = {"image_size": 12, "patch_size": 2}
_TOWER = _BLOCK | _IMAGE | {"hidden_size": 40, "num_attention_heads": 5}
_TWO_SIDES = _TOKENS | {"d_model": 48, "decoder_start_token_id": 1}
_TWO_SIDES |= {"encoder_layers": 2, "encoder_attention_heads": 6, "encoder_ffn_dim": 20}
_TWO_SIDES |= {"decoder_layers": DEPTH, "decoder_attention_heads": 4, "decoder_ffn_dim": 20}
_VL_TOWER = {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 48}

# What makes each family small. Whatever else concerns attention is left at its default.
SIZES = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "mpnet", "modernbert", "gpt_neox"], _TEXT),
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2"], _GROUPED),
    **dict.fromkeys(["gemma3_text", "phi3", "olmo2", "smollm3", "granite"], _GROUPED),
    **dict.fromkeys(["mixtral", "gpt_oss"], _GROUPED | _LOCAL_EXPERTS),
    **dict.fromkeys(["clip_text_model", "siglip_text_model"], _TEXT),
    **dict.fromkeys(["clip_vision_model", "siglip_vision_model", "vit"], _TOWER),
    **{name: {"text_config": _TEXT, "vision_config": _TOWER} for name in ("clip", "siglip")},
    "ministral": _WIDE,
    "qwen2_moe": _GROUPED | _SHARED_EXPERT,
    "qwen3_moe": _GROUPED | _EXPERTS,
    "qwen3_next": _GROUPED
    | _SHARED_EXPERT
    | {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "gpt2": _TOKENS | {"n_embd": 48, "n_head": 6, "n_layer": DEPTH},
    "bloom": _TOKENS | {"n_embed": 48, "num_attention_heads": 6, "n_layer": DEPTH},
    "opt": _SIZES | _TOKENS | {"ffn_dim": 20},
    "distilbert": _TOKENS | {"dim": 48, "n_heads": 6, "n_layers": DEPTH, "hidden_dim": 20},
    "dinov2": _SIZES | _IMAGE,
    "wav2vec2": _BLOCK
    | {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [3], "num_conv_pos_embeddings": 4},
    "t5": _TOKENS | {"d_model": 48, "num_heads": 6, "d_kv": 10, "d_ff": 20, "num_layers": 2},
    "bart": _TWO_SIDES,
    "whisper": _TWO_SIDES | {"num_mel_bins": 7, "max_source_positions": 33},
    "gemma3": {"text_config": _GROUPED, "vision_config": _TOWER, "mm_tokens_per_image": 4},
    "llava": {"text_config": _GROUPED, "vision_config": _TOWER},
    "qwen2_vl": _GROUPED | {"hidden_size": 768, "vision_config": _VL_TOWER},
    "qwen2_vl_text": _GROUPED | {"hidden_size": 768},
}


def _rope(kind, **options):
    stretch = {"factor": 4.0} | (
        {"original_max_position_embeddings": 64} if kind != "linear" else {}
    )
    scaling = {"rope_type": kind} | stretch | options
    return {
        "rope_theta": 500.0,
        "rope_scaling": scaling,
        "max_position_embeddings": 256,
        "head_dim": 16,
    }


def _longrope(original_length, name="longrope", **options):
    factors = {"short_factor": [1, 1.5, 2], "long_factor": [2, 3.5, 7]}
    return {"rope_theta": 500.0, "rope_scaling": {"type": name} | factors | options} | {
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": original_length,
        "max_position_embeddings": 1024,
    }


FULL, SLIDING = "full_attention", "sliding_attention"
_DROP, _BERT_DROP = {"attention_dropout": 0.3}, {"attention_probs_dropout_prob": 0.3}
_ROTARY = _DROP | {"rope_theta": 500.0}
_HEAD = _ROTARY | {"head_dim": 16}
_BIASED = _HEAD | {"attention_bias": True}
_WINDOW = {"sliding_window": 9}
_SWITCHED = _WINDOW | {"use_sliding_window": True}
_MIXED = {"layer_types": [FULL, SLIDING, SLIDING, FULL]}
_EPSILON = {"rms_norm_eps": 0.5}
_GEMMA = _BIASED | _WINDOW | {"query_pre_attn_scalar": 5, "attn_logit_softcapping": 2.0}
_GEMMA3 = _GEMMA | _EPSILON | _rope("linear") | {"rope_local_base_freq": 40.0}
_GEMMA3 |= {"sliding_window_pattern": 2}
_VL = _ROTARY | _SWITCHED | {"hidden_size": 96, "max_window_layers": 2}
_VL |= {"rope_scaling": {"type": "mrope", "mrope_section": [1, 3, 4]}}
_MODERNBERT = _DROP | {"attention_bias": True, "local_attention": 11}
_MODERNBERT |= {"global_rope_theta": 500.0, "local_rope_theta": 40.0}
_T5 = {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 40}

# A name is a model_type, then maybe a colon and what the row is about.
OPTIONS = {
    "llama": _BIASED,
    "llama:linear": _rope("linear"),
    "llama:llama3": _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0),
    "llama:yarn-options": _rope("yarn", beta_fast=6.0, beta_slow=2.0, truncate=False),
    "llama:yarn-mscale": _rope("yarn", mscale=1.5, mscale_all_dim=0.7),
    "llama:yarn-gain": _rope("yarn", attention_factor=0.8),
    "mistral": _HEAD | _WINDOW,
    "mistral:no-window": {"sliding_window": None},
    "mistral:mixed": _HEAD | _WINDOW | _MIXED,
    "ministral": _HEAD | _WINDOW | _MIXED,
    "mixtral": _HEAD | _WINDOW,
    "qwen2": _HEAD | _SWITCHED | {"max_window_layers": 1},
    "qwen2:yarn": _rope("yarn") | _WINDOW | {"max_window_layers": 0},
    "qwen2_moe": _HEAD | _SWITCHED | {"max_window_layers": 2},
    "qwen2_moe:no-bias": {"qkv_bias": False},
    "qwen2_vl": _VL,
    "qwen2_vl_text": _VL,
    "qwen3": _BIASED | _SWITCHED | _EPSILON | _MIXED,
    "qwen3_moe": _BIASED | _SWITCHED | _EPSILON | {"max_window_layers": 2},
    "qwen3_next": _BIASED | _EPSILON | {"partial_rotary_factor": 0.5, "full_attention_interval": 2},
    "gemma": _BIASED,
    "gemma2": _GEMMA,
    "gemma2:no-cap": _GEMMA | _MIXED | {"attn_logit_softcapping": None},
    "gemma3_text": _GEMMA3,
    "gemma3_text:bidirectional": _GEMMA3 | {"use_bidirectional_attention": True},
    "gemma3": {"text_config": _GROUPED | _GEMMA3},
    "llava": {"text_config": _GROUPED | _HEAD | _WINDOW | {"model_type": "mistral"}},
    "phi3": _ROTARY | _WINDOW | _longrope(16),
    "phi3:short": _longrope(200, "su", attention_factor=1.3),
    "gpt_neox": _DROP | {"rotary_pct": 0.5, "rotary_emb_base": 500},
    "gpt_neox:no-bias": {"attention_bias": False, "rotary_pct": 1.0},
    "gpt_oss": _HEAD | _WINDOW | _rope("yarn", truncate=False),
    "gpt_oss:no-bias": _HEAD | _WINDOW | _MIXED | {"attention_bias": False},
    "olmo2": _BIASED | _EPSILON,
    "smollm3": _BIASED | _SWITCHED | {"no_rope_layer_interval": 2},
    "smollm3:listed": _BIASED | _SWITCHED | _MIXED | {"no_rope_layers": [0, 1, 0, 1]},
    "granite": _BIASED | {"attention_multiplier": 0.1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "attn_pdrop": 0.3},
    "gpt2:unscaled": {"scale_attn_weights": False},
    "bloom": _DROP,
    "opt": _DROP,
    "opt:no-bias": {"enable_bias": False},
    "bert": _BERT_DROP,
    "bert:decoder": {"is_decoder": True},
    "roberta": _BERT_DROP,
    "xlm-roberta": _BERT_DROP,
    "xlm-roberta:decoder": {"is_decoder": True},
    "distilbert": _DROP,
    "mpnet": _BERT_DROP | {"relative_attention_num_buckets": 40},
    "modernbert": _MODERNBERT | {"global_attn_every_n_layers": 2},
    "modernbert:scaled": _MODERNBERT
    | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    | _MIXED,
    "vit": _BERT_DROP | {"qkv_bias": False},
    "dinov2": _BERT_DROP,
    "dinov2:no-bias": {"qkv_bias": False},
    "clip": {"text_config": _TEXT | _DROP | {"max_position_embeddings": 150}},
    "clip_text_model": _DROP | {"max_position_embeddings": 150},
    "clip_vision_model": _DROP,
    "siglip": {"text_config": _TEXT | _DROP | {"max_position_embeddings": 150}},
    "siglip_text_model": _DROP | {"max_position_embeddings": 150},
    "siglip_vision_model": _DROP,
    "wav2vec2": _DROP | {"do_stable_layer_norm": True},
    "t5": _T5 | {"num_decoder_layers": 3, "dropout_rate": 0.3},
    "bart": _DROP,
    "whisper": _DROP,
}


def _add(model_types, sizes, options, **variants):
    """Rows for these families. `variants` are more rows for the first."""
    for name in model_types.split():
        SIZES[name], OPTIONS[name] = sizes, options
    OPTIONS.update({f"{model_types.split()[0]}:{about}": row for about, row in variants.items()})


def _wrap(name, text_type, **towers):
    """A row for a multimodal model, with the options of its text model's row."""
    text = SIZES[text_type] | {"model_type": text_type}
    _add(name, {"text_config": text} | towers, {"text_config": text | OPTIONS[text_type]})


# Models that differ from an earlier one in a few options.
_ROUTED = {"n_routed_experts": 2, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_MOE = _GROUPED | _SHARED_EXPERT | _LOCAL_EXPERTS | _ROUTED | {"shared_intermediate_size": 8}
_NORMED = _BIASED | _EPSILON
_PARTIAL = {"partial_rotary_factor": 0.75}
_MULTIPLIED = _BIASED | {"attention_multiplier": 0.1}
_BY_KIND = {
    "rope_parameters": {
        FULL: _rope("yarn")["rope_scaling"] | {"rope_theta": 500.0},
        SLIDING: {"rope_type": "default", "rope_theta": 40.0},
    }
}
_add("arcee iquestcoder exaone olmo", _GROUPED, _BIASED)
_add("aria_text", _GROUPED | {"moe_num_experts": 2}, _BIASED)
_add("jais2", _GROUPED, _HEAD | {"attention_bias": False})
_add("internlm3", _GROUPED, _HEAD | {"qkv_bias": True, "bias": True})
_add("helium cohere", _GROUPED | {"head_dim": 8}, _ROTARY | {"attention_bias": True})
_add("cohere2", _GROUPED, _ROTARY | _WINDOW | {"sliding_window_pattern": 3})
_add("cohere2_moe", _MOE | {"head_dim": 8}, OPTIONS["cohere2"] | {"first_k_dense_replace": 1})
_add("ernie4_5", _GROUPED, {"rope_theta": 500.0, "head_dim": 16, "use_bias": True})
_add("ernie4_5_moe", _MOE | {"moe_num_experts": 2, "moe_k": 1}, {"use_bias": True})
_add("glm glm4 nemotron", _GROUPED, _BIASED | _PARTIAL)
_add("glm4_moe", _MOE, _NORMED | _PARTIAL | {"use_qk_norm": True}, plain=_HEAD)
_add("param2moe sarvam_moe", _MOE, _HEAD | _EPSILON | _PARTIAL)
_add("granitemoe granitemoeshared hyperclovax", _MOE, _MULTIPLIED)
_add(
    "granite_swa granitemoe_swa", _MOE, _MULTIPLIED | _WINDOW | {"layer_rope_theta": [0, 40, 9, 0]}
)
_add("olmoe flex_olmo", _MOE, _ROTARY | _EPSILON | {"attention_bias": True})
_add("olmo3", _GROUPED, _DROP | _EPSILON | _WINDOW | _BY_KIND | {"head_dim": 16})
OPTIONS["olmo3:published"] = _WINDOW | _rope("yarn", attention_factor=1.2) | {"rope_theta": 5e5}
_add(
    "apertus apertus1p5_text",
    _GROUPED,
    _NORMED | _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0),
)
_add("hy_v3 minicpm5_moe solar_open", _MOE, _NORMED)
_add("afmoe", _MOE, _NORMED | _WINDOW | {"global_attn_every_n_layers": 2})
_add("dots1", _MOE, _NORMED | _WINDOW | {"max_window_layers": 1})
_add("flint", _MOE, _NORMED | _WINDOW)
_add("mellum", _MOE, _EPSILON | _WINDOW | _MIXED | _BY_KIND | {"head_dim": 16})
_add("exaone4 exaone_moe", _MOE, _HEAD | _EPSILON | _WINDOW | {"sliding_window_pattern": 2})
_add("kolibri1", _MOE, _HEAD | _EPSILON | _WINDOW | _MIXED)
_add("cwm", _GROUPED, _WINDOW | _rope("linear"))
_add("minimax_m2", _MOE, _HEAD | _EPSILON | {"rotary_dim": 12})
_add("seed_oss", _GROUPED, _HEAD | {"attention_bias": False, "attention_out_bias": True})
_add("starcoder2", _GROUPED, _HEAD | _WINDOW)
_add("vaultgemma", _GROUPED, _GEMMA)
_add("phi stablelm", _GROUPED, _ROTARY | _PARTIAL | {"use_qkv_bias": True})
OPTIONS["phi"] = _ROTARY | _PARTIAL
_add("falcon", _TEXT, _ROTARY, plain={"multi_query": False, "bias": True})
OPTIONS["falcon:groups"] = {"new_decoder_architecture": True, "num_kv_heads": 2}
_add("gptj", SIZES["gpt2"] | {"rotary_dim": 6}, {"attn_pdrop": 0.3})
_add("gpt_bigcode", SIZES["gpt2"], {"attn_pdrop": 0.3}, plain={"multi_query": False})
_NEO = {"hidden_size": 48, "num_heads": 6, "num_layers": DEPTH}
_add(
    "gpt_neo", _TOKENS | _NEO | {"attention_types": [[["global", "local"], 2]]}, {"window_size": 9}
)
_add("xglm", _TOKENS | {"d_model": 48, "attention_heads": 6, "num_layers": 2, "ffn_dim": 20}, _DROP)
_add("biogpt camembert electra ernie data2vec-text", _TEXT, _BERT_DROP)
_add("megatron-bert rembert roberta-prelayernorm xlm-roberta-xl", _TEXT, _BERT_DROP)
_add("openai-gpt", SIZES["gpt2"], {"attn_pdrop": 0.3})
_add("mbart marian pegasus plbart", _TWO_SIDES, _DROP)
_add("blenderbot blenderbot-small", _TWO_SIDES | {"max_position_embeddings": 150}, _DROP)

# A scale that grows with position, and chunks.
_GROWING = _rope("yarn", llama_4_scaling_beta=0.3, mscale=1.0, mscale_all_dim=1.0)
_GROWING["rope_scaling"]["original_max_position_embeddings"] = 20
_add("ministral3", _GROUPED, _DROP | _GROWING)
_PIXTRAL = _TOWER | {"model_type": "pixtral", "head_dim": 8}
_wrap("mistral3", "ministral3", vision_config=_PIXTRAL)
_LLAMA4 = {"attention_chunk_size": 11, "floor_scale": 7, "attn_scale": 0.3}
_add(
    "llama4_text",
    _MOE | {"intermediate_size_mlp": 20},
    _NORMED | _LLAMA4 | _rope("llama3", low_freq_factor=1.0, high_freq_factor=1.0),
    listed=_HEAD | _LLAMA4 | {"no_rope_layers": [0, 1, 0, 1], "use_qk_norm": False},
)
_PROJECTOR = {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
_wrap("llama4", "llama4_text", vision_config=_TOWER | _PROJECTOR)

# RoPE over three axes.
_INTERLEAVED = {"rope_type": "default", "mrope_section": [4, 3, 1], "mrope_interleaved": True}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8}
_QWEN_TOWER |= {"out_hidden_size": 48, "patch_size": 2, "deepstack_visual_indexes": []}
_add("qwen2_5_vl_text", SIZES["qwen2_vl_text"], _VL)
_add("qwen3_vl_text qwen3_vl_moe_text", _MOE, _NORMED | {"rope_scaling": _INTERLEAVED})

# Shared keys, and values that are the keys.
_PER_LAYER = {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 4}
_SHARED = {"num_hidden_layers": 5, "num_kv_shared_layers": 2}
_SHARED |= {"layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}
_GEMMA4 = _DROP | _EPSILON | _WINDOW | {"head_dim": 16, "global_head_dim": 24}
_PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
_ONE_PROJECTION = {"attention_k_eq_v": True, "num_global_key_value_heads": 3}
_add(
    "gemma4_text gemma4_unified_text",
    _GROUPED | _PER_LAYER,
    _GEMMA4 | _SHARED | _ONE_PROJECTION | {"use_bidirectional_attention": "vision"},
    scaled=_GEMMA4
    | {"num_global_key_value_heads": 3, "attention_bias": True}
    | {"rope_parameters": _BY_KIND["rope_parameters"] | {FULL: _PROPORTIONAL | {"factor": 2.0}}},
    bidirectional=_GEMMA4 | {"use_bidirectional_attention": "all"},
)
_add(
    "gemma3n_text",
    _GROUPED | _PER_LAYER | {"num_kv_shared_layers": 0, "laurel_rank": 4},
    _NORMED | _WINDOW | _SHARED | {"rope_local_base_freq": 40.0},
)
_wrap("gemma4", "gemma4_text", vision_config=_TOWER | {"num_key_value_heads": 5, "head_dim": 8})
_wrap("gemma4_unified", "gemma4_unified_text")

# Latent attention.
_LATENT = _MOE | {"num_key_value_heads": 6}
_RANKS = _DROP | _EPSILON | {"kv_lora_rank": 14, "q_lora_rank": 18, "v_head_dim": 10}
_RANKS |= {"qk_nope_head_dim": 22, "qk_rope_head_dim": 8}
_MSCALE = _rope("yarn", mscale=0.707, mscale_all_dim=0.9)
del _MSCALE["head_dim"]
_DEEPSEEK = _RANKS | _MSCALE | {"attention_bias": True}
_add("deepseek_v2", _LATENT, _DEEPSEEK, lite=_RANKS | {"q_lora_rank": None})
_add("deepseek_v3 axk1 youtu sarvam_mla", _LATENT, _DEEPSEEK)
_add("glm4_moe_lite minicpm3", _LATENT, _RANKS | {"rope_theta": 500.0})
OPTIONS["deepseek_v3:halves"] = _RANKS | {"rope_interleave": False}
OPTIONS["deepseek_v3:step"] = (
    _RANKS
    | _MSCALE
    | {"rope_scaling": _MSCALE["rope_scaling"] | {"beta_fast": 1.0, "beta_slow": 1.0}}
)
# With few heads, many keys would tie at a score of 0, and PyTorch breaks ties in no fixed way.
_INDEXER = {"index_topk": 13, "index_n_heads": 21, "index_head_dim": 12}
_add("deepseek_v32", _LATENT, _DEEPSEEK | _INDEXER)
_add("glm_moe_dsa", _LATENT, _RANKS | _INDEXER | {"index_topk_freq": 2})
_KIMI_TOWER = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
_wrap("kimi_k25", "deepseek_v3", vision_config=_KIMI_TOWER | {"intermediate_size": 8})

# Linear attention.
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 5}
_DELTA |= {"linear_key_head_dim": 7, "linear_value_head_dim": 10}
OPTIONS["qwen3_next"] |= _DELTA
_QWEN35 = _NORMED | _DELTA | {"full_attention_interval": 2}
_add(
    "qwen3_5_text qwen3_5_moe_text",
    _MOE,
    _QWEN35 | {"head_dim": 32, "rope_parameters": _INTERLEAVED | {"partial_rotary_factor": 0.5}},
    unlisted=_QWEN35,
)
for _name in ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"):
    _wrap(_name, f"{_name}_text", vision_config=_QWEN_TOWER)
_add(
    "olmo_hybrid",
    _GROUPED,
    _NORMED | _DELTA,
    nope={"rope_parameters": {"rope_theta": None}, "linear_allow_neg_eigval": False},
)
_add("lara_mini", _GROUPED, _NORMED | _DELTA | _WINDOW)
_KDA = {"kda_layers": [1, 3], "full_attn_layers": [2, 4]}
_KDA |= {"num_heads": 4, "head_dim": 7, "short_conv_kernel_size": 5}
_add(
    "kimi_linear",
    _LATENT | {"num_hidden_layers": 5, "linear_num_heads": 2},
    _RANKS | {"num_hidden_layers": 4, "q_lora_rank": None, "linear_attn_config": _KDA},
)

# Attention among layers of Mamba or convolutions.
_MAMBA = _MOE | {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16}
_MAMBA |= {"use_mamba_kernels": False}
_add("bamba", _MAMBA | {"attn_layer_indices": [1, 3]}, _BIASED)
_add("falcon_h1", _MAMBA | {"mamba_d_ssm": 16}, _BIASED | {"key_multiplier": 0.3})
_NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 4, "ssm_state_size": 4, "n_groups": 1}
_add("nemotron_h", _MAMBA | _NEMOTRON | {"hybrid_override_pattern": "M*-*"}, {"head_dim": 16})
_add("jamba", _MAMBA | {"attn_layer_period": 2, "attn_layer_offset": 1}, _DROP)
_add(
    "granitemoehybrid",
    _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    _MULTIPLIED | {"position_embedding_type": "rope"},
    nope={"position_embedding_type": "nope"},
)
_add("lfm2", _GROUPED, {"rope_theta": 500.0, "norm_eps": 0.5, "full_attn_idxs": [1, 2]})
_add("lfm2_moe", _MOE | {"layer_types": ["conv", FULL] * 2}, {"norm_eps": 0.5})
_add("lfm3", _GROUPED | {"num_hidden_layers": 5}, _WINDOW | {"head_dim": 16, "norm_eps": 0.5})
