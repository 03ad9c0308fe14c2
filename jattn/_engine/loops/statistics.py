"""Statistics in memory linear in length: one more pass over the plan, given each row's softmax."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.checks import INT32_MAX, Shape
from jattn._core.grid import map_axes
from jattn._core.squeezed import Squeezed
from jattn._core.statistics import Request, Statistics
from jattn._core.varying import match_varying_axes
from jattn._engine.call import Call
from jattn._engine.loops.online import Tiled
from jattn._engine.loops.visit import Loops
from jattn._engine.plan.key_list import Part, split
from jattn._engine.plan.tiling import Tile
from jattn._engine.primitive.kernel import Kernel
from jattn._engine.primitive.sweep import Arrays, Result, Sweep
from jattn._engine.rows import Rows, finite, nonzero

Best = tuple[Array, Array]
"""Each query's highest scores and their keys, both [..., q_len, 1, n]."""


def from_rows(backend: Tiled, call: Call, rows: Rows, request: Request) -> Statistics:
    """The statistics on the grid. `rows` are from the backend's forward pass, without sinks."""
    call, peak, total = lax.stop_gradient((call, rows.peak, rows.total))
    max_score = jnp.where(total == 0, -jnp.inf, peak)
    # A kernel's running maximum may lose a NaN, but its total never does.
    max_score = jnp.where(jnp.isnan(total) & jnp.isfinite(peak), jnp.nan, max_score)
    if call.sinks is not None:
        sinks = call.sinks.astype(peak.dtype)
        peak = finite(jnp.maximum(max_score, sinks))
        total = total * jnp.exp(max_score - peak) + jnp.exp(sinks - peak)

    parts = [_of_part(backend, x, peak, total, request) for x in split(weights_only(call))]
    sums = {
        name: functools.reduce(jnp.add, (each[name] for each in parts))
        for name in ("entropy", "key_mass", "weight_map")
    }
    scores, keys = functools.reduce(_merge_best, ((x["top_scores"], x["top_keys"]) for x in parts))
    weights = jnp.exp(scores - peak[..., None]) / nonzero(total)[..., None]
    return Statistics(max_score=max_score, top_keys=keys, top_weights=weights, **sums)


def weights_only(call: Call) -> Call:
    """The same softmax over the keys at the least cost. Kernels need a V, so one feature stays."""
    return call.with_arrays(v=call.v[..., :1], dropout=None, sinks=None, with_lse=False)


def _of_part(
    backend: Tiled, part: Part, peak: Array, total: Array, request: Request
) -> dict[str, Array]:
    # Gathered keys give the grid an axis for the blocks of queries, which the sums run over too.
    heads = jax.eval_shape(part.regroup, peak[..., :1, :]).shape
    by_head, dtype = tuple(n > 1 for n in heads[:-2]), peak.dtype
    by_query = (True,) * (len(heads) - 1) + (False,)
    results = {
        "entropy": Result(by_query, (), dtype),
        "top_scores": Result(by_query, (request.top,), dtype),
        "top_keys": Result(by_query, (request.top,), jnp.int32),
        "key_mass": Result((*by_head, False, True), (), dtype),
        "weight_map": Result((*by_head, False, False), request.map_shape, dtype),
    }
    arrays, tree = jax.tree.flatten(part.call)
    sizes, names = request.replace(map_row=None), tuple(results)
    sweep = _Summarize(tree, tuple(results.values()), backend.choose_tile, names, sizes, backend)
    # A total of 0 keeps the queries that only fill a block out of the sums.
    given = part.regroup(peak), part.regroup(total, zeros=True), part.regroup(request.map_row)
    found = dict(zip(names, sweep.with_kernels()(*arrays, *given), strict=True))
    mass, cells = found.pop("key_mass"), found.pop("weight_map")
    return jax.tree.map(part.restore, found) | {
        "key_mass": mass.reshape(*peak.shape[:-2], 1, -1),
        "weight_map": cells.reshape(*peak.shape[:-2], 1, 1, *request.map_shape),
    }


