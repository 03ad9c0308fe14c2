"""The indexer of `LatentAttention`, which chooses the keys that each query reads."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jattn._dispatch.options import Options
from jattn._dispatch.select_keys import select_keys
from jattn._layer.heads import Projected, compiled
from jattn.masks import selected
from jattn.masks._kinds import Dense, Mask, intersect


class Indexer(NamedTuple):
    """Its projections of the new tokens."""

    q: Projected
    k: Projected
    weights: Array  # [..., seq, heads]


@compiled
def choose(indexer: Indexer, options: Options, *, top: int) -> Array:
    """In a plain call: [..., 1, seq, top]."""
    q, k, mask = indexer.q.heads(), indexer.k.heads(), candidates(options)
    return select_keys(q, k, indexer.weights.mT, top=top, mask=mask, q_offset=options.q_offset)


def candidates(options: Options) -> Mask | None:
    """No choice is to be spent on a key that the mask hides, or a bias of -inf."""
    for part in () if options.mask is None else options.mask.parts():
        if type(part) is Dense and part.array.ndim > 2 and part.array.shape[-3] > 1:
            raise ValueError(
                "An indexer chooses the keys for all heads at once, so a mask array's head axis "
                f"must have size 1, got shape {part.array.shape}. To hide keys from some heads, "
                "pass a bias of -inf."
            )
    if (bias := options.bias) is None or bias.ndim < 2:  # attention refuses that rank
        return options.mask
    readable = bias != -jnp.inf
    readable = readable.any(-3, keepdims=True) if bias.ndim > 2 else readable
    return intersect(options.mask, Dense(readable))


def reading_only(chosen: Array, k_len: int, options: Options) -> Options:
    if isinstance(k_len, int) and k_len <= chosen.shape[-1]:
        return options  # every key is chosen, and attention is quicker without a list
    return options.replace(mask=intersect(options.mask, selected(chosen)))
