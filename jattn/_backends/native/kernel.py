"""Calls the C++ kernel on arrays that lie on the grid."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jattn._backends.native import library
from jattn._backends.native.assembler import Program
from jattn._backends.native.key_lists import JoinedLayout, QueryBlocks
from jattn._backends.native.layout import Layout
from jattn._core.checks import Shape
from jattn._core.grid import grid_shape
from jattn._core.statistics import Request
from jattn._engine.call import Call

SIDE = 64  # of a tile, as in src/plan.h

_FLOATS = ("float32", "bfloat16", "float16")
# In the order of `Name` in src/call.h: the axes after [*batch, kv_heads], and the types.
_OPERANDS = {
    "q": ("group? T 1 q_width", _FLOATS),
    "k": ("1 1 stored d", (*_FLOATS, "int8")),
    "v": ("1 1 stored dv", (*_FLOATS, "int8")),
    "k_scale": ("1 1 stored", ("float32",)),
    "v_scale": ("1 1 stored", ("float32",)),
    "runs": ("across? down runs", ("int32",)),
    "pages": ("1 1 1 pages", ("int32",)),
    "entry": ("1 1 1", ("int32",)),
    "list": ("1 1 1 listed", ("int32",)),
    "mask_list": ("1 1 1 listed", ("int32",)),
    "weights": ("1 T 1 index_heads", ("float32",)),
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


class _Sizes(NamedTuple):
    """In the order of `named` in src/ffi.cc. `Call` in src/call.h explains them."""

    group: int
    q_len: int
    k_len: int
    d: int
    dv: int
    members: int
    arrays: int
    registers: int
    runs: int
    page_size: int
    entries: int
    index_heads: int
    list_length: int = 0
    list_block: int = 1
    list_queries: int = 1
    last_q_len: int = 0
    top: int = 0
    map_rows: int = 0
    map_columns: int = 0
    keys_per_column: int = 0


def tile(call: Call) -> Shape:
    return _tile(call.shape)


def _tile(grid: Shape) -> Shape:
    """With few queries, the heads of a group share a tile, so each key is read once for all."""
    *leading, group, q_len, k_len = grid
    members = max(1, min(group, SIDE // max(q_len, 1)))
    return (*[1] * len(leading), members, min(q_len, SIDE), min(k_len, SIDE))


def launch(
    call: Call,
    program: Program,
    given: dict[str | int, Any],
    results: dict[str | int, Any],
    request: Request | None = None,
) -> dict[str | int, Array]:
    """Runs one pass: backward for "dq", statistics for a request, `select_keys` for "weights".

    Results are given by shape and type. The keys are those of `_OPERANDS`, or number the
    program's arrays and then its gradients.
    """
    if reason := library.missing():
        raise RuntimeError(reason)
    rank = call.positions.rank
    # Under `vmap`, a cotangent, the rows or the weights may have axes that the call lacks.
    grid = grid_shape([call, results.get("dq"), given.get("peak"), given.get("weights")], rank)
    if request is not None:
        given = given | {"map_row": request.map_row}
    # Of arrays with several entries, the kernel is told the layout of one.
    stacked = call.keys.stored if "entry" in given else {}
    one_entry = {x: jax.ShapeDtypeStruct(given[x].shape[1:], given[x].dtype) for x in stacked}
    arrays = given | one_entry | results
    layouts: dict[str | int, Layout | JoinedLayout] = {
        name: Layout(x.shape, rank, call.seq_major and name in _SEQ_MAJOR and not stacked)
        for name, x in arrays.items()
    }
    own_grid = grid  # as the kernel sees it
    if call.key_list is not None:
        blocks, gathers = QueryBlocks.of(call), "list" in given
        own_grid = grid if gathers else blocks.joined(grid)
        for name, x in arrays.items():
            if name not in ("list", "mask_list", "runs") and blocks.vary_in(x.shape):
                layouts[name] = JoinedLayout(blocks, x.shape, gathers)
    sizes = _sizes(call, own_grid, program, given | results, request)
    _check(call, grid, program, arrays, sizes)
    places = [
        (_number(name), *(each * x.dtype.itemsize for each in layouts[name].strides))
        for name, x in (given | results).items()
    ]
    operations = library.operations()
    code = [(operations.index(name), *rest) for name, *rest in program.code]
    types = [jax.ShapeDtypeStruct(layouts[name].squeezed, x.dtype) for name, x in results.items()]
    found = jax.ffi.ffi_call("jattn_attend", types)(
        *(x.squeeze() if name in stacked else layouts[name].store(x) for name, x in given.items()),
        sizes=np.array([*own_grid[:-3], *sizes], np.int64),
        places=np.array(places, np.int64).ravel(),
        program=np.array([*itertools.chain(*program.stages, *code)], np.int32),
        scale=np.float32(call.scale),
        instruction_set=library.forced_instruction_set(),
    )
    return {name: layouts[name].restore(x) for name, x in zip(results, found, strict=True)}


def _sizes(
    call: Call, grid: Shape, program: Program, arrays: dict[str | int, Any], request: Request | None
) -> _Sizes:
    def last_axis(name: str, otherwise: int) -> int:
        return arrays[name].shape[-1] if name in arrays else otherwise

    group, q_len, k_len = grid[-3:]
    sizes = _Sizes(
        *(group, q_len, k_len, call.k.shape[-1], call.v.shape[-1]),
        members=_tile(grid)[-3],
        arrays=len(program.arrays),
        registers=program.registers,
        runs=last_axis("runs", 1),
        page_size=call.k.shape[-2] if call.keys.is_paged else 1,
        entries=len(arrays["k"]) if "entry" in arrays else 1,
        index_heads=last_axis("weights", 0),
        last_q_len=q_len,
        top=last_axis("top_keys", 0),
    )
    if call.key_list is not None:
        blocks = QueryBlocks.of(call)
        sizes = sizes._replace(
            list_length=call.key_list.blocks.shape[-1],
            list_block=call.key_list.size,
            list_queries=blocks.size,
            last_q_len=blocks.last_size if "list" in arrays else q_len,
        )
    if request is not None:
        (rows, columns), (_, width) = request.map_shape, request.block
        sizes = sizes._replace(
            top=request.top, map_rows=rows, map_columns=columns, keys_per_column=width
        )
    return sizes


def _number(name: str | int) -> int:
    return list(_OPERANDS).index(name) if isinstance(name, str) else len(_OPERANDS) + name


def _check(
    call: Call, grid: Shape, program: Program, arrays: dict[str | int, Any], told: _Sizes
) -> None:
    """The kernel trusts shapes and types, so a mistake here would read stray memory."""
    *outer, group, q_len, k_len = grid
    sizes = {"group": group, "T": q_len, "S": k_len, "d": told.d, "dv": told.dv}
    if 0 in sizes.values():
        raise ValueError(f"expected sizes of 1 or more, got {sizes}")
    sizes |= {"across": -(-group // told.members), "down": -(-told.q_len // SIDE), "1": 1, "2": 2}
    sizes |= {"pages": k_len // told.page_size, "listed": told.list_length, "runs": told.runs}
    sizes |= {"top": told.top, "rows": told.map_rows, "columns": told.map_columns}
    sizes |= {"index_heads": told.index_heads, "q_width": told.d * max(told.index_heads, 1)}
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
