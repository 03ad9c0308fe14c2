"""The arrays of a caller's mask and bias, fitted to the call that a step makes of them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.grid import Grid
from jattn._dispatch.options import Options
from jattn.cache._rows import count_from, cut_or_pad, where_rows
from jattn.cache._tokens import Group
from jattn.masks._kinds import And, Dense, Mask, Not, Or, Padding, Segments
from jattn.masks._selected import Selected


def _map_parts(fn: Callable[[Any], Mask], mask: Mask | None) -> Mask | None:
    return jax.tree.map(
        fn, mask, is_leaf=lambda x: isinstance(x, Mask) and not isinstance(x, And | Or | Not)
    )


def with_more_slots(options: Options, capacity: int, slots: int) -> Options:
    """Pad the arrays that have an entry per slot, as an example's last page may be cut short."""

    def pad(x: Array) -> Array:
        if x.shape[-1:] in ((), (1,)) and capacity > 1:
            return x
        if x.shape[-1] != capacity:
            raise ValueError(
                f"A mask or bias needs one entry per slot on its last axis, {capacity}, "
                f"got shape {x.shape}."
            )
        return cut_or_pad(x, slots, 0)

    def pad_part(part: Any) -> Mask:
        if isinstance(part, Segments):
            return part.replace(k_ids=pad(part.k_ids))
        if isinstance(part, Selected):  # an index past the capacity stays out of range
            inside = part.indices < -(-capacity // part.k_block)
            return part.replace(indices=jnp.where(inside, part.indices, slots))
        return part.replace(array=pad(part.array)) if isinstance(part, Dense) else part

    if slots == capacity:
        return options
    return options.replace(
        mask=_map_parts(pad_part, options.mask), bias=jax.tree.map(pad, options.bias)
    )


def for_group(options: Options, group: Group, grid: Grid) -> Options:
    """In a packed step, whose `grid` has all the examples and all the tokens: one group's share."""
    if group.tokens is None:
        return options

    def by_score(name: str, x: Array) -> Array:
        x = x[None] if x.ndim == 3 else x  # as the scores, [heads, tokens, slots]
        grid.per_score(name, x)
        return group.of_tokens(_with_rank(x, 4), -2)

    def of_part(part: Any) -> Mask:
        if type(part) is Dense:
            return part.replace(array=by_score("mask", part.array))
        if isinstance(part, Selected):
            part = part.replace(indices=_with_rank(part.indices, 4))
        part.on_grid(grid)  # checks the shapes, in the caller's terms
        if isinstance(part, Selected):
            return _lists_of_group(part, group)
        if isinstance(part, Segments):
            q_ids, k_ids = _with_rank(part.q_ids, 2), _with_rank(part.k_ids, 2)
            return part.replace(q_ids=group.of_tokens(q_ids, -1), k_ids=group.of_examples(k_ids))
        shared_rank = 1 if isinstance(part, Padding) else 0
        return jax.tree.map(lambda x: group.of_examples(x) if x.ndim > shared_rank else x, part)

    bias = None if options.bias is None else by_score("bias", options.bias)
    return options.replace(mask=_map_parts(of_part, options.mask), bias=bias)


def _lists_of_group(mask: Selected, group: Group) -> Selected:
    assert group.tokens is not None
    count = group.tokens.shape[-1]
    lists = group._replace(tokens=group.tokens // mask.q_block).of_tokens(mask.indices, -2)
    real = (count_from(-group.counts, count) < 0)[:, None]
    return mask.replace(indices=where_rows(real, lists, -1), q_block=1)


def _with_rank(x: Array, rank: int) -> Array:
    return x[(None,) * (rank - x.ndim)]
