"""Reads a `Rope` from a config, as transformers 4 or 5 writes it."""

import math
from collections.abc import Collection

from jattn.convert._config import Config
from jattn.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling


def read_rope(config: Config, ignore: Collection[str]) -> Rope:
    old, new = config.get("rope_scaling", dict, {}), config.get("rope_parameters", dict, {})
    rope = Config(old or new, f"config.json's {'rope_scaling' if old else 'rope_parameters'}")
    config.require("rope_interleaved", False)
    config.require("use_mrope", False)
    config.require("partial_rotary_factor", 1.0)
    rope.require("partial_rotary_factor", 1.0)
    base = rope.get("rope_theta", float, config.get("rope_theta", float, 10_000))
    if old and new.get("rope_theta", base) != base:
        raise config.refusal("rope_parameters", "a rope_theta that agrees with rope_scaling's")

    scaling: LinearScaling | Llama3Scaling | YarnScaling | None
    match rope.get("rope_type", str, rope.get("type", str, "default")):
        case "default":
            scaling = None
        case "linear":
            scaling = LinearScaling(rope.get("factor", float))
        case "llama3":
            scaling = Llama3Scaling(
                rope.get("factor", float),
                _original_length(config, rope),
                rope.get("low_freq_factor", float),
                rope.get("high_freq_factor", float),
            )
        case "yarn":
            scaling = _yarn(config, rope)
        case _:
            name = "rope_type" if "rope_type" in (old or new) else "type"
            raise rope.refusal(name, "'default', 'linear', 'llama3' and 'yarn'")
    rope.refuse_unread(ignore)
    return Rope("half", base, scaling=scaling)


def _original_length(config: Config, rope: Config) -> int:
    name = "original_max_position_embeddings"
    inner = rope.size(name, None)
    return config.size(name, inner) or config.size("max_position_embeddings")


def _yarn(config: Config, rope: Config) -> YarnScaling:
    length = _original_length(config, rope)
    factor = rope.get("factor", float, None)
    if factor is None:
        factor = config.size("max_position_embeddings") / length
    gain = rope.get("attention_factor", float, None)
    above, below = rope.get("mscale", float, 0), rope.get("mscale_all_dim", float, 0)
    if gain is None and above and below:
        growth = 0.1 * math.log(max(factor, 1))
        gain = (1 + above * growth) / (1 + below * growth)
    return YarnScaling(
        factor,
        length,
        beta_fast=rope.get("beta_fast", float, 32.0),
        beta_slow=rope.get("beta_slow", float, 1.0),
        attention_factor=gain,
        truncate=rope.get("truncate", bool, False, absent=True),
    )
