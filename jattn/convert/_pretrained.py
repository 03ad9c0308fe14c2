"""Converts one attention layer of a Hugging Face checkpoint."""

import os
import re
from collections.abc import Collection

import numpy as np
from jax.typing import DTypeLike

from jattn.convert._config import Config
from jattn.convert._families import FAMILIES, Family, Request
from jattn.convert._files import Checkpoint
from jattn.convert._layer import Converted
from jattn.convert._weights import Weights


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    layer: int,
    *,
    param_dtype: DTypeLike | None = None,
    revision: str | None = None,
    ignore: Collection[str] = (),
) -> Converted:
    """Reads one self-attention layer of GPT-2, Llama, Mistral, Qwen2, Qwen3, BERT or T5's encoder.

    Only the safetensors files that hold the layer are downloaded, and only its tensors are read.
    An architecture, option or weight that is not understood is an error that names it.

    Args:
        name_or_folder: a name on the Hugging Face hub, or a folder from `save_pretrained`.
        layer: the layer's index, from 0.
        param_dtype: the parameters' type. By default float32, which holds every narrower type
            exactly; float64 weights stay float64 if JAX has it enabled.
        revision: a branch, tag or commit on the hub.
        ignore: unknown options in config.json that you know to leave attention as it is.
    """
    if isinstance(layer, bool) or not isinstance(layer, int | np.integer):
        raise TypeError(f"layer must be an integer index, got {layer!r}.")
    checkpoint = Checkpoint(name_or_folder, revision)
    config = Config(checkpoint.config())
    family = _family(config)
    depth = config.size(family.depth_option)
    if not 0 <= layer < depth:
        raise ValueError(f"The model has layers 0 to {depth - 1}, got layer={layer}.")
    ignore = [ignore] if isinstance(ignore, str) else ignore
    return family.read(config, Weights(checkpoint), Request(int(layer), param_dtype, ignore))


def _family(config: Config) -> Family:
    model_type = config.get("model_type", str)
    if model_type not in FAMILIES:
        raise config.refusal("model_type", ", ".join(FAMILIES))
    family = FAMILIES[model_type]
    # A subclass under another name may compute anything, such as a Llama that is not causal.
    standard = rf"{family.class_prefix}((Encoder|(With)?LMHead|DoubleHeads)?Model|For\w+)"
    if not all(re.fullmatch(standard, str(name)) for name in config.get("architectures", list, [])):
        raise config.refusal("architectures", f"transformers' own {family.class_prefix} classes")
    config.require("pruned_heads", {})
    if model_type != "bert":
        config.require("is_decoder", False)
    return family
