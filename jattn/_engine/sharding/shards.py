"""Make a computation on the grid run on each device's own share of it.

Every axis of the grid but the keys' can be split without the devices talking to each other.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jattn._core.checks import Shape
from jattn._core.grid import grid_shape
from jattn._core.jax_internals import custom_partitioning
from jattn._core.qwix import without_qwix
from jattn._core.squeezed import Squeezed
from jattn._engine.sharding.fine_mesh import on_fine_mesh

Axes = tuple[tuple[str, ...], ...]
"""For each axis of the grid, the axes of the mesh that split it."""


def spec(shape: Shape, axes: Axes) -> PartitionSpec:
    """How an array on the grid is split: not along an axis that it does not vary on."""
    pairs = zip(shape, axes, strict=False)
    return PartitionSpec(*(names if names and size != 1 else None for size, names in pairs))


def names_in(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def type_spec(x: Any) -> tuple[Any, ...]:
    """How the type of an array, or of a `ShapeDtypeStruct`, says that it is split."""
    return tuple(jax.typeof(x).sharding.spec)


def on_shards(fn: Callable[[Any], Any], arrays: Any, rank: int) -> Any:
    """`fn(arrays)`, per device if their types say that they are sharded (an explicit mesh).

    The results must vary along every sharded axis.
    """
    types = [jax.typeof(x) for x in jax.tree.leaves(arrays)]
    sharded = [each.sharding for each in types if any(each.sharding.spec)]
    if not sharded:
        return fn(arrays)
    mesh = sharded[0].mesh
    axes = _axes_in_use([x.shape for x in types], [x.sharding.spec for x in types], mesh, rank)
    specs = jax.tree.map(lambda x: spec(x.shape, axes), arrays)
    arrays = jax.tree.map(lambda x, s: jax.reshard(x, NamedSharding(mesh, s)), arrays, specs)
    return jax.shard_map(
        fn,
        mesh=mesh,
        in_specs=(specs,),
        out_specs=spec(grid_shape(arrays, rank - 1), axes),
        axis_names=set(mesh.explicit_axes),
    )(arrays)


def replicate(x: Array) -> Array:
    """A small array, on every device of an explicit mesh, so that it suits any operand."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x


def repeat_shared_kv_heads(q: Array, keys: Any) -> Any:
    """`keys`, whose heads are at q's axis for them, with one for each device that shares one.

    An explicit mesh cannot say that one of its axes splits both the groups and each group.
    """
    axis, split = q.ndim - 3, jax.typeof(q).sharding
    devices = math.prod(split.mesh.shape[name] for name in names_in(split.spec[axis]))

    def one(x: Array) -> Array:
        if devices == 1 or x.shape[axis] == 1 or x.shape[axis] % devices == 0:
            return x
        entries = (None if i == axis else each for i, each in enumerate(type_spec(x)))
        x = jax.reshard(x, split.update(spec=PartitionSpec(*entries)))
        return jnp.repeat(x, devices // math.gcd(devices, x.shape[axis]), axis)

    return jax.tree.map(one, keys)


def mesh_of(types: Iterable[Any]) -> AbstractMesh:
    """The mesh in force, or else one that an array's type names. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh(), *(each.sharding.mesh for each in types)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def on_mesh_of(arrays: Any) -> AbstractContextManager[Any]:
    """Make new arrays on these arrays' explicit mesh, even if the caller did not set it."""
    mesh = mesh_of(map(jax.typeof, jax.tree.leaves(arrays)))
    return jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else nullcontext()


def may_be_split_by_compiler(mesh: AbstractMesh) -> bool:
    """Might XLA spread this program over several devices, as on an automatic mesh?"""
    if mesh.empty:
        return jax.device_count() > 1
    return mesh.size > 1 and bool(mesh.auto_axes) and not mesh.manual_axes


def partitioned(
    fn: Callable[..., list[Array]], arrays: Sequence[Any], results: Sequence[Any], rank: int
) -> Callable[..., list[Array]]:
    """Teach XLA to split `fn`, whose loops and foreign calls it would otherwise gather for."""
    added = [tuple(i for i, size in enumerate(x.shape) if size == 1) for x in arrays]
    # XLA calls `partition` while it compiles, under the outermost mesh. If that is explicit, each
    # operation would get a sharding constraint, too late for XLA to take it out again.
    current = jax.sharding.get_abstract_mesh()
    automatic = current.update_axis_types(dict.fromkeys(current.axis_names, AxisType.Auto))

    @without_qwix
    def restored(*squeezed: Array) -> list[Array]:
        return fn(*map(lax.expand_dims, squeezed, added))

    def partition(mesh: Any, squeezed: Any, results: Any) -> tuple[Any, ...]:
        mesh, specs = on_fine_mesh(mesh, squeezed)
        for entries, missing in zip(specs, added, strict=True):
            for axis in missing:
                entries.insert(axis, ())
        axes = _axes_in_use([x.shape for x in arrays], specs, mesh, rank)

        def local(*shards: Array) -> list[Array]:
            with jax.sharding.use_abstract_mesh(automatic):
                parts = restored(*shards)
                for i, result in enumerate(results):
                    pairs = zip(result.shape, axes, strict=False)
                    summed = tuple(name for size, names in pairs if size == 1 for name in names)
                    parts[i] = lax.psum(parts[i], summed)
            return parts

        def sharding(x: Any, without: Shape = ()) -> NamedSharding:
            entries = (each for i, each in enumerate(spec(x.shape, axes)) if i not in without)
            return NamedSharding(mesh, PartitionSpec(*entries))

        return mesh, local, list(map(sharding, results)), tuple(map(sharding, arrays, added))

    unsplit: list[str] = []

    def factors(x: Any, without: Shape = ()) -> str:
        names = []
        for axis, size in enumerate(x.shape):
            if axis < rank - 1 and size != 1:
                names.append(f"grid{axis}")
            elif axis not in without:
                unsplit.append(f"whole{len(unsplit)}")
                names.append(unsplit[-1])
        return " ".join(names)

    rule = f"{', '.join(map(factors, arrays, added))} -> {', '.join(map(factors, results))}"
    split = custom_partitioning(lambda *xs: jax.jit(restored)(*xs))  # jit hides its constants
    split.def_partition(
        partition,
        sharding_rule=rule,
        need_replication_factors=tuple(unsplit),
        decode_shardings=False,
    )
    return lambda *xs: split(*(Squeezed(x).data for x in xs))


def mapped_axis_first(arrays: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """Make `vmap`'s axis a new first batch axis, of size 1 in the arrays that it does not map."""
    pairs = zip(arrays, axes, strict=True)
    return [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]


def _axes_in_use(shapes: Sequence[Shape], specs: Sequence[Any], mesh: Any, rank: int) -> Axes:
    """How some arrays are split now. Where they disagree, the first one wins."""
    axes: list[tuple[str, ...]] = [()] * rank
    for shape, entries in zip(shapes, specs, strict=True):
        for axis, entry in enumerate(tuple(entries)[: rank - 1]):
            names = names_in(entry)
            free = not axes[axis] and not any(name in used for name in names for used in axes)
            devices = math.prod(mesh.shape[name] for name in names)
            if free and shape[axis] != 1 and shape[axis] % devices == 0:
                axes[axis] = names
    return tuple(axes)
