"""What a backend is given, what it must offer, and the mathematics that all of them share."""

from typing import Protocol

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.lax import PrecisionLike

from jattn._core.checks import Shape
from jattn._core.dropout import Dropout
from jattn._core.grid import Cells, grid_shape
from jattn.functional import attention_scores
from jattn.masks._kinds import Dense, Mask, intersect
from jattn.scores import ScoreMod


class Call(struct.PyTreeNode):
    """One checked call, with every array laid out as `jattn._core.grid` describes.

    A tile of a call, or one device's share of it, is again a call.
    """

    q: Array
    k: Array
    v: Array
    cells: Cells
    mask: Mask | None
    bias: Array | None
    score_mod: ScoreMod | None
    sinks: Array | None
    dropout: Dropout | None
    scale: float = struct.field(pytree_node=False)
    precision: PrecisionLike = struct.field(pytree_node=False)
    # Known without looking at the cells: query i and key i both stand at position i.
    aligned: bool = struct.field(pytree_node=False)

    @property
    def shape(self) -> Shape:
        """[*batch, kv_heads, group, q_len, k_len]"""
        return grid_shape(self, self.cells.rank)

    @property
    def dtype(self) -> jnp.dtype:
        """The type that scores are computed in."""
        wide = any(x.dtype == jnp.float64 for x in (self.q, self.k, self.v))
        return jnp.dtype(jnp.float64 if wide else jnp.float32)

    def readable(self) -> Mask | None:
        """The mask, less the keys that a bias of -inf rules out."""
        if self.bias is None:
            return self.mask
        return intersect(self.mask, Dense(self.bias.astype(self.dtype) != -jnp.inf))

    def without_unread(self, allowed: Array | None) -> "Call":
        """Zero the keys that no query reads and the queries that read none, as 0 * NaN is NaN."""
        if allowed is None:
            return self
        read = allowed.any((-3, -2), keepdims=True)[..., None]
        reads = allowed.any(-1, keepdims=True)[..., None]
        return self.replace(
            q=jnp.where(reads, self.q, 0),
            k=jnp.where(read, self.k, 0),
            v=jnp.where(read, self.v, 0),
        )

    def scaled_scores(self) -> Array:
        q, k = self.q[..., 0, :].astype(self.dtype), self.k[..., 0, :, :].astype(self.dtype)
        return attention_scores(q, k, self.scale, precision=self.precision)

    def masked_scores(self, allowed: Array | None) -> Array:
        """What the softmax sees: scale, then modifier, then bias, then mask."""
        scores = self.scaled_scores()
        if self.score_mod is not None:
            scores = self.score_mod.modify(scores, self.cells)
        if self.bias is not None:
            scores += self.bias.astype(self.dtype)
        return scores if allowed is None else jnp.where(allowed, scores, -jnp.inf)

    def weigh_values(self, weights: Array) -> Array:
        """Dropout, then weights @ V, shaped like q but for its last axis."""
        if self.dropout is not None:
            weights = self.dropout.apply(weights, self.cells)
        v = self.v[..., 0, :, :].astype(self.dtype)
        return jnp.einsum("...qk,...kd->...qd", weights, v, precision=self.precision)[..., None, :]


class Backend(Protocol):
    def refusal(self, call: Call) -> str | None:
        """Why it cannot take the call, judged from shapes, types and static options alone."""

    def run(self, call: Call) -> Array:
        """The output, [*batch, kv_heads, group, q_len, 1, d_v], in any floating type."""

    def tile(self, call: Call) -> Shape | None:
        """The block of the grid that it skips when the mask empties it, if it is known to."""
