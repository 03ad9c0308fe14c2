"""Attention in memory linear in length: the softmax is built up one tile of keys at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jattn._core.checks import Shape
from jattn._core.jax_internals import Zero
from jattn._core.nan import add_nan, nan_where, split_finite
from jattn._engine import decode_products
from jattn._engine.call import CHECKPOINT_NAME, Call, Output
from jattn._engine.device import Device, target
from jattn._engine.loops.visit import Loops
from jattn._engine.plan.key_list import split
from jattn._engine.plan.search import searched_plan
from jattn._engine.plan.shared_keys import fold_sharers
from jattn._engine.plan.tiling import Tile, Tiling
from jattn._engine.primitive.kernel import GradientShape, Kernel, kernel_calls
from jattn._engine.primitive.sweep import Arrays, Result, Sweep
from jattn._engine.primitive.tile_sum import TileSum
from jattn._engine.rows import Rows, finish, finite, merge, nonzero, normalize, row_tangents

_DEVICES = {"cpu": "a CPU", "cuda": "an NVIDIA GPU", "tpu": "a TPU"}


@dataclass(frozen=True)
class Tiled:
    """A backend that runs the primitive: its loops, or the first kernel that suits the platform."""

    choose_tile: Callable[[Call, str], Shape]
    kernels: tuple[Kernel, ...] = ()
    falls_back: bool = True  # to the loops, on a platform that has no kernel

    def refusal(self, call: Call, device: Device) -> str | None:
        return next(filter(None, (each.refusal(call, device) for each in self.kernels)), None)

    def drawback(self, call: Call, device: Device) -> str | None:
        reasons = (each.drawback(part) for each in self.kernels for part in kernel_calls(call))
        return next(filter(None, reasons), None)

    def skipped(self, call: Call, device: Device) -> Array:
        kernel, read = self._kernel_on(device), []
        for part in (each.call for each in split(call, in_loops=kernel is None)):
            tile = kernel.tile(part) if kernel else self.choose_tile(part, device.platform)
            if part.key_list is None:
                blocks = searched_plan(part, tile).blocks_read().astype(jnp.float32)
                read.append(blocks.mean() / Tiling(part.shape, tile).counts[-1])
            else:
                read.append(jnp.float32(part.key_count / part.shape[-1]))
        return jnp.maximum(1 - sum(read), 0)

    def run(self, call: Call) -> Output:
        return finish(self.rows(call.replace(sinks=None, with_lse=False)), call)

    def rows(self, call: Call) -> Rows:
        if not call.keys.is_indirect:
            return self._merged_rows(call)
        # Pages and entries are read in place. Derivatives are rare there, and go through a copy.
        rows = jax.custom_jvp(self._merged_rows)
        rows.defjvp(partial(jax.jvp, lambda call: self._merged_rows(call.with_gathered_keys())))
        return rows(call)

    def _merged_rows(self, call: Call) -> Rows:
        parts = split(call, in_loops=self._kernel_on(target(call)) is None)
        rows = [jax.tree.map(x.restore, self._rows_of_part(x.call)) for x in parts]
        return rows[0] if len(rows) == 1 else merge(*rows)

    def _kernel_on(self, device: Device) -> Kernel | None:
        usable = (x for x in self.kernels if x.runs_on(device.platform) or not self.falls_back)
        return next(usable, None)

    def _rows_of_part(self, call: Call) -> Rows:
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

        def backward(kernel: Kernel, shapes: list[Shape], *xs: Array) -> Arrays:
            needs = dict(zip(differentiated, map(GradientShape, shapes), strict=True))
            wanted = jax.tree.unflatten(tree, [needs.get(i, False) for i in range(count)])
            gradients = kernel.backward(jax.tree.unflatten(tree, xs[:count]), wanted, *xs[count:])
            leaves = cast(Any, tree).flatten_up_to(gradients)
            return [leaves[i] for i in differentiated]

        able = [x for x in reversed(self.kernels) if not x.backward_refusal(call, differentiated)]
        kernels = {each.platform: partial(backward, each) for each in able}
        linear = tuple(range(count + 2, count + 2 + len(differentiated)))
        sums = TileSum(tree, _row_results(call), self.choose_tile, _weighted_sums)
        transposed = linear, {"kernels": kernels, "before_masked_term": _finite_cotangent}
        derivative = replace(sums.derivative(count + 2, differentiated), transposed=transposed)
        return derivative(*arrays, rows.peak, rows.total, *tangents.values())


@dataclass(frozen=True, eq=False, repr=False)
class _OnlineSoftmax(Sweep):
    backend: Tiled

    def run(self, platform: str, *arrays: Array) -> list[Array]:
        call, unfold = fold_sharers(self.call(arrays))
        return [unfold(x) for x in super().run(platform, *jax.tree.leaves(call))]

    def loop(self, loops: Loops, arrays: Arrays) -> Arrays:
        def visit(tile: Tile, part: Call, allowed: Array | None, sums: Rows) -> Rows:
            part, spoilt = _with_harmless_values(part, allowed)
            old, scores = tile.cut(sums), add_nan(part.modified(part.scaled_scores()), *spoilt)
            scores = scores if allowed is None else jnp.where(allowed, scores, -jnp.inf)
            peak = jnp.maximum(old.peak, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - finite(peak))
            fade = jnp.exp(old.peak - finite(peak))  # what the earlier tiles are worth now
            if part.fused_products:
                weighted = jnp.where(weights == 0, 0, part.value_weights(weights))
                values = decode_products.weigh(weighted, part.v)
            else:
                values = part.weigh_values(weights)
            output = fade[..., None] * old.output + values
            new = Rows(output, peak, fade * old.total + weights.sum(-1, keepdims=True))
            return jax.tree.map(tile.put, sums, new)

        output, peak, total = self.zeros(loops.grid, arrays)
        return normalize(loops.over_tiles(visit, Rows(output, peak - jnp.inf, total)))

    def jvp(self, arrays: Arrays, tangents: dict[int, Array]) -> tuple[Arrays, Sequence[Any]]:
        rows = checkpoint_name(Rows(*self(*arrays)), CHECKPOINT_NAME)
        sums = self.backend.sum_tangents(self.call(arrays), rows, tangents)
        output, total = row_tangents(rows, *sums)
        return rows, (output, Zero(jax.typeof(rows.peak).to_tangent_aval()), total)


def _with_harmless_values(part: Call, allowed: Array | None) -> tuple[Call, list[Array]]:
    """A masked score is replaced, so only V's NaN could get in. It moves to the scores."""
    if allowed is None or part.fused_products:  # in which a weight of 0 cancels it
        return part, []
    if allowed.shape[-3:-1] == (1, 1):  # all queries read the same keys
        return part.zero_unread(allowed), []
    keys, spoilt = part.keys.split_finite(allowed.ndim, "v", "v_scale")
    return part.replace(keys=keys), [spoilt]


def _weighted_sums(part: Call, allowed: Array | None, peak: Array, total: Array) -> Arrays:
    if allowed is not None:
        part, *spoilt = part.split_finite()
    weights = jnp.exp(part.masked_scores(allowed) - peak) * (1 / nonzero(total))
    if allowed is not None:
        weights = jnp.where(allowed, add_nan(weights, *spoilt), 0)
    return part.weigh_values(weights), weights.sum(-1, keepdims=True)


def _finite_cotangent(peak: Array, total: Array, d_output: Array, d_total: Array) -> Arrays:
    """A NaN in a row of `d_output` moves to that row's weights, to which the mask applies."""
    d_output, spoilt = split_finite(d_output, peak.ndim)
    return peak, nan_where(spoilt, total), d_output, d_total


def _row_results(call: Call) -> tuple[Result, Result]:
    varies = (True,) * (call.positions.rank - 1) + (False,)
    return Result(varies, call.v.shape[-1:], call.dtype), Result(varies, (), call.dtype)


def _wrong_device(kernel: Kernel) -> str:
    return (
        f"backend={kernel.name!r} runs only on {_DEVICES.get(kernel.platform or '')}, and this "
        "program is for another device. Use backend='auto', which adapts to the device."
    )
