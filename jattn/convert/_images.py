"""The mask of models such as Gemma 3, in which the tokens of one image read each other."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jattn import masks
from jattn._core.checks import as_flags, concrete
from jattn.masks._kinds import UNBOUNDED, Mask, Window


def open_images(own: Mask | None, call: Mapping[str, Any], is_stored: bool) -> Mask | None:
    """The model's causal mask, with each run of the call's `image_tokens` opened to its end.

    `is_stored` says that a cache in the call already holds the call's tokens.
    """
    flags, shape = as_flags("image_tokens", call["image_tokens"]), jnp.shape(call["x"])[:-1]
    if flags.shape != shape:
        raise ValueError(f"image_tokens needs one flag a token, {shape}, got {flags.shape}.")
    if call.get("example_ids") is not None:
        raise ValueError("A packed step takes no image_tokens. Decode such a prompt unpacked.")
    if not isinstance(own, Window):
        raise ValueError("image_tokens needs the model's own mask. Put the images into yours.")
    if not shape[-1]:
        return own
    index = lax.broadcasted_iota(jnp.int32, shape, flags.ndim - 1)
    start, count = call.get("q_offset"), call.get("lengths")
    start, count = 0 if start is None else start, shape[-1] if count is None else count
    if (cache := call.get("cache")) is not None:
        start = cache.lengths if call.get("layer") is None else cache.lengths[call["layer"]]
    start, count = (jnp.broadcast_to(jnp.int32(n), shape[:-1]) for n in (start, count))
    start = start - count if is_stored and cache is not None else start
    flags &= index < count[..., None]
    # For each token, where the next text stands: a text token's own place opens nothing.
    end = lax.cummin(jnp.where(flags, shape[-1], index), flags.ndim - 1, reverse=True)
    mask = masks.causal() | masks.from_fn(_is_before_end, end, start)
    mask = mask if own.left == UNBOUNDED else mask & masks.window(own.left, None)
    if cache is None:
        return mask
    is_cut = (flags & (index == count[..., None] - 1)).any(-1)
    if (known := concrete(is_cut)) is None:  # under jit, a negative window makes the example NaN
        return mask & masks.window(jnp.where(is_cut, -1, UNBOUNDED), None)
    if known.any():
        raise ValueError(
            "The step ends on a token of an image, which may go on. Decode each image in one "
            "step, with the token that follows it."
        )
    return mask


def _is_before_end(head: Array, query: Array, key: Array, end: Array, start: Array) -> Array:
    return key - start < end[query - start]
