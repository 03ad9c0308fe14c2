"""The layer between its projections: convolution, norms, gates and the recurrence.

Arrays are [*batch, seq, heads, width] here, as the projections give them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.lax import PrecisionLike

from jattn._linear.attention import recur
from jattn._linear.masking import previous_real
from jattn._linear.operands import Arithmetic, Pair, Tokens, state_type
from jattn._linear.settings import GATE_ACTIVATIONS

CONVOLVED = ("query", "key", "value")
GATES = ("decay", "beta")
L2_EPSILON = 1e-6

Inputs = dict[str, Array]
"""The outputs of the projections in `CONVOLVED` and `GATES`."""

StepBack = Callable[[str, Array, int], Array]
"""From an input's name, that input as of n - 1 tokens ago, and n: the input as of n tokens ago."""


class Choices(NamedTuple):
    max_beta: float
    gate_activation: str
    norm_epsilon: float
    dtype: Any
    precision: PrecisionLike
    backends: tuple[str, ...]


class Block(struct.PyTreeNode):
    taps: dict[str, Array]  # [conv_size, heads, width]; the last is for the token itself
    log_rate: Array
    step_bias: Array
    norm_scale: Array
    choices: Choices = struct.field(pytree_node=False)

    def call(
        self, inputs: Inputs, gate: Array, valid: Array | None, starts: Array | None, holes: bool
    ) -> Array:
        """`holes` says that there may be padding before a real token."""
        before = previous_real(valid) if holes and valid is not None else None

        def step_back(name: str, x: Array, n: int) -> Array:
            if before is None:
                x = shifted(x)
            else:
                x = jnp.take_along_axis(x, per_token(jnp.maximum(before, 0)), -3)
                x = jnp.where(per_token(before >= 0), x, 0)
            return x if starts is None else jnp.where(per_token(starts), 0, x)

        output, _ = self.recur(self.tokens(inputs, step_back), None, valid, starts)
        return self.gated_norm(output, gate)

    def tokens(self, inputs: Inputs, step_back: StepBack) -> Tokens:
        """What the recurrence takes."""
        wide = state_type(self.choices.dtype)

        def convolved(name: str) -> Array:
            x = inputs[name].astype(wide)
            own, *earlier = (_like(tap, x) for tap in self.taps[name][::-1])
            total = own * x
            for n, tap in enumerate(earlier, 1):
                x = step_back(name, x, n).astype(wide)
                total += tap * x
            return jax.nn.silu(total)

        q, k, v = map(convolved, CONVOLVED)
        q, k, v = (x.astype(self.choices.dtype) for x in (l2_norm(q), l2_norm(k), v))
        decay, beta = (inputs[name].astype(wide) for name in GATES)
        rate = jnp.exp(_like(self.log_rate[:, None], decay))
        log_decay = -rate * jax.nn.softplus(decay + _like(self.step_bias, decay))
        return Tokens(q, k, v, log_decay, self.choices.max_beta * jax.nn.sigmoid(beta))

    def recur(
        self, tokens: Tokens, state: Array | None, valid: Array | None, starts: Array | None = None
    ) -> Pair:
        how = Arithmetic(tokens.k.shape[-1] ** -0.5, self.choices.precision)
        heads = jax.tree.map(lambda x: x.swapaxes(-2, -3), tokens)
        output, state = recur(heads, state, valid, starts, how, self.choices.backends)
        return output.swapaxes(-2, -3), state

    def gated_norm(self, output: Array, gate: Array) -> Array:
        x = output.astype(state_type(output.dtype))
        x *= lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.choices.norm_epsilon)
        gate = GATE_ACTIVATIONS[self.choices.gate_activation](gate.astype(x.dtype))
        return (x * _like(self.norm_scale, x) * gate).astype(output.dtype)


def l2_norm(x: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + L2_EPSILON)


def shifted(x: Array) -> Array:
    """Each token's predecessor, and zeros for the first."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 3) + [(1, 0), (0, 0), (0, 0)])[..., :-1, :, :]


def per_token(x: Array) -> Array:
    return x[..., None, None]


def _like(parameter: Array, x: Array) -> Array:
    return lax.expand_dims(parameter.astype(x.dtype), range(x.ndim - parameter.ndim))
