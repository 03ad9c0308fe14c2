"""Writes to a bfloat16 cache in place.

On a CPU, the XLA of JAX before 0.11.2 converts a whole bfloat16 array to float32 and back to change
one row of it, whichever operation is used. This file can go with support for those versions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.native import library
from jattn._core.checks import Shape
from jattn._core.jax_internals import instantiate_zeros, is_for_export, lower_fun, new_primitive
from jattn._core.varying import match_varying_axes
from jattn._engine.sharding import shards

Scatter = Callable[..., Array]


def store(scatter: Scatter, indexed: Shape, stored: Array, new: Array, places: Array) -> Array:
    """`scatter(stored, new, places, indexed)`, which cache/_rows.py describes.

    `new` is [*batch, heads, n, *row], and `places`, [*batch, n, len(indexed)], has each row's index
    along the `indexed` axes of `stored`. Its other leading axes are the batch's and the heads'.
    """
    arrays = stored, new, places
    mesh = shards.mesh_of(map(jax.typeof, arrays))
    if (
        jax.__version_info__ >= (0, 11, 2)
        or stored.dtype != jnp.bfloat16
        or shards.may_be_split_by_compiler(mesh)
        or any(mesh.shape[name] > 1 for name in mesh.auto_axes)  # left beside manual ones
    ):
        return scatter(*arrays, indexed)
    return _store_p.bind(*match_varying_axes(arrays), scatter=scatter, indexed=indexed)[0]


def _in_place(stored: Array, new: Array, places: Array, indexed: Shape) -> Array:
    rows, count = new.shape[: places.ndim], indexed[-1] + 1
    counted = (lax.broadcasted_iota(jnp.int32, rows, axis) for axis in range(len(rows)))
    given = (jnp.broadcast_to(x[..., None, :], rows) for x in jnp.unstack(places, axis=-1))
    indices = jnp.stack([next(given if axis in indexed else counted) for axis in range(count)], -1)
    # The C++ trusts these shapes.
    new = jnp.broadcast_to(new.astype(stored.dtype), rows + stored.shape[count:])
    call = jax.ffi.ffi_call("jattn_store", stored, input_output_aliases={0: 0})
    return call(stored, new, indices.astype(jnp.int32))


def _result_types(stored: Any, *others: Any, **params: Any) -> list[Any]:
    return [stored]


def _lower(platform: str, context: Any, *arrays: Any, scatter: Scatter, indexed: Shape) -> Any:
    exported = is_for_export(context)
    able = platform == "cpu" and not exported and context.avals_in[1].size and not library.missing()
    write: Scatter = _in_place if able else scatter
    return lower_fun(lambda *x: write(*x, indexed), multiple_results=False)(context, *arrays)


def _jvp(
    arrays: Sequence[Array], tangents: Sequence[Any], scatter: Scatter, indexed: Shape
) -> tuple[Any, Any]:
    stored, new, places = arrays
    differentiated = tuple(map(instantiate_zeros, tangents[:2]))
    return jax.jvp(lambda *rows: [scatter(*rows, places, indexed)], (stored, new), differentiated)


def _batch(
    arrays: Sequence[Array], axes: Sequence[Any], scatter: Scatter, indexed: Shape
) -> tuple[Any, Any]:
    if any(any(shards.type_spec(x)) for x in arrays):  # only XLA can split the mapped axis
        return [jax.vmap(lambda *x: scatter(*x, indexed), tuple(axes))(*arrays)], [0]
    arrays = shards.mapped_axis_first(arrays, axes)
    size = jnp.broadcast_shapes(*(x.shape[:1] for x in arrays))
    whole = (jnp.broadcast_to(x, size + x.shape[1:]) for x in arrays)
    return [store(scatter, tuple(axis + 1 for axis in indexed), *whole)], [0]


_store_p = new_primitive("jattn_store", _result_types, _lower, _jvp, None, _batch)
