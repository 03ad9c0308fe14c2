"""The C++ kernel for CPUs, standing in for `tiled`'s forward and backward loops."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.native import kernel, library
from jattn._backends.native.assembler import Operand, Program
from jattn._backends.native.key_lists import QueryBlocks, gathering_pays
from jattn._backends.native.program import Differentiated, translate
from jattn._backends.splitter.values import Unsupported
from jattn._core.checks import Shape
from jattn._core.grid import grid_shape, sum_to
from jattn._core.statistics import Request
from jattn._core.varying import match_varying_axes
from jattn._engine.call import Call
from jattn._engine.device import Device
from jattn._engine.keys import Keys
from jattn._engine.plan.runs import plan_for
from jattn._engine.primitive.kernel import Kernel, Takes
from jattn._engine.rows import Rows
from jattn.masks import _kinds as masks
from jattn.masks._selected import Selected
from jattn.scores import _kinds as scores

_TAKES = Takes(
    dtypes=(jnp.float32, jnp.bfloat16, jnp.float16),
    masks=(
        *(masks.Window, masks.TracedWindow, masks.Chunked, masks.Lengths),
        *(masks.Dense, masks.Padding, masks.Segments, masks.FromFn, masks.Not, masks.Or),
        Selected,
    ),
    modifiers=(scores.SoftCap, scores.Alibi, scores.RelativeBias, scores.FromFn, scores.Shift),
    options=("bias", "dropout", "k_scale", "v_scale", "page_table", "entry"),
)
_GRADIENTS = ("q", "k", "v", "bias", "score_mod")
# Each element of a vector is an array of its own. With more, XLA's matrix products are faster.
_MOST_ARRAYS = 48


def make_kernel() -> Kernel:
    passes, checks = (forward, backward, _GRADIENTS), (_limits, _backward_limits, _too_slow)
    return Kernel("native", "cpu", _TAKES, kernel.tile, *passes, *checks, statistics)


def _limits(call: Call, device: Device) -> str | None:
    if isinstance(call.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "it multiplies in float32, and precision names another algorithm"
    if call.v.shape[-1] == 0:
        return "it takes no values of width 0"
    return library.missing() or _untranslatable(call)


def _backward_limits(call: Call, wanted: Any) -> str | None:
    differentiated = _differentiated(_for_program(wanted))
    return _untranslatable(call, differentiated) or _too_slow(call, differentiated)


def _untranslatable(call: Call, differentiated: Differentiated | None = None) -> str | None:
    try:  # without rows by distance, which a device's share of the sequence cannot use
        translate(_for_program(call), differentiated, by_distance=False)
    except Unsupported as error:
        return f"for each score, the mask or score_mod needs {error}, which it lacks"
    return None


def _too_slow(call: Call, differentiated: Differentiated | None = None) -> str | None:
    program = translate(_for_program(call), differentiated)
    if (arrays := len(program.arrays) + len(program.gradients)) > _MOST_ARRAYS:
        return f"it is slow with {arrays} arrays or vector elements to read for each score"
    return None


def forward(call: Call) -> Rows:
    found = _launch(call, translate(_for_program(call)), {}, _row_results(call))
    return Rows(found["out"], found["peak"], found["total"])


def backward(
    call: Call, wanted: Any, peak: Array, total: Array, d_output: Array, d_total: Array
) -> Call:
    leaves, tree = jax.tree.flatten(_for_program(call))
    rows = {"peak": peak, "total": total, "out": d_output, "d_total": d_total}
    grid = grid_shape((call, rows), call.positions.rank)
    differentiated = _differentiated(_for_program(wanted))
    program = translate(_for_program(call), differentiated)

    def arrays(*tangents: Array) -> list[Array]:
        return [each.evaluate([*leaves, *tangents]) for each in program.gradients]

    # XLA computes the program's arrays from the leaves, so it also takes their gradients back.
    zeros = [jnp.zeros(shape, leaves[i].dtype) for i, shape in differentiated]
    likes, pull_back = jax.vjp(arrays, *match_varying_axes(zeros, leaves))
    numbered = dict(enumerate(likes, len(program.arrays)))
    results = _gradient_results(call, grid, wanted) | {
        number: _floats(_summed_in(operand, x.shape, grid))
        for operand, (number, x) in zip(program.gradients, numbered.items(), strict=True)
    }
    found = _launch(call, program, rows, results)
    sums = [sum_to(found[number], x.shape) for number, x in numbered.items()]
    gradients = pull_back(match_varying_axes(sums, leaves))
    for (i, _), gradient in zip(differentiated, gradients, strict=True):
        leaves[i] = gradient
    others = jax.tree.unflatten(tree, leaves)
    qkv = {name: found[f"d{name}"] for name in "qkv"}
    return call.with_arrays(**qkv, bias=others.bias, score_mod=others.score_mod)


def statistics(
    call: Call, peak: Array, total: Array, request: Request, results: dict[str, Any]
) -> dict[str | int, Array]:
    rows = {"peak": peak, "total": total}
    return _launch(call, translate(_for_program(call)), rows, results, request)


def selects_keys(call: Call, device: Device) -> bool:
    """Does `select_keys` below take this call?"""
    return not (_TAKES.refusal(call) or _limits(call, device) or _too_slow(call))


def select_keys(call: Call, weights: Array, shape: Shape) -> Array:
    """Stands in for the loops of `_engine/loops/selection.py`."""
    given = {"weights": weights.astype(jnp.float32)}
    results = {"top_keys": jax.ShapeDtypeStruct(shape, jnp.int32)}
    return _launch(call, translate(_for_program(call)), given, results)["top_keys"]


def visits(call: Call, rows: Rows | None = None) -> Array:
    """How many tiles the kernel enters, and how many of those it computes, by its own count.

    That is in the forward pass or, given its `rows`, in the backward pass.
    """
    counts = {"visits": jax.ShapeDtypeStruct((*[1] * call.positions.rank, 2), jnp.int32)}
    if rows is None:
        results = _row_results(call) | counts
        return _launch(call, translate(_for_program(call)), {}, results)["visits"].ravel()
    given = {"peak": rows.peak, "total": rows.total, "out": rows.output, "d_total": rows.total}
    results = _gradient_results(call, call.shape, call) | counts
    return _launch(call, translate(_for_program(call), ()), given, results)["visits"].ravel()


def _for_program(call: Call) -> Call:
    """Without what the kernel handles as it reads K and V."""
    return call.replace(keys=Keys(call.k, call.v))


def _launch(
    call: Call, program: Program, given: Any, results: Any, request: Request | None = None
) -> dict[str | int, Array]:
    leaves, rank = jax.tree.leaves(_for_program(call)), call.positions.rank
    keys, stored = call.keys, call.keys_with_entries_first().stored
    if keys.page_table is not None:  # the pool's slots take the place of the keys
        axis = rank - (keys.entry is None)
        stored = {name: lax.collapse(x, axis, axis + 3) for name, x in stored.items()}
        stored["pages"] = keys.page_table
    if keys.entry is not None:
        stored["entry"] = keys.entry
    given = {"q": call.q, **stored, **given}
    given |= enumerate(each.evaluate(leaves) for each in program.arrays)
    if call.key_list is None:
        given |= _plan(call)
    elif gathering_pays(call, kernel.SIDE):
        given["list"] = call.key_list.blocks
    else:
        given["mask_list"] = call.key_list.blocks
        given |= _plan(jax.tree.map(QueryBlocks.of(call).join, call.replace(key_list=None)))
    return kernel.launch(call, program, given, results, request)


def _plan(call: Call) -> dict[str, Array]:
    """No search: the kernel settles doubtful tiles itself, as it evaluates partial ones anyway."""
    if call.readable() is None:
        return {}
    ends, cover = plan_for(call, kernel.tile(call))
    return {"runs": ends << 2 | cover.astype(jnp.int32)}


def _differentiated(wanted: Any) -> Differentiated:
    """The wanted leaves that the program differentiates."""
    others = jax.tree.map(lambda _: False, wanted)
    leaves = jax.tree.leaves(others.replace(bias=wanted.bias, score_mod=wanted.score_mod))
    return tuple((i, each.shape) for i, each in enumerate(leaves) if each is not False)


def _row_results(call: Call) -> dict[Any, Any]:
    rows = (*call.shape[:-1], 1)
    return {"peak": _floats(rows), "total": _floats(rows), "out": _floats(rows + call.v.shape[-1:])}


def _gradient_results(call: Call, grid: Shape, wanted: Any) -> dict[Any, Any]:
    """The kernel sums dk and dv over the examples that share both."""
    shapes = (call.k, call.v, *(x for x in (wanted.k, wanted.v) if x is not False))
    keys = jnp.broadcast_shapes(*(x.shape[:-1] for x in shapes))
    return {
        "dq": _floats((*grid[:-1], 1, call.q.shape[-1])),
        "dk": _floats(keys + call.k.shape[-1:]),
        "dv": _floats(keys + call.v.shape[-1:]),
    }


def _summed_in(operand: Operand, shape: Shape, grid: Shape) -> Shape:
    """The shape in which the kernel sums the gradient of one of the program's arrays."""
    if operand.value.by_distance:  # a row for each example and head, so that threads share none
        return (*grid[:-2], *shape[-3:])
    # One number for a whole row of scores gets a gradient per row, which keeps the sums short.
    return (*grid[:-1], 1) if shape[len(grid) - 1 :] == (1,) else shape


def _floats(shape: Shape) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
