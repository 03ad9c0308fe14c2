"""The keys of published config.json files, at full size, which must not block a load."""

import json

import pytest

from jattn import convert

_EXPERTS = {"n_routed_experts": 256, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3}
_EXPERTS |= {
    "ep_size": 1,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
_EXPERTS |= {"norm_topk_prob": True, "num_nextn_predict_layers": 1, "attention_bias": False}
_LATENT = _EXPERTS | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_key_value_heads": 64}
_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
_YARN |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
_QWEN = {"full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128}
_QWEN |= {"linear_num_value_heads": 64, "mlp_only_layers": [], "router_aux_loss_coef": 0.001}
_SECTIONS = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default"}
_STEP = {"rope_type": "llama3", "factor": 16.0, "high_freq_factor": 1.0, "low_freq_factor": 1.0}
_KDA = {"full_attn_layers": [4, 8], "kda_layers": [1, 2, 3, 5, 6, 7], "num_heads": 32}

CONFIGS = {
    "qwen3_5_moe": {
        "image_token_id": 248056,
        "vision_config": {"model_type": "qwen3_5_moe", "deepstack_visual_indexes": []},
        "text_config": _QWEN
        | {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "attention_bias": False}
        | {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
        | {"rope_parameters": _SECTIONS | {"rope_theta": 10000000, "partial_rotary_factor": 0.25}},
    },
    "qwen3_next": _QWEN
    | {"decoder_sparse_step": 1, "rope_scaling": None, "use_sliding_window": False},
    "gemma4": {
        "audio_config": None,
        "eoa_token_index": 258883,
        "vision_soft_tokens_per_image": 280,
        "text_config": {"attention_k_eq_v": True, "num_global_key_value_heads": 4}
        | {"final_logit_softcapping": 30.0, "global_head_dim": 512, "top_k_experts": 8}
        | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
    },
    "gemma3n": {
        "audio_soft_tokens_per_image": 188,
        "text_config": {"altup_coef_clip": 120.0, "altup_correct_scale": True, "laurel_rank": 64},
    },
    "llama4": {
        "text_config": {"attention_chunk_size": 8192, "use_qk_norm": True, "no_rope_layers": []}
        | {"rope_scaling": _STEP | {"original_max_position_embeddings": 8192}}
    },
    "deepseek_v3": _LATENT
    | {"rope_scaling": _YARN, "auto_map": {"AutoModel": "modeling_deepseek.DeepseekV3Model"}},
    "glm_moe_dsa": _LATENT
    | {"head_dim": 192, "qk_head_dim": 256, "index_share_for_mtp_iteration": True}
    | {"index_skip_topk_offset": 3, "index_topk_freq": 4, "index_topk_pattern": None}
    | {"indexer_rope_interleave": True, "indexer_types": ["full"] * 3 + ["shared"] * 3}
    | {"layer_types": ["deepseek_sparse_attention"] * 6, "mlp_layer_types": ["sparse"] * 6}
    | {"rope_interleave": True, "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"}},
    "kimi_linear": _LATENT
    | {"head_dim": 72, "mla_use_nope": True, "rope_theta": 1e4, "moe_renormalize": True}
    | {"linear_attn_config": _KDA | {"head_dim": 128, "short_conv_kernel_size": 4}}
    | {"auto_map": {"AutoModel": "modeling_kimi.KimiLinearModel"}},
    "olmo_hybrid": {"rope_theta": None, "linear_allow_neg_eigval": True, "attention_bias": False},
}


@pytest.mark.parametrize("model_type", CONFIGS)
def test_only_the_weights_are_missing(tmp_path, model_type):
    config = CONFIGS[model_type] | {"model_type": model_type}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for layer in range(6):  # of every type
        with pytest.raises(FileNotFoundError, match=r"no model\.safetensors"):
            convert.from_pretrained(tmp_path, layer)
