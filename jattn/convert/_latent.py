"""Reads a `LatentAttention`, with its indexer if it has one."""

import dataclasses
from collections.abc import Collection
from typing import Any

from jattn.convert._config import Config
from jattn.convert._family import Family
from jattn.convert._multi_head import read_biases
from jattn.convert._parameters import Kernel, Params, Plan, read_projections
from jattn.convert._rope import read_rope, read_score_gain
from jattn.convert._weights import Weights
from jattn.linen import LatentAttention

_INDEXER = {"indexer.wq_b": "Q", "indexer.wk": "K", "indexer.weights_proj": "W"}


def plan_latent(family: Family, config: Config, layer: int, ignore: Collection[str]) -> Plan:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    d_k, d_rope = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    settings: dict[str, Any] = {
        "num_heads": heads,
        "latent_rank": config.size("kv_lora_rank"),
        "query_rank": config.size("q_lora_rank", None),
        "d_k": d_k,
        "d_rope": d_rope,
        "d_v": config.size("v_head_dim", width // heads),
        "rope": None,
        "norm_epsilon": 1e-6,  # transformers' latent norms do not read rms_norm_eps
        "dropout_rate": config.get("attention_dropout", float, 0.0),
        "deterministic": True,
    }
    if "rope_theta" in family.options:
        settings["rope"] = read_rope(family, config, layer, d_rope, ignore)
        settings["scale"] = read_score_gain(config) * (d_k + d_rope) ** -0.5
    if "index_topk" in family.options and selection_owner(config, layer) is None:
        pairing = "interleaved" if config.flag("indexer_rope_interleave") else "half"
        settings |= {
            "index_top": config.size("index_topk"),
            "index_heads": config.size("index_n_heads"),
            "index_d_k": config.size("index_head_dim"),
            "index_rope": dataclasses.replace(settings["rope"], pairing=pairing, dims=d_rope),
        }
    biased = read_biases(family, config)

    def read(module: Weights) -> Params:
        projections, kernels = {**family.projections, **_INDEXER}, _kernels(width, settings)
        params = read_projections(
            module, projections, kernels, groups=lambda letters: heads, biased=biased
        )
        return params | _norms(module, settings)

    return Plan(LatentAttention, settings, family.module, read, family.unused_weights)


def selection_owner(config: Config, layer: int) -> int | None:
    """The earlier layer whose indexer chooses this one's keys, if it has none of its own."""
    if "indexer_types" not in config.defaults or _has_indexer(config, layer):
        return None
    for earlier in reversed(range(layer)):
        if _has_indexer(config, earlier):
            return earlier
    raise config.refusal("indexer_types", "an indexer in the first layer")


def _has_indexer(config: Config, layer: int) -> bool:
    if listed := config.entry("indexer_types", layer, ("full", "shared")):
        return listed == "full"
    if isinstance(pattern := config.values.get("index_topk_pattern"), str):
        if pattern[layer : layer + 1] not in ("F", "S"):
            raise config.refusal("index_topk_pattern", f"F or S for layer {layer}")
        return pattern[layer] == "F"
    if listed := config.entry("index_topk_pattern", layer, ("full", "shared")):
        return listed == "full"
    period, start = config.get("index_topk_freq", int), config.get("index_skip_topk_offset", int)
    return max(layer - start + 1, 0) % max(period, 1) == 0


def _kernels(width: int, settings: dict[str, Any]) -> dict[str, Kernel]:
    heads, rank, query_rank = (settings[n] for n in ("num_heads", "latent_rank", "query_rank"))
    d_k, d_rope, d_v = (settings[name] for name in ("d_k", "d_rope", "d_v"))
    kernels = {
        "q": Kernel("query", (query_rank or width,), (heads, d_k + d_rope)),
        "l": Kernel("latent", (width,), (rank + d_rope,)),
        "k": Kernel("key", (rank,), (heads, d_k)),
        "v": Kernel("value", (rank,), (heads, d_v)),
        "o": Kernel("out", (heads, d_v), (width,)),
    }
    if query_rank:
        kernels["d"] = Kernel("query_down", (width,), (query_rank,))
    if "index_top" in settings:
        index_heads, index_d_k = settings["index_heads"], settings["index_d_k"]
        kernels["Q"] = Kernel("index_query", (query_rank or width,), (index_heads, index_d_k))
        kernels["K"] = Kernel("index_key", (width,), (index_d_k,))
        kernels["W"] = Kernel("index_weights", (width,), (index_heads,))
    return kernels


def _norms(module: Weights, settings: dict[str, Any]) -> Params:
    params = {
        "latent_norm": {"scale": module.take("kv_a_layernorm.weight", settings["latent_rank"])}
    }
    if rank := settings["query_rank"]:
        params["query_norm"] = {"scale": module.take("q_a_layernorm.weight", rank)}
    if width := settings.get("index_d_k"):
        params["index_key_norm"] = {
            "scale": module.take("indexer.k_norm.weight", width),
            "bias": module.take("indexer.k_norm.bias", width),
        }
    return params
