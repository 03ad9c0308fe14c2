"""Tokens as `LatentAttention` holds them: a latent each, and a rotary key that all heads share."""

from typing import NamedTuple

import jax.numpy as jnp

from jattn._layer.common_steps import Source
from jattn._layer.heads import Projected, compiled
from jattn._layer.indexer import Indexer


class Compressed(NamedTuple):
    """The new tokens, before any keys and values are made from their latents."""

    q: Projected
    latent: Source  # normalized
    rotary_key: Projected  # with one head
    indexer: Indexer | None


@compiled
def split_normalized(raw: Projected, *, width: int) -> tuple[Source, Projected]:
    """From [..., seq, features]: the norm of the first `width`, and the rest as one head."""
    first, rest = jnp.split(raw.values[..., None, :], [width], -1)
    normalized, finite = raw.replace(values=first).normalized()
    finite = None if finite is None else finite[..., 0]
    return (normalized[..., 0, :], finite), Projected(rest, finite)


@compiled
def join_rotary_key(k: Projected, rotary_key: Projected) -> Projected:
    """Give each head's keys the features that all heads share."""
    shared = rotary_key.values + jnp.zeros_like(k.values[..., :1])
    joined = jnp.concatenate([k.values, shared], -1)
    return rotary_key.replace(values=joined, unrotated=k.values.shape[-1])
