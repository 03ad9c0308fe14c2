"""Both passes in plain JAX, as loops over spans of a few chunks, whose trip counts are static.

Left to itself, JAX would save every chunk's products for the backward pass. Here that pass first
finds the state before each span, and then differentiates one span at a time, from the last. If
those states would outweigh q, k and v, it takes the spans in a few stages, and holds one stage's.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.nan import nan_where
from jattn._core.varying import match_varying_axes
from jattn._linear import chunks, reference
from jattn._linear.operands import Arithmetic, Pair, Tokens, by_head

CHUNK = 64
CHUNK_BY_FEATURE = 32  # a decay for each feature costs a product for each halving of the chunk
# More chunks at once keep an accelerator busier, but a span must stay a small part of the whole.
MOST_CHUNKS, LEAST_SPANS = 8, 32


class Spans(NamedTuple):
    """Its methods take whole arrays `by_head`, and a span's part of them in groups."""

    key_heads: int
    seq: int
    chunk: int
    length: int
    number: int

    @classmethod
    def of(cls, tokens: Tokens) -> "Spans":
        by_feature = tokens.log_decay is not None and tokens.log_decay.shape[-1] > 1
        chunk = min(CHUNK_BY_FEATURE if by_feature else CHUNK, 1 << tokens.seq.bit_length() - 1)
        count = min(MOST_CHUNKS, max(1, tokens.seq // (chunk * LEAST_SPANS)))
        length = chunk * count
        return cls(tokens.k.shape[-4], tokens.seq, chunk, length, -(-tokens.seq // length))

    def numbers(self) -> Array:
        return jnp.arange(self.number, dtype=jnp.int32)

    @property
    def overlap(self) -> bool:
        return self.number * self.length > self.seq

    def cut(self, arrays: Any, n: Array) -> Any:
        def one(whole: Array) -> Array:
            part = lax.dynamic_slice_in_dim(whole, self._first(n), self.length, -2)
            return part.reshape(*part.shape[:-3], self.key_heads, -1, *part.shape[-2:])

        return jax.tree.map(one, arrays)

    def tokens(self, tokens: Tokens, n: Array) -> Tokens:
        """A span past the end moves back. What it repeats counts as padding."""
        span = self.cut(tokens, n)
        if not self.overlap:
            return span
        new = self._is_new(n, span.q.ndim)
        valid = new if span.valid is None else span.valid & new
        return span._replace(valid=valid, starts=None if span.starts is None else span.starts & new)

    def paste(self, whole: Array, part: Array, n: Array) -> Array:
        if self.overlap:
            part = jnp.where(self._is_new(n, part.ndim), part, self.cut(whole, n))
        return lax.dynamic_update_slice_in_dim(whole, by_head(part), self._first(n), -2)

    def _first(self, n: Array) -> Array:
        return jnp.minimum(n * self.length, self.seq - self.length)

    def _is_new(self, n: Array, rank: int) -> Array:
        index = lax.broadcasted_iota(jnp.int32, (*[1] * (rank - 2), self.length, 1), rank - 2)
        return self._first(n) + index >= n * self.length


def forward(tokens: Tokens, state: Array, how: Arithmetic) -> Pair:
    if tokens.seq == 1:
        return reference.forward(tokens, state, how)
    spans, whole = Spans.of(tokens), jax.tree.map(by_head, tokens)

    def step(carry: Pair, n: Array) -> tuple[Pair, None]:
        part, state = chunks.attend(spans.tokens(whole, n), carry[1], how, spans.chunk)
        return (spans.paste(carry[0], part, n), state), None

    output = match_varying_axes(by_head(jnp.zeros(tokens.output_shape, tokens.q.dtype)), state)
    (output, state), _ = lax.scan(step, (output, state), spans.numbers())
    return output.reshape(tokens.output_shape), state


def backward(
    tokens: Tokens, state: Array, cotangents: Pair, how: Arithmetic
) -> tuple[Tokens, Array]:
    """The gradients of the floating arrays, and of the first state."""
    if tokens.seq == 1:
        pull = jax.vjp(lambda x, s: forward(tokens.with_floats(x), s, how), tokens.floats(), state)
        return pull[1](cotangents)
    spans, (whole, d_output) = Spans.of(tokens), jax.tree.map(by_head, (tokens, cotangents[0]))
    stages = _count_stages(spans, tokens, state)
    spans = spans._replace(number=stages * -(-spans.number // stages))

    def advance(state: Array, n: Array) -> Pair:
        return chunks.attend(spans.tokens(whole, n), state, how, spans.chunk)[1], state

    def retreat(carry: Any, at: Pair) -> tuple[Any, None]:
        (gradients, d_state), (n, state) = carry, at
        span = spans.tokens(whole, n)
        parts, d_state = _pull_back(span, state, (spans.cut(d_output, n), d_state), how, spans)
        return (jax.tree.map(lambda x, y: spans.paste(x, y, n), gradients, parts), d_state), None

    def advance_stage(state: Array, numbers: Array) -> Pair:
        return (lax.scan(advance, state, numbers)[0],) * 2

    def retreat_stage(carry: Any, at: Pair) -> tuple[Any, None]:
        numbers, state = at
        _, states = lax.scan(advance, state, numbers)
        return lax.scan(retreat, carry, (numbers, states), reverse=True)

    numbers, firsts = spans.numbers().reshape(stages, -1), state[None]
    if stages > 1:
        firsts = jnp.concatenate([firsts, lax.scan(advance_stage, state, numbers[:-1])[1]])
    zeros = match_varying_axes(jax.tree.map(jnp.zeros_like, whole.floats()), state)
    carry = zeros, cotangents[1]
    (gradients, d_state), _ = lax.scan(retreat_stage, carry, (numbers, firsts), reverse=True)
    return jax.tree.map(lambda x, like: x.reshape(like.shape), gradients, tokens.floats()), d_state


def _count_stages(spans: Spans, tokens: Tokens, state: Array) -> int:
    """Each stage's first state is held too, so more than the root would save nothing."""
    inputs = sum(x.size * x.dtype.itemsize for x in tokens[:3])
    wanted = -(-spans.number * state.size * state.dtype.itemsize // inputs)
    return min(wanted, math.isqrt(spans.number))


def _pull_back(
    span: Tokens, state: Array, cotangents: Pair, how: Arithmetic, spans: Spans
) -> tuple[Tokens, Array]:
    """One span's gradients. A cotangent that is not finite spoils its own segment's, up to it."""
    d_output, d_state = cotangents
    bad = _any_to(~jnp.isfinite(d_output).all(-1, keepdims=True), state)
    bad = bad if span.valid is None else bad & span.valid
    state_is_bad = ~jnp.isfinite(d_state).all((-2, -1), keepdims=True)

    def attend(floats: Tokens, state: Array) -> Pair:
        return chunks.attend(span.with_floats(floats), state, how, spans.chunk)

    finite = jnp.where(bad, 0, d_output), jnp.where(state_is_bad, 0, d_state)
    gradients, d_state = jax.vjp(attend, span.floats(), state)[1](finite)

    # Backward in time, a segment begins after each start. One more entry stands for the state.
    def backward_in_time(flags: Array, before: int) -> Array:
        widths = [(0, 0)] * (flags.ndim - 2) + [(before, 1 - before), (0, 0)]
        return jnp.flip(jnp.pad(flags, widths), -2)

    ends = None if span.starts is None else backward_in_time(span.starts, before=0)
    spoiled = chunks.since_in_segment(backward_in_time(bad, before=1), ends, state_is_bad)
    of_state, spoiled = jnp.split(jnp.flip(spoiled, -2), [1], -2)
    spoiled = spoiled if span.valid is None else spoiled & span.valid

    gradients = jax.tree.map(lambda x: nan_where(_any_to(spoiled, x), x), gradients)
    return gradients, nan_where(of_state, d_state)


def _any_to(flags: Array, x: Array) -> Array:
    """One flag for a group of heads that shares x."""
    return flags.any(-3, keepdims=True) if x.shape[-3] == 1 else flags
