"""Attention split over a mesh of devices: by batch, by heads, by sequence, or all three."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jattn._backends import tiled
from jattn._backends.vendor.kernel import VendorKernel
from jattn._core.checks import check_keywords
from jattn._core.qwix import without_qwix
from jattn._dispatch import choice
from jattn._dispatch.attention import attend, off_grid
from jattn._dispatch.options import KEYWORDS, Options, as_qkv, grid_of, length_of, queries_of
from jattn._engine.device import target
from jattn._engine.keys import Keys
from jattn._engine.loops.online import Tiled
from jattn._engine.plan.key_list import has_selected
from jattn._engine.sharding import sequence_parallel, shards

__all__ = ["attention"]

_Axis = str | tuple[str, ...] | None
_Names = tuple[str, ...]


@without_qwix
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mesh: Mesh | AbstractMesh,
    batch_axis: _Axis = None,
    head_axis: _Axis = None,
    seq_axis: _Axis = None,
    **options: Any,
) -> Any:
    """`jattn.attention`, with each device computing its share on the best backend it has.

    `batch_axis`, `head_axis` and `seq_axis` name the axes of `mesh` that split the first batch
    axis, the heads and the sequence. The arguments are whole arrays, and so is the result, which
    is split in the same way. The other keywords are those of `jattn.attention`.
    """
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must come from jax.make_mesh, got {type(mesh).__name__}.")
    batch, heads, seq = map(shards.names_in, (batch_axis, head_axis, seq_axis))
    names = [*batch, *heads, *seq]
    if not set(names) <= set(mesh.axis_names) or len(set(names)) < len(names):
        raise ValueError(
            f"batch_axis, head_axis and seq_axis must name different axes of the mesh, which has "
            f"{mesh.axis_names}; got {batch_axis!r}, {head_axis!r} and {seq_axis!r}."
        )
    check_keywords("parallel.attention", options, KEYWORDS)
    q, k, v = as_qkv(q, k, v)
    checked = Options.of(queries_of(q), length_of(k), **options)
    return _attend(q, k, v, checked, mesh, batch, heads, seq)


@partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _attend(
    q: Array,
    k: Array,
    v: Array,
    options: Options,
    mesh: Mesh,
    batch: _Names,
    heads: _Names,
    seq: _Names,
) -> Any:
    def devices(names: _Names) -> int:
        return math.prod(mesh.shape[name] for name in names)

    def place(x: Array, spec: PartitionSpec) -> Array:
        if mesh.explicit_axes:
            return jax.reshard(x, NamedSharding(mesh, _only(spec, mesh.explicit_axes)))
        return x

    grid = grid_of(q, k, v)
    if batch and not grid.batch:
        raise ValueError(f"batch_axis needs a batch, but q is [heads, seq, d]: {q.shape}.")
    for what, size, names in (
        ("batch", grid.batch[0] if batch else 0, batch),
        ("number of heads", grid.heads, heads),
        ("number of queries", grid.q_len, seq),
        ("number of keys", grid.k_len, seq),
    ):
        _check_divides(what, size, devices(names), names)
    if 0 in (*q.shape, *v.shape):
        return attend(q, Keys(k, v), options)

    batch_axes = (batch, *[()] * len(grid.batch))[: len(grid.batch)]
    whole = shards.spec(q.shape, (*batch_axes, heads, seq))
    # Devices that share a key/value head each get it, as a head of their own.
    copies = devices(heads) // math.gcd(devices(heads), grid.kv_heads)
    if copies > 1:
        k, v = (place(x, shards.spec(x.shape, (*batch_axes, (), seq))) for x in (k, v))
        k, v = jnp.repeat(k, copies, -3), jnp.repeat(v, copies, -3)
    call = options.on_grid(place(q, whole), Keys(k, v), copies)

    seq = seq if devices(seq) > 1 else ()
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), call)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        device = target()
        backend = choice.choose(options.backend, shapes, device).backend
    call = call.replace(capability=device.capability)
    local: Any = partial(choice.run, options.backend)
    keys: _Names = ()  # the axes that split the keys
    if seq and isinstance(backend, VendorKernel):
        if (grid.kv_heads * copies) % devices(heads + seq) == 0:
            heads, seq = heads + seq, ()  # it needs whole sequences, so trade them for heads
        elif backend.loops is not None:
            backend = tiled.BACKEND
        else:
            raise ValueError(
                f"backend={backend.name!r} needs whole sequences on each device, so the key/value "
                f"heads must be a multiple of {devices(heads + seq)}. Use backend='auto'."
            )
    if seq and isinstance(backend, Tiled) and not has_selected(call):
        call, split = sequence_parallel.prepare(call, seq, devices(seq))
        local, keys = partial(split.attend, backend), seq
    elif seq:  # each device gets all keys
        local = backend.run

    def spec(x: Array) -> PartitionSpec:
        by_query = x.shape[call.positions.rank - 2] > 1
        return shards.spec(x.shape, (*batch_axes, heads, (), seq, () if by_query else keys))

    specs = jax.tree.map(spec, call)
    run = jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=specs.q)

    def split_like_q(x: Array) -> Array:
        spec = PartitionSpec(*tuple(whole)[: x.ndim])
        if mesh.explicit_axes:
            return place(x, spec)
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    result = run(jax.tree.map(place, call, specs))
    return jax.tree.map(split_like_q, off_grid(result, call, q, options))


def _only(spec: PartitionSpec, kept: _Names) -> PartitionSpec:
    entries = (tuple(name for name in shards.names_in(each) if name in kept) for each in spec)
    return PartitionSpec(*(names or None for names in entries))


def _check_divides(what: str, size: int, devices: int, names: _Names) -> None:
    if size % devices:
        below = size - size % devices
        sizes = f"{below} or {below + devices}" if below else f"{devices}"
        raise ValueError(
            f"The {what}, {size}, does not divide over the {devices} devices of {names}. "
            f"Make it a multiple of {devices}, such as {sizes}, or split another axis."
        )
