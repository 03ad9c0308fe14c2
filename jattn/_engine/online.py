"""Attention in memory linear in length: the softmax is built up one tile of keys at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.checks import Shape
from jattn._core.jax_internals import Zero
from jattn._engine.call import Call, Output
from jattn._engine.device import Device
from jattn._engine.kernel import GradientShape, Kernel
from jattn._engine.loops import Loops
from jattn._engine.primitive import Arrays, Result, Sweep
from jattn._engine.rows import Rows, finish, finite, nonzero, normalize, row_tangents
from jattn._engine.table import tile_table
from jattn._engine.tile_sum import TileSum
from jattn._engine.tiling import Index

_DEVICES = {"cpu": "a CPU", "cuda": "an NVIDIA GPU", "tpu": "a TPU"}


@dataclass(frozen=True)
class Tiled:
    """A backend that runs the primitive: its loops, or the first kernel that suits the platform."""

    choose_tile: Callable[[Call, str], Shape]
    kernels: tuple[Kernel, ...] = ()
    falls_back: bool = True  # to the loops, on a platform that has no kernel

    def refusal(self, call: Call, device: Device) -> str | None:
        return next(filter(None, (each.refusal(call, device) for each in self.kernels)), None)

    def table(self, call: Call, device: Device) -> Array:
        for kernel in self.kernels:
            if kernel.runs_on(device.platform) or not self.falls_back:
                return tile_table(call, kernel.tile(call))
        return tile_table(call, self.choose_tile(call, device.platform))

    def run(self, call: Call) -> Output:
        return finish(self.rows(call.replace(sinks=None, with_lse=False)), call)

    def rows(self, call: Call) -> Rows:
        arrays, tree = jax.tree.flatten(call)

        def forward(kernel: Kernel, _: list[Shape], *arrays: Array) -> Arrays:
            return kernel.forward(jax.tree.unflatten(tree, arrays))

        output, total = _row_results(call)
        sweep = _OnlineSoftmax(
            tree,
            (output, total, total),
            self.choose_tile,
            self,
            kernels={each.platform: partial(forward, each) for each in reversed(self.kernels)},
            no_fallback="" if self.falls_back else _wrong_device(self.kernels[0]),
        )
        return Rows(*sweep(*arrays))

    def sum_tangents(self, call: Call, rows: Rows, tangents: dict[int, Array]) -> Arrays:
        """How sum(weights * V) and sum(weights) move while peak and total are held still.

        `tangents` are those of the call's leaves, by position. Transposed, this is the usual
        backward pass of flash attention.
        """
        arrays, tree = jax.tree.flatten(call)
        count, differentiated = len(arrays), tuple(tangents)
        paths = [path for path, _ in jax.tree.leaves_with_path(call)]
        fields = {paths[i][0].name for i in differentiated}

        def backward(kernel: Kernel, shapes: list[Shape], *xs: Array) -> Arrays:
            needs = dict(zip(differentiated, map(GradientShape, shapes), strict=True))
            wanted = jax.tree.unflatten(tree, [needs.get(i, False) for i in range(count)])
            gradients = kernel.backward(jax.tree.unflatten(tree, xs[:count]), wanted, *xs[count:])
            leaves = cast(Any, tree).flatten_up_to(gradients)
            return [leaves[i] for i in differentiated]

        able = [each for each in reversed(self.kernels) if fields <= set(each.gradients)]
        kernels = {each.platform: partial(backward, each) for each in able}
        linear = tuple(range(count + 2, count + 2 + len(differentiated)))
        sums = TileSum(tree, _row_results(call), self.choose_tile, _weighted_sums)
        derivative = replace(
            sums.derivative(count + 2, differentiated), transposed=(linear, kernels)
        )
        return derivative(*arrays, rows.peak, rows.total, *tangents.values())


@dataclass(frozen=True, eq=False, repr=False)
class _OnlineSoftmax(Sweep):
    backend: Tiled

    def loop(self, loops: Loops, arrays: Arrays) -> Arrays:
        def visit(index: Index, part: Call, allowed: Array | None, state: Rows) -> Rows:
            part = part.zero_unread(allowed)
            scores = part.masked_scores(allowed)
            peak = jnp.maximum(state.peak, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - finite(peak))
            fade = jnp.exp(state.peak - finite(peak))  # what the earlier tiles are worth now
            output = fade[..., None] * state.output + part.weigh_values(weights)
            return Rows(output, peak, fade * state.total + weights.sum(-1, keepdims=True))

        def visit_row(row: Index, results: list[Array]) -> list[Array]:
            output, peak, total = self.zeros(loops.tiling.tile, arrays)
            state = loops.over_keys(row, visit, Rows(output, peak - jnp.inf, total))
            pairs = zip(results, normalize(state), strict=True)
            return [loops.tiling.add(x, part, row) for x, part in pairs]

        return loops.over_rows(visit_row, self.zeros(loops.tiling.grid, arrays))

    def jvp(self, arrays: Arrays, tangents: dict[int, Array]) -> tuple[Arrays, Sequence[Any]]:
        rows = Rows(*self(*arrays))
        sums = self.backend.sum_tangents(self.call(arrays), rows, tangents)
        output, total = row_tangents(rows, *sums)
        return rows, (output, Zero(jax.typeof(rows.peak).to_tangent_aval()), total)


def _weighted_sums(part: Call, allowed: Array | None, peak: Array, total: Array) -> Arrays:
    part = part.zero_unread(allowed)
    weights = jnp.exp(part.masked_scores(allowed) - peak) * (1 / nonzero(total))
    return part.weigh_values(weights), weights.sum(-1, keepdims=True)


def _row_results(call: Call) -> tuple[Result, Result]:
    varies = (True,) * (call.positions.rank - 1) + (False,)
    return Result(varies, call.v.shape[-1:], call.dtype), Result(varies, (), call.dtype)


def _wrong_device(kernel: Kernel) -> str:
    return (
        f"backend={kernel.name!r} runs only on {_DEVICES.get(kernel.platform or '')}, and this "
        "program is for another device. Use backend='auto', which adapts to the device."
    )
