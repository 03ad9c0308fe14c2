"""One decoding step of the layer, between its projections.

A state cannot give a token back. So in a cache that can rewind, the state lags behind by the last
few tokens, whose inputs are kept. A step then has three parts: the kept tokens that have grown too
old go into the state; so do the new ones, but for the last few; and the tokens that are now kept
are run from that state, for their outputs alone.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jattn._core.checks import Shape
from jattn._core.nan import nan_where
from jattn._linear.block import GATES, Block, Inputs, per_token, shifted
from jattn._linear.cache import LinearCache
from jattn._linear.layouts import Packed, Padded, take
from jattn._linear.operands import Pair
from jattn.cache._arguments import as_layer, as_lengths, check_known_lengths, examples_of_step
from jattn.cache._packing import Packing, as_example_ids
from jattn.cache._rows import count_from


class Step(struct.PyTreeNode):
    """What one call of `decode` asks of its cache."""

    counts: Array | None  # the real tokens of a padded step, if they are not all
    ids: Array | None  # each token's example, in a packed step
    layer: Array | None

    @classmethod
    def of(cls, cache: LinearCache, tokens: Shape, lengths: Any, layer: Any, ids: Any) -> "Step":
        """Check the arguments against the new tokens' `(*batch, seq)`."""
        batch = examples_of_step(cache.lengths.shape, tokens[:-1], lengths, layer, ids)
        seq, layer = tokens[-1], as_layer(layer, cache.lengths.shape)
        if lengths is None:
            return cls(None, None if ids is None else as_example_ids(ids, seq, batch[0]), layer)
        counts = as_lengths(lengths, batch)
        check_known_lengths(lengths, seq)
        return cls(jnp.broadcast_to(counts, batch), None, layer)

    def real_tokens(self, seq: int) -> Array | None:
        """[*batch, seq], or None if all are."""
        if self.counts is None:
            return None if self.ids is None else self.ids != -1
        return count_from(-self.counts, seq) < 0

    def lay_out(self, failed: Array, seq: int) -> tuple[Padded | Packed, Array, Array, Array]:
        """The layout, each example's tokens, the examples that fail, and the tokens that do."""
        if self.ids is not None:
            packing = Packing.of(self.ids, len(failed))
            layout = Packed(packing.offsets[None], packing.examples[None], packing.first)
            failed |= packing.scattered
            tokens = packing.stray | (failed[packing.examples] & (self.ids != -1))
            return layout, packing.counts, failed, tokens[None]
        counts = jnp.full(failed.shape, seq, "i4") if self.counts is None else self.counts.ravel()
        failed |= (counts < 0) | (counts > seq)
        return Padded(jnp.arange(seq, dtype=jnp.int32)[None]), counts, failed, failed[:, None]


def decode(
    block: Block, inputs: Inputs, gate: Array, cache: LinearCache, step: Step
) -> tuple[Array, LinearCache]:
    """The heads' gated outputs, and the cache with the tokens added."""
    if gate.size == 0:
        return gate, cache
    own, layer = cache, step.layer
    if layer is not None:
        own = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, layer, keepdims=False), cache)
        missing = (layer < 0) | (layer >= len(cache.lengths))
        own = own.replace(overflowed=own.overflowed | missing)
    batch, seq = own.lengths.shape, gate.shape[-3]
    rows = jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]), inputs)
    own = jax.tree.map(lambda x: x.reshape(math.prod(batch), *x.shape[len(batch) :]), own)

    layout, counts, failed, spoiled = step.lay_out(own.overflowed, seq)
    counts = jnp.where(failed, 0, counts)
    output, after = _advance(block, rows, own.replace(overflowed=failed), layout, counts)
    output = jnp.where(per_token(layout.offsets < layout.of_example(counts)), output, 0)
    output = block.gated_norm(nan_where(per_token(spoiled), output).reshape(gate.shape), gate)

    after = jax.tree.map(lambda x: x.reshape((*batch, *x.shape[1:])), after)
    if layer is not None:
        after = jax.tree.map(
            lambda x, y: lax.dynamic_update_index_in_dim(x, y, layer, 0), cache, after
        )
    return output, after


def _advance(
    block: Block, inputs: Inputs, cache: LinearCache, layout: Padded | Packed, counts: Array
) -> tuple[Array, LinearCache]:
    lag, state, output = cache._most_rewound, cache.state, None
    kept = {
        name: _latest(held, inputs[name], layout, counts) for name, held in cache.inputs.items()
    }
    rewindable = jnp.minimum(cache.rewindable + counts, lag)
    if lag:
        _, state = _run_kept(block, cache.inputs, state, lag - cache.rewindable, counts)

    def step_back(name: str, x: Array, n: int) -> Array:
        held = layout.of_example(cache.inputs[name][:, -n]).astype(x.dtype)
        return jnp.where(per_token(layout.offsets == 0), held, shifted(x))

    seq = layout.offsets.shape[1]
    if not lag or jax.export.is_symbolic_dim(seq) or seq > lag:
        output, state = layout.recur(block, block.tokens(inputs, step_back), state, counts - lag)
    if lag:
        last, _ = _run_kept(block, kept, state, lag - rewindable, jnp.full_like(counts, lag))
        index = layout.offsets - layout.of_example(counts - lag)
        last = layout.spread(last, index)
        output = last if output is None else jnp.where(per_token(index >= 0), last, output)
    assert output is not None
    return output, LinearCache(state, kept, cache.lengths + counts, rewindable, cache.overflowed)


def _latest(held: Array, new: Array, layout: Padded | Packed, counts: Array) -> Array:
    """As many of each example's last inputs as it holds now."""
    size = held.shape[1]
    index = counts[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
    fresh = layout.pick(new, index - size).astype(held.dtype)
    return jnp.where(per_token(index >= size), fresh, take(held, index))


def _run_kept(block: Block, kept: Inputs, state: Array, begin: Array, end: Array) -> Pair:
    """The recurrence over the kept tokens from `begin` up to `end`, of those that have gates."""
    lag = kept[GATES[0]].shape[1]

    def step_back(name: str, x: Array, n: int) -> Array:
        return kept[name][:, -lag - n : -n]

    tokens = block.tokens({name: x[:, -lag:] for name, x in kept.items()}, step_back)
    index = jnp.arange(lag, dtype=jnp.int32)[None]
    return block.recur(tokens, state, (index >= begin[:, None]) & (index < end[:, None]))
