"""DeepSeek's language models, and the others with latent attention."""

from typing import Any

from jattn.convert._family import FULL, Family, always

DECODER: dict[str, Family] = {}


def _sizes(query_rank: int | None, d_k: int = 128, d_v: int | None = 128) -> dict[str, Any]:
    return {"q_lora_rank": query_rank, "qk_nope_head_dim": d_k, "v_head_dim": d_v}


# Beside the usual letters, d is the bottleneck of the queries and l the latent.
LATENT = Family(
    "layers.{}.self_attn",
    {"q_a_proj": "d", "q_b_proj|q_proj": "q", "kv_a_proj_with_mqa": "l"}
    | {"kv_b_proj": "kv", "o_proj": "o"},
    optional_biases="dlo",
    unused_weights="rotary_emb.inv_freq",
    options=_sizes(None) | {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
    unused_keys="head_dim qk_head_dim q_head_dim num_key_value_heads",  # they follow from the rest
    causal=always(True),
)
DECODER["deepseek_v2"] = LATENT.replace(
    options=_sizes(1536) | {"rope_theta": 1e4},
    pairing="interleaved",
    upstreamed_classes=r"([\w.-]+/[\w.-]+--)?(configuration|modeling)_deepseek\.DeepseekV[23]\w+",
)
DECODER["deepseek_v3"] = DECODER["deepseek_v2"].replace(
    module=f"{LATENT.module}|blocks.{{}}.self_attn",  # as transformers saves it inside Kimi K2.5
    options={"rope_interleave": True},
)
DECODER["axk1"] = DECODER["youtu"] = DECODER["deepseek_v3"]
DECODER["glm4_moe_lite"] = DECODER["deepseek_v3"].replace(options=_sizes(768, 192, 256))
DECODER["sarvam_mla"] = DECODER["deepseek_v3"].replace(
    options=_sizes(None), rope_types={"deepseek_yarn": "yarn"}
)
DECODER["minicpm3"] = LATENT.replace(
    options=_sizes(768, 64, None) | {"rope_theta": 1e4, "kv_lora_rank": 256, "qk_rope_head_dim": 32}
)

DECODER["deepseek_v32"] = DECODER["deepseek_v2"].replace(
    options={"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128, "layer_types": None},
    fixed={"rope_interleave": True, "indexer_rope_interleave": False},
    type_names={"indexed_attention": FULL, "deepseek_sparse_attention": FULL},
)
DECODER["glm_moe_dsa"] = DECODER["deepseek_v32"].replace(
    options=_sizes(2048, 192, 256)
    | {"index_n_heads": 32, "indexer_rope_interleave": True, "indexer_types": None}
    | {"index_topk_pattern": None, "index_topk_freq": 1, "index_skip_topk_offset": 2},
    fixed={"indexer_rope_interleave": True},
)
