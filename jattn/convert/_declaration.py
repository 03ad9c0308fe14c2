"""The form in which a family of models says what its attention is."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jattn.convert._config import Config

Rule = Callable[[Config, int], Any]  # a fact that depends on the config and the layer's index


@dataclasses.dataclass(frozen=True)
class Attention:
    """One kind of attention layer. In a name, "|" separates spellings, and the first found wins.

    Options go by Llama's names. A family has RoPE, a window, a cap or `layer_types` only if
    `options` lists it: docs/checkpoints.md gives the names.
    """

    module: str  # the layer's name among the weights, with {} for its index
    projections: Mapping[str, str]  # what each matrix holds: q, k, v, g for a gate, o for output
    by_head: bool = False  # a joined matrix goes head by head, not projection by projection
    transposed: bool = False  # the matrices are [inputs, outputs]
    biases: str = ""  # the projections that always have one
    optional_biases: str = ""  # those that have one if "attention_bias" is set
    spare_weights: str = ""  # other tensors in the module, which the layer does not use
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # with their defaults
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict)  # own names for options
    spare_keys: str = ""  # these sound like attention, but transformers does not apply them to it
    cross: bool = False
    causal: Rule = lambda config, layer: False
    slides: Rule = lambda config, layer: True  # has the window, if "layer_types" does not say
    is_linear: Rule = lambda config, layer: False  # has no softmax attention, likewise
    rotates: Rule = lambda config, layer: True  # has the family's RoPE
    rope_types: Mapping[str, str] = dataclasses.field(default_factory=dict)  # own names for them
    scale: Rule = lambda config, layer: None  # None is 1 / sqrt(head_dim)
    qk_norm: bool | str = False  # as in the layer, from the weights "q_norm" and "k_norm"
    norm_offset: float = 0.0  # added to those weights
    sinks: bool = False
    alibi: bool = False
    bias_table: str | None = None  # the module of the relative bias, which all layers share
    buckets_used: int | None = None  # how many of that table's rows are read, if not all
    merged_code: str = ""  # matches the classes in "auto_map" that transformers has taken in

    def but(self, **changes: Any) -> "Attention":
        """A copy with these fields replaced. `options` and `keys` are added to."""
        for name in ("options", "keys"):
            changes[name] = {**getattr(self, name), **changes.get(name, {})}
        return dataclasses.replace(self, **changes)


def always(value: Any) -> Rule:
    return lambda config, layer: value


def separate(names: str) -> dict[str, str]:
    """The `projections` of four matrices, given in the order query, key, value, output."""
    return dict(zip(names.split(), "qkvo", strict=True))


def sizes(width: int, heads: int, layers: int) -> dict[str, int]:
    """Defaults for a family whose published configs leave out their sizes."""
    return {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers}
