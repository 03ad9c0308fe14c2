"""Check that a call gives the layer's RoPE all that it needs to place queries and keys."""

import dataclasses
from typing import Any

from jattn._layer.decoding import longest_sequence
from jattn._layer.inputs import Tokens
from jattn.rope import LongRopeScaling, Rope


def rope_for(rope: Rope | None, tokens: Tokens, q_offset: Any, cache: Any) -> Rope | None:
    """The RoPE to use for this call. Raises if it is unclear where the queries stand."""
    x, context, positions = tokens
    if rope is None:
        return None
    if cache is not None:
        return resolve_longrope(rope, longest_sequence(cache) if positions is None else None)
    if q_offset is not None or (context is not None and positions is not None):
        return resolve_longrope(rope)
    if tokens.k_len != x.shape[-2]:
        raise ValueError(
            f"There are {x.shape[-2]} queries and {tokens.k_len} keys, so RoPE needs to know "
            "where the queries stand. Pass positions, or q_offset (0 if both start together)."
        )
    return rope


def resolve_longrope(rope: Rope | None, longest: int | None = None) -> Rope | None:
    """Choose between LongRoPE's short and long factors, for keys that are rotated in advance.

    It normally chooses by the sequence's length, but a stored key cannot be rotated again when the
    sequence grows. The short factors are safe if no sequence exceeds `longest` tokens, and that is
    within the original length. Otherwise the user has to choose.
    """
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
