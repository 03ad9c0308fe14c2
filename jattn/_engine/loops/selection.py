"""`select_keys` in memory linear in length: a few queries at a time score and rank all keys."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.checks import Shape
from jattn._core.squeezed import Squeezed
from jattn._engine.call import Call
from jattn._engine.loops.visit import ACCELERATOR_SCORES, Loops
from jattn._engine.plan.tiling import Tile
from jattn._engine.primitive.sweep import Arrays, Result, Sweep
from jattn._engine.sharding.shards import on_shards

_CPU_PRODUCTS = 2**22  # in a tile: 16 MiB, which the last cache can hold

CpuKernel = Callable[[Call, Array, Shape], Array]
"""Takes the call, the weights and the result's shape."""


def best_keys(call: Call, weights: Array, top: int, cpu_kernel: CpuKernel | None) -> Array:
    """[..., q_len, 1, top], best first.

    The grid has one head, so that no device gets only some terms of a score. The indexer's heads
    lie along the arrays' own axis instead: q ends in `heads * d`, and `weights` in `heads`.
    """
    arrays, tree = jax.tree.flatten(call)

    def on_cpu(shapes: list[Shape], *arrays: Array) -> Arrays:
        assert cpu_kernel is not None
        return [cpu_kernel(jax.tree.unflatten(tree, arrays[:-1]), arrays[-1], shapes[0])]

    result = Result((True,) * (call.positions.rank - 1) + (False,), (top,), jnp.int32)
    sweep = _SelectKeys(tree, (result,), _tile, kernels={"cpu": on_cpu} if cpu_kernel else {})
    return on_shards(lambda share: sweep(*share), [*arrays, weights], call.positions.rank)[0]


def best_keys_at_once(call: Call, weights: Array, top: int) -> Array:
    """The same for symbolic sizes, which cannot be cut into tiles."""
    scores = jnp.broadcast_to(_scores(call, weights, call.allowed()), call.shape)
    spare = [(0, 0)] * (scores.ndim - 1) + [(0, top)]  # as there may be fewer keys
    best, places = lax.top_k(jnp.pad(scores, spare, constant_values=-jnp.inf), top)
    return jnp.where(best == -jnp.inf, -1, places)[..., None, :]


def _tile(call: Call, platform: str) -> Shape:
    """Whole rows of keys, for as many queries as have products of half the size of q and k."""
    *leading, q_len, k_len = call.shape
    width, d = call.q.shape[-1], call.k.shape[-1]
    if platform == "cpu":
        leading, most = [1] * len(leading), _CPU_PRODUCTS
    else:
        most = ACCELERATOR_SCORES // math.prod(leading)
    inputs = (q_len * width + k_len * d) * call.q.dtype.itemsize // call.dtype.itemsize
    queries = min(inputs // 2, most) // ((width // d + 2) * k_len)
    return (*leading, min(max(queries, 1), q_len), k_len)


@dataclass(frozen=True, eq=False, repr=False)
class _SelectKeys(Sweep):
    """Takes the call's leaves, then the weights."""

    def loop(self, loops: Loops, arrays: Arrays) -> Arrays:
        weights, (top,) = Squeezed(arrays[-1]), self.results[0].own_axes

        def visit(tile: Tile, part: Call, allowed: Array | None, found: Array) -> Array:
            scores = jnp.broadcast_to(_scores(part, tile.cut(weights), allowed), tile.tiling.tile)
            best, places = lax.top_k(scores, min(top, scores.shape[-1]))  # ties keep their order
            numbers = jnp.where(best == -jnp.inf, 0, tile.along(-1)[..., :1] + places + 1)
            spare = [(0, 0)] * (numbers.ndim - 1) + [(0, top - numbers.shape[-1])]
            return tile.add(found, jnp.pad(numbers, spare)[..., None, :])

        # Keys count from 1 here, so that a row which is skipped, or masked as a repeat, adds 0.
        zeros = self.zeros(loops.grid, arrays)[0].astype(jnp.int32)
        return [loops.over_tiles(visit, zeros) - 1]


def _scores(part: Call, weights: Array, allowed: Array | None) -> Array:
    """Fit for ranking: NaN is highest, only masked keys get -inf, and zero has no sign."""
    q, k = part.q[..., 0, :].astype(part.dtype), part.k[..., 0, :, :].astype(part.dtype)
    q = q.reshape(*q.shape[:-1], -1, k.shape[-1])
    products = jnp.einsum("...qhd,...kd->...qhk", q, k, precision=part.precision)
    # Without the axes of size 1: on a CPU, JAX 0.10.2 gets this sum wrong from eight axes on.
    weights = weights.astype(part.dtype).mT
    shape = jnp.broadcast_shapes(weights.shape, products.shape)
    ones = [axis for axis, size in enumerate(shape[:-2]) if size == 1]
    terms = weights.squeeze(ones) * jnp.maximum(part.scale * products.squeeze(ones), 0)
    scores = lax.expand_dims(terms.sum(-2), ones)
    scores = jnp.where(scores == 0, 0, jnp.maximum(scores, jnp.finfo(part.dtype).min))
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    return scores if allowed is None else jnp.where(allowed, scores, -jnp.inf)
