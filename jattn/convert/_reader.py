"""Builds a layer from a config and weights, as its `Family` describes them."""

from collections.abc import Collection

import jax.numpy as jnp
from jax.typing import DTypeLike

from jattn import scores
from jattn.convert._config import Config
from jattn.convert._converted import Converted
from jattn.convert._family import LINEAR, OTHER, Family
from jattn.convert._latent import plan_latent, selection_owner
from jattn.convert._layer_types import key_owner, layer_type, read_mask
from jattn.convert._linear import plan_linear
from jattn.convert._multi_head import plan_multi_head
from jattn.convert._parameters import build
from jattn.convert._weights import Weights

_MAX_DISTANCE = 2**20  # the relative bias keeps an entry for every distance
_MAX_DEPTH = 10_000
_HEAD_OPTIONS = ("head_dim", "attention_bias", "attention_dropout", "partial_rotary_factor")


def read_layer(
    family: Family,
    config: Config,
    weights: Weights,
    layer: int,
    param_dtype: DTypeLike | None,
    ignore: Collection[str],
) -> Converted:
    kind = _settle_options(family, config, layer)
    causal, owner = _is_causal(family, config, layer), key_owner(family, config, layer)
    kv_from = owner if owner is not None and owner < layer and _is_shared(config, layer) else None
    if kind == LINEAR and family.linear:
        plan = plan_linear(family.linear, config, layer)
    elif "kv_lora_rank" in family.options:
        plan = plan_latent(family, config, layer, ignore)
    else:
        plan = plan_multi_head(family, config, layer, kv_from is not None, ignore)
    if kind == LINEAR:  # these belong to the model's other layers
        config.understood |= {"rope_scaling", "rope_parameters", *_HEAD_OPTIONS}
    mask, selection_from = read_mask(family, config, kind, causal), selection_owner(config, layer)
    two_sided_images = bool(causal and family.two_sided_images(config, layer))
    config.refuse_unread(ignore)  # before any weights are downloaded

    module = weights.module(plan.module.replace("{}", str(layer)))
    bare = build(plan.layer, plan.read(module), param_dtype, **plan.settings)
    score_mod = _score_mod(family, config, weights, bare, causal)
    module.refuse_unread(*plan.unused_weights.split())
    return bare.replace(
        mask=mask,
        score_mod=score_mod,
        cross=family.cross,
        two_sided_images=two_sided_images,
        kv_from=kv_from,
        lends_kv=owner == layer,
        selection_from=selection_from,
    )


def _settle_options(family: Family, config: Config, layer: int) -> str:
    """Works out the options that this layer has, and returns its type."""
    listed = config.get("layer_types", list, None)
    depth = (
        config.size("num_hidden_layers", len(listed))
        if listed
        else config.size("num_hidden_layers")
    )
    if depth > _MAX_DEPTH:
        raise config.refusal("num_hidden_layers", f"up to {_MAX_DEPTH}")
    if not 0 <= layer < depth:
        raise ValueError(f"The model has layers 0 to {depth - 1}, got layer={layer}.")
    for name, value in family.fixed.items():
        config.require(name, value)
    if (kind := layer_type(family, config, layer)) == OTHER:
        others = (n for n in range(depth) if layer_type(family, config, n) != OTHER)
        raise ValueError(
            f"Layer {layer} has no attention: it is a Mamba block, a convolution or an MLP. The "
            f"layers with attention are {', '.join(map(str, others)) or 'none'}."
        )
    config.derived["layer_type"] = kind
    config.derived |= family.derived(config, layer)
    return kind


def _is_shared(config: Config, layer: int) -> bool:
    return layer >= config.size("num_hidden_layers") - config.size("num_kv_shared_layers")


def _is_causal(family: Family, config: Config, layer: int) -> bool:
    causal = family.causal(config, layer)
    config.require("is_causal", causal)
    if not causal and not family.cross:
        config.require("is_decoder", False)
    return causal


def _score_mod(
    family: Family, config: Config, weights: Weights, layer: Converted, causal: bool
) -> scores.ScoreMod | None:
    heads = layer.module.num_heads
    if "attn_logit_softcapping" in family.options:
        cap = config.size("attn_logit_softcapping", None, float)
        return None if cap is None else scores.soft_cap(float(cap))
    if family.bias_table is None:
        return scores.alibi(heads) if family.alibi else None
    buckets = config.size("relative_attention_num_buckets", 32)
    if buckets < (family.buckets_used or 0):
        raise config.refusal("relative_attention_num_buckets", f"{family.buckets_used} or more")
    distance = 128
    if "relative_attention_max_distance" in family.options:
        distance = config.size("relative_attention_max_distance", distance)
    if distance > _MAX_DISTANCE:
        raise config.refusal("relative_attention_max_distance", f"up to {_MAX_DISTANCE}")
    table = weights.module(family.bias_table).take("weight", buckets, heads)[: family.buckets_used]
    return scores.relative_bias(jnp.array(table, layer.module.param_dtype), not causal, distance)
