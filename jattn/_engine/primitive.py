"""A loop over tiles as one JAX primitive.

JAX's own rules would save every tile for the backward pass, and run skipped tiles under `vmap`.
Here `vmap` adds a batch axis to the grid, and a derivative is another loop over the same tiles.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jattn._core.checks import Shape
from jattn._core.grid import grid_shape, map_axes
from jattn._engine import sharding
from jattn._engine.call import Call
from jattn._engine.tiling import Index, Squeezed, Tiling

Arrays = Sequence[Array]
Kernel = Callable[..., Arrays]


class Result(NamedTuple):
    """The shape of a result, in a form that holds on each device's share of the grid too."""

    varies: tuple[bool, ...]  # along each axis of the grid
    own_axes: Shape
    dtype: Any

    def shape(self, grid: Shape) -> Shape:
        sizes = (size if varies else 1 for size, varies in zip(grid, self.varies, strict=True))
        return (*sizes, *self.own_axes)


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """A function of arrays on the grid, the first of which are the leaves of a call."""

    call_tree: Any
    results: tuple[Result, ...]
    tile: Callable[[Call, str], Shape]  # chosen for a call and a platform
    cpu_kernel: Kernel | None  # computes the same as `loop`, faster

    def loop(self, tiling: Tiling, arrays: Arrays) -> Arrays:
        raise NotImplementedError

    def jvp(self, arrays: Arrays, tangents: dict[int, Array]) -> tuple[Arrays, Sequence[Any]]:
        """The results and their tangents, given those of the arrays at some positions."""
        raise NotImplementedError

    def batched(self) -> Self:
        """The same for a grid with one more leading axis."""
        results = tuple(each._replace(varies=(True, *each.varies)) for each in self.results)
        return replace(self, results=results)

    @property
    def rank(self) -> int:
        return len(self.results[0].varies)

    def call(self, arrays: Arrays) -> Call:
        return self.call_tree.unflatten(arrays[: self.call_tree.num_leaves])

    def __call__(self, *arrays: Array) -> Arrays:
        return sharding.on_shards(self._bind, arrays, self.rank)

    def __repr__(self) -> str:
        return type(self).__name__

    def run(self, platform: str, *arrays: Array) -> list[Array]:
        grid = grid_shape(arrays, self.rank)
        if platform == "cpu" and self.cpu_kernel is not None:
            values = self.cpu_kernel(*arrays)
        else:
            # Under vmap, a tangent or cotangent may have batch axes that the call lacks.
            call = self.call(arrays)
            q = jax.ShapeDtypeStruct((*grid[:-1], *call.q.shape[-2:]), call.q.dtype)
            values = self.loop(Tiling(grid, self.tile(call.replace(q=q), platform)), arrays)
        pairs = zip(values, self.results, strict=True)
        return [_sum_to(x, result.shape(grid)).astype(result.dtype) for x, result in pairs]

    def zeros(self, grid: Shape, like: Arrays) -> list[Array]:
        """Where to add up the results: in float32 at least."""
        return [
            sharding.full(each.shape(grid), 0, jnp.promote_types(each.dtype, jnp.float32), like)
            for each in self.results
        ]

    def _bind(self, arrays: Arrays) -> Arrays:
        arrays = sharding.varying_alike(arrays)
        split = None
        if sharding.may_be_split_by_compiler(sharding.mesh_of(map(jax.typeof, arrays))):
            # Traced now, because JAX must find a partitioning rule before it starts lowering.
            results = _result_types(*map(jax.typeof, arrays), sweep=self, split=None)
            run = sharding.partitioned(partial(self.run, "cpu"), arrays, results, self.rank)
            split = jax.make_jaxpr(run)(*arrays)
        return _sweep_p.bind(*arrays, sweep=self, split=split)


