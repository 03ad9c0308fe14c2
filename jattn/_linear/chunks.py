"""The recurrence over a few chunks of tokens, as matrix products.

Let S be the state before a chunk, and u_j the row that token j writes: v_j, or with the delta rule
`beta_j * (v_j - k_j @ state)`. Leaving out the decays, token i then finds

    state_i = S + sum over j <= i of outer(k_j, u_j)
    output_i = q_i @ S + sum over j <= i of (q_i . k_j) u_j

Put the first line into the delta rule, and the rows u solve a triangular system:

    (I + beta * strictly_lower(K K^T)) U = beta * (V - K S)

Only S ties one chunk to the next, so all else is computed for every chunk at once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._core.nan import nan_where
from jattn._linear.operands import Arithmetic, Pair, Tokens
from jattn._linear.reference import widen

_LEAST_LOG_DECAY = -1000.0  # as good as -inf, which a product with a zero would turn into NaN
_exact_matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def attend(tokens: Tokens, state: Array, how: Arithmetic, size: int) -> Pair:
    """`size` is a power of two that divides the number of tokens."""
    if state.ndim > 5:  # on a CPU, JAX 0.10 miscompiles some sums over arrays of 8 axes
        merged = jax.tree.map(lambda x: lax.collapse(x, 0, x.ndim - 4), (tokens, state))
        output, after = attend(merged[0], merged[1], how, size)
        return output.reshape(tokens.output_shape), after.reshape(state.shape)
    matmul = partial(jnp.matmul, precision=how.precision)
    chunks = jax.tree.map(partial(_split, size=size), widen(tokens, state.dtype))
    if chunks.log_decay is not None:
        chunks = chunks._replace(log_decay=jnp.maximum(chunks.log_decay, _LEAST_LOG_DECAY))
    guard, queries = _Guard(), _Guard()
    k, v, log_decay, beta = jax.tree.map(guard.finite, chunks[1:5])
    q = queries.finite(chunks.q) * how.scale
    state_was_bad = ~jnp.isfinite(state).all((-2, -1), keepdims=True)

    # Which tokens share a segment: each two, each and the state before, and the state after.
    starts = jnp.zeros((1,) * (k.ndim - 2) + (size, 1), bool)
    segment = jnp.cumsum(starts if chunks.starts is None else chunks.starts, -2)
    reads = (segment == segment.mT) & _lift(np.tri(size, dtype=bool), k)
    from_start, to_end = ((segment == x).astype(k.dtype) for x in (0, segment[..., -1:, :]))
    if log_decay is not None:
        from_start *= _decay_over(np.tri(size, dtype=bool), log_decay)
        to_end *= _decay_over(~np.tri(size, dtype=bool), log_decay)
    kept = from_start[..., -1:, :].mT  # of the state before the chunk, at its end
    products = _decayed_products(k, log_decay, matmul)

    def scores(rows: Array) -> Array:
        return jnp.where(reads, products(rows), 0)

    def step(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array, Array]]:
        (u, k_writing, kept, *delta), guard = chunk, _Guard()
        if delta:
            k_reading, solution = delta
            u = matmul(solution, guard.finite(u - matmul(k_reading, state)))
        u = guard.finite(u)
        after = kept * state + matmul(k_writing.mT, u)
        overflowed = ~jnp.isfinite(after).all((-2, -1), keepdims=True)
        bad = guard.bad | (overflowed & _lift(np.arange(size)[:, None] == size - 1, u))
        return jnp.where(overflowed, 0, after), (state, u, bad)

    steps = v, k * to_end, jnp.broadcast_to(kept, (len(v), *kept.shape[1:]))
    delta = () if beta is None else (k * from_start, _invert(beta * scores(k), guard) * beta.mT)
    found: Any = lax.scan(step, jnp.where(state_was_bad, 0, state), (*steps, *delta))
    state, (states, u, bad) = found
    output = _join(matmul(q * from_start, states) + matmul(scores(q), u))

    spoiled = since_in_segment(_join(bad | guard.bad), tokens.starts, state_was_bad)
    output = nan_where(spoiled | _join(queries.bad), output)
    output = output if tokens.valid is None else jnp.where(tokens.valid, output, 0)
    return output.astype(tokens.q.dtype), nan_where(spoiled[..., -1:, :], state)


class _Guard:
    """Zero times NaN is NaN, so a product would carry one to earlier tokens and other segments.

    Such rows are set to zero and noted, and in the end the results that they reach are set to NaN.
    """

    def __init__(self) -> None:
        self.bad = jnp.array(False)

    def finite(self, rows: Array) -> Array:
        bad = ~jnp.isfinite(rows).all(-1, keepdims=True)
        self.bad = self.bad | bad
        return jnp.where(bad, 0, rows)


def since_in_segment(flags: Array, starts: Array | None, before: Array) -> Array:
    """For each token: was it flagged, or an earlier one of its segment, or the state `before`?"""
    axis = flags.ndim - 2
    index = lax.broadcasted_iota(jnp.int32, flags.shape, axis)
    latest = lax.cummax(jnp.where(flags, index, jnp.where(before, -1, -2)), axis)
    return latest >= (-1 if starts is None else lax.cummax(jnp.where(starts, index, -1), axis))


def _halves(size: int) -> np.ndarray:
    """[levels, size, size]: is i in the second half, and j in the first, of one block of 2, 4, ...?

    Every pair j < i is so at exactly one level.
    """
    i, j, half = np.arange(size)[:, None], np.arange(size), 2 ** np.arange(size.bit_length() - 1)
    half = half[:, None, None]
    return (i // half == j // half + 1) & (i // half % 2 == 1)


def _decayed_products(
    k: Array, log_decay: Array | None, matmul: Callable[[Array, Array], Array]
) -> Callable[[Array], Array]:
    """A function that gives, for j <= i, row i times key j as that has decayed by then.

    Each decay is summed over just its own tokens. The usual quotient of two cumulative products
    would be 0 / 0 under a strong decay.
    """
    size = k.shape[-2]
    i, t = np.arange(size)[:, None], np.arange(size)
    if log_decay is None:
        return lambda rows: matmul(rows, k.mT)
    if log_decay.shape[-1] == 1:
        decays = _decay_over(t <= i, jnp.where(_lift(i > t, k), log_decay, 0))
        return lambda rows: matmul(rows, k.mT) * decays

    # A decay for each feature must be split between the row and the key. At each level, the key
    # takes the part up to the middle of its block, and the row the part from there on.
    factors = [
        _decay_over((i // half == t // half) & np.where(i // half % 2, t <= i, t > i), log_decay)
        for half in 2 ** np.arange(size.bit_length() - 1)
    ]

    def products(rows: Array) -> Array:
        result = (rows * k).sum(-1, keepdims=True)  # for the diagonal
        for corner, factor in zip(_halves(size), factors, strict=True):
            result = jnp.where(_lift(corner, k), matmul(rows * factor, (k * factor).mT), result)
        return result

    return products


def _decay_over(tokens: np.ndarray, log_decay: Array) -> Array:
    """Row i is the product of the decays of the tokens that `tokens[i]` flags."""
    return jnp.exp(_exact_matmul(_lift(tokens.astype(log_decay.dtype), log_decay), log_decay))


def _invert(lower: Array, guard: _Guard) -> Array:
    """The inverse of I + strictly_lower(lower), from those of its blocks of 2, 4, ... rows.

    With A and B known, the inverse of [[1/A, 0], [C, 1/B]] is [[A, 0], [-B C A, B]]. Summing the
    powers of `lower` takes as many products, but blows up when keys repeat.
    """
    size, lower = lower.shape[-1], guard.finite(lower)
    first, *others = (jnp.where(_lift(corner, lower), lower, 0) for corner in _halves(size))
    inverse = _lift(np.eye(size, dtype=lower.dtype), lower) - first
    for corner in others:
        partial_product = guard.finite(_exact_matmul(corner, inverse))
        inverse = guard.finite(inverse - _exact_matmul(inverse, partial_product))
    return inverse


def _lift(constant: np.ndarray, like: Array) -> np.ndarray:
    return constant[(None,) * (like.ndim - constant.ndim)]


def _split(x: Array, size: int) -> Array:
    """[..., seq, width] -> [chunks, ..., size, width]"""
    return jnp.moveaxis(x.reshape(*x.shape[:-2], x.shape[-2] // size, size, x.shape[-1]), -3, 0)


def _join(x: Array) -> Array:
    return lax.collapse(jnp.moveaxis(x, 0, -3), x.ndim - 3, x.ndim - 1)
