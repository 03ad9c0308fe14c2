"""What a mask means to a recurrence: which tokens are padding, and which begin a segment."""

import functools
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jattn._core.checks import Shape, concrete
from jattn._core.grid import Grid
from jattn._core.nan import nan_where
from jattn._engine.sharding.shards import on_shards
from jattn.masks import _kinds as kinds
from jattn.masks._normal_form import normalize, operands


class Masking(struct.PyTreeNode):
    """A mask's parts, with all of the batch's axes, of size 1 where they are shared."""

    valid: tuple[Array, ...] = ()  # [*batch, seq]
    lengths: tuple[Array, ...] = ()  # [*batch, 1]
    ids: tuple[Array, ...] = ()  # [*batch, seq]
    kv_ids: tuple[tuple[Array, Array], ...] = ()  # pairs that must be equal, but were traced

    @classmethod
    def of(cls, mask: Any, batch: Shape, seq: int) -> "Masking":
        if mask is None:
            return cls()
        grid, rank = Grid(batch, 1, 1, seq, seq), len(batch)
        valid, lengths, ids, kv_ids = [], [], [], []
        for term in operands(normalize(kinds.as_mask(mask)), kinds.And):
            laid: Any = term.on_grid(grid) if type(term) in _WITH_ARRAYS else None
            if type(term) is kinds.Padding:
                valid.append(lax.collapse(laid.array, rank))
            elif type(term) is kinds.Lengths:
                lengths.append(lax.collapse(laid.n, rank))
            elif type(term) is kinds.Segments:
                ids.append(lax.collapse(laid.q_ids, rank))
                if not _known_equal(term.q_ids, term.k_ids):
                    kv_ids.append((ids[-1], lax.collapse(laid.k_ids, rank)))
            elif not _is_causal(term):
                raise ValueError(
                    "Linear attention takes masks.causal(), padding, lengths and segments, joined "
                    f"by &, got {_describe(term)}. Its state cannot hide a token from only some "
                    "queries: use masks.padding(valid) to leave tokens out, log_decay to forget "
                    "them, or jattn.attention for any other mask."
                )
        return cls(tuple(valid), tuple(lengths), tuple(ids), tuple(kv_ids))

    def real_tokens(self, seq: int) -> Array | None:
        """[*batch, seq], or None if all are."""
        index = jnp.arange(seq, dtype=jnp.int32)
        below = (lax.expand_dims(index, range(n.ndim - 1)) < n for n in self.lengths)
        flags = [*self.valid, *below]
        return functools.reduce(jnp.logical_and, flags) if flags else None

    def starts(self, valid: Array | None) -> Array | None:
        """The real tokens whose ids differ from those of the real token before."""
        if not self.ids:
            return None
        return on_shards(_starts, (self.ids, valid), self.ids[0].ndim)

    def nan_if_refused(self, x: Array) -> Array:
        """x, [*batch, ...], with NaN for each example whose `kv_ids` are not its ids."""
        for ids, kv_ids in self.kv_ids:
            differ = (ids != kv_ids).any(-1)
            x = nan_where(lax.expand_dims(differ, range(differ.ndim, x.ndim)), x)
        return x


def _starts(arrays: tuple[tuple[Array, ...], Array | None]) -> Array:
    *ids, valid = jnp.broadcast_arrays(*arrays[0], True if arrays[1] is None else arrays[1])
    before = previous_real(valid)
    changes = [x != jnp.take_along_axis(x, jnp.maximum(before, 0), -1) for x in ids]
    return functools.reduce(jnp.logical_or, changes) & valid & (before >= 0)


def previous_real(valid: Array) -> Array:
    """The index of the last real token before each token, or -1."""
    axis = valid.ndim - 1
    latest = lax.cummax(
        jnp.where(valid, lax.broadcasted_iota(jnp.int32, valid.shape, axis), -1), axis
    )
    return jnp.pad(latest, [(0, 0)] * axis + [(1, 0)], constant_values=-1)[..., :-1]


_WITH_ARRAYS = kinds.Padding, kinds.Lengths, kinds.Segments


def _is_causal(term: kinds.Mask) -> bool:
    return type(term) is kinds.Window and (term.left, term.right) == (kinds.UNBOUNDED, 0)


def _describe(term: kinds.Mask) -> str:
    names = {type(term): term.public_name, kinds.Window: "a window", kinds.Dense: "an array"}
    return names[type(term)]


def _known_equal(ids: Array, kv_ids: Array) -> bool:
    if ids is kv_ids:
        return True
    known = concrete(ids), concrete(kv_ids)
    if known[0] is None or known[1] is None:
        return False
    if (known[0] != known[1]).any():
        raise ValueError(
            "In linear attention the queries and keys are the same tokens, so segments' kv_ids "
            "must equal its ids. Leave kv_ids out."
        )
    return True
