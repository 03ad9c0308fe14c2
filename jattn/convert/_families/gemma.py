"""Gemma's language models."""

from typing import Any

from jattn.convert._config import Config
from jattn.convert._families.llama import ROTARY, windows
from jattn.convert._family import Family, all_but_last_of, always, is_sliding

DECODER: dict[str, Family] = {}


def _two_sided(config: Config) -> str | None:
    """Which tokens read later ones in Gemma 4."""
    which = config.get("use_bidirectional_attention", str, None)
    if which not in (None, "all", "vision"):
        raise config.refusal("use_bidirectional_attention", "'all', 'vision' or null")
    return which


def _has_one_projection(config: Config, layer: int) -> bool:
    return config.flag("attention_k_eq_v") and not is_sliding(config, layer)


def _gemma4_sizes(config: Config, layer: int) -> dict[str, Any]:
    """Layers without a window have heads of their own size. transformers lists them by layer."""
    if "per_layer_config" in config.values:
        by_layer = config.get("per_layer_config", dict, {})
        own: Any = next((v for k, v in by_layer.items() if k.lstrip("0") == str(layer or "")), {})
        if not isinstance(own, dict):
            raise config.refusal("per_layer_config", "a section for each layer")
        section = Config(own, f"{config.where}'s per_layer_config")
        sizes = {name: section.size(name, None) for name in ("head_dim", "num_key_value_heads")}
        section.refuse_unread(())
    else:
        sizes = {"head_dim": None if is_sliding(config, layer) else config.size("global_head_dim")}
        if _has_one_projection(config, layer):
            sizes["num_key_value_heads"] = config.size("num_global_key_value_heads", None)
    if _two_sided(config) == "all":  # transformers reads one key further each way than in Gemma 3
        sizes["sliding_window"] = config.size("sliding_window") + 2
    return {name: size for name, size in sizes.items() if size}


DECODER["gemma"] = ROTARY.replace(options={"head_dim": 256})
_SCALED = DECODER["gemma"].replace(
    options=windows(4096) | {"query_pre_attn_scalar": 256},
    scale=lambda config, layer: config.size("query_pre_attn_scalar", kind=float) ** -0.5,
)
DECODER["gemma2"] = DECODER["vaultgemma"] = _SCALED.replace(
    options={"attn_logit_softcapping": 50.0},
    unused_keys="sliding_window_size",
    has_window=all_but_last_of(2),
)
_TWO_ROPES = {"rope_theta": 1e6, "local_rope_theta": 1e4}
DECODER["gemma3_text"] = _SCALED.replace(
    options=_TWO_ROPES | {"sliding_window_pattern": 6},
    keys={"local_rope_theta": "rope_local_base_freq"},
    unused_keys="attn_logit_softcapping",
    causal=lambda config, layer: not config.flag("use_bidirectional_attention"),
    has_window=all_but_last_of("sliding_window_pattern"),
    two_sided_images=always(True),
    qk_norm=True,
    norm_offset=1.0,
)
DECODER["gemma3n_text"] = DECODER["gemma"].replace(
    qk_norm=True,
    options=windows(512) | _TWO_ROPES | {"num_kv_shared_layers": 15},
    keys={"local_rope_theta": "rope_local_base_freq"},
    unused_keys="query_pre_attn_scalar",
    has_window=all_but_last_of(5),
    scale=always(1.0),
    settings=always({"value_norm": "unscaled"}),
)
_PROPORTIONAL = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
DECODER["gemma4_text"] = DECODER["gemma3n_text"].replace(
    options={"rope_parameters": _PROPORTIONAL, "num_kv_shared_layers": 0}
    | {"attention_k_eq_v": False, "global_head_dim": 512, "num_global_key_value_heads": None},
    derived=_gemma4_sizes,
    has_window=all_but_last_of(6),
    ends_with_full=True,
    causal=lambda config, layer: _two_sided(config) != "all",
    two_sided_images=lambda config, layer: _two_sided(config) and is_sliding(config, layer),
    settings=lambda config, layer: (
        {"value_norm": "unscaled", "values_from_keys": _has_one_projection(config, layer)}
    ),
)
DECODER["gemma4_unified_text"] = DECODER["gemma4_text"].replace(
    options={"sliding_window": 1024, "use_bidirectional_attention": "vision"}
)
