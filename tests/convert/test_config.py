"""Which configs are read, and which refused."""

import json

import pytest

from jattn import convert, masks
from tests.support.checkpoints import (
    HEADS,
    LLAMA,
    WIDTH,
    llama_weights,
    random_weights,
    write,
)


@pytest.mark.parametrize(
    ("options", "more", "message"),
    [
        ({"model_type": "mamba"}, {}, "mamba"),
        ({"auto_map": {"AutoModel": "modeling_llama.LlamaModel"}}, {}, "auto_map.*custom code"),
        ({"is_causal": False}, {}, "is_causal"),
        ({"myAttnTemperature": 2}, {}, "myAttnTemperature"),
        ({"head_scale": 2}, {}, "head_scale"),
        ({"rope_theta": 10**400}, {}, "rope_theta"),
        ({"rope_theta": float("nan")}, {}, "rope_theta"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, {}, "layer_types"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 3}, {}, "chunked"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, {}, "use_bidirectional"),
        ({"model_type": "qwen3_6"}, {}, "'qwen3_6'.*nearest are qwen3"),
        ({"model_type": "qwen3_next", "hidden_act": "gelu"}, {}, "hidden_act='gelu'"),
        ({"model_type": "qwen3_5_text", "attn_output_gate": False}, {}, "attn_output_gate"),
        ({"model_type": "jamba", "attn_layer_offset": 2}, {}, "no attention.*are 2"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 3}, {}, "num_kv_shared_layers"),
        ({"model_type": "gemma4_text", "per_layer_config": {"01": {"alibi": 1}}}, {}, "alibi"),
        ({"model_type": "kimi_linear", "mla_use_output_gate": True}, {}, "mla_use_output_gate"),
        ({"model_type": "kimi_linear", "linear_attn_config": {"gate_bound": -5}}, {}, "gate_bound"),
        ({"model_type": "deepseek_v3", "index_topk": 2048}, {}, "index_topk"),
        ({"model_type": "olmo", "clip_qkv": 8.0}, {}, "clip_qkv"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "'fp8'.*BF16"),
        ({}, {"k_proj__weight_scale_inv": (1, 1)}, "FP8.*k_proj.weight_scale_inv"),
        ({"model_type": "qwen2_vl"}, {}, "mrope_section"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ({"architectures": ["LlamaBiModel"]}, {}, "LlamaBiModel"),
        ({"attn_logit_softcapping": 50.0}, {}, "attn_logit_softcapping"),
        ({"quantization_config": {"bits": 4}}, {}, "quantization_config"),
        ({"sliding_window": 4}, {}, "sliding_window"),
        ({"rope_interleaved": True}, {}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ({"pruned_heads": {"1": [0]}}, {}, "pruned_heads"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, {}, "dynamic"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}, {}, "alpha"),
        ({"hidden_size": "24"}, {}, "hidden_size='24'"),
        ({"hidden_size": None}, {}, "no 'hidden_size'"),
        ({"num_key_value_heads": 3}, {}, "num_key_value_heads=3"),
        ({"num_hidden_layers": 1}, {}, "layers 0 to 0, got layer=1"),
        ({"head_dim": 8}, {}, r"q_proj.weight.*\(40, 24\).*\(32, 24\)"),
        ({"attention_bias": True}, {}, "no weight.*q_proj.bias"),
        ({}, {"q_proj__bias": 40}, "not understand.*q_proj.bias"),
        ({}, {"sinks": 4}, "not understand.*sinks"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, options, more, message):
    with pytest.raises(ValueError, match=message):
        convert.from_pretrained(write(tmp_path, LLAMA | options, llama_weights(**more)), 1)


def test_the_caller_can_vouch_for_an_unknown_option(tmp_path):
    write(tmp_path, LLAMA | {"attention_notes": "poems"}, llama_weights())
    with pytest.raises(ValueError, match=r"ignore=\['attention_notes'\]"):
        convert.from_pretrained(tmp_path, 1)
    assert convert.from_pretrained(tmp_path, 1, ignore=["attention_notes"]).module.d_k == 10


@pytest.mark.parametrize(
    "option",
    [
        {"layer_types": ["sliding_attention"] * 3},
        {"sliding_window": 4},
        {"attn_logit_softcapping": 50.0},
        {"partial_rotary_factor": 0.5},
        {"is_causal": False},
    ],
)
def test_what_is_known_to_change_attention_cannot_be_ignored(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        convert.from_pretrained(write(tmp_path, LLAMA | option, llama_weights()), 1, ignore=option)


@pytest.mark.parametrize(
    ("kind", "mask"), [("sliding_attention", masks.window(2)), ("full_attention", masks.causal())]
)
def test_mistral_with_layers_of_mixed_kinds(tmp_path, kind, mask):
    kinds = ["sliding_attention", kind, "full_attention"]
    config = LLAMA | {"model_type": "mistral", "sliding_window": 3, "layer_types": kinds}
    write(tmp_path, config, llama_weights())
    assert convert.from_pretrained(tmp_path, 1, ignore=["layer_types"]).mask == mask


@pytest.mark.parametrize(
    "options",
    [
        {"architectures": ["FSDPLlamaForCausalLM"]},
        {"architectures": ["MyRewardModel"], "auto_map": {"AutoTokenizer": ["words.Words", None]}},
        {"trained_on": "poems", "sbert_ce_default_activation_function": "Identity"},
        {"embedding_multiplier": 12, "lm_head_bias": False, "num_local_experts": 8},
        {"layer_types": ["full_attention"] * 3, "use_sliding_window": False, "is_causal": True},
        {"alignment_heads": [[2, 2], [3, 0]], "guidance_scale": 3.0, "prefill_chunk_size": 8},
        {"routed_scaling_factor": 2.5, "mlp_layer_types": ["sparse"], "mtp_num_hidden_layers": 1},
        {"quantization_config": {"ignore": ["lm_head", "re:.*self_attn.*"]}},
        {"hidden_size": 24.0, "num_attention_heads": 4.0},
        {"keys_to_ignore_at_inference": ["past_key_values"]},
        {"quantization_config": {"modules_to_not_convert": ["model.layers.*.self_attn"]}},
    ],
)
def test_what_leaves_attention_alone_is_accepted(tmp_path, options):
    plain = convert.from_pretrained(write(tmp_path, LLAMA, llama_weights()), 1)
    converted = convert.from_pretrained(write(tmp_path, LLAMA | options, llama_weights()), 1)
    assert (converted.module, converted.mask) == (plain.module, plain.mask)


def test_a_nested_config_may_leave_out_sizes_that_equal_the_defaults(tmp_path):
    """As in LLaVA on Mistral, which has 32 layers, 32 query heads and 8 key heads by default."""
    shapes = {"q": (64, WIDTH), "k": (16, WIDTH), "v": (16, WIDTH), "o": (WIDTH, 64)}
    shapes = {f"{name}_proj__weight": shape for name, shape in shapes.items()}
    tensors = random_weights("language_model.model.layers.31.self_attn.", **shapes)
    text = {"model_type": "mistral", "hidden_size": WIDTH, "head_dim": 2}
    write(tmp_path, {"model_type": "llava", "text_config": text}, tensors)
    module = convert.from_pretrained(tmp_path, 31).module
    assert (module.num_heads, module.num_kv_heads) == (32, 8)


def test_code_that_transformers_has_taken_in_is_not_custom(tmp_path):
    tensors = random_weights(
        "layers.1.self_attn.", qkv_proj__weight=(80, 24), o_proj__weight=(24, 40)
    )
    code = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    write(tmp_path, LLAMA | {"model_type": "phi3", "auto_map": code}, tensors)
    assert convert.from_pretrained(tmp_path, 1).module.num_kv_heads == 2


T5 = {"model_type": "t5", "d_model": WIDTH, "num_heads": HEADS, "d_kv": 5, "num_layers": 2}
HUGE = {
    "nested too deeply": "[" * 100_000 + "]" * 100_000,
    "100008 options": json.dumps(LLAMA | {f"key{n}": n for n in range(100_000)}),
    "attn_0": json.dumps(LLAMA | {f"attn_{n}" + "x" * 999: n for n in range(900)}),
    "hidden_size": json.dumps(LLAMA | {"hidden_size": [["x" * 999] * 99] * 9}),
    "max_distance": json.dumps(T5 | {"relative_attention_max_distance": 10**13}),
}


@pytest.mark.parametrize("message", HUGE)
def test_a_huge_config_gets_a_short_refusal(tmp_path, message):
    shapes = {f"{name}.weight": (20, 24) for name in "qkv"} | {"o.weight": (24, 20)}
    write(tmp_path, {}, random_weights("encoder.block.1.layer.0.SelfAttention.", **shapes))
    (tmp_path / "config.json").write_text(HUGE[message])
    with pytest.raises(ValueError, match=message) as refusal:
        convert.from_pretrained(tmp_path, 1)
    assert len(str(refusal.value)) < 2000
