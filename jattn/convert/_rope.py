"""Reads a `Rope` from a config, as transformers 4 or 5 writes it."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from jattn.convert._config import Config
from jattn.convert._converted import Converted
from jattn.convert._family import Family
from jattn.rope import LinearScaling, Llama3Scaling, LongRopeScaling, Rope, YarnScaling


def read_rope(family: Family, config: Config, kind: str, d_k: int, ignore: Collection[str]) -> Rope:
    """`kind` is the layer's entry in "layer_types"."""
    rope, base = _parameters(config, kind)
    share = rope.size("partial_rotary_factor", None, float)
    if "partial_rotary_factor" in family.options:
        share = share or config.size("partial_rotary_factor", kind=float)
    else:
        rope.require("partial_rotary_factor", 1.0)
    dims = int(d_k * (share or 1))
    if dims % 2 or not 0 < dims <= d_k:
        raise ValueError(f"head_dim={d_k} with partial_rotary_factor={share} makes no RoPE pairs.")
    sections = None
    if "mrope_section" in family.options:
        sections = tuple(rope.get("mrope_section", list, family.options["mrope_section"]))
        if [type(each) for each in sections] != [int] * 3 or sum(sections) != dims // 2:
            raise rope.refusal("mrope_section", f"three integers that add up to {dims // 2}")
    scaling = _scaling(family, config, rope, dims // 2)
    rope.refuse_unread(ignore, strict=True)
    return Rope("half", base, None if dims == d_k else dims, scaling, sections=sections)


def with_long_rope(layer: Converted, long: bool) -> Converted:
    """The layer with one of LongRoPE's two sets of frequencies. Any other RoPE has only one."""
    rope = getattr(layer.module, "rope", None)
    if rope is None or not isinstance(rope.scaling, LongRopeScaling):
        return layer
    rope = dataclasses.replace(rope, scaling=dataclasses.replace(rope.scaling, long=long))
    return layer.replace(module=layer.module.clone(rope=rope))


def _parameters(config: Config, kind: str) -> tuple[Config, float]:
    """This layer's RoPE options and base, from the old keys or the new."""
    base = config.get("rope_theta", float, config.defaults["rope_theta"])
    old = config.get("rope_scaling", dict, {})
    new = config.get("rope_parameters", dict, config.defaults.get("rope_parameters", {}))
    if "local_rope_theta" in config.defaults:  # each kind of layer has a RoPE of its own
        if not new.keys() <= {"full_attention", "sliding_attention"}:
            raise config.refusal("rope_parameters", "a section for each kind of layer")
        if kind == "sliding_attention":
            if config.values.get("local_rope_theta", 0) is not None:  # ModernBERT: null keeps base
                base = config.get("local_rope_theta", float)
            old = config.get("local_rope_scaling", dict, {})
        new = Config(new, f"{config.where}'s rope_parameters").get(kind, dict, {})
        old = old and new | old
    rope = Config(old or new, f"{config.where}'s {'rope_scaling' if old else 'rope_parameters'}")
    base = rope.get("rope_theta", float, base)
    if old and new.get("rope_theta", base) != base:
        raise config.refusal("rope_parameters", "a rope_theta that agrees with rope_scaling's")
    return rope, base


def _scaling(family: Family, config: Config, rope: Config, pairs: int) -> Any:
    name = rope.get("rope_type", str, rope.get("type", str, "default"))
    match family.rope_types.get(name, name):
        case "default":
            return None
        case "linear":
            return LinearScaling(rope.get("factor", float))
        case "llama3":
            low, high = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
            return Llama3Scaling(*_factor_and_original_length(config, rope), low, high)
        case "yarn":
            return _yarn(config, rope)
        case "longrope":
            return _longrope(config, rope, pairs)
    key = "rope_type" if "rope_type" in rope.values else "type"
    raise rope.refusal(key, "'default', 'linear', 'llama3', 'yarn' and 'longrope'")


def _factor_and_original_length(config: Config, rope: Config) -> tuple[float, int]:
    name = "original_max_position_embeddings"
    length = config.size(name, rope.size(name, None)) or config.size("max_position_embeddings")
    factor = rope.size("factor", None, float)
    return factor or config.size("max_position_embeddings") / length, length


def _longrope(config: Config, rope: Config, pairs: int) -> LongRopeScaling:
    lists = {name: rope.get(name, list) for name in ("short_factor", "long_factor")}
    for name, factors in lists.items():
        if len(factors) != pairs or not all(type(x) in (int, float) for x in factors):
            raise rope.refusal(name, f"a list of {pairs} numbers")
    short, long = map(tuple, lists.values())
    factor, length = _factor_and_original_length(config, rope)
    return LongRopeScaling(short, long, length, factor, rope.get("attention_factor", float, None))


def _yarn(config: Config, rope: Config) -> YarnScaling:
    factor, length = _factor_and_original_length(config, rope)
    gain = rope.get("attention_factor", float, None)
    above, below = rope.get("mscale", float, 0), rope.get("mscale_all_dim", float, 0)
    if gain is None and above and below:
        growth = 0.1 * math.log(max(factor, 1))
        gain = (1 + above * growth) / (1 + below * growth)
    fast, slow = rope.get("beta_fast", float, 32.0), rope.get("beta_slow", float, 1.0)
    truncate = rope.flag("truncate") or "truncate" not in rope.values
    return YarnScaling(factor, length, fast, slow, gain, truncate)
