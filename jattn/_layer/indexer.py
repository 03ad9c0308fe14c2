"""The indexer of `LatentAttention`, which chooses the keys that each query reads."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jattn._core.additive import SUPPRESSING, highest_of_heads
from jattn._dispatch.options import Options
from jattn._dispatch.select_keys import select_keys
from jattn._layer.heads import Projected, compiled
from jattn.cache._rows import count_from
from jattn.masks import selected
from jattn.masks._kinds import Dense, FromFn, Mask, intersect
from jattn.masks._selected import Selected


class Indexer(NamedTuple):
    """Its projections of the new tokens."""

    q: Projected
    k: Projected
    weights: Array  # [..., seq, heads]


@compiled
def choose(indexer: Indexer, options: Options, *, top: int) -> Array:
    """In a plain call: [..., 1, seq, top]."""
    q, k, weights = indexer.q.heads(), indexer.k.heads(), indexer.weights.mT
    return among_candidates(
        lambda mask: select_keys(q, k, weights, top=top, mask=mask, q_offset=options.q_offset),
        options,
    )


def among_candidates(choose_by: Callable[[Mask | None], Array], options: Options) -> Array:
    """No choice is spent on a key that the mask hides, or a bias of -inf.

    A finite bias may or may not be meant as a mask, so the keys that it suppresses come last.
    """
    if options.mask is not None and any(map(_differs_by_head, options.mask.parts())):
        raise ValueError(
            "An indexer chooses the keys for all heads at once, so the mask must be the same for "
            "all: an array's head axis has size 1, and a function does not read the head. To hide "
            "keys from some heads, pass a bias of -inf."
        )
    if (bias := options.bias) is None or bias.ndim < 2:  # attention refuses that rank
        return choose_by(options.mask)
    bias = highest_of_heads(bias)
    suppressed = bias <= SUPPRESSING
    first, last = (
        choose_by(intersect(options.mask, Dense(flags)))
        for flags in (~suppressed, suppressed & (bias != -jnp.inf))
    )
    places = count_from(-(first != -1).sum(-1, dtype=jnp.int32), first.shape[-1])
    return jnp.where(places < 0, first, jnp.take_along_axis(last, places, -1, mode="clip"))


def _differs_by_head(part: Mask) -> bool:
    if isinstance(part, FromFn):
        return bool(part.fn.reads_head)
    if isinstance(part, Selected):
        return part.indices.shape[-3] > 1
    return type(part) is Dense and part.array.ndim > 2 and part.array.shape[-3] > 1


def reading_only(chosen: Array, k_len: int, options: Options) -> Options:
    if isinstance(k_len, int) and k_len <= chosen.shape[-1]:
        return options  # every key is chosen, and attention is quicker without a list
    return options.replace(mask=intersect(options.mask, selected(chosen)))
