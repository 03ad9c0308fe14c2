"""Padding in models that count only real tokens: BLOOM for ALiBi, and Llama 4 for its chunks."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jattn import masks, positions, statistics
from jattn._core.checks import as_array
from jattn.masks import _kinds as kinds
from jattn.masks._kinds import Mask
from jattn.masks._normal_form import normalize, operands
from jattn.scores import ScoreMod
from jattn.scores._kinds import Alibi

# Masks of these kinds let each real token read itself, so they mark no token as padding.
_WITHOUT_PADDING = kinds.Interval, kinds.Segments


def count_real_tokens(
    own: Mask | None, score_mod: ScoreMod | None, call: Mapping[str, Any]
) -> tuple[Mask | None, Array | None]:
    """The model's mask and a bias, for a call whose mask may hide padding."""
    is_chunked = isinstance(own, kinds.Chunked)
    if call.get("mask") is None or not (is_chunked or isinstance(score_mod, Alibi)):
        return own, None
    mask = normalize(kinds.as_mask(call["mask"]))
    real = _real_keys(mask, call)
    if isinstance(own, kinds.Chunked):
        return _chunks(own, mask, real, call), None
    if real is None:
        return own, None
    assert isinstance(score_mod, Alibi)
    # Each gap brings the keys before it one step nearer. Only differences within a row count.
    gaps = jnp.cumsum(_has_started(real) & ~real, -1, dtype=score_mod.slopes.dtype)
    bias = -jnp.einsum("h,...k->...hk", score_mod.slopes, gaps)[..., None, :]
    if call.get("bias") is not None:
        given = as_array("bias", call["bias"]).astype(bias.dtype)
        bias += given[(None,) * (bias.ndim - 2)] if given.ndim == 2 else given
    return own, bias


def _has_started(real: Array) -> Array:
    return jnp.cumsum(real, -1, dtype=jnp.int32) > 0


def _chunks(own: kinds.Chunked, mask: Mask, real: Array | None, call: Mapping[str, Any]) -> Mask:
    """Chunks count from the first real token, and in packed documents from each one's first."""
    size, recent = own.size, masks.window(own.size - 1)
    if documents := [each for each in operands(mask, kinds.And) if type(each) is kinds.Segments]:
        if call.get("cache") is not None or documents[0].q_ids.shape != documents[0].k_ids.shape:
            raise ValueError(
                "This model's chunks count from each document's start, which earlier keys do not "
                "show. Decode each document as an example of its own, with example_ids= if packed."
            )
        ids = documents[0].k_ids
        if real is not None:  # padding at the start gets an id of its own
            ids = ids[(None,) * (real.ndim - ids.ndim)]
            ids = jnp.where(_has_started(real), ids, ids.max() + 1)
        return recent & masks.segments(positions.from_segments(ids) // size)
    if real is None:
        return own

    def in_same_chunk(head: Array, query: Array, key: Array, first: Array) -> Array:
        return (query - first) // size == (key - first) // size

    return recent & masks.from_fn(in_same_chunk, (~_has_started(real)).sum(-1, dtype=jnp.int32))


def _real_keys(mask: Mask, call: Mapping[str, Any]) -> Array | None:
    """[*batch, keys]: which keys some query may read, or None if the mask cannot hide any."""
    x, real = as_array("x", call["x"]), None
    rank = x.ndim - 1
    for term in operands(mask, kinds.And):
        if all(isinstance(part, _WITHOUT_PADDING) for part in term.parts()):
            continue
        if (flags := _as_padding(term, rank)) is None:
            return _keys_read(mask, x, call)
        real = flags if real is None else real & flags
    return real


def _as_padding(term: Mask, rank: int) -> Array | None:
    """[*batch, keys], if the term is the same for every head and query."""
    if not isinstance(term, kinds.Dense):
        return None
    flags = term.array
    if not isinstance(term, kinds.Padding):
        if flags.ndim < 2 or any(size != 1 for size in flags.shape[-3:-1]):
            return None
        flags = flags.reshape(*flags.shape[:-3], flags.shape[-1])
    return flags[(None,) * (rank - flags.ndim)]


def _keys_read(mask: Mask, x: Array, call: Mapping[str, Any]) -> Array:
    if any(call.get(name) is not None for name in ("cache", "context", "q_offset")):
        raise ValueError(
            "This model's positions skip padding, and the mask does not show which of the earlier "
            "keys are padding. Write it as masks.padding(valid), joined by & to windows or "
            "segments, or give decode its lengths, so that no padding is stored."
        )
    zeros = jnp.zeros((*x.shape[:-2], call["num_heads"], x.shape[-2], 1), jnp.float32)
    return (statistics(zeros, zeros, mask=mask & masks.causal()).key_mass > 0).any(-2)
