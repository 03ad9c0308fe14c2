"""How a family of models, such as Llama or BERT, describes its attention layers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jattn.convert._config import Config

Rule = Callable[[Config, int], Any]  # a fact that depends on the config and the layer's index


@dataclasses.dataclass(frozen=True)
class Family:
    """Where one kind of attention layer keeps its weights, and which options it has.

    Options are named as in Llama's config. A family has RoPE, a window, a cap or `layer_types`
    only if `options` lists it: see docs/checkpoints.md. A name such as "n_embed|hidden_size" gives
    alternatives, and the first one that the checkpoint has is used.
    """

    module: str  # the layer's name among the weights, with {} for its index
    projections: Mapping[str, str]  # what each matrix holds: q, k, v, g for a gate, o for output
    interleaved_heads: bool = False  # a fused matrix holds q, k, v of head 0, then of head 1, ...
    transposed: bool = False  # the matrices are [inputs, outputs]
    biases: str = ""  # the projections that always have one
    optional_biases: str = ""  # those that have one if "attention_bias" is set
    unused_weights: str = ""  # other tensors in the module, which the layer does not use
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # with their defaults
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict)  # its config's names for them
    unused_keys: str = ""  # config keys that sound like attention, but do not affect it
    cross: bool = False
    causal: Rule = lambda config, layer: False
    has_window: Rule = lambda config, layer: True  # unless "layer_types" says otherwise
    is_linear: Rule = lambda config, layer: False  # linear attention, which is refused
    two_sided_images: Rule = lambda config, layer: False  # an image's tokens read each other
    has_rope: Rule = lambda config, layer: True
    rope_types: Mapping[str, str] = dataclasses.field(default_factory=dict)  # its names to Llama's
    scale: Rule = lambda config, layer: None  # None is 1 / sqrt(head_dim)
    qk_norm: bool | str = False  # as in the layer, from the weights "q_norm" and "k_norm"
    norm_offset: float = 0.0  # added to those weights
    sinks: bool = False
    alibi: bool = False
    bias_table: str | None = None  # the module of the relative bias, which all layers share
    buckets_used: int | None = None  # how many of that table's rows are read, if not all
    upstreamed_classes: str = ""  # matches "auto_map" classes that are now in transformers

    def replace(self, **changes: Any) -> "Family":
        """A copy with these fields replaced. `options` and `keys` are added to."""
        for name in ("options", "keys"):
            changes[name] = {**getattr(self, name), **changes.get(name, {})}
        return dataclasses.replace(self, **changes)


def always(value: Any) -> Rule:
    return lambda config, layer: value


def separate(names: str) -> dict[str, str]:
    """The `projections` of four matrices, given in the order query, key, value, output."""
    return dict(zip(names.split(), "qkvo", strict=True))
