"""Writes to a bfloat16 cache in place.

On a CPU, the XLA of JAX before 0.11.2 converts a whole bfloat16 array to float32 and back to change
one row of it, whichever operation is used. This file can go with support for those versions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends.native import library
from jattn._core.jax_internals import instantiate_zeros, is_for_export, lower_fun, new_primitive
from jattn._core.varying import match_varying_axes
from jattn._engine.sharding import shards

Scatter = Callable[..., Array]


def store(scatter: Scatter, stored: Array, new: Array, slots: Array) -> Array:
    """`scatter` on [..., heads, capacity, d], [..., heads, seq, d] and [..., 1, seq].

    The capacity and d may each be several axes, as a reshape beside the C++ makes XLA copy.
    """
    arrays = stored, new, slots
    mesh = shards.mesh_of(map(jax.typeof, arrays))
    if (
        jax.__version_info__ >= (0, 11, 2)
        or stored.dtype != jnp.bfloat16
        or shards.may_be_split_by_compiler(mesh)
        or any(mesh.shape[name] > 1 for name in mesh.auto_axes)  # left beside manual ones
    ):
        return scatter(*arrays)
    return _store_p.bind(*match_varying_axes(arrays), scatter=scatter)[0]


def _in_place(stored: Array, new: Array, slots: Array) -> Array:
    *batch, heads = stored.shape[: slots.ndim - 1]
    row = stored.shape[stored.ndim - (new.ndim - slots.ndim) :]
    # The C++ trusts these shapes.
    new = jnp.broadcast_to(new.astype(stored.dtype), (*batch, heads, slots.shape[-1], *row))
    slots = jnp.broadcast_to(slots.astype(jnp.int32), (*batch, 1, slots.shape[-1]))
    return jax.ffi.ffi_call("jattn_store", stored, input_output_aliases={0: 0})(stored, new, slots)


def _result_types(stored: Any, *others: Any, scatter: Scatter) -> list[Any]:
    return [stored]


def _lower(platform: str, context: Any, *arrays: Any, scatter: Scatter) -> Any:
    exported = is_for_export(context)
    able = platform == "cpu" and not exported and context.avals_in[1].size and not library.missing()
    return lower_fun(_in_place if able else scatter, multiple_results=False)(context, *arrays)


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], scatter: Scatter) -> tuple[Any, Any]:
    stored, new, slots = arrays
    differentiated = tuple(map(instantiate_zeros, tangents[:2]))
    return jax.jvp(lambda *rows: [scatter(*rows, slots)], (stored, new), differentiated)


def _batch(arrays: Sequence[Array], axes: Sequence[Any], scatter: Scatter) -> tuple[Any, Any]:
    if any(any(shards.type_spec(x)) for x in arrays):  # only XLA can split the mapped axis
        return [jax.vmap(scatter, tuple(axes))(*arrays)], [0]
    arrays = shards.mapped_axis_first(arrays, axes)
    size = jnp.broadcast_shapes(*(x.shape[:1] for x in arrays))
    return [store(scatter, *(jnp.broadcast_to(x, size + x.shape[1:]) for x in arrays))], [0]


_store_p = new_primitive("jattn_store", _result_types, _lower, _jvp, None, _batch)
