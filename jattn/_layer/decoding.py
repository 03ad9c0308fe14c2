"""The layers' dealings with a cache."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jattn._core.statistics import Statistics
from jattn._dispatch.options import Options
from jattn._dispatch.statistics import attend_with_statistics
from jattn._layer.heads import (
    MAP_SIZE,
    TOP,
    Intermediates,
    Projected,
    Sow,
    apply_gate,
    compiled,
    sown_weights,
    to_heads,
)
from jattn._layer.projection import split_heads_as
from jattn.cache import KVCache
from jattn.cache._attend import Queries
from jattn.cache._decode import advance
from jattn.cache._slots import slots_of
from jattn.cache._state import calibration, head_axis, sizes, stored
from jattn.cache._step import Step


def split_cache_as(kernel: Any, cache: KVCache) -> KVCache:
    """Split a new cache's heads over devices as a kernel's are."""
    large = split_heads_as(kernel, stored(cache), head_axis(cache))
    return cache.replace(**large, **split_heads_as(kernel, calibration(cache), cache.lengths.ndim))


def head_sizes(cache: KVCache) -> tuple[int, int, int]:
    """(num_kv_heads, d_k, d_v)"""
    return sizes(cache)


def longest_sequence(cache: KVCache) -> int | None:
    """No position in the cache reaches this. None if it rolls, or has had `select`."""
    return cache.capacity if slots_of(cache).are_positions else None


def placed(projected: Projected, positions: Array) -> Projected:
    """At the step's positions, unless the caller gave others."""
    if projected.positions is not None:
        return projected
    has_axes = projected.rope is not None and projected.rope.sections is not None
    return projected.replace(positions=positions[..., None] if has_axes else positions)


@compiled
def decode_heads(
    qkv: tuple[Projected, ...],
    gate: Projected | None,
    options: Options,
    cache: KVCache,
    step: Step,
    *,
    sow: Sow,
) -> tuple[Array, KVCache, Intermediates]:
    """`attend_heads` for the next tokens of a cache. A step that only reads has q alone."""
    positions = step.positions(cache)
    q, *new = to_heads(tuple(placed(each, positions) for each in qkv))
    k, v = new or (None, None)
    heads, cache, queries = advance(q, k, v, cache, step, options)
    return apply_gate(heads, gate), cache, sown_by_slot(queries, sow)


def sown_by_slot(queries: Queries | None, sow: Sow) -> Intermediates:
    """What a step sows, with one entry for each slot of the cache that it returns."""
    if sow.weight_bytes is None and not sow.statistics:
        return {}
    if queries is None:
        raise ValueError(
            "A packed step sows no weights or statistics. Pass sow_weights=False and "
            "sow_statistics=False, or pad the tokens and pass lengths."
        )
    call, slots = queries.as_one_call(), queries.cache.capacity
    sown: Intermediates = {name: x[..., :slots] for name, x in sown_weights(*call, sow).items()}
    if sow.statistics:
        found: Statistics = attend_with_statistics(*call, TOP, MAP_SIZE)[1]
        sown["attention_statistics"] = found.replace(
            key_mass=found.key_mass[..., :slots],
            top_keys=jnp.where(found.top_keys < slots, found.top_keys, -1),
        )
    return sown


@compiled
def zero_padding(y: Array, step: Step, after: KVCache) -> Array:
    """Zero the padded tokens, which got the output's bias. An overflowed example stays NaN."""
    return step.padded_with(y, 0, after, y.ndim - 2)
