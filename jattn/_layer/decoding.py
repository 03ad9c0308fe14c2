"""The layers' dealings with a cache. No other file of theirs knows its private parts."""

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
from jattn.cache._decode import advance
from jattn.cache._step import Step
from jattn.masks._kinds import Dense, intersect


def split_cache_as(kernel: Any, cache: KVCache) -> KVCache:
    """Split a new cache's heads over devices as a kernel's are."""
    contents = split_heads_as(kernel, cache._contents, cache._head_axis)
    calibration = split_heads_as(kernel, cache._statistics, cache.lengths.ndim)
    return cache.replace(**contents, **calibration)


def longest_sequence(cache: KVCache) -> int | None:
    """No position in the cache reaches this. None if it rolls, or has had `select`."""
    return cache.capacity if cache._slots_are_positions else None


def start_step(
    cache: KVCache, x: Array, lengths: Any, causal: bool, layer: Any, options: Options
) -> Step:
    """Check the arguments of a layer's `decode`."""
    *batch, seq, _ = x.shape
    return Step.of(cache, tuple(batch), seq, lengths, causal, layer, options.mask)


def raise_if_failed(
    step: Step, before: KVCache, after: KVCache, x: Array, options: Options
) -> None:
    step.raise_if_failed(before, after, x.shape[-2], options.mask)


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
    """`attend_heads` for the next tokens of a cache."""
    q, k, v = to_heads(tuple(each.replace(start=step.select_layer(cache.lengths)) for each in qkv))
    heads, cache, (q, keys, options) = advance(q, k, v, cache, step, options)
    sown = sown_weights(q, keys, options, sow)
    if sow.statistics:
        real = Dense(step.real(q.shape[-2])[..., None, :, None])  # padding adds to no key's mass
        options = options.replace(mask=intersect(options.mask, real))
        sown["attention_statistics"] = attend_with_statistics(q, keys, options, TOP, MAP_SIZE)[1]
    if cache._is_paged:
        sown = {name: _first_keys(each, cache.capacity) for name, each in sown.items()}
    return apply_gate(heads, gate), cache, sown


def _first_keys(sown: Any, count: int) -> Any:
    """Leave out the slots by which an example's last page reaches past the capacity."""
    if isinstance(sown, Statistics):
        return sown.replace(key_mass=sown.key_mass[..., :count])
    return sown[..., :count]


@compiled
def zero_padding(y: Array, step: Step, overflowed: Array) -> Array:
    """Zero the padded tokens, which got the output's bias. An overflowed example stays NaN."""
    real = step.real(y.shape[-2]) | step.select_layer(overflowed)[..., None]
    return jnp.where(real[..., None], y, 0)
