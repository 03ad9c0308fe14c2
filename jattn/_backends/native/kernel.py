"""Calls the C++ kernel on arrays that lie on the grid."""

import itertools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jattn._backends.native import library
from jattn._backends.native.assembler import Program
from jattn._backends.native.layout import Layout
from jattn._core.checks import Shape
from jattn._core.grid import grid_shape
from jattn._core.statistics import Request
from jattn._engine.call import Call
from jattn._engine.plan.tiling import Tiling

_SIDE = 64  # of a tile, as in src/plan.h

_FLOATS = ("float32", "bfloat16", "float16")
# In the order of `Name` in src/call.h: the axes after [*batch, kv_heads], and the types.
_OPERANDS = {
    "q": ("group? T 1 d", _FLOATS),
    "k": ("1 1 stored d", (*_FLOATS, "int8")),
    "v": ("1 1 stored dv", (*_FLOATS, "int8")),
    "k_scale": ("1 1 stored", ("float32",)),
    "v_scale": ("1 1 stored", ("float32",)),
    "runs": ("across? down runs", ("int32",)),
    "pages": ("1 1 1 pages", ("int32",)),
    "entry": ("1 1 1", ("int32",)),
    "list": ("1 1 1 listed", ("int32",)),
    "peak": ("group? T 1", ("float32",)),
    "total": ("group? T 1", ("float32",)),
    "out": ("group? T 1 dv", _FLOATS),
    "d_total": ("group? T 1", ("float32",)),
    "dq": ("group T 1 d", ("float32",)),
    "dk": ("1 1 S d", ("float32",)),
    "dv": ("1 1 S dv", ("float32",)),
    "visits": ("1 1 1 2", ("int32",)),
    "map_row": ("1 T 1", ("int32",)),
    "entropy": ("group T 1", ("float32",)),
    "top_scores": ("group T 1 top", ("float32",)),
    "top_keys": ("group T 1 top", ("int32",)),
    "key_mass": ("group 1 S", ("float32",)),
    "weight_map": ("group 1 1 rows columns", ("float32",)),
}
_SEQ_MAJOR = ("q", "k", "v", "peak", "total", "out", "d_total", "dq", "dk", "dv")


def tile(call: Call) -> Shape:
    """With few queries, the heads of a group share a tile, so each key is read once for all."""
    *leading, group, q_len, k_len = call.shape
    members = max(1, min(group, _SIDE // max(q_len, 1)))
    return (*[1] * len(leading), members, min(q_len, _SIDE), min(k_len, _SIDE))


def launch(
    call: Call,
    program: Program,
    given: dict[str | int, Any],
    results: dict[str | int, Any],
    request: Request | None = None,
) -> dict[str | int, Array]:
    """Runs the backward pass if "dq" is among the results, and that for statistics with a request.

    Results are given by shape and type. The keys are those of `_OPERANDS`, or number the
    program's arrays and then its gradients.
    """
    if reason := library.missing():
        raise RuntimeError(reason)
    rank = call.positions.rank
    # Under `vmap`, a cotangent or the rows may have axes that the call lacks.
    grid = grid_shape([call, results.get("dq"), given.get("peak")], rank)
    runs = given["runs"].shape[-1] if "runs" in given else 1
    top, rows, columns, width = 0, 0, 0, 0
    if request is not None:
        top, (rows, columns), (_, width) = request.top, request.map_shape, request.block
        given = given | {"map_row": request.map_row}
    own_sizes = {"runs": runs, "top": top, "rows": rows, "columns": columns}
    # Of arrays with several entries, the kernel is told the layout of one.
    stacked = call.keys.stored if "entry" in given else {}
    entries = len(given["k"]) if stacked else 1
    one_entry = {x: jax.ShapeDtypeStruct(given[x].shape[1:], given[x].dtype) for x in stacked}
    _check(call, grid, program, given | one_entry | results, own_sizes)
    layouts = {
        name: Layout(x.shape, rank, call.seq_major and name in _SEQ_MAJOR and not stacked)
        for name, x in (given | one_entry | results).items()
    }
    places = [
        (_number(name), *(each * x.dtype.itemsize for each in layouts[name].strides))
        for name, x in (given | results).items()
    ]
    operations = library.operations()
    code = [(operations.index(name), *rest) for name, *rest in program.code]
    widths = call.k.shape[-1], call.v.shape[-1]
    sizes = (*grid, *widths, tile(call)[-3], len(program.arrays), program.registers)
    sizes += runs, _page_size(call), *_list_sizes(call), top, rows, columns, width, entries
    types = [jax.ShapeDtypeStruct(layouts[name].squeezed, x.dtype) for name, x in results.items()]
    found = jax.ffi.ffi_call("jattn_attend", types)(
        *(x.squeeze() if name in stacked else layouts[name].store(x) for name, x in given.items()),
        sizes=np.array(sizes, np.int64),
        places=np.array(places, np.int64).ravel(),
        program=np.array([*itertools.chain(*program.stages, *code)], np.int32),
        scale=np.float32(call.scale),
        instruction_set=library.forced_instruction_set(),
    )
    return {name: layouts[name].restore(x) for name, x in zip(results, found, strict=True)}


def _page_size(call: Call) -> int:
    return call.k.shape[-2] if call.keys.is_paged else 1


def _list_sizes(call: Call) -> tuple[int, int]:
    return (0, 1) if call.key_list is None else (call.key_list.blocks.shape[-1], call.key_list.size)


def _number(name: str | int) -> int:
    return list(_OPERANDS).index(name) if isinstance(name, str) else len(_OPERANDS) + name


def _check(
    call: Call,
    grid: Shape,
    program: Program,
    arrays: dict[str | int, Any],
    own_sizes: dict[str, int],
) -> None:
    """The kernel trusts shapes and types, so a mistake here would read stray memory."""
    *outer, group, q_len, k_len = grid
    sizes = {"group": group, "T": q_len, "S": k_len, "d": call.q.shape[-1], "dv": call.v.shape[-1]}
    if 0 in sizes.values():
        raise ValueError(f"expected sizes of 1 or more, got {sizes}")
    across, down, _ = Tiling(grid[-3:], tile(call)[-3:]).counts
    sizes |= {"across": across, "down": down, "1": 1, "2": 2, **own_sizes}
    sizes |= {"pages": k_len // _page_size(call), "listed": _list_sizes(call)[0]}
    sizes["stored"] = (
        math.prod(call.k.shape[-3:-1]) if call.keys.is_paged else call.k.shape[len(grid) - 1]
    )
    for name, x in arrays.items():
        if isinstance(name, str):
            axes, dtypes = _OPERANDS[name]
        else:
            axes, dtypes = "group? T? S?", ("float32", "int32", "uint32", "bool")
        choices = [(size, 1) for size in outer]
        choices += [(sizes[a[:-1]], 1) if "?" in a else (sizes[a],) * 2 for a in axes.split()]
        shape = x.shape if isinstance(name, str) else x.shape[: len(grid)]
        if len(shape) != len(choices) or not all(map(tuple.__contains__, choices, shape)):
            raise ValueError(f"expected {name} [{outer}, {axes}] with {sizes}, got {x.shape}")
        if x.dtype.name not in dtypes:
            raise TypeError(f"expected {name} in {' or '.join(dtypes)}, got {x.dtype}")
    if not arrays.keys() >= set(range(len(program.arrays) + len(program.gradients))):
        raise ValueError(f"expected all arrays that the program reads or adds to, got {[*arrays]}")
