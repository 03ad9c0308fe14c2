"""A sweep over the tiles as one JAX primitive.

JAX's own rules would save every tile for the backward pass, and run skipped tiles under `vmap`.
Here `vmap` adds a batch axis to the grid, and a derivative is another sweep over the same tiles.
Only when the primitive is lowered does it choose between its loops and a kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.checks import Shape
from jattn._core.grid import grid_shape, sum_to
from jattn._core.jax_internals import (
    Zero,
    drop_unused_results,
    instantiate_zeros,
    is_for_export,
    is_undefined_primal,
    jaxpr_as_fun,
    lower_fun,
    new_primitive,
)
from jattn._core.varying import match_varying_axes
from jattn._engine import device
from jattn._engine.call import Call
from jattn._engine.loops.visit import Loops
from jattn._engine.sharding import shards

Arrays = Sequence[Array]
PlatformKernels = Mapping[str | None, Callable[..., Arrays]]
"""By platform, or None for any: a kernel's pass that computes the same as a sweep's loops.

It takes the results' shapes, then the arrays."""


class Result(NamedTuple):
    """The shape of a result, in a form that holds on each device's share of the grid too."""

    varies: tuple[bool, ...]  # along each axis of the grid
    own_axes: Shape
    dtype: Any

    def shape(self, grid: Shape) -> Shape:
        sizes = (size if varies else 1 for size, varies in zip(grid, self.varies, strict=True))
        return (*sizes, *self.own_axes)

    def shape_in(self, tile: Call, arrays: Arrays) -> Shape:
        """Its part of one tile. Gathered keys differ wherever their lists do."""
        grid = grid_shape(arrays, len(self.varies))
        if tile.key_list is None or not self.varies[-1]:
            return self.shape(grid)
        pairs = zip(self.varies, tile.key_list.blocks.shape, strict=False)
        return self._replace(varies=tuple(x or n > 1 for x, n in pairs)).shape(grid)


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """A function of arrays on the grid, the first of which are the leaves of a call."""

    call_tree: Any
    results: tuple[Result, ...]
    tile: Callable[[Call, str], Shape]  # for the loops, from a call and a platform
    kernels: PlatformKernels = field(default_factory=dict, kw_only=True)
    no_fallback: str = field(default="", kw_only=True)  # if set, the error in place of the loops
    exported: bool = field(default=False, kw_only=True)  # so it may hold no custom call

    def loop(self, loops: Loops, arrays: Arrays) -> Arrays:
        raise NotImplementedError

    def jvp(self, arrays: Arrays, tangents: dict[int, Array]) -> tuple[Arrays, Sequence[Any]]:
        """The results and their tangents, given those of the arrays at some positions."""
        raise NotImplementedError

    def transpose(self, types: Mapping[int, Any]) -> "Sweep":
        """For a sweep that is linear in the arrays at these positions.

        It takes the other arrays and then the cotangents, and gives those arrays' gradients.
        """
        raise NotImplementedError

    def only(self, used: Sequence[bool]) -> "Sweep | None":
        """A sweep with just these results, if that saves work."""
        return None

    def batched(self) -> Self:
        """The same for a grid with one more leading axis."""
        results = tuple(each._replace(varies=(True, *each.varies)) for each in self.results)
        return replace(self, results=results)

    @property
    def rank(self) -> int:
        return len(self.results[0].varies)

    def call(self, arrays: Arrays) -> Call:
        return self.call_tree.unflatten(arrays[: self.call_tree.num_leaves])

    def __repr__(self) -> str:
        return type(self).__name__

    def run(self, platform: str, *arrays: Array) -> list[Array]:
        """One device's share, by the platform's kernel or else by the loops."""
        grid = grid_shape(arrays, self.rank)
        if kernel := self._kernel_for(platform):
            values = kernel([result.shape(grid) for result in self.results], *arrays)
        elif self.no_fallback:
            raise ValueError(self.no_fallback)
        else:
            if platform != "cpu" and self.call(arrays).keys.entry is None:
                # XLA would otherwise keep the forward pass's scores for the backward pass, which
                # takes quadratic memory, and write scalars out as whole tiles. Entries have no
                # backward pass, and the barrier would make XLA copy them.
                arrays = jax.lax.optimization_barrier(arrays)
            call = self.call(arrays).for_platform(platform, self.exported)
            # Under vmap, a tangent or cotangent may have batch axes that the call lacks.
            q = jax.ShapeDtypeStruct((*grid[:-1], *call.q.shape[-2:]), call.q.dtype)
            tile = call.within_one_entry(self.tile(call.replace(q=q), platform))
            values = self.loop(Loops(call, grid, tile, platform), arrays)
        pairs = zip(values, self.results, strict=True)
        return [sum_to(x, result.shape(grid)).astype(result.dtype) for x, result in pairs]

    def zeros(self, grid: Shape, like: Arrays) -> list[Array]:
        """Where to add up the results: in float32 at least."""
        wide = (jnp.float64 if each.dtype == jnp.float64 else jnp.float32 for each in self.results)
        pairs = zip(self.results, wide, strict=True)
        return match_varying_axes(
            [jnp.zeros(each.shape(grid), dtype) for each, dtype in pairs], like
        )

    def _kernel_for(self, platform: str) -> Callable[..., Arrays] | None:
        return self.kernels.get(platform) or self.kernels.get(None)

    def __call__(self, *arrays: Array) -> Arrays:
        arrays, split = match_varying_axes(arrays), None
        platform = device.target(arrays).platform
        # An accelerator's loops span the batch, so XLA can split those by itself.
        opaque = self._kernel_for(platform) or (platform == "cpu" and not self.no_fallback)
        if opaque and shards.may_be_split_by_compiler(shards.mesh_of(map(jax.typeof, arrays))):
            split = _trace_split(self, platform, [jax.typeof(x) for x in arrays])
        return _sweep_p.bind(*arrays, sweep=self, split=split, split_for=platform)


