"""A layer's parameter tree: how it is described, and checked against the one that is held.

A description is a dict of `Parameter`s and of groups, which are dicts of `Parameter`s. A group with
a "kernel" is a projection, and becomes a submodule that tools such as Qwix can find and wrap.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jattn._core.checks import Shape

Initializer = Callable[..., Array]
Params = Mapping[str, Any]
Axes = dict[str, int]  # each axis's logical name and size


def lecun_normal(key: Array, shape: Shape, dtype: DTypeLike = jnp.float32) -> Array:
    """Flax's default for kernels. JAX's own is a closure, which cannot be pickled."""
    return jax.nn.initializers.lecun_normal()(key, shape, dtype)


class Parameter(NamedTuple):
    shape: Shape
    init: Initializer
    axes: tuple[str, ...]

    @classmethod
    def of(cls, axes: Axes, init: Initializer) -> "Parameter":
        return cls(tuple(axes.values()), init, tuple(axes))


def projection(settings: Any, name: str, inputs: Axes, outputs: Axes) -> dict[str, Parameter]:
    """It follows the settings `kernel_init`, `out_kernel_init`, `use_bias` and `bias_init`."""
    init = (name == "out" and settings.out_kernel_init) or settings.kernel_init
    matrix = math.prod(inputs.values()), math.prod(outputs.values())

    def as_matrix(key: Array, shape: Shape, dtype: DTypeLike) -> Array:
        return _reshape(init(key, matrix, dtype), shape)  # so that fan-in comes out right

    group = {"kernel": Parameter.of(inputs | outputs, as_matrix)}
    if settings.use_bias is True or name in (settings.use_bias or ()):
        group["bias"] = Parameter.of(outputs, settings.bias_init)
    return group


def norm(axes: Axes) -> dict[str, Parameter]:
    return {"scale": Parameter.of(axes, jax.nn.initializers.ones)}


def is_projection(item: Any) -> bool:
    return isinstance(item, Mapping) and "kernel" in item


def _reshape(value: Any, shape: Shape) -> Any:
    """Reshape an initializer's value, which Flax's `with_partitioning` may have put in a box."""
    if hasattr(value, "raw_value"):
        return dataclasses.replace(value, raw_value=value.raw_value.reshape(shape))
    return jax.tree.map(lambda x: x.reshape(shape), value)


def without_adapters(held: Params) -> dict[str, Any]:
    """Leave out what LoRA and the like have added to a projection. Its own call checks those."""
    return {
        name: {leaf: item[leaf] for leaf in ("kernel", "bias") if leaf in item}
        if is_projection(item)
        else item
        for name, item in held.items()
    }


def check_parameters(given: Params, expected: Params) -> None:
    """Refuse missing, misshapen and extra parameters. Flax itself would ignore extra ones."""
    have, want = _shapes(given), _shapes(expected)
    if extra := sorted(have.keys() - want.keys()):
        raise ValueError(
            f"The parameters hold {', '.join(extra)}, which this layer would ignore. Set options "
            "such as use_bias, qk_norm, gate and sinks as they were when the parameters were made."
        )
    for name, shape in want.items():
        if have.get(name) != shape:
            found = f"has shape {have[name]}" if name in have else "is missing"
            raise ValueError(
                f"The parameter {name} {found}, but these settings and inputs need {shape}. "
                "Give the layer the settings and feature sizes that the parameters were made with."
            )


def _shapes(tree: Params, prefix: str = "") -> dict[str, Shape]:
    shapes = {}
    for name, item in tree.items():
        if isinstance(item, Mapping):
            shapes.update(_shapes(item, f"{prefix}{name}/"))
        else:
            shapes[prefix + name] = tuple(item.shape)
    return shapes


def compute_dtype(settings: Any, params: Params, *inputs: Any) -> DTypeLike:
    """`settings.dtype`, or else that of the inputs and projections. Norms and sinks don't count."""
    if settings.dtype is not None:
        return settings.dtype
    held = [x for item in params.values() if is_projection(item) for x in item.values()]
    types = {x.dtype for x in (*inputs, *held)} or {jnp.dtype(settings.param_dtype)}
    if len(types) == 1:
        return jax.dtypes.canonicalize_dtype(types.pop())
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*types)


def cache_dtype(settings: Any) -> DTypeLike:
    """The type to compute in, or else one that holds any that the inputs may bring."""
    return jnp.result_type(float) if settings.dtype is None else settings.dtype
