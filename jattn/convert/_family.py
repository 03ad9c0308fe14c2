"""How a family of models, such as Llama or BERT, describes its attention layers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from jattn.convert._config import Config

Rule = Callable[[Config, int], Any]  # a fact that depends on the config and the layer's index

# The types of layer. The last one is a layer without attention, such as Mamba.
FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
LINEAR, OTHER = "linear_attention", "other"


def always(value: Any) -> Rule:
    return lambda config, layer: value


_YES, _NO, _UNSET, _NOTHING = always(True), always(False), always(None), always({})


@dataclasses.dataclass(frozen=True)
class LinearFamily:
    """Where a family's layers of linear attention keep their weights.

    The letters of `projections` are q, k, v, g for the gate, b for beta, a for the decay and o for
    the output. G and A are the bottlenecks before g and a.
    """

    module: str
    projections: Mapping[str, str]
    norm: str
    interleaved_heads: bool = False  # a fused matrix holds all of key head 0, then of head 1, ...
    settings: Rule = _NOTHING  # more arguments of `LinearAttention`


@dataclasses.dataclass(frozen=True)
class Family:
    """Where one kind of attention layer keeps its weights, and which options it has.

    Options are named as in Llama's config. A family has RoPE, a window, a cap or `layer_types`
    only if `options` lists it: see docs/checkpoints.md. A name such as "n_embed|hidden_size" gives
    alternatives, and the first one that the checkpoint has is used.
    """

    # The weights.
    module: str  # the layer's name among the weights, with {} for its index
    projections: Mapping[str, str]  # what each matrix holds: q, k, v, g for a gate, o for output
    interleaved_heads: bool = False  # a fused matrix holds q, k, v of head 0, then of head 1, ...
    transposed: bool = False  # the matrices are [inputs, outputs]
    biases: str = ""  # the projections that always have one
    optional_biases: str = ""  # those that have one if "attention_bias" is set
    unused_weights: str = ""  # other tensors in the module, which the layer does not use
    qk_norm: bool | str = False  # as in the layer
    norms: str = "q_norm k_norm"  # the modules of those norms
    norm_offset: float = 0.0  # added to their weights
    sinks: str = ""  # the tensor of the sinks, if there are any
    bias_table: str | None = None  # the module of the relative bias, which all layers share
    buckets_used: int | None = None  # how many of that table's rows are read, if not all

    # The config.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # with their defaults
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict)  # its config's names for them
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # supported at one value
    derived: Rule = _NOTHING  # options that follow from others, or differ in this layer
    unused_keys: str = ""  # config keys that sound like attention, but do not affect it
    upstreamed_classes: str = ""  # matches "auto_map" classes that are now in transformers

    # Which layer is of which type. A list in "layer_types" overrides the two rules.
    has_window: Rule = _YES
    layer_type: Rule = _UNSET  # for a layer that is neither full nor sliding
    type_names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # more for that list
    ends_with_full: bool = False  # the last layer has no window, whatever the list says
    linear: LinearFamily | None = None

    # What the layer computes.
    cross: bool = False
    causal: Rule = _NO
    two_sided_images: Rule = _NO  # the tokens of one image read each other
    has_rope: Rule = _YES
    pairing: Literal["half", "interleaved"] = "half"
    rope_types: Mapping[str, str] = dataclasses.field(default_factory=dict)  # its names to Llama's
    scale: Rule = _UNSET  # None is 1 / sqrt(head_dim)
    alibi: bool = False
    settings: Rule = _NOTHING  # more arguments of the layer

    def replace(self, **changes: Any) -> "Family":
        """A copy with these fields replaced. `options`, `keys` and `fixed` are added to."""
        for name in ("options", "keys", "fixed"):
            changes[name] = {**getattr(self, name), **changes.get(name, {})}
        return dataclasses.replace(self, **changes)


def separate(names: str) -> dict[str, str]:
    """The `projections` of four matrices, given in the order query, key, value, output."""
    return dict(zip(names.split(), "qkvo", strict=True))


def all_but_last_of(period: int | str) -> Rule:
    """True for a layer unless it ends a run of `period` layers. A string names an option."""
    if isinstance(period, str):
        return lambda config, layer: bool((layer + 1) % config.size(period))
    return lambda config, layer: bool((layer + 1) % period)


def is_sliding(config: Config, layer: int) -> bool:
    return config.derived["layer_type"] == SLIDING
