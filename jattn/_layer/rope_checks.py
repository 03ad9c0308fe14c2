"""Check that a call gives the layer's RoPE all that it needs to place queries and keys."""

import dataclasses
from typing import Any

from jattn._layer.decoding import longest_sequence
from jattn._layer.inputs import ProjectedContext, Tokens
from jattn.rope import LongRopeScaling, Rope


def check_placed(settings: Any, tokens: Tokens, q_offset: Any) -> None:
    """Raise if the layer reads the queries' positions, and it is unclear where they stand."""
    q_len, is_given = tokens.x.shape[-2], q_offset is not None or tokens.positions is not None
    if (settings.rope or settings.query_scale) and tokens.k_len != q_len and not is_given:
        raise ValueError(
            f"There are {q_len} queries and {tokens.k_len} keys, so "
            f"{'RoPE' if settings.rope else 'query_scale'} needs to know where the queries stand. "
            "Pass positions, or q_offset (0 if both start together)."
        )
    is_same_text = settings.shared_kv and tokens.k_len == q_len and q_offset is None
    shared = tokens.context if isinstance(tokens.context, ProjectedContext) else None
    if is_same_text and settings.rope and shared and shared.had_positions != is_given:
        raise ValueError(
            "Shared keys are those of the queries' own tokens, so both need the same positions. "
            "Pass them to the owner's project_context and to this layer, or to neither."
        )


def rope_for(rope: Rope | None, tokens: Tokens, q_offset: Any, cache: Any) -> Rope | None:
    """The RoPE to use for this call."""
    _, context, positions = tokens
    if cache is not None:
        return resolve_longrope(rope, longest_sequence(cache) if positions is None else None)
    if q_offset is not None or (context is not None and positions is not None):
        return resolve_longrope(rope)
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