@dataclass(frozen=True, eq=False, repr=False)
class _Summarize(Sweep):
    """Takes the call's leaves, then each query's peak, total and row of the map."""

    names: tuple[str, ...]  # of the results
    sizes: Request
    backend: Tiled

    def with_kernels(self) -> "_Summarize":
        def run(kernel: Kernel, shapes: list[Shape], *arrays: Array) -> Arrays:
            assert kernel.statistics is not None
            *_, peak, total, map_row = arrays
            request = self.sizes.replace(map_row=map_row)
            types = map(jax.ShapeDtypeStruct, shapes, (each.dtype for each in self.results))
            wanted = dict(zip(self.names, types, strict=True))
            found = kernel.statistics(self.call(arrays), peak, total, request, wanted)
            return [found[name] for name in self.names]

        able = (each for each in reversed(self.backend.kernels) if each.statistics)
        return replace(self, kernels={x.platform: functools.partial(run, x) for x in able})

    def only(self, used: Sequence[bool]) -> "_Summarize":
        names, results = tuple(compress(self.names, used)), tuple(compress(self.results, used))
        return replace(self, names=names, results=results).with_kernels()

    def loop(self, loops: Loops, arrays: Arrays) -> Arrays:
        given = [Squeezed(x) for x in arrays[-3:]]

        def visit(tile: Tile, part: Call, allowed: Array | None, state: dict[str, Any]) -> Any:
            (peak, total, map_row), state = tile.cut(given), dict(state)
            scores = jnp.broadcast_to(part.masked_scores(allowed), tile.tiling.tile)
            weights = jnp.exp(scores - peak) * (1 / nonzero(total))
            weights = jnp.where((scores == -jnp.inf) | (total == 0), 0, weights)
            keys = tile.along(-1) if tile.slots is None else tile.slots
            if "entropy" in state:
                terms = weights * (jnp.log(nonzero(total)) - (scores - peak))
                entropy = jnp.where(weights == 0, 0, terms).sum(-1, keepdims=True)
                state["entropy"] = tile.add(state["entropy"], entropy)
            if "best" in state:
                new = _candidates(scores, keys, self.sizes.top, loops.platform)
                best = _merge_best(tile.cut(state["best"]), new)
                state["best"] = jax.tree.map(tile.put, state["best"], best)
            if "key_mass" in state:
                sums, mass = state["key_mass"], weights.sum(-2, keepdims=True)
                state["key_mass"] = sums.at[*tile.rows(sums), keys].add(mass)
            if "weight_map" in state:
                sums = state["weight_map"]
                rows, cells = self._map_rows(weights, map_row, keys)
                state["weight_map"] = sums.at[*tile.rows(sums), 0, rows].add(cells)
            return state

        state: dict[str, Any] = dict(zip(self.names, self.zeros(loops.grid, arrays), strict=True))
        for name in {"top_scores", "top_keys"} & state.keys():  # either one needs the other
            zeros = state.pop(name).astype(arrays[-3].dtype)
            state["best"] = zeros - jnp.inf, zeros.astype(jnp.int32) - 1
        state = loops.over_tiles(visit, state)
        state["top_scores"], state["top_keys"] = state.get("best", (None, None))
        return [state[name] for name in self.names]

    def _map_rows(self, weights: Array, map_row: Array, keys: Array) -> tuple[Array, Array]:
        """The few rows of the map that a tile's queries fall into, and what it adds to them."""
        (rows, columns), (height, width) = self.sizes.map_shape, self.sizes.block
        count = min(rows, -(-(weights.shape[-2] - 1) // height) + 1)
        first = jnp.minimum(map_row[..., :1, :], rows - count)

        def cells(weights: Array, row: Array, column: Array) -> Array:
            by_row = jax.ops.segment_sum(weights, row[:, 0], count)
            return jax.ops.segment_sum(by_row.T, column[0], columns).T

        found = map_axes(cells, self.rank - 2)(weights, map_row - first, keys // width)
        numbers = lax.broadcasted_iota(jnp.int32, (*first.shape[:-1], count), self.rank - 1)
        return first + numbers, found[..., None, :, :]


def _candidates(scores: Array, keys: Array, top: int, platform: str) -> Best:
    """Those of a tile's scores that may be among the best, in any order."""
    # Only on a CPU does `top_k` run on one device's share. Elsewhere XLA would gather the batch.
    if platform == "cpu" and top < scores.shape[-1]:
        scores, places = lax.top_k(scores, top)
        keys = jnp.take_along_axis(keys, places, -1)
    return scores[..., None, :], jnp.broadcast_to(keys, scores.shape)[..., None, :]


def _merge_best(first: Best, second: Best) -> Best:
    """As many as `first` holds, picked one by one. Of equal scores, the earlier key is ahead."""
    scores, keys = (jnp.concatenate(pair, -1) for pair in zip(first, second, strict=True))

    def pick(last: Best, _: None) -> tuple[Best, Best]:
        score, key = (x[..., None] for x in last)
        left = jnp.where((scores < score) | ((scores == score) & (keys > key)), scores, -jnp.inf)
        best = left.max(-1)
        earliest = jnp.where(left == best[..., None], keys, INT32_MAX).min(-1)
        picked = best, jnp.where(best == -jnp.inf, -1, earliest)
        return picked, picked

    start = jnp.full_like(scores[..., 0], jnp.inf), jnp.full_like(keys[..., 0], -1)
    _, picked = lax.scan(pick, match_varying_axes(start, (scores, keys)), length=first[0].shape[-1])
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), picked)
