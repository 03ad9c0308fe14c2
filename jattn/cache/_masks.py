"""A caller's mask in `decode`, which is causal unless the mask is a union with `causal()`."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.grid import Grid, Positions
from jattn._dispatch.options import Options
from jattn._engine.sharding.shards import on_shards
from jattn.cache._cache import KVCache
from jattn.cache._slots import count_from
from jattn.masks import _kinds as kinds
from jattn.masks import lengths, window
from jattn.masks._kinds import And, Mask, Or, intersect
from jattn.masks._normal_form import operands
from jattn.masks._selected import Selected

_FAR = 2**30  # a query's position that no window of a real model reaches back from


def openers(mask: Mask | None) -> Iterator[Mask]:
    """Each X of a `causal() | X` within the mask. All that X can add there is later keys."""
    for term in operands(mask, And):
        choices = list(operands(term, Or))
        if len(choices) == 1:
            continue
        if any(type(x) is kinds.Window and x.left == kinds.UNBOUNDED for x in choices):
            yield from (x for x in choices if type(x) is not kinds.Window)
        else:
            for each in choices:
                yield from openers(each)


def reach(cache: KVCache, causal: bool, mask: Mask | None) -> Mask | None:
    """The keys that a token may read, before the caller's mask takes any away."""
    later = list(openers(mask)) if causal else []
    right = 0 if causal and not later else None
    recent = window(cache.window, right)
    if cache.keep:
        recent = (recent | lengths(cache.keep)) & window(None, right)
    return intersect(recent, functools.reduce(operator.or_, later, window(None)) if later else None)


def needs_probing(mask: Mask | None, seq: int, causal: bool) -> tuple[list[Mask], list[Mask]]:
    """The openers that are no plain prefix, and the other terms that may hide one."""
    if not causal or jax.export.is_symbolic_dim(seq) or seq == 0:
        return [], []
    terms = (x for x in operands(mask, And) if seq > 1 and not any(True for _ in openers(x)))
    return (
        [x for x in openers(mask) if type(x) is not kinds.Lengths],
        [x for x in terms if any(map(_is_opaque, x.parts()))],
    )


def _is_opaque(part: Mask) -> bool:
    """Is it a function or an array of both the query and the key?"""
    if type(part) is kinds.Dense:
        return part.array.shape[-2:-1] not in ((), (1,))
    return isinstance(part, kinds.FromFn)


def is_refused(
    cache: KVCache, grid: Grid, mask: Mask | None, causal: bool, start: Array, counts: Array
) -> Array:
    """For each example: would the result differ from `attention`'s with no sign of it?

    Only a few of the mask's rows are evaluated, so this costs little beside attention.
    """
    opening, opaque = needs_probing(mask, grid.q_len, causal)
    refused = jnp.zeros_like(start, bool)
    if not opening and not opaque:
        return refused
    by_slot = cache._slots_are_positions
    grid = replace(grid, k_len=cache.capacity if by_slot else cache.capacity + grid.q_len)
    positions = grid.positions(start, count_from(start * int(not by_slot), grid.k_len))
    first, end = (grid.per_example("lengths", x) for x in (start, start + counts))
    for test, terms in (_opens_unseen_keys, opening), (_is_prefix_lm, opaque):
        for term in terms:
            arrays = term.on_grid(grid), positions, first, end
            refused |= _on_shards(test, *arrays).any((-4, -3, -2, -1))
    return refused & (counts > 0)


def _on_shards(fn: Callable[..., Array], mask: Mask, positions: Positions, *ends: Array) -> Array:
    return on_shards(lambda arrays: fn(*arrays), (mask, positions, *ends), positions.rank)