def _trace_split(sweep: Sweep, platform: str, types: Sequence[Any]) -> Any:
    """Traced early, because JAX must find a partitioning rule before it starts lowering."""
    results = _result_types(*types, sweep=sweep)
    run = shards.partitioned(partial(sweep.run, platform), types, results, sweep.rank)
    return jax.make_jaxpr(run)(*types)


def _result_types(*types: Any, sweep: Sweep, **_: Any) -> list[Any]:
    grid, q = grid_shape(types, sweep.rank), types[0]
    unsplit = jax.NamedSharding(shards.mesh_of(types), jax.P())
    return [
        q.update(shape=each.shape(grid), dtype=each.dtype, weak_type=False, sharding=unsplit)
        for each in sweep.results
    ]


def _lower(
    platform: str, context: Any, *arrays: Any, sweep: Sweep, split: Any, split_for: str
) -> Any:
    run: Any = partial(sweep.run, platform)
    if is_for_export(context) and not sweep.no_fallback:
        run = partial(replace(sweep, kernels={}, exported=True).run, platform)
    elif split is not None and platform == split_for:
        run = jaxpr_as_fun(split)
    return lower_fun(run)(context, *arrays)


def _jvp(arrays: Arrays, tangents: Sequence[Any], sweep: Sweep, **_: Any) -> tuple[Any, Any]:
    differentiated = {i: each for i, each in enumerate(tangents) if not isinstance(each, Zero)}
    return sweep.jvp(arrays, differentiated)


def _transpose(cotangents: Any, *arrays: Any, sweep: Sweep, **_: Any) -> list[Array | None]:
    linear = {i: x.aval for i, x in enumerate(arrays) if is_undefined_primal(x)}
    known = [x for i, x in enumerate(arrays) if i not in linear]
    gradients = iter(sweep.transpose(linear)(*known, *map(instantiate_zeros, cotangents)))
    return [next(gradients) if i in linear else None for i in range(len(arrays))]


def _batch(arrays: Arrays, axes: Sequence[int | None], sweep: Sweep, **_: Any) -> tuple[Any, Any]:
    arrays, batched = shards.mapped_axis_first(arrays, axes), sweep.batched()
    grid = grid_shape(arrays, batched.rank)
    if grid[0]:  # the caller has split all the other axes over an explicit mesh, but not this one
        results = shards.on_shards(lambda share: batched(*share), arrays, batched.rank)
    else:
        results = batched.zeros(grid, arrays)
    pairs = zip(results, batched.results, strict=True)
    return [x.astype(result.dtype) for x, result in pairs], [0] * len(results)


def _prune(used: Sequence[bool], *types: Any, sweep: Sweep, split: Any, split_for: str) -> Any:
    if (smaller := sweep.only(used)) is None:
        return None
    split = None if split is None else _trace_split(smaller, split_for, types)
    return {"sweep": smaller, "split": split, "split_for": split_for}


_sweep_p = new_primitive("jattn_sweep", _result_types, _lower, _jvp, _transpose, _batch)
drop_unused_results(_sweep_p, _prune)