@dataclass(frozen=True, eq=False, repr=False)
class TileSum(Sweep):
    """The sum over all tiles of `term(allowed, *the arrays' tiles)`.

    The derivative of a sum is the sum of the derivatives, forward or in reverse. So every order
    of derivative is again a TileSum, linear in memory and skipping the same tiles.
    """

    term: Callable[..., Arrays]
    # For the transpose with respect to the arrays at these positions, if it has a kernel.
    cpu_transpose: tuple[tuple[int, ...], Kernel] | None = None

    def loop(self, tiling: Tiling, arrays: Arrays) -> Arrays:
        inputs: list[Any] = [Squeezed(x) for x in arrays]

        def visit(index: Index, allowed: Array | None, sums: list[Array]) -> list[Array]:
            terms = self.term(allowed, *tiling.cut(inputs, index))
            return [tiling.add(x, term, index) for x, term in zip(sums, terms, strict=True)]

        def visit_row(row: Index, sums: list[Array]) -> list[Array]:
            return tiling.over_keys(self.call(inputs), row, visit, sums)

        return tiling.over_rows(visit_row, self.zeros(tiling.grid, arrays))

    def batched(self) -> Self:
        return replace(super().batched(), term=map_axes(self.term, 1))

    def jvp(self, arrays: Arrays, tangents: dict[int, Array]) -> tuple[Arrays, Arrays]:
        derivative = self.derivative(len(arrays), tuple(tangents))
        return self(*arrays), derivative(*arrays, *tangents.values())

    def derivative(self, count: int, moving: tuple[int, ...]) -> "TileSum":
        """Takes the `count` arrays, then a tangent for each of the positions in `moving`."""

        def term(allowed: Array | None, *tiles: Array) -> Arrays:
            def of_moving(*values: Array) -> Arrays:
                return self.term(allowed, *_put(tiles[:count], moving, values))

            return jax.jvp(of_moving, tuple(tiles[i] for i in moving), tiles[count:])[1]

        return replace(self, term=term, cpu_kernel=None, cpu_transpose=None)

    def transpose(self, types: Sequence[Any], linear: tuple[int, ...]) -> "TileSum":
        """Takes the arrays that are not at a position in `linear`, then the cotangents."""
        known = [i for i in range(len(types)) if i not in linear]
        results = tuple(
            Result(
                tuple(n != 1 for n in each.shape[: self.rank]), each.shape[self.rank :], each.dtype
            )
            for each in (types[i] for i in linear)
        )

        def term(allowed: Array | None, *tiles: Array) -> Arrays:
            def of_linear(*values: Array) -> Arrays:
                arrays = _put(_put(types, known, tiles[: len(known)]), linear, values)
                return list(self.term(allowed, *arrays))

            tile = grid_shape(tiles, self.rank)
            zeros = [sharding.full(each.shape(tile), 0, each.dtype, tiles) for each in results]
            return jax.vjp(of_linear, *zeros)[1](list(tiles[len(known) :]))

        positions, kernel = self.cpu_transpose or ((), None)
        kernel = kernel if positions == linear else None
        return replace(self, results=results, term=term, cpu_kernel=kernel, cpu_transpose=None)


def _put(items: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
    changes = dict(zip(positions, values, strict=True))
    return [changes.get(i, item) for i, item in enumerate(items)]


def _sum_to(x: Array, shape: Shape) -> Array:
    axes = tuple(axis for axis, size in enumerate(shape) if size != x.shape[axis])
    return x.sum(axes, keepdims=True) if axes else x


def _result_types(*types: Any, sweep: Sweep, split: Any) -> list[Any]:
    grid, q = grid_shape(types, sweep.rank), types[0]
    unsplit = jax.NamedSharding(sharding.mesh_of(types), jax.P())
    return [
        q.update(shape=each.shape(grid), dtype=each.dtype, weak_type=False, sharding=unsplit)
        for each in sweep.results
    ]


def _run_on(platform: str, *arrays: Array, sweep: Sweep, split: Any) -> Arrays:
    if platform == "cpu" and split is not None:
        return jaxpr_as_fun(split)(*arrays)
    return sweep.run(platform, *arrays)


def _run_now(*arrays: Array, **params: Any) -> Arrays:
    with jax.disable_jit(False):
        return jax.jit(partial(_sweep_p.bind, **params))(*arrays)


def _jvp(arrays: Arrays, tangents: Sequence[Any], sweep: Sweep, split: Any) -> tuple[Any, Any]:
    moving = {i: each for i, each in enumerate(tangents) if not isinstance(each, ad.Zero)}
    return sweep.jvp(arrays, moving)


def _transpose(cotangents: Any, *arrays: Any, sweep: TileSum, split: Any) -> list[Array | None]:
    linear = tuple(i for i, x in enumerate(arrays) if ad.is_undefined_primal(x))
    known = [x for x in arrays if not ad.is_undefined_primal(x)]
    types = [x.aval if ad.is_undefined_primal(x) else None for x in arrays]
    gradients = sweep.transpose(types, linear)(*known, *map(ad.instantiate_zeros, cotangents))
    return _put([None] * len(arrays), linear, gradients)


def _batch(arrays: Arrays, axes: Sequence[int | None], sweep: Sweep, split: Any) -> tuple[Any, Any]:
    arrays, batched = sharding.mapped_axis_first(arrays, axes), sweep.batched()
    grid = grid_shape(arrays, batched.rank)
    results = batched(*arrays) if grid[0] else batched.zeros(grid, arrays)
    pairs = zip(results, batched.results, strict=True)
    return [x.astype(result.dtype) for x, result in pairs], [0] * len(results)


_sweep_p = Primitive("jattn_sweep")
_sweep_p.multiple_results = True
_sweep_p.def_impl(_run_now)
_sweep_p.def_abstract_eval(_result_types)
ad.primitive_jvps[_sweep_p] = _jvp
ad.primitive_transposes[_sweep_p] = _transpose
batching.primitive_batchers[_sweep_p] = _batch
mlir.register_lowering(_sweep_p, mlir.lower_fun(partial(_run_on, "accelerator")))
mlir.register_lowering(_sweep_p, mlir.lower_fun(partial(_run_on, "cpu")), platform="cpu")
