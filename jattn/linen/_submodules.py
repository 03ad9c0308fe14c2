"""From the description of a layer's parameters to linen's parameters and submodules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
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


class _Group(nn.Module):
    """One level of the parameter tree, such as "query_norm"."""

    declare: Callable[[nn.Module], None] | None

    def setup(self) -> None:  # any other method would stand in `tabulate` in place of the call
        if self.declare:
            self.declare(self)
        self.is_set_up = True

    def parameters(self) -> Any:
        """Calling this gives a group that computes nothing its row in `tabulate`."""
        return self.variables["params"]


class Projection(_Group):
    """A submodule such as "query" or "out", called as Flax's own are."""

    from_heads: bool
    precision: PrecisionLike

    def __call__(self, x: Array, out_sharding: Any = None) -> Array:
        kernel, bias = (nn.unbox(self.get_variable("params", name)) for name in ("kernel", "bias"))
        check_all_read(kernel, self.variables["params"])
        how: Any = {"from_heads": self.from_heads, "precision": self.precision}
        return project(x, kernel, bias, out_sharding=out_sharding, **how)


def bind(layer: Any, expected: Params) -> tuple[Params, dict[str, Projection]]:
    """The layer's parameters, made now if it has none, and its projections.

    Call it in a compact method of a module with `param_dtype`, `logical_axes` and `precision`.
    """
    is_new, projections = not (params := stored(layer)), {}
    for name, item in expected.items():
        if isinstance(item, Parameter):
            if is_new:
                _declare({name: item}, layer, layer)
            continue
        declare = partial(_declare, item, layer) if is_new else None
        if is_projection(item):
            projections[name] = Projection(declare, name == "out", layer.precision, name=name)
            if is_new:
                _ = projections[name].is_set_up  # reading what `setup` defines runs it
        elif is_new:
            _Group(declare, name=name).parameters()
    params = stored(layer) if is_new else params
    check_parameters(params, expected)
    return params, projections


def stored(layer: nn.Module) -> Params:
    if layer.scope is None:  # not bound
        return {}
    return nn.unbox(without_adapters(layer.variables.get("params", {})))


def input_features(layer: nn.Module, projection: str, method: str) -> int:
    """The width of a projection's input, for a method that is not given that input."""
    group = stored(layer).get(projection, {})
    if "kernel" not in group:
        raise ValueError(
            f"{method} needs the parameters: initialize with a plain call, and then use "
            f"apply(variables, ..., method={method!r})."
        )
    return group["kernel"].shape[0]


def _declare(expected: Params, layer: Any, module: nn.Module) -> None:
    for name, item in expected.items():
        named = nn.with_logical_partitioning(item.init, item.axes)
        module.param(
            name, named if layer.logical_axes else item.init, item.shape, layer.param_dtype
        )
