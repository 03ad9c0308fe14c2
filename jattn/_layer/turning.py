"""Whether a layer's RoPE can serve a call."""

import dataclasses
from typing import Any

from jattn._layer.inputs import ProjectedContext, Tokens
from jattn.rope import LongRopeScaling, Rope


def rope_for(rope: Rope | None, tokens: Tokens, q_offset: Any, cache: Any) -> Rope | None:
    """The layer's RoPE, once it is clear where this call's queries and keys stand."""
    x, context, positions = tokens
    if rope is None:
        return None
    if cache is not None:
        return fixed(rope, cache.capacity if cache.window is None and positions is None else None)
    if q_offset is not None or (context is not None and positions is not None):
        return fixed(rope)
    keys = context.k if isinstance(context, ProjectedContext) else context
    if keys is not None and keys.shape[-2] != x.shape[-2]:
        raise ValueError(
            f"There are {x.shape[-2]} queries and {keys.shape[-2]} keys, so RoPE needs to know "
            "where the queries stand. Pass positions, or q_offset (0 if both start together)."
        )
    return rope


def fixed(rope: Rope | None, longest: int | None = None) -> Rope | None:
    """Keys that are turned apart from their queries need LongRoPE's choice made beforehand."""
    if rope is None or not isinstance(rope.scaling, LongRopeScaling):
        return rope
    if rope.scaling.long is not None:
        return rope
    if longest is None or longest > rope.scaling.original_length:
        raise ValueError(
            "LongRopeScaling picks its factors by a sequence's length, so keys that are stored or "
            "placed apart from their queries could get the wrong ones. Give it long=True for texts "
            f"beyond original_length={rope.scaling.original_length}, or else long=False."
        )
    return dataclasses.replace(rope, scaling=dataclasses.replace(rope.scaling, long=False))
