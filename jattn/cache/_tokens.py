"""A step's new tokens, padded or packed, and the groups in which their queries attend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jattn.cache import _rows
from jattn.cache._packing import Packing
from jattn.cache._rows import count_from

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 64


class Group(NamedTuple):
    """Queries that attend in one call, as a batch. Each entry is a run of one example's tokens."""

    offsets: Array  # of the run's first token among its example's new ones
    counts: Array  # of its real tokens
    tokens: Array | None = None  # [entries, n]: where they lie in a packed step
    examples: Array | None = None  # [entries], unless entry i is example i

    def of_examples(self, x: Array) -> Array:
        """x starts with an axis for the examples."""
        return x if self.examples is None or len(x) == 1 else jnp.asarray(x)[self.examples]

    def of_tokens(self, x: Array, axis: int) -> Array:
        """x starts with an axis for the examples, and has one for the tokens. Either may be 1."""
        if self.tokens is None or x.shape[axis] == 1:
            return self.of_examples(x)
        examples = jnp.arange(len(self.tokens)) if self.examples is None else self.examples

        def take(example: Array, tokens: Array) -> Array:
            return _take(x[0] if len(x) == 1 else x[example], tokens, axis)

        return jax.vmap(take)(examples, self.tokens)

    def queries(self, q: Array) -> Array:
        if self.tokens is None:
            return q
        return _take(q, self.tokens, 1).swapaxes(0, 1)


class Padded(struct.PyTreeNode):
    """Arrays of tokens are [*batch, heads, seq, ...], and each example's first ones are real."""

    counts: Array  # [*batch]
    seq: int = struct.field(pytree_node=False)

    @property
    def examples(self) -> Array | None:
        return None

    @property
    def offsets(self) -> Array:
        """Each token's place among its example's new ones."""
        return count_from(jnp.zeros_like(self.counts), self.seq)

    @property
    def real(self) -> Array:
        return self.offsets < self.spread(self.counts)

    def spread(self, x: Array) -> Array:
        """From [*batch] to each token."""
        return x[..., None]

    def spread_heads(self, x: Array) -> Array:
        """From [*batch, heads, 1, d] to each token."""
        return x

    def pick(self, x: Array, offsets: Array) -> Array:
        """[*batch, heads, n, ...]: each example's tokens at these offsets."""
        return _rows.read(x, [], [offsets[..., None, :]])

    def total(self, x: Array) -> Array:
        """[*batch, heads, 1, d]: the sum over each example's tokens."""
        return x.sum(-2, keepdims=True)

    def groups(self) -> list[Group]:
        return [Group(jnp.zeros_like(self.counts), self.counts)]

    def with_last_token(self) -> Group:
        return self.groups()[0]

    def ungroup(self, results: Sequence[Any]) -> Any:
        return results[0]

    def any_of(self, flags: Sequence[Array]) -> Array:
        """From a flag for each entry of each group to one for each example."""
        return flags[0]


class Packed(struct.PyTreeNode):
    """Arrays of tokens are [heads, tokens, ...].

    An example with one token attends as in a plain step. The others' tokens are cut into blocks,
    of which no more are needed than one for each example and those that the tokens fill.
    The methods are those of `Padded`.
    """

    counts: Array
    seq: int = struct.field(pytree_node=False)
    packing: Packing

    @property
    def examples(self) -> Array:
        return self.packing.examples

    @property
    def offsets(self) -> Array:
        return self.packing.offsets

    @property
    def real(self) -> Array:
        return self.offsets < self.spread(self.counts)

    def spread(self, x: Array) -> Array:
        return jnp.asarray(x)[self.examples]

    def spread_heads(self, x: Array) -> Array:
        return self.spread(x[:, :, 0]).swapaxes(0, 1)

    def pick(self, x: Array, offsets: Array) -> Array:
        return _take(x, self.packing.first[:, None] + offsets, 1).swapaxes(0, 1)

    def total(self, x: Array) -> Array:
        return jax.ops.segment_sum(x.swapaxes(0, 1), self.examples, len(self.counts))[:, :, None]

    def groups(self) -> list[Group]:
        singles = self.with_last_token()._replace(counts=(self.counts == 1).astype(jnp.int32))
        if self.seq < 2:
            return [singles]
        size, blocks, ends = self._blocks()
        most = (self.seq + min(len(blocks), self.seq // 2) * (size - 1)) // size
        entries = jnp.arange(most, dtype=jnp.int32)
        # The entries that are left over go to the last example.
        examples = (ends[None, :-1] <= entries[:, None]).sum(-1, dtype=jnp.int32)
        offsets = (entries - (ends - blocks)[examples]) * size
        counts = jnp.where(
            entries < ends[-1], jnp.minimum(self.counts[examples] - offsets, size), 0
        )
        tokens = count_from(self.packing.first[examples] + offsets, size)
        return [singles, Group(offsets, counts, tokens, examples)]

    def with_last_token(self) -> Group:
        offsets, counts = jnp.maximum(self.counts - 1, 0), jnp.minimum(self.counts, 1)
        return Group(offsets, counts, (self.packing.first + offsets)[:, None])

    def ungroup(self, results: Sequence[Any]) -> Any:
        size, blocks, ends = self._blocks()
        entries, rows = self.spread(ends - blocks) + self.offsets // size, self.offsets % size

        def one(singles: Array, *in_blocks: Array) -> Array:
            x = self.spread(singles[:, :, 0])
            for each in in_blocks:
                own = each.at[entries, :, rows].get(mode="clip")
                x = _rows.where_rows(self.spread(self.counts > 1), own, x)
            return x.swapaxes(0, 1)

        return jax.tree.map(one, *results)

    def any_of(self, flags: Sequence[Array]) -> Array:
        found = flags[0]
        for group, own in zip(self.groups()[1:], flags[1:], strict=True):
            found = found.at[group.examples].max(own)
        return found

    def _blocks(self) -> tuple[int, Array, Array]:
        """Their size, each example's number of them, and the running total of those."""
        # Small enough that the blocks' padding stays within a few times the tokens.
        wanted = 1 << (2 * self.seq // len(self.counts)).bit_length() >> 1
        size = max(min(max(wanted, _SMALLEST_BLOCK), _LARGEST_BLOCK, self.seq), 1)
        blocks = jnp.where(self.counts > 1, -(-self.counts // size), 0)
        return size, blocks, jnp.cumsum(blocks, dtype=jnp.int32)


Tokens = Padded | Packed


def _take(x: Array, indices: Array, axis: int) -> Array:
    """A step may have no tokens at all."""
    return jnp.take(
        x if x.shape[axis] else _rows.cut_or_pad(x, 1, 0, axis), indices, axis, mode="clip"
    )
