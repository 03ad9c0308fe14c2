"""One thread block: a warpgroup that fetches, and one or two that compute.

JAX's pipeline helper owns the barriers of the streamed tiles. Two are our own. Each computing
warpgroup waits once for its held rows. And two such warpgroups take turns, so that one does its
softmax while the tensor cores work for the other: they meet twice in a step, the second half a
step behind. Both make the same number of steps, even if that is none.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jattn._backends.mosaic.blocks import WARPGROUP_ROWS as ROWS
from jattn._backends.mosaic.layout import Flat, unravel
from jattn._backends.mosaic.spec import Arrays, KernelSpec, Operands, State, Tile

TILE = plgpu.Layout.WGMMA
LAYOUTS = {(0,): TILE.reduce(1), (1,): TILE.reduce(0), (0, 1): TILE}  # by the axes that vary
SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
FETCHING_REGISTERS = 40
ZEROS = plgpu.OOBFillMode.ZEROS  # what a copy gives for rows beyond the end


class Scratch(NamedTuple):
    held: Sequence[Any]  # per warpgroup. Any beyond the held matrices are only for results.
    arrived: Any
    turn: Any


class Block:
    def __init__(self, spec: KernelSpec, operands: Operands, results: State, scratch: Scratch):
        self.spec, self.operands, self.results, self.scratch = spec, operands, results, scratch
        self.warpgroup = lax.axis_index("warpgroup")
        block, tiles = lax.axis_index("block"), spec.grid[-1]
        split, *self.place, tile = unravel(block, spec.grid)
        tile = tiles - 1 - tile if spec.backwards else tile
        self.result_index = lax.div(block, jnp.int32(tiles))
        self.rows = _slice(tile * spec.blocks.warpgroups + self.warpgroup, ROWS)

        self.table_row = operands.order.index([*self.place, tile])
        self.full, needed = (operands.counts.data[self.table_row, i] for i in (0, 1))
        self.first, last = (lax.div(needed * (split + i), jnp.int32(spec.splits)) for i in (0, 1))
        self.steps = (last - self.first) * spec.repeats

    def run(self) -> None:
        streamed = [*self.operands.streamed, *(self.operands.inputs[i] for i in self.spec.staged)]
        plgpu.emit_pipeline_warp_specialized(
            self.step,  # type: ignore[arg-type]
            grid=(self.steps,),
            in_specs=[self.block_spec(x) for x in streamed],
            max_concurrent_steps=self.spec.blocks.stages,
            num_compute_wgs=self.spec.blocks.warpgroups,
            memory_registers=FETCHING_REGISTERS,
            wg_axis="warpgroup",
            compute_context=self.compute,
        )(*(x.data for x in streamed))

    def locate(self, step: Array) -> tuple[list[Array], Array, Array]:
        """A step's place in the leading axes, its tile of columns, and whether that is partial."""
        visit, repeat = (op(step, jnp.int32(self.spec.repeats)) for op in (lax.div, lax.rem))
        visit += self.first
        place = [*self.place[:-1], self.place[-1] + repeat]
        return place, self.operands.order.data[self.table_row, visit], visit >= self.full

    def block_spec(self, x: Flat) -> Any:
        width = x.data.shape[2:]

        def index(step: Array) -> tuple[Array, ...]:
            place, column, _ = self.locate(step)
            return (x.index(place), column, *(jnp.int32(0) for _ in width))

        shape = (None, self.spec.blocks.step, *width)
        transforms = SWIZZLED if width else ()
        return plgpu.BlockSpec(shape, index, transforms=transforms, oob_fill_mode=ZEROS)  # type: ignore[call-arg]

    def compute(self, steps: Callable[[State], State]) -> None:
        spec, operands = self.spec, self.operands
        self.buffers = [x.at[self.warpgroup] for x in self.scratch.held]
        arrived = self.scratch.arrived.at[self.warpgroup]
        for x, buffer in zip(operands.held, self.buffers, strict=False):
            rows = x.data.at[x.index(self.place), self.rows]
            plgpu.copy_gmem_to_smem(rows, buffer, arrived, oob_mode=ZEROS)
        self.constant_inputs = {
            i: self.load(i, self.place, None)
            for i, x in enumerate(operands.inputs)
            if 1 not in spec.axes[i] and (spec.repeats == 1 or x.leading[-1] == 1)
        }
        state = State(
            [_full((ROWS, x.shape[-1]), 0, TILE) for x in self.results.sums],
            [_full((ROWS,), x, LAYOUTS[0,]) for x in spec.running],
        )
        plgpu.barrier_wait(arrived)
        pl.when(self.warpgroup == 1)(self.meet)
        state = steps(state)
        pl.when(self.warpgroup == 0)(self.meet)
        self.store(spec.finish(state))

    def meet(self) -> None:
        if self.spec.blocks.warpgroups > 1:
            plgpu.barrier_arrive(self.scratch.turn)
            plgpu.barrier_wait(self.scratch.turn)

    def step(self, indices: Sequence[Array], *arguments: Any) -> State:
        spec, (*buffers, state) = self.spec, arguments
        count = len(self.operands.streamed)
        streamed, staged = buffers[:count], dict(zip(spec.staged, buffers[count:], strict=True))
        place, column, partial = self.locate(indices[0])
        if self.operands.maybe_nan_keys is not None:
            # The second warpgroup starts this step only after the first has met it, just below.
            pl.when(partial & (self.warpgroup == 0))(lambda: self.clean(streamed, place, column))

        def multiply(*products: Any) -> Arrays:
            for product, held, other in zip(products, self.buffers, streamed, strict=False):
                plgpu.wgmma(product, held, other.transpose((1, 0)))
            self.meet()
            return [product[...] for product in products]

        shape = (ROWS, spec.blocks.step)
        products = pl.run_scoped(
            multiply, *(plgpu.ACC(shape, jnp.float32) for _ in self.operands.held)
        )

        def read(index: int, boolean: bool) -> Array:
            if index in self.constant_inputs:
                value = self.constant_inputs[index]
            elif index in staged:
                value = _load(staged[index], (1,))
            else:
                value = self.load(index, place, column)
            if (axes := spec.axes[index]) != (0, 1):
                value = plgpu.layout_cast(lax.broadcast_in_dim(value, shape, axes), TILE)
            return value != 0 if boolean else value

        def weigh(masked: bool) -> tuple[Arrays, State]:
            value = spec.program.on_tile(
                score=lambda: products[0], input=read, number=functools.partial(_spread, shape)
            )
            allowed = value("allowed") if masked and "allowed" in spec.program.results else None
            if masked and spec.columns % spec.blocks.step:
                offset = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=TILE)
                exists = offset < spec.columns - column * spec.blocks.step
                allowed = exists if allowed is None else allowed & exists
            weights, new = spec.weigh(Tile(products, spec.program, value, allowed), state)
            return [x.astype(streamed[0].dtype) for x in weights], new

        if "allowed" in spec.program.results or spec.columns % spec.blocks.step:
            weights, state = lax.cond(partial, lambda: weigh(True), lambda: weigh(False))
        else:
            weights, state = weigh(False)
        if staged:
            plgpu.commit_smem()  # orders our reads before the copy that will overwrite them
        self.meet()

        def add(sums: Sequence[Any]) -> None:
            for total, weight, i in zip(sums, weights, spec.summed, strict=True):
                plgpu.wgmma(total, weight, streamed[i])

        # run_state waits for the products, so the helper may then release the tiles.
        return state._replace(sums=pl.run_state(add)([plgpu.ACC.init(x) for x in state.sums]))

    def load(self, i: int, place: Sequence[Array], column: Any) -> Array:
        x, axes = self.operands.inputs[i], self.spec.axes[i]
        if not axes:
            return x.data[x.index(place)]
        cuts = [_slice(column, self.spec.blocks.step) if axis else self.rows for axis in axes]
        return _load(x.data.at[x.index(place), *cuts], axes)

    def clean(self, streamed: Sequence[Any], place: Sequence[Array], column: Array) -> None:
        """Overwrite the flagged rows of the streamed tiles, as a weight of 0 times NaN is NaN."""
        assert self.operands.maybe_nan_keys is not None
        maybe_nan_keys, tiles = self.operands.maybe_nan_keys
        parts = self.spec.blocks.step // ROWS

        @pl.when(tiles.data[tiles.index(place), column] != 0)
        def _() -> None:
            for part in range(parts):
                flags = maybe_nan_keys.data.at[
                    maybe_nan_keys.index(place), _slice(column * parts + part, ROWS)
                ]
                flags = _load(flags, (0,))
                for buffer, fill in zip(streamed, self.spec.fills, strict=True):
                    for start in range(0, buffer.shape[1], 64):
                        piece = buffer.at[pl.ds(part * ROWS, ROWS), pl.ds(start, 64)]
                        x = plgpu.layout_cast(piece[...], TILE)
                        replaced = along_rows(flags, x) != 0
                        piece[...] = lax.select(replaced, lax.full_like(x, fill), x)
            plgpu.commit_smem()

    def store(self, state: State) -> None:
        free = list(self.buffers)
        for x, result in zip(state.sums, self.results.sums, strict=True):
            buffer = free.pop([each.shape for each in free].index(x.shape))
            buffer[...] = x.astype(buffer.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffer, result.at[self.result_index, self.rows])
        for x, result in zip(state.running, self.results.running, strict=True):
            result[self.result_index, self.rows] = x
        plgpu.wait_smem_to_gmem(0)


def along_rows(x: Array, like: Array) -> Array:
    """One value per row, as a tile."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, like.shape, (0,)), TILE)


def _load(reference: Any, axes: tuple[int, ...]) -> Array:
    return plgpu.load(reference, layout=LAYOUTS[axes], optimized=False)  # type: ignore[call-arg]


def _slice(tile: Array, size: int) -> Any:
    return pl.ds(pl.multiple_of(tile * size, size), size)


def _full(shape: Sequence[int], value: float, layout: Any) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _spread(shape: Sequence[int], number: Any) -> Array:
    return plgpu.layout_cast(lax.full(shape, number, number.dtype), TILE)
