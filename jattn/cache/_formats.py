"""Saving a cache, and opening those that any release saved."""

from typing import Any

from flax import serialization

from jattn._core.export import register_for_export
from jattn.cache._codecs import codec_for
from jattn.cache._state import State, arrays
from jattn.cache._storage import with_pool_guard


def upgraded(cache: State) -> State:
    """With today's leaves, whichever release made it."""
    fields, heads = dict(vars(cache)), cache.k.shape[:-2]
    if cache.v.shape[-1] == 0:
        fields |= {"v": None, "v_scale": None}
    if "k_scale" in fields and "k_mean" not in fields:  # e0e68d9's int8, which had no pages
        fields |= codec_for(cache.k.dtype).empty_calibration(heads, cache.k.shape[-1])
    return with_pool_guard(cache._of(fields))


def register(cls: type[State]) -> None:
    serialization.register_serialization_state(cls, _to_state_dict, _from_state_dict)
    register_for_export(cls)


def _settings(cache: State) -> dict[str, int]:
    """They say what the slots mean, so they are saved too. -1 stands for None."""
    values = {"window": cache.window, "keep": cache.keep, "max_tokens": cache.max_tokens}
    return {name: -1 if x is None else int(x) for name, x in values.items()}


def _to_state_dict(cache: State) -> dict[str, Any]:
    return serialization.to_state_dict(arrays(cache)) | _settings(cache)


def _from_state_dict(target: State, saved: dict[str, Any]) -> Any:
    wanted, saved = _settings(target), dict(saved)
    found = {name: int(saved.pop(name, x)) for name, x in wanted.items()}
    if found != wanted:
        raise ValueError(
            f"The saved cache has {found}, but this one has {wanted}, where -1 is None and "
            "max_tokens a paged cache's capacity. Create it as the saved one was."
        )
    if arrays(target).keys() != saved.keys() >= {"k", "lengths"}:
        saved = arrays(upgraded(target._of(saved)))
    if saved.keys() != arrays(target).keys():
        raise ValueError(
            f"The saved cache has {sorted(saved)}, but this one has {sorted(arrays(target))}. "
            "Create it as the saved one was. For positions, call select([[[-1]]]) on it."
        )
    return with_pool_guard(target.replace(**serialization.from_state_dict(arrays(target), saved)))
