"""Judges from its name whether a config key that the family lacks could change attention."""

import re
from typing import Any

# Keys that are known to change attention. NEUTRAL gives each the value at which it does not.
_SETTINGS = """sliding_window sliding_window_pattern local_attention attention_chunk_size clip_qkv
    attn_logit_softcapping query_pre_attn_scalar attention_multiplier full_attention_interval
    rope_theta rope_scaling rope_parameters rope_local_base_freq rotary_dim mrope_section
    no_rope_layers no_rope_layer_interval"""
_SWITCHES = """use_sliding_window use_bidirectional_attention causal_mask alibi use_qk_norm
    use_mrope rope_interleaved mrope_interleaved scale_attn_by_inverse_layer_idx slow_but_exact"""
NEUTRAL: dict[str, Any] = dict.fromkeys(_SETTINGS.split()) | dict.fromkeys(_SWITCHES.split(), False)
NEUTRAL |= {"partial_rotary_factor": 1, "rotary_pct": 1, "scale_attn_weights": True}
NEUTRAL |= {"position_embedding_type": "absolute", "pruned_heads": {}, "per_layer_config": {}}

# Patterns for the start of a word in a key.
# A key is suspect if it matches _ATTENTION, or if it matches _AMBIGUOUS and not _OTHER_PARTS.
# A key that matches _HARMLESS never is.
_ATTENTION = """[a-z]*(attn|attention) m?rope nope rotary yarn ntk logn alibi window sliding swa
    causal bidirect q?kv qk [qkv]_ query softmax soft_?cap sink mup quantiz compression lora peft
    layer_type mla kda dsa indexer ^index_"""
_AMBIGUOUS = "head pos(?!t) relative mask scal multiplier spars chunk local global key clip cap"
_OTHER_PARTS = """embedding token vocab logit lm_ classif mlp ffn feed_forward moe expert router
    residual conv feat time channel pred outputs loss step ^linear_ route mamba ssm altup vision
    audio image video projector scale_emb scale_depth"""
_HARMLESS = """dropout pdrop version$ token_id ^pooler ^max_(source_|target_)?position n_positions
    original_max_position output_attentions add_cross_attention cross_attention_hidden_size flash
    reorder_and_upcast attn_implementation max_window_layers final_logit sinusoidal_pos_embds
    ^alignment_heads ^guidance_scale ^prefill_chunk_size ^keys_to_ignore ^mlp_layer_types mtp
    ^first_k_dense ^activation_sparsity ^top_k_"""


def may_concern_attention(key: str) -> bool:
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower()

    def has(patterns: str) -> bool:
        return bool(re.search(f"(?<![a-z])({'|'.join(patterns.split())})", words))

    return not has(_HARMLESS) and (has(_ATTENTION) or (has(_AMBIGUOUS) and not has(_OTHER_PARTS)))
