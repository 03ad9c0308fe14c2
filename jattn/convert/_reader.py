"""Builds a layer from a config and weights, as its `Family` describes them."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jattn import masks, scores
from jattn.convert._config import Config
from jattn.convert._converted import Converted
from jattn.convert._family import Family
from jattn.convert._layer import Linear, assemble
from jattn.convert._rope import read_rope
from jattn.convert._weights import Weights

_PROJECTIONS = {"q": "query", "k": "key", "v": "value", "g": "gate", "o": "out"}
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_MAX_DISTANCE = 2**20  # the relative bias keeps an entry for every distance


def read_layer(
    family: Family,
    config: Config,
    weights: Weights,
    layer: int,
    param_dtype: DTypeLike | None,
    ignore: Collection[str],
) -> Converted:
    depth = config.size("num_hidden_layers")
    if not 0 <= layer < depth:
        raise ValueError(f"The model has layers 0 to {depth - 1}, got layer={layer}.")
    shape = _shape(family, config)
    causal, window = _is_causal(family, config, layer), _window(family, config, layer)
    settings: dict[str, Any] = {
        "scale": family.scale(config, layer),
        "qk_norm": family.qk_norm,
        "sinks": family.sinks,
        "dropout_rate": config.get("attention_dropout", float, 0.0),
        "deterministic": True,  # as in transformers, until the caller trains
    }
    if "rope_theta" in family.options:
        rope = read_rope(family, config, _SLIDING if window else _FULL, shape.d_k, ignore)
        settings["rope"] = rope if family.has_rope(config, layer) else None
    if family.qk_norm:
        settings["norm_epsilon"] = config.get("rms_norm_eps", float, 1e-6)
    config.refuse_unread(ignore)  # before any weights are downloaded

    module = weights.module(family.module.replace("{}", str(layer)))
    projections = _projections(family, module, shape)
    others = _sinks_and_norms(family, module, shape)
    bare = assemble(projections, shape.heads, param_dtype, others, **settings)
    score_mod = _score_mod(family, config, weights, bare, causal)
    module.refuse_unread(*family.unused_weights.split())
    return bare.replace(
        mask=_mask(causal, window),
        score_mod=score_mod,
        cross=family.cross,
        two_sided_images=causal and family.two_sided_images(config, layer),
    )


class _Shape(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    d_k: int
    biased: str

    def features(self, letter: str) -> int:
        return (self.kv_heads if letter in "kv" else self.heads) * self.d_k


def _shape(family: Family, config: Config) -> _Shape:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refusal("num_key_value_heads", f"a divisor of the {heads} query heads")
    if not family.optional_biases:
        config.require("attention_bias", "q" in family.biases)
    biased = family.biases + (family.optional_biases if config.flag("attention_bias") else "")
    return _Shape(width, heads, kv_heads, config.size("head_dim", width // heads), biased)


def _is_causal(family: Family, config: Config, layer: int) -> bool:
    causal = family.causal(config, layer)
    config.require("is_causal", causal)
    if not causal and not family.cross:
        config.require("is_decoder", False)
    return causal


def _window(family: Family, config: Config, layer: int) -> int | None:
    """The config's window, if this layer has it."""
    window = None
    switched_off = "use_sliding_window" in family.options and not config.flag("use_sliding_window")
    if "sliding_window" in family.options and not switched_off:
        window = config.size("sliding_window", None)
    kind = _SLIDING if family.has_window(config, layer) and window else _FULL
    kind = _LINEAR if family.is_linear(config, layer) else kind
    allowed: tuple[str, ...] = (kind,)
    if "layer_types" in family.options:
        allowed = (_FULL, _SLIDING, _LINEAR) if window else (_FULL, _LINEAR)
    kind = config.entry("layer_types", layer, allowed) or kind
    if kind == _LINEAR:
        raise ValueError(
            f"Layer {layer} is {_LINEAR!r}, which has no softmax over keys. Choose a layer that is "
            f"{_FULL!r}: see layer_types or full_attention_interval in {config.where}."
        )
    return window if kind == _SLIDING else None


def _mask(causal: bool, window: int | None) -> masks.Mask | None:
    if window is None:
        return masks.causal() if causal else None
    # In transformers, a causal window includes the query, and a two-sided one spans both sides.
    return masks.window(window - 1) if causal else masks.window(window // 2, window // 2)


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


def _projections(family: Family, module: Weights, shape: _Shape) -> dict[str, Linear]:
    def split(joined: np.ndarray, letters: str) -> list[np.ndarray]:
        if family.interleaved_heads and len(letters) > 1:
            by_head = joined.reshape(shape.heads, len(letters), shape.d_k, -1)
            return [part.reshape(-1, *joined.shape[1:]) for part in by_head.swapaxes(0, 1)]
        return np.split(joined, np.cumsum([shape.features(each) for each in letters])[:-1])

    projections = {}
    for spellings, letters in family.projections.items():
        name, features = module.spelling(spellings), sum(map(shape.features, letters))
        outputs, inputs = (shape.width, features) if letters == "o" else (features, shape.width)
        if family.transposed:
            matrix = module.take(f"{name}.weight", inputs, outputs).T
        else:
            matrix = module.take(f"{name}.weight", outputs, inputs)
        biases: list[Any] = [None] * len(letters)
        if letters[0] in shape.biased:
            biases = split(module.take(f"{name}.bias", outputs), letters)
        for letter, weight, bias in zip(letters, split(matrix, letters), biases, strict=True):
            projections[_PROJECTIONS[letter]] = Linear(weight, bias)
    return projections


def _sinks_and_norms(family: Family, module: Weights, shape: _Shape) -> dict[str, Any]:
    """The parameters of the sinks and the norms."""
    params: dict[str, Any] = {"sinks": module.take("sinks", shape.heads)} if family.sinks else {}
    for letter in "qk" if family.qk_norm else "":
        name = f"{letter}_norm.weight"
        if family.qk_norm == "full":
            scale = module.take(name, shape.features(letter)).reshape(-1, shape.d_k)
        else:
            scale = module.take(name, shape.d_k)
        params[f"{_PROJECTIONS[letter]}_norm"] = {"scale": scale.astype(float) + family.norm_offset}
    return params
