"""The recurrence, one token at a time."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._linear.operands import Arithmetic, Pair, Tokens


def forward(tokens: Tokens, state: Array, how: Arithmetic) -> Pair:
    def step(before: Array, token: Tokens) -> Pair:
        """q, k and v are rows, [..., 1, d]."""
        q, k, v, log_decay, beta, valid, starts = token
        state = before if starts is None else jnp.where(starts, 0, before)
        if log_decay is not None:
            state = jnp.exp(log_decay).mT * state
        if beta is not None:
            v = beta * (v - jnp.matmul(k, state, precision=how.precision))
        state = state + k.mT * v
        output = how.scale * jnp.matmul(q, state, precision=how.precision)
        if valid is None:
            return state, output
        return jnp.where(valid, state, before), jnp.where(valid, output, 0)

    rows = jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0)[..., None, :], widen(tokens, state.dtype))
    state, outputs = lax.scan(step, state, rows)
    return jnp.moveaxis(outputs[..., 0, :], 0, -2).astype(tokens.q.dtype), state


def widen(tokens: Tokens, dtype: jnp.dtype) -> Tokens:
    """In the state's type, and with zeros for padding, which may have held NaN."""

    def one(x: Array) -> Array:
        return (x if tokens.valid is None else jnp.where(tokens.valid, x, 0)).astype(dtype)

    return tokens.with_floats(jax.tree.map(one, tokens.floats()))
