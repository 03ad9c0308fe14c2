"""Where each example's new tokens lie in a decoding step: in a row of its own, or packed.

Tokens are [rows, seq, heads, width], with one row in a packed step. What the examples hold is
[examples, n, heads, width].
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._linear.block import Block, per_token
from jattn._linear.operands import Pair, Tokens

PIECE = 64  # a packed prompt goes through the recurrence this many tokens at a time


class Padded(NamedTuple):
    offsets: Array  # [rows, seq]: each token's number among its example's new ones

    def of_example(self, values: Array) -> Array:
        """[examples, ...] -> each token's own example's."""
        return values[:, None]

    def pick(self, tokens: Array, offsets: Array) -> Array:
        """Each example's tokens at its `offsets`, [examples, n]."""
        return take(tokens, offsets)

    def spread(self, held: Array, index: Array) -> Array:
        """For each token, the entry `index` of what its example holds."""
        return take(held, index)

    def recur(self, block: Block, tokens: Tokens, state: Array, counts: Array) -> Pair:
        """Each example's first `counts` tokens go into its state. The others' outputs are zeros."""
        return block.recur(tokens, state, self.offsets < counts[:, None])


class Packed(NamedTuple):
    """The same methods."""

    offsets: Array
    examples: Array  # [1, seq]: each token's, or any for padding
    firsts: Array  # [examples]: where each one's tokens begin

    def of_example(self, values: Array) -> Array:
        return values[self.examples]

    def pick(self, tokens: Array, offsets: Array) -> Array:
        return tokens[0, jnp.clip(self.firsts[:, None] + offsets, 0, tokens.shape[1] - 1)]

    def spread(self, held: Array, index: Array) -> Array:
        return held[self.examples, jnp.clip(index, 0, held.shape[1] - 1)]

    def recur(self, block: Block, tokens: Tokens, state: Array, counts: Array) -> Pair:
        """All examples' first tokens at once, and then the rest of each prompt, piece by piece."""
        first = jax.tree.map(lambda x: self.pick(x, jnp.zeros_like(counts)[:, None]), tokens)
        output, state = block.recur(first, state, counts[:, None] > 0)
        output = jnp.where(per_token(self.offsets == 0), self.of_example(output[:, 0]), 0)
        run = jax.custom_jvp(partial(_run_pieces, idles=False))
        run.defjvp(partial(jax.jvp, partial(_run_pieces, idles=True)))
        return run(block, tokens, self.firsts, counts, (output, state))


def _run_pieces(
    block: Block, tokens: Tokens, firsts: Array, counts: Array, so_far: Pair, idles: bool
) -> Pair:
    """With `idles`, the loop goes on for the most pieces possible, so that JAX can reverse it."""
    seq = tokens.q.shape[1]
    size = min(PIECE, seq)
    pieces = (jnp.maximum(counts, 1) + size - 2) // size
    ends = jnp.cumsum(pieces, dtype=jnp.int32)

    def one_piece(n: Array, carry: Pair) -> Pair:
        (output, state), example = carry, jnp.sum(ends[:-1] <= n, dtype=jnp.int32)
        begin = firsts[example] + 1 + (n - ends[example] + pieces[example]) * size
        at = jnp.minimum(begin, seq - size)
        index = at + jnp.arange(size, dtype=jnp.int32)[None]
        valid = (index >= begin) & (index < firsts[example] + counts[example])
        piece, old = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, at, size, 1), (tokens, output)
        )
        new, own = block.recur(piece, lax.dynamic_slice_in_dim(state, example, 1), valid)
        new = jnp.where(per_token(valid), new, old)
        output = lax.dynamic_update_slice_in_dim(output, new, at, 1)
        return output, lax.dynamic_update_slice_in_dim(state, own, example, 0)

    most = np.int32(seq // size + min(len(counts), seq // 2))
    return lax.fori_loop(np.int32(0), most if idles else ends[-1], one_piece, so_far)


def take(rows: Array, index: Array) -> Array:
    """Each row's entries at its own `index`, [rows, n]. One that is out of range gives any."""
    return jnp.take_along_axis(rows, per_token(jnp.clip(index, 0, rows.shape[-3] - 1)), -3)