def _rows(
    mask: Mask, positions: Positions, start: Array, queries: list[Any]
) -> tuple[Array, Array]:
    """The queries' positions, and what the mask allows them. An array repeats its last row."""
    axis, query = positions.rank - 2, jnp.concatenate(jnp.broadcast_arrays(*queries), -2)

    def cut(x: Array) -> Array:
        return x if x.shape[axis] == 1 else jnp.take_along_axis(x, query - start, axis, mode="clip")

    allowed = jax.tree.map(cut, mask).allows(positions._replace(query=query))
    # Every head's row, as each device's share must have the shape of its heads.
    return query, allowed & (positions.head >= 0)


def _opens_unseen_keys(mask: Mask, positions: Positions, start: Array, end: Array) -> Array:
    if isinstance(mask, Selected):  # a list is short enough to check whole
        lists, slots = mask.indices[..., 0, 0, :, :], positions.key.shape[-1]
        first_query = jnp.arange(lists.shape[-2], dtype=jnp.int32)[:, None] * mask.q_block
        is_real = first_query[(None,) * (lists.ndim - 2)] < end - start
        unseen = is_real & (lists >= end // mask.k_block) & (end < slots) & (positions.head >= 0)
        return unseen.any((-2, -1), keepdims=True)
    _, allowed = _rows(mask, positions, start, [start, end - 1])
    return (allowed & (positions.key >= end)).any((-2, -1), keepdims=True)


def _is_prefix_lm(mask: Mask, positions: Positions, start: Array, end: Array) -> Array:
    """Does it allow what `prefix_lm(n)` does, for an n among the new tokens?"""
    key = positions.key
    _, first_row = _rows(mask, positions, start, [start])
    n = jnp.where(first_row, key + 1, 0).max(-1, keepdims=True)
    query, allowed = _rows(
        mask, positions, start, [start, n - 1, n, end - 1, jnp.maximum(end, _FAR)]
    )
    compared = (key >= start) & (key < jnp.maximum(end, n + 2))
    agrees = (allowed == ((key <= query) | (key < n))) | ~compared
    # An array has no row for the distant query, and repeats that of the call's last.
    agrees |= (query == jnp.maximum(end, _FAR)) & (key >= end)
    ends_in_sight = (n > start + 1) & (n <= end) & (n <= key.max(-1, keepdims=True))
    return ends_in_sight & agrees.all((-2, -1), keepdims=True)


def readable_slots(
    cache: KVCache, grid: Grid, options: Options, start: Array, counts: Array
) -> Array | None:
    """[*batch, kv_heads, capacity]: the slots that the arrays let the last new token read."""
    terms = [x for x in operands(options.mask, And) if _has_padding(x)]
    if options.bias is not None:
        terms.append(kinds.Dense(options.bias != -jnp.inf))
    if (mask := intersect(*terms)) is None or grid.q_len == 0:
        return None

    def last_row(mask: Mask, positions: Positions, start: Array, end: Array) -> Array:
        return _rows(mask, positions, start, [end - 1])[1]

    grid = replace(grid, k_len=cache.capacity)
    ends = (grid.per_example("lengths", x) for x in (start, start + counts))
    return _on_shards(last_row, mask.on_grid(grid), grid.positions(start), *ends).any((-3, -2))


def _has_padding(term: Mask) -> bool:
    return any(isinstance(part, kinds.Dense | kinds.Segments) for part in term.parts())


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
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, slots - capacity)])

    def pad_part(part: Any) -> Any:
        if isinstance(part, kinds.Segments):
            return part.replace(k_ids=pad(part.k_ids))
        if isinstance(part, Selected):  # an index past the capacity stays out of range
            inside = part.indices < -(-capacity // part.k_block)
            return part.replace(indices=jnp.where(inside, part.indices, slots))
        return part.replace(array=pad(part.array)) if isinstance(part, kinds.Dense) else part

    if slots == capacity:
        return options
    by_slot = kinds.Dense, kinds.Segments, Selected
    mask = jax.tree.map(pad_part, options.mask, is_leaf=lambda x: isinstance(x, by_slot))
    return options.replace(mask=mask, bias=jax.tree.map(pad, options.bias))
