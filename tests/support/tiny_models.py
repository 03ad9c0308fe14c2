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
