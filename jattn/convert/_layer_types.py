"""Which type each layer of a model is, and which layer it takes its keys from."""

from jattn import masks
from jattn.convert._config import Config
from jattn.convert._family import CHUNKED, FULL, SLIDING, Family


def layer_type(family: Family, config: Config, layer: int) -> str:
    names = {FULL: FULL} | ({SLIDING: SLIDING} if _window(family, config) else {})
    names |= family.type_names
    if family.ends_with_full and layer == config.size("num_hidden_layers") - 1:
        return FULL
    if "layer_types" in family.options and (name := config.entry("layer_types", layer, (*names,))):
        return names[name]
    kind = family.layer_type(config, layer)
    kind = kind or (SLIDING if SLIDING in names and family.has_window(config, layer) else FULL)
    config.entry("layer_types", layer, (kind,))
    return kind


def read_mask(family: Family, config: Config, kind: str, causal: bool) -> masks.Mask | None:
    if kind == CHUNKED:
        return masks.chunked(config.size("attention_chunk_size"))
    if kind != SLIDING or (window := _window(family, config)) is None:
        return masks.causal() if causal else None
    # In transformers, a causal window includes the query, and a two-sided one spans both sides.
    return masks.window(window - 1) if causal else masks.window(window // 2, window // 2)


def key_owner(family: Family, config: Config, layer: int) -> int | None:
    """The layer whose keys the last layers of this one's type share, if they share any.

    It is the last layer of that type before them, so it may be this one.
    """
    if "num_kv_shared_layers" not in family.options:
        return None
    depth, shared = config.size("num_hidden_layers"), config.get("num_kv_shared_layers", int, 0)
    if not shared:
        return None
    kind = layer_type(family, config, layer)
    for earlier in reversed(range(depth - shared if shared > 0 else 0)):
        if layer_type(family, config, earlier) == kind:
            return earlier
    raise config.refusal("num_kv_shared_layers", f"a number that leaves keys to a {kind} layer")


def _window(family: Family, config: Config) -> int | None:
    switched_off = "use_sliding_window" in family.options and not config.flag("use_sliding_window")
    if "sliding_window" not in family.options or switched_off:
        return None
    return config.size("sliding_window", None)
