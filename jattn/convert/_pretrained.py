"""Converts one attention layer of a Hugging Face checkpoint."""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jattn.convert._checkpoint import Checkpoint
from jattn.convert._config import Config, shorten
from jattn.convert._converted import Converted
from jattn.convert._families import ALIASES, FAMILIES, WRAPPERS
from jattn.convert._families.sizes import default_sizes
from jattn.convert._family import Family
from jattn.convert._reader import read_layer
from jattn.convert._rope import with_long_rope
from jattn.convert._weights import DEQUANTIZE, Weights

# Submodels whose layers have the same names: a wrapper's other parts, and multi-token prediction.
_OTHER_ROOTS = {
    "text": r"vision_(model|tower)|audio_tower|\.mtp$",
    "vision": "(text|language)_model",
    None: r"\.mtp$",
}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    layer: int,
    *,
    part: str | None = None,
    param_dtype: DTypeLike | None = None,
    revision: str | None = None,
    subfolder: str | os.PathLike[str] | None = None,
    variant: str | None = None,
    ignore: Collection[str] = (),
    long_rope: bool | None = None,
) -> Converted:
    """Reads one attention layer of a model from one of the families in docs/checkpoints.md.

    Only the safetensors files that hold the layer are downloaded, and only its tensors are read.
    An architecture, option or weight that is not understood is an error that names it.

    Args:
        name_or_folder: a name on the Hugging Face hub, or a folder from `save_pretrained`.
        layer: the layer's index within its part, from 0.
        part: "encoder", "decoder", "cross", "text" or "vision". By default the model's only
            part, or else its "encoder" or "text".
        param_dtype: the parameters' type. By default float32, which holds every narrower type
            exactly; float64 weights stay float64 if JAX has it enabled.
        revision: a branch, tag or commit on the hub. All files come from one commit.
        subfolder: the folder that holds config.json and the weights, if it is not the top one.
        variant: a word in the weights' file name: "fp16" reads model.fp16.safetensors.
        ignore: unknown options in config.json that you know to leave attention as it is.
        long_rope: for a model with LongRoPE, whether its texts are longer than its original
            context. By default each example's length decides, which a growing cache cannot do.
    """
    if isinstance(layer, bool) or not isinstance(layer, int | np.integer):
        raise TypeError(f"layer must be an integer index, got {layer!r}.")
    ignore = {ignore} if isinstance(ignore, str) else set(ignore)
    checkpoint = Checkpoint(name_or_folder, revision, subfolder, variant)
    outer = inner = checkpoint.config
    model_type, wrapped = outer.get("model_type", str), None
    if model_type in WRAPPERS:
        wrapped, part = _choose(WRAPPERS[model_type], part, model_type), None
        inner, model_type = _unwrap(outer, wrapped, WRAPPERS[model_type][wrapped])
    if (model_type := ALIASES.get(model_type, model_type)) not in FAMILIES:
        similar = difflib.get_close_matches(model_type[:100], [*FAMILIES, *WRAPPERS])
        hint = f" (the nearest are {', '.join(similar)})" if similar else ""
        raise inner.refusal("model_type", f"the families in docs/checkpoints.md{hint}")
    family = FAMILIES[model_type][_choose(FAMILIES[model_type], part, model_type)]

    defaults = default_sizes(model_type) | dict(family.options)
    config = Config(inner.values, inner.where, family.keys, defaults)
    config.understood.update(family.unused_keys.split())
    _refuse_other_code(family, outer, ignore)
    for each in (outer, config):
        _refuse_quantized(each, int(layer), ignore)
    weights = Weights(checkpoint, _OTHER_ROOTS[wrapped])
    converted = read_layer(family, config, weights, int(layer), param_dtype, ignore)
    if inner is not outer:  # some wrappers repeat their part's options, to no effect
        outer.understood |= config.understood - {"is_causal"}
        outer.refuse_unread(ignore)
    checkpoint.refuse_mixed_commits(model_type, part, int(layer))
    return converted if long_rope is None else with_long_rope(converted, long_rope)


def _choose(parts: Mapping[str, Any], part: str | None, model_type: str) -> str:
    if part not in (None, *parts):
        raise ValueError(f"For {model_type}, part must be one of {list(parts)}, got {part!r}.")
    return part or next(iter(parts))


def _unwrap(outer: Config, part: str, usual_type: str) -> tuple[Config, str]:
    """The part's own config and `model_type`. Older files keep it at the top, or in a "_dict"."""
    for key in (f"{part}_config_dict", f"{part}_config"):
        if (section := outer.get(key, dict, None)) is not None:
            inner = Config(section, f"config.json's {key}")
            named = inner.get("model_type", str, "")
            return inner, usual_type if named in ("", outer.values["model_type"]) else named
    return outer, usual_type


def _refuse_quantized(config: Config, layer: int, ignore: Collection[str]) -> None:
    """Refuses it before any download, unless the config exempts this layer's attention."""
    section = config.get("quantization_config", dict, {})
    if not section or "quantization_config" in ignore:
        return
    lists = (section.get(name) for name in ("modules_to_not_convert", "ignore"))
    exempt = (name for each in lists if isinstance(each, list) for name in each)
    whole_module = rf"(^|\*\.?|\.{layer}\.)self_attn(\.?\*)?$"
    if not any(isinstance(name, str) and re.search(whole_module, name) for name in exempt):
        raise ValueError(
            f"{config.where} has a quantization_config, with quant_method="
            f"{shorten(section.get('quant_method'))}, and from_pretrained does not rescale FP8 or "
            f"other quantized weights. {DEQUANTIZE} If attention is not quantized, pass "
            "ignore=['quantization_config']."
        )


def _refuse_other_code(family: Family, config: Config, ignore: Collection[str]) -> None:
    """A model with classes of its own may compute anything, such as a Llama that is not causal."""
    for role, target in config.get("auto_map", dict, {}).items():
        is_model = role.startswith(("AutoModel", "AutoConfig"))
        is_upstreamed = isinstance(target, str) and re.fullmatch(family.upstreamed_classes, target)
        if is_model and not is_upstreamed and "auto_map" not in ignore:
            raise ValueError(
                f"config.json's auto_map names custom code, {shorten(target)}, which "
                "from_pretrained cannot follow. If its attention is that of transformers' own "
                "class, pass ignore=['auto_map']."
            )
    names = [name for name in config.get("architectures", list, []) if isinstance(name, str)]
    if "rope_theta" in family.options and re.search("Bi(Model|For|direc)", " ".join(names)):
        raise config.refusal("architectures", "classes that keep the family's mask")
