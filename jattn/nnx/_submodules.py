"""From the description of a layer's parameters to NNX's parameters and submodules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import linen, nnx
from jax import Array
from jax.lax import PrecisionLike

from jattn._layer.parameters import (
    Parameter,
    Params,
    check_parameters,
    is_projection,
    without_adapters,
)
from jattn._layer.projection import check_all_read, project


class _Group(nnx.Module):
    """One level of the parameter tree, such as "query_norm"."""


class Projection(_Group):
    """A submodule such as `query` or `out`, called as Flax's own are."""

    def __init__(self, from_heads: bool, precision: PrecisionLike) -> None:
        self.from_heads, self.precision = from_heads, precision

    def __call__(self, x: Array, out_sharding: Any = None, **changes: PrecisionLike) -> Array:
        precision = changes.get("precision", self.precision)
        return _project(self, self.from_heads, precision, x, out_sharding)


_Group.__module__ = Projection.__module__ = "jattn.nnx"  # where pickles name them


def declare(module: nnx.Module, expected: Params, settings: Any, rngs: nnx.Rngs) -> None:
    """Make the parameters, by the settings `param_dtype`, `logical_axes` and `precision`."""
    for name, item in expected.items():
        child: Any
        if isinstance(item, Parameter):
            value = item.init(rngs.params(), item.shape, settings.param_dtype)
            child = (
                _with_logical_axes(value, item.axes) if settings.logical_axes else nnx.Param(value)
            )
        else:
            precision = settings.precision
            precision = tuple(precision) if isinstance(precision, list) else precision
            child = Projection(name == "out", precision) if is_projection(item) else _Group()
            declare(child, item, settings, rngs)
        setattr(module, name, child)


def bind(
    layer: nnx.Module, expected: Params, precision: PrecisionLike
) -> tuple[Params, dict[str, Callable[..., Array]]]:
    """The layer's projections, and its parameters less those of any that the user has replaced."""
    held = vars(layer)
    projections = {name: held[name] for name, item in expected.items() if is_projection(item)}
    replaced = {name for name, each in projections.items() if not isinstance(each, _Group)}
    params = without_adapters(
        {
            name: _values(item, expected.get(name, ()))
            for name, item in held.items()
            if name not in replaced and (name in expected or isinstance(item, _Group))
        }
    )
    check_parameters(params, {n: item for n, item in expected.items() if n not in replaced})
    for name in projections.keys() - replaced:
        if not isinstance(each := projections[name], Projection):  # from an older pickle
            projections[name] = partial(_project, each, name == "out", precision)
        elif each.precision != precision:  # it was set later
            projections[name] = partial(each, precision=precision)
    return params, projections


def _values(item: Any, expected: Any) -> Any:
    if not isinstance(item, nnx.Module):
        return _value(item)
    names = {"kernel", "bias", "scale", *expected}
    return {n: _value(x) for n, x in vars(item).items() if n in names and x is not None}


def _value(item: Any) -> Any:
    """A user may have put a plain array, or a variable of any type, in a parameter's place."""
    return item[...] if isinstance(item, nnx.Variable) else item


def _project(
    group: _Group, from_heads: bool, precision: PrecisionLike, x: Array, out_sharding: Any = None
) -> Array:
    held = vars(group)
    kernel, bias = _value(held.get("kernel")), _value(held.get("bias"))
    check_all_read(kernel, (name for name, each in held.items() if isinstance(each, nnx.Param)))
    return project(
        x, kernel, bias, from_heads=from_heads, precision=precision, out_sharding=out_sharding
    )


def _with_logical_axes(value: Array, axes: tuple[str, ...]) -> nnx.Param:
    """Sharded by the rules in force. NNX would insist on a mesh, and a rule for each axis."""
    spec = linen.logical_to_mesh_axes(axes)
    if spec and any(spec) and not jax.sharding.get_abstract_mesh().empty:
        value = nnx.Param(value, out_sharding=tuple(spec))[...]
    return nnx.Param(value, out_sharding=axes, eager_sharding=False)
