"""Give a kernel its shared memory and results, and run it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jattn._backends.mosaic.blocks import SHARED_BYTES, WARPGROUP_ROWS
from jattn._backends.mosaic.interpreter import interpreted
from jattn._backends.mosaic.layout import Flat, round_up
from jattn._backends.mosaic.pipeline import SWIZZLED, Block, Scratch
from jattn._backends.mosaic.spec import Given, KernelSpec, Operands, State, arrange


def launch(spec: KernelSpec, given: Given, interpret: bool) -> State:
    """The last state of every row: arrays that start with [splits, *leading, rows]."""
    axes = [tuple(axis for axis in (0, 1) if x.shape[axis - 2] > 1) for x in given.inputs]
    operands = arrange(spec, given)
    kernel = functools.partial(_kernel, replace(spec, axes=axes), interpret)
    if interpret:
        state = interpreted(kernel, operands, _result_types(spec, operands))
    else:
        state = kernel(operands)

    def unflatten(x: Array) -> Array:
        return x.reshape(*spec.grid[:-1], *x.shape[1:])

    rows, widths = spec.shape[-2], (given.streamed[i].shape[-1] for i in spec.summed)
    sums = [x[:, :rows, :width] for x, width in zip(state.sums, widths, strict=True)]
    return jax.tree.map(unflatten, State(sums, [x[:, :rows] for x in state.running]))


def _kernel(spec: KernelSpec, interpret: bool, operands: Operands) -> State:
    blocks, results = spec.blocks, _result_types(spec, operands)
    widths = _widths(operands.held)
    widths += [x.shape[-1] for x in results.sums if x.shape[-1] not in widths]
    rows, dtype = (blocks.warpgroups, WARPGROUP_ROWS), results.sums[0].dtype
    scratch = Scratch(
        [plgpu.SMEM((*rows, width), dtype, transforms=SWIZZLED) for width in widths],
        plgpu.Barrier(num_arrivals=len(operands.held), num_barriers=blocks.warpgroups),
        plgpu.Barrier(num_arrivals=blocks.warpgroups),
    )

    # Inputs with one number per column are fetched ahead too, as far as there is room for them.
    sizes = (x.data.dtype.itemsize for x in operands.inputs)
    vectors = [i for i, size in enumerate(sizes) if spec.axes[i] == (1,) and size == 4]
    room = SHARED_BYTES - blocks.bytes(widths, _widths(operands.streamed))
    spec = replace(spec, staged=vectors[: room // round_up(4 * blocks.stages * blocks.step, 1024)])

    with jax.enable_x64(False):  # JAX's pipeline helper fails with it
        return plgpu.kernel(
            lambda *references: Block(spec, *references).run(),
            out_type=[results],
            scratch_types=[scratch],
            grid=(math.prod(spec.grid),),  # only the first axis of a launch may exceed 65,535
            grid_names=("block",),
            num_threads=blocks.warpgroups + 1,
            thread_name="warpgroup",
            kernel_name=f"jattn_{spec.name}",
            compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
            interpret=_checking() if interpret else None,
        )(operands)[0]


def _checking() -> Any:
    return plgpu.InterpretGPUParams(detect_races=True)  # type: ignore[attr-defined]


def _result_types(spec: KernelSpec, operands: Operands) -> State:
    """Whole tiles, so that no store is out of bounds."""
    rows = math.prod(spec.grid[:-1]), spec.grid[-1] * spec.blocks.held
    summed = (operands.streamed[i].data for i in spec.summed)
    return State(
        [jax.ShapeDtypeStruct((*rows, x.shape[-1]), x.dtype) for x in summed],
        [jax.ShapeDtypeStruct(rows, jnp.float32) for _ in spec.running],
    )


def _widths(matrices: Sequence[Flat]) -> list[int]:
    return [x.data.shape[-1] for x in matrices]
