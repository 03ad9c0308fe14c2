"""Attention in memory linear in length: the softmax is built up one tile of keys at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jattn._core.checks import Shape
from jattn._engine.call import Call
from jattn._engine.primitive import Arrays, Result, Sweep, TileSum
from jattn._engine.tiling import Index, Squeezed, Tiling, accelerator_tile, cpu_tile


class Rows(NamedTuple):
    """Each query's attention over some keys. Its weights are exp(score - peak) / total.

    Peak and total are not folded into one log-sum-exp, which a huge finite bias would round away.
    """

    output: Array
    peak: Array  # only a shift, so it has no derivative
    total: Array  # 0 for a row that read nothing


class CpuKernel(NamedTuple):
    """Compiled stand-ins for the forward loop, and for the one that gives dq, dk and dv."""

    forward: Callable[[Call], Rows]
    backward: Callable[[Call, Array, Array, Array, Array], Arrays]


def tile_for(call: Call, platform: str) -> Shape:
    return cpu_tile(call) if platform == "cpu" else accelerator_tile(call)


@dataclass(frozen=True)
class Tiled:
    choose_tile: Callable[[Call, str], Shape] = tile_for
    kernel: CpuKernel | None = None

    def refusal(self, call: Call) -> str | None:
        return None

    def tile(self, call: Call) -> Shape:
        return self.choose_tile(call, jax.default_backend())

    def run(self, call: Call) -> Array:
        return with_sinks(self.rows(call.replace(sinks=None)), call.sinks)

    def rows(self, call: Call) -> Rows:
        arrays, tree = jax.tree.flatten(call)
        kernel = self.kernel
        forward = (
            None if kernel is None else lambda *xs: kernel.forward(jax.tree.unflatten(tree, xs))
        )
        output, total = _row_results(call)
        sweep = _OnlineSoftmax(tree, (output, total, total), self.choose_tile, forward, self)
        return Rows(*sweep(*arrays))

    def sum_tangents(self, call: Call, rows: Rows, tangents: dict[int, Array]) -> Arrays:
        """How sum(weights * V) and sum(weights) move while peak and total are held still.

        `tangents` are those of the call's leaves, by position. Transposed, this is the usual
        backward pass of flash attention.
        """
        arrays, tree = jax.tree.flatten(call)
        count, moving, kernel = len(arrays), tuple(tangents), self.kernel

        def term(allowed: Array | None, *tiles: Array) -> Arrays:
            part, (peak, total) = jax.tree.unflatten(tree, tiles[:count]), tiles[count:]
            part = part.without_unread(allowed)
            weights = jnp.exp(part.masked_scores(allowed) - peak) * (1 / _nonzero(total))
            return part.weigh_values(weights), weights.sum(-1, keepdims=True)

        def backward(*xs: Array) -> Arrays:
            assert kernel is not None
            gradients = kernel.backward(jax.tree.unflatten(tree, xs[:count]), *xs[count:])
            return [gradients[i] for i in moving]

        sums = TileSum(tree, _row_results(call), self.choose_tile, None, term)
        derivative = sums.derivative(count + 2, moving)
        if kernel is not None and max(moving) < 3:  # q, k and v are the first leaves
            linear = tuple(count + 2 + i for i in range(len(moving)))
            derivative = replace(derivative, cpu_transpose=(linear, backward))
        return derivative(*arrays, rows.peak, rows.total, *tangents.values())


@dataclass(frozen=True, eq=False, repr=False)
class _OnlineSoftmax(Sweep):
    backend: Tiled

    def loop(self, tiling: Tiling, arrays: Arrays) -> Arrays:
        call = jax.tree.map(Squeezed, self.call(arrays))

        def visit(index: Index, allowed: Array | None, state: Rows) -> Rows:
            part = tiling.cut(call, index).without_unread(allowed)
            scores = part.masked_scores(allowed)
            peak = jnp.maximum(state.peak, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - _finite(peak))
            fade = jnp.exp(state.peak - _finite(peak))  # what the earlier tiles are worth now
            output = fade[..., None] * state.output + part.weigh_values(weights)
            return Rows(output, peak, fade * state.total + weights.sum(-1, keepdims=True))

        def visit_row(row: Index, results: list[Array]) -> list[Array]:
            output, peak, total = self.zeros(tiling.tile, arrays)
            state = tiling.over_keys(call, row, visit, Rows(output, peak - jnp.inf, total))
            pairs = zip(results, normalize(state), strict=True)
            return [tiling.add(x, part, row) for x, part in pairs]

        return tiling.over_rows(visit_row, self.zeros(tiling.grid, arrays))

    def jvp(self, arrays: Arrays, tangents: dict[int, Array]) -> tuple[Arrays, Sequence[Any]]:
        rows = Rows(*self(*arrays))
        sums = self.backend.sum_tangents(self.call(arrays), rows, tangents)
        output, total = row_tangents(rows, *sums)
        return rows, (output, ad.Zero(jax.typeof(rows.peak).to_tangent_aval()), total)


def normalize(sums: Rows) -> Rows:
    """Divide the weighted sum of the values by the total."""
    total = sums.total[..., None]
    output = jnp.where(total == 0, 0, sums.output / _nonzero(total))
    return Rows(output, _finite(sums.peak), sums.total)


def merge(first: Rows, second: Rows) -> Rows:
    """Attention over two sets of keys, from attention over each."""
    peaks = [jnp.where(each.total == 0, -jnp.inf, each.peak) for each in (first, second)]
    peak = jnp.maximum(*peaks)
    a, b = (
        each.total * jnp.exp(x - _finite(peak))
        for each, x in zip((first, second), peaks, strict=True)
    )
    return normalize(Rows(a[..., None] * first.output + b[..., None] * second.output, peak, a + b))


def row_tangents(rows: Rows, d_values: Array, d_weights: Array) -> tuple[Array, Array]:
    """The quotient rule: from `sum_tangents` to the tangents of the output and the total."""
    # Transposed, this sums a product. The select keeps XLA from making that one tiny matrix
    # product per row, which takes ten times as long.
    shift = jnp.broadcast_to(-d_weights[..., None], rows.output.shape)
    shift = jnp.where(rows.total[..., None] == 0, 0, shift)
    return d_values + shift * rows.output, d_weights * rows.total


def with_sinks(rows: Rows, sinks: Array | None) -> Array:
    """Shrink the output to the share of the softmax that the sink leaves to the keys."""
    if sinks is None:
        return rows.output
    lead = rows.peak - sinks.astype(rows.peak.dtype) + jnp.log(_nonzero(rows.total))
    return rows.output * jax.nn.sigmoid(lead)[..., None]


def _row_results(call: Call) -> tuple[Result, Result]:
    varies = (True,) * (call.cells.rank - 1) + (False,)
    return Result(varies, call.v.shape[-1:], call.dtype), Result(varies, (), call.dtype)


def _finite(peak: Array) -> Array:
    return jnp.where(peak == -jnp.inf, 0, peak)


def _nonzero(total: Array) -> Array:
    return jnp.where(total == 0, 1, total)
