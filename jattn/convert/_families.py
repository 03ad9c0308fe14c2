"""What each model family's config and weight names mean. One function a family."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jattn import masks, scores
from jattn.convert._config import Config
from jattn.convert._layer import Converted, Linear, assemble
from jattn.convert._rope import read_rope
from jattn.convert._weights import Weights


@dataclasses.dataclass(frozen=True)
class Request:
    """What the caller asked for."""

    layer: int
    param_dtype: DTypeLike | None
    ignore: Collection[str]


def _gpt2(config: Config, weights: Weights, request: Request) -> Converted:
    d_model, heads = config.size("n_embd"), config.size("n_head")
    d_k = _head_width(config, d_model, "n_head")
    scale = d_k**-0.5 if config.get("scale_attn_weights", bool, True) else 1.0
    if config.get("scale_attn_by_inverse_layer_idx", bool, False):
        scale /= request.layer + 1
    options = _dropout(config, "attn_pdrop", 0.1)
    config.refuse_unread(request.ignore)

    # GPT-2 stores its matrices as [inputs, outputs], and Q, K and V side by side.
    layer = weights.under(f"h.{request.layer}.attn.")
    matrices = np.split(layer.take("c_attn.weight", d_model, 3 * d_model).T, 3)
    biases = np.split(layer.take("c_attn.bias", 3 * d_model), 3)
    query, key, value = map(Linear, matrices, biases)
    out = Linear(
        layer.take("c_proj.weight", d_model, d_model).T, layer.take("c_proj.bias", d_model)
    )
    layer.refuse_unread("bias", "masked_bias")  # the causal mask, saved as buffers
    projections = {"query": query, "key": key, "value": value, "out": out}
    converted = assemble(projections, heads, request.param_dtype, scale=scale, **options)
    return dataclasses.replace(converted, mask=masks.causal())


def _llama(config: Config, weights: Weights, request: Request) -> Converted:
    family = config.get("model_type", str)
    d_model, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refusal("num_key_value_heads", f"a divisor of the {heads} query heads")
    d_k = config.size("head_dim", 128 if family == "qwen3" else d_model // heads)
    if family in ("llama", "qwen3"):
        qkv_bias = out_bias = config.get("attention_bias", bool, False)
    else:
        qkv_bias, out_bias = family == "qwen2", False
        config.require("attention_bias", qkv_bias)
    options = _dropout(config, "attention_dropout", 0.0)
    options["rope"] = read_rope(config, request.ignore)
    window = _sliding_window(config, family, request.layer)
    config.refuse_unread(request.ignore)

    layer = weights.under(f"layers.{request.layer}.self_attn.")
    projections = {
        "query": layer.linear("q_proj", heads * d_k, d_model, qkv_bias),
        "key": layer.linear("k_proj", kv_heads * d_k, d_model, qkv_bias),
        "value": layer.linear("v_proj", kv_heads * d_k, d_model, qkv_bias),
        "out": layer.linear("o_proj", d_model, heads * d_k, out_bias),
    }
    if family == "qwen3":
        options["norm_epsilon"] = config.get("rms_norm_eps", float, 1e-6)
        options["norm_scales"] = {
            "query_norm": layer.take("q_norm.weight", d_k),
            "key_norm": layer.take("k_norm.weight", d_k),
        }
    layer.refuse_unread("rotary_emb.inv_freq")  # a buffer that follows from the config
    converted = assemble(projections, heads, request.param_dtype, **options)
    # transformers counts the query's own key in the window.
    mask = masks.causal() if window is None else masks.window(window - 1)
    return dataclasses.replace(converted, mask=mask)


def _sliding_window(config: Config, family: str, layer: int) -> int | None:
    if family == "llama":
        return None
    if family == "mistral":
        return config.size("sliding_window", None, absent=4096)
    enabled = config.get("use_sliding_window", bool, False)
    window = config.size("sliding_window", None, absent=4096) if enabled else None
    config.get("sliding_window", int, None)  # it has no effect unless enabled
    first_sliding = config.get("max_window_layers", int, 28)
    match config.get("layer_types", list, [])[layer : layer + 1]:
        case []:
            return window if layer >= first_sliding else None
        case ["full_attention"]:
            return None
        case ["sliding_attention"] if window is not None:
            return window
    raise config.refusal("layer_types", "'full_attention', and 'sliding_attention' with a window")


def _bert(config: Config, weights: Weights, request: Request) -> Converted:
    d_model, heads = config.size("hidden_size"), config.size("num_attention_heads")
    _head_width(config, d_model, "num_attention_heads")
    config.require("position_embedding_type", "absolute")
    mask = masks.causal() if config.get("is_decoder", bool, False) else None
    options = _dropout(config, "attention_probs_dropout_prob", 0.1)
    config.refuse_unread(request.ignore)

    layer = weights.under(f"encoder.layer.{request.layer}.attention.")
    names = {"query": "self.query", "key": "self.key", "value": "self.value", "out": "output.dense"}
    projections = {ours: layer.linear(name, d_model, d_model, True) for ours, name in names.items()}
    # This norm follows the residual sum, so it belongs to the block.
    layer.refuse_unread(*(f"output.LayerNorm.{x}" for x in ("weight", "bias", "gamma", "beta")))
    converted = assemble(projections, heads, request.param_dtype, **options)
    return dataclasses.replace(converted, mask=mask)


def _t5(config: Config, weights: Weights, request: Request) -> Converted:
    d_model, heads, d_k = config.size("d_model"), config.size("num_heads"), config.size("d_kv")
    buckets = config.size("relative_attention_num_buckets", 32)
    max_distance = config.size("relative_attention_max_distance", 128)
    options = _dropout(config, "dropout_rate", 0.1)
    config.refuse_unread(request.ignore)

    # Every layer uses the first one's table.
    first = weights.under("encoder.block.0.layer.0.SelfAttention.")
    table = first.take("relative_attention_bias.weight", buckets, heads)
    scope = f"encoder.block.{request.layer}.layer.0.SelfAttention."
    layer = weights.under(scope) if request.layer else first
    projections = {
        name: layer.linear(name[0], heads * d_k, d_model, False)
        for name in ("query", "key", "value")
    }
    projections["out"] = layer.linear("o", d_model, heads * d_k, False)
    layer.refuse_unread()
    converted = assemble(projections, heads, request.param_dtype, scale=1.0, **options)
    bias = scores.relative_bias(
        jnp.array(table, converted.module.param_dtype), max_distance=max_distance
    )
    return dataclasses.replace(converted, score_mod=bias)


def _head_width(config: Config, d_model: int, heads_option: str) -> int:
    d_k, remainder = divmod(d_model, config.size(heads_option))
    if remainder:
        raise config.refusal(heads_option, f"a divisor of the width {d_model}")
    return d_k


def _dropout(config: Config, option: str, default: float) -> dict[str, Any]:
    """The model's rate, switched off as in transformers until the caller trains."""
    return {"dropout_rate": config.get(option, float, default), "deterministic": True}


@dataclasses.dataclass(frozen=True)
class Family:
    class_prefix: str
    depth_option: str
    read: Callable[[Config, Weights, Request], Converted]


FAMILIES = {
    "bert": Family("Bert", "num_hidden_layers", _bert),
    "gpt2": Family("GPT2", "n_layer", _gpt2),
    "llama": Family("Llama", "num_hidden_layers", _llama),
    "mistral": Family("Mistral", "num_hidden_layers", _llama),
    "qwen2": Family("Qwen2", "num_hidden_layers", _llama),
    "qwen3": Family("Qwen3", "num_hidden_layers", _llama),
    "t5": Family("T5", "num_layers", _t5),
}
