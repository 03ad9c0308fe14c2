"""GPT-2, and the language models that name their weights in their own ways."""

from typing import Any

from jattn.convert._config import Config
from jattn.convert._families.llama import ROTARY
from jattn.convert._family import FULL, SLIDING, Family, always, separate

DECODER: dict[str, Family] = {}


def _gpt2_scale(config: Config, layer: int) -> float:
    d_k = config.size("hidden_size") / config.size("num_attention_heads")
    scale = d_k**-0.5 if config.get("scale_attn_weights", bool, True) else 1.0
    return scale / (layer + 1) if config.flag("scale_attn_by_inverse_layer_idx") else scale


def _multi_query(config: Config, layer: int) -> dict[str, Any]:
    if config.flag("new_decoder_architecture"):  # Falcon's, with groups of heads
        return {"num_key_value_heads": config.size("num_kv_heads", None)}
    return {"num_key_value_heads": 1 if config.flag("multi_query") else None}


def _gpt_neo_has_window(config: Config, layer: int) -> bool:
    """`attention_types` lists patterns of layers, each with how often it repeats."""
    for entry in config.get("attention_types", list, [[["global", "local"], 12]]):
        match entry:
            case [list(pattern), int(repeats)] if layer >= len(pattern) * repeats >= 0:
                layer -= len(pattern) * repeats
            case [[*pattern], int()] if pattern and pattern[layer % len(pattern)] in _NEO_TYPES:
                return pattern[layer % len(pattern)] == "local"
            case _:
                break
    raise config.refusal("attention_types", "patterns of 'global' and 'local' for all layers")


_NEO_TYPES = ("global", "local")
_GPT2_KEYS = {"hidden_size": "n_embd", "num_attention_heads": "n_head"}
_GPT2_KEYS |= {"num_hidden_layers": "n_layer", "attention_dropout": "attn_pdrop"}
_MASK_BUFFERS = "bias masked_bias"  # the causal mask, which older files hold
DECODER["gpt2"] = Family(
    "h.{}.attn",
    {"c_attn": "qkv", "c_proj": "o"},
    transposed=True,
    biases="qkvo",
    unused_weights=_MASK_BUFFERS,
    options={"attention_dropout": 0.1},
    keys=_GPT2_KEYS,
    causal=always(True),
    scale=_gpt2_scale,
)
DECODER["openai-gpt"] = DECODER["gpt2"]
DECODER["gpt_bigcode"] = DECODER["gpt2"].replace(
    transposed=False,
    interleaved_heads=True,
    options={"multi_query": True},
    fixed={"scale_attn_by_inverse_layer_idx": False},
    derived=_multi_query,
    unused_keys="attention_softmax_in_fp32 scale_attention_softmax_in_fp32 pad_key_length "
    "pre_allocate_kv_cache",
)
DECODER["gpt_neo"] = Family(
    "h.{}.attn.attention",
    separate("q_proj k_proj v_proj out_proj"),
    biases="o",
    unused_weights=_MASK_BUFFERS,
    options={"sliding_window": 256, "layer_types": None},
    keys={"num_attention_heads": "num_heads", "num_hidden_layers": "num_layers"}
    | {"sliding_window": "window_size", "layer_types": "attention_layers"},
    unused_keys="attention_types",
    has_window=_gpt_neo_has_window,
    type_names={"global": FULL, "local": SLIDING},
    causal=always(True),
    scale=always(1.0),
)
DECODER["gptj"] = ROTARY.replace(
    module="h.{}.attn",
    projections=separate("q_proj k_proj v_proj out_proj"),
    optional_biases="",
    unused_weights=_MASK_BUFFERS,
    options={"rotary_dim": 64},
    keys=_GPT2_KEYS | {"max_position_embeddings": "n_positions"},
    fixed={"rotary": True},
    pairing="interleaved",
)
DECODER["gpt_neox"] = ROTARY.replace(
    module="layers.{}.attention",
    projections={"query_key_value": "qkv", "dense": "o"},
    interleaved_heads=True,
    unused_weights=f"{_MASK_BUFFERS} rotary_emb.inv_freq",
    options={"attention_bias": True, "partial_rotary_factor": 0.25},
    keys={"rope_theta": "rotary_emb_base|rope_theta"}
    | {"partial_rotary_factor": "rotary_pct|partial_rotary_factor"},
)
DECODER["opt"] = Family(
    "decoder.layers.{}.self_attn",
    separate("q_proj k_proj v_proj out_proj"),
    optional_biases="qkvo",
    options={"attention_bias": True},
    keys={"attention_bias": "enable_bias"},
    causal=always(True),
)
_FAIRSEQ = Family(
    "layers.{}.self_attn",
    separate("q_proj k_proj v_proj out_proj"),
    biases="qkvo",
    options={"attention_dropout": 0.1},
    causal=always(True),
)
DECODER["biogpt"] = _FAIRSEQ.replace(keys={"attention_dropout": "attention_probs_dropout_prob"})
DECODER["xglm"] = _FAIRSEQ.replace(
    keys={"hidden_size": "d_model", "num_attention_heads": "attention_heads"}
    | {"num_hidden_layers": "num_layers"}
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
DECODER["falcon"] = ROTARY.replace(
    module="h.{}.self_attention",
    projections={"query_key_value": "qkv", "dense": "o"},
    interleaved_heads=True,
    options={"multi_query": True},
    keys={"hidden_size": "n_embed|hidden_size", "attention_bias": "bias"},
    derived=_multi_query,
    unused_keys="parallel_attn num_ln_in_parallel_attn num_kv_heads",
    upstreamed_classes=r"(tiiuae/[\w.-]+--)?(configuration|modeling)_falcon\.Falcon\w+",
)
