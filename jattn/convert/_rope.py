"""Reads a `Rope` from a config, as transformers 4 or 5 writes it."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from jattn.convert._config import Config
from jattn.convert._converted import Converted
from jattn.convert._family import FULL, SLIDING, Family
from jattn.positions import LogScale
from jattn.rope import LinearScaling, Llama3Scaling, LongRopeScaling, Rope, YarnScaling


def read_rope(
    family: Family, config: Config, layer: int, d_k: int, ignore: Collection[str]
) -> Rope | None:
    """The layer's RoPE, if it has one."""
    rope, base = _parameters(config)
    if "layer_rope_theta" in family.options and (bases := config.get("layer_rope_theta", list, [])):
        if layer >= len(bases) or type(base := bases[layer] or 0) not in (int, float):
            raise config.refusal("layer_rope_theta", "a number for each layer")
        if not base:
            return None
    name = rope.get("rope_type", str, rope.get("type", str, "default"))
    name, settings = family.rope_types.get(name, name), {}
    if name == "proportional":  # it spreads the frequencies over the whole head, and stops some
        dims, settings["share"] = d_k, rope.size("partial_rotary_factor", 1.0, float)
    else:
        dims = _rotated_features(family, config, rope, d_k)
    if "mrope_section" in family.options:
        settings |= _sections(family, rope, dims // 2)
    scaling = _scaling(name, config, rope, dims // 2)
    if "llama_4_scaling_beta" in family.options:
        rope.understood |= {"llama_4_scaling_beta", "original_max_position_embeddings"}
    rope.understood.add("max_position_embeddings")
    rope.refuse_unread(ignore, strict=True)
    pairing = family.pairing
    if "rope_interleave" in family.options and not config.flag("rope_interleave"):
        pairing = "half"
    if not family.has_rope(config, layer):
        return None
    return Rope(pairing, base, None if dims == d_k else dims, scaling, **settings)


def read_query_scale(config: Config) -> LogScale | None:
    """Ministral 3 keeps the growth of its queries among RoPE's options."""
    rope, _ = _parameters(config)
    strength = rope.get("llama_4_scaling_beta", float, None)
    return LogScale(strength, _factor_and_original_length(config, rope)[1]) if strength else None


def read_score_gain(config: Config) -> float:
    """In latent attention, YaRN also scales the scores, their part without RoPE included."""
    rope, _ = _parameters(config)
    if not (strength := rope.get("mscale_all_dim", float, 0)):
        return 1.0
    return _yarn_gain(_factor_and_original_length(config, rope)[0], strength) ** 2


def with_long_rope(layer: Converted, long: bool) -> Converted:
    """The layer with one of LongRoPE's two sets of frequencies. Any other RoPE has only one."""
    rope = getattr(layer.module, "rope", None)
    if rope is None or not isinstance(rope.scaling, LongRopeScaling):
        return layer
    rope = dataclasses.replace(rope, scaling=dataclasses.replace(rope.scaling, long=long))
    return layer.replace(module=layer.module.clone(rope=rope))


def _parameters(config: Config) -> tuple[Config, float]:
    """This layer's RoPE options and base, from the old keys or the new."""
    base = config.get("rope_theta", float, config.defaults["rope_theta"])
    old = config.get("rope_scaling", dict, {})
    new = config.get("rope_parameters", dict, config.defaults.get("rope_parameters", {}))
    if "local_rope_theta" in config.defaults:  # each type of layer has a RoPE of its own
        if not new.keys() <= {FULL, SLIDING}:
            raise config.refusal("rope_parameters", "a section for each kind of layer")
        if (kind := config.derived["layer_type"]) == SLIDING:
            if config.values.get("local_rope_theta", 0) is not None:  # ModernBERT: null keeps base
                base = config.get("local_rope_theta", float)
            old = config.get("local_rope_scaling", dict, {})
        new = Config(new, f"{config.where}'s rope_parameters").get(kind, dict, {})
        old = old and new | old
    rope = Config(old or new, f"{config.where}'s {'rope_scaling' if old else 'rope_parameters'}")
    base = rope.get("rope_theta", float, base)
    if old and config.values.get("rope_parameters") and new.get("rope_theta", base) != base:
        raise config.refusal("rope_parameters", "a rope_theta that agrees with rope_scaling's")
    return rope, base


def _rotated_features(family: Family, config: Config, rope: Config, d_k: int) -> int:
    share = rope.size("partial_rotary_factor", None, float)
    if "partial_rotary_factor" in family.options:
        share = share or config.size("partial_rotary_factor", None, float)
    else:
        rope.require("partial_rotary_factor", 1.0)
    dims = int(d_k * (share or 1))
    if "rotary_dim" in family.options and not share:
        dims = config.size("rotary_dim", d_k)
    if dims % 2 or not 0 < dims <= d_k:
        raise ValueError(
            f"RoPE cannot turn {dims} of head_dim={d_k} features in pairs. Check "
            f"partial_rotary_factor={share}, or rotary_dim."
        )
    return dims


def _sections(family: Family, rope: Config, pairs: int) -> dict[str, Any]:
    """How many pairs turn with time, row and column."""
    sections = rope.get("mrope_section", list, family.options["mrope_section"])
    is_interleaved = "mrope_interleaved" in family.options
    rope.require("mrope_interleaved", is_interleaved)
    if [type(each) for each in sections] != [int] * 3:
        raise rope.refusal("mrope_section", "three integers")
    if is_interleaved:  # The axes take turns while their sections last. Time gets all the rest.
        rows, columns = min(sections[1], (pairs + 1) // 3), min(sections[2], pairs // 3)
        return {"sections": (pairs - rows - columns, rows, columns), "interleave_sections": True}
    if sum(sections) != pairs:
        raise rope.refusal("mrope_section", f"three integers that add up to {pairs}")
    return {"sections": tuple(sections)}


def _scaling(name: str, config: Config, rope: Config, pairs: int) -> Any:
    match name:
        case "default":
            return None
        case "proportional":
            return (factor := rope.get("factor", float, None)) and LinearScaling(factor)
        case "linear":
            return LinearScaling(rope.get("factor", float))
        case "llama3":
            low, high = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
            return Llama3Scaling(*_factor_and_original_length(config, rope), low, _above(low, high))
        case "yarn":
            return _yarn(config, rope)
        case "longrope":
            return _longrope(config, rope, pairs)
    key = "rope_type" if "rope_type" in rope.values else "type"
    raise rope.refusal(key, "'default', 'linear', 'llama3', 'yarn', 'longrope' and 'proportional'")


def _above(low: float, high: float) -> float:
    """Llama 4 Scout and Kimi K2 give both ends of a ramp the same value, which makes it a step."""
    return math.nextafter(low, math.inf) if high == low else high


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
        gain = _yarn_gain(factor, above) / _yarn_gain(factor, below)
    fast, slow = rope.get("beta_fast", float, 32.0), rope.get("beta_slow", float, 1.0)
    truncate = rope.flag("truncate") or "truncate" not in rope.values
    return YarnScaling(factor, length, _above(slow, fast), slow, gain, truncate)


def _yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
