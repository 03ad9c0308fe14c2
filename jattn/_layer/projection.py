"""One projection of the layer. The Flax modules named query, key, value and out call it."""

import math
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jattn._core import qwix
from jattn._core.checks import concrete
from jattn._core.nan import nan_where
from jattn._engine.sharding.shards import names_in, replicate


def project(
    x: Array,
    kernel: Any,
    bias: Array | None,
    *,
    from_heads: bool,
    precision: PrecisionLike,
    out_sharding: Any = None,
) -> Array:
    """[..., features] -> [..., heads, d], or back, in x's type."""
    if isinstance(x, np.ndarray):  # perhaps from `matrix_of`
        is_probe = x.shape in ((1, x.shape[-1]), (x.shape[-1],) * 2) and not x.flags.writeable
        if is_probe and bias is None and not _is_patched():
            identity, zeros = _probes(x.shape[-1], x.dtype)
            if x is identity:
                return kernel.astype(x.dtype)
            if x is zeros:
                return np.zeros((1, *kernel.shape[1:]), x.dtype)  # type: ignore[return-value]
        x = jnp.asarray(x)
    count = 2 if from_heads else 1
    out_sharding = _sharding(x, kernel, from_heads) if out_sharding is None else out_sharding
    if out_sharding is None and not _is_patched():
        return _as_matrix(x, kernel, bias, count, precision)
    # Tools such as Qwix patch dot_general, and look there for the kernel or their own object in its
    # place. So it must arrive unreshaped, and outside any `jax.jit` of ours.
    axes = tuple(range(x.ndim - count, x.ndim)), tuple(range(count))
    kernel = kernel if kernel.dtype == x.dtype else kernel.astype(x.dtype)
    y = jax.lax.dot_general(
        x, kernel, (axes, ((), ())), precision=precision, out_sharding=out_sharding
    )
    return y if bias is None else _add_bias(y, bias)


def matrix_of(
    name: str, projection: Callable[[Any], Array], features: int, dtype: DTypeLike
) -> Array:
    """The kernel of a projection, with whatever LoRA or a user's wrapper adds to it.

    That is its result for the identity matrix, which `project` knows and need not multiply. One
    with a bias has no such matrix: it is refused, or gives NaN if its values are traced.
    """
    matrix, bias = map(projection, _probes(features, jnp.dtype(dtype)))
    if (known := concrete(bias)) is None:
        return nan_where((bias != 0).any(), matrix)
    if known.any():
        raise ValueError(
            f"To decode, the {name} projection must be a plain matrix product, but it adds a bias. "
            "Build the module in its place with use_bias=False."
        )
    return matrix


@cache
def _probes(features: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The identity matrix, and a row of zeros."""
    rows = np.eye(features + 1, features, dtype=dtype)
    rows.flags.writeable = False
    return rows[:-1], rows[-1:]


def check_all_read(kernel: Any, held: Iterable[str]) -> None:
    """Refuse adapters, scales and quantized kernels, unless a rule of Qwix's reads them here."""
    unread = sorted(set(held) - {"kernel", "bias"})
    is_plain = isinstance(kernel, Array | np.ndarray)
    if is_plain and not unread:
        return
    rule = qwix.current_rule()
    if hasattr(rule, "rank"):  # a LoraRule
        unread = [name for name in unread if name not in ("kernel_lora_a", "kernel_lora_b")]
    if getattr(rule, "act_static_scale", False):
        unread = [name for name in unread if not name.endswith(("_scale", "_zero_point"))]
    if not is_plain and getattr(rule, "weight_qtype", None) is None:
        unread.append(f"a kernel of type {type(kernel).__name__}")
    if unread:
        raise ValueError(
            f"A projection holds {', '.join(unread)}, which this call would ignore. If they are "
            "Qwix's, run the layer inside a method that Qwix was applied to, with the rules that "
            "made them."
        )


def _is_patched() -> bool:
    """Has a tool, in any thread, put other code in the place of `dot_general`'s?"""
    code = getattr(jax.lax.dot_general, "__code__", None)
    return code is None or code.co_name != "dot_general"


@partial(jax.jit, static_argnums=(3, 4), inline=True)
def _as_matrix(
    x: Array, kernel: Array, bias: Array | None, count: int, precision: PrecisionLike
) -> Array:
    """The same product. With three axes, XLA would transpose the kernel's gradient in a copy."""
    inputs, outputs = kernel.shape[:count], kernel.shape[count:]
    matrix = kernel.astype(x.dtype).reshape(math.prod(inputs), math.prod(outputs))
    y = jnp.matmul(jax.lax.collapse(x, x.ndim - count), matrix, precision=precision)
    y = y.reshape(*y.shape[:-1], *outputs)
    return y if bias is None else _add_bias(y, bias)


def _sharding(x: Array, kernel: Any, from_heads: bool) -> NamedSharding | None:
    """On an explicit mesh, tokens stay split as they are, and heads are split as in the kernel."""
    of_x, of_kernel = (jax.typeof(each).sharding for each in (x, jax.tree.leaves(kernel)[0]))
    if not any(of_x.spec) and not any(of_kernel.spec):
        return None
    mesh = of_x.mesh if any(of_x.spec) else of_kernel.mesh
    tokens = tuple(of_x.spec)[: -2 if from_heads else -1]
    if from_heads or kernel.ndim == 2:  # the result has no heads
        return NamedSharding(mesh, PartitionSpec(*tokens, None))
    taken = {name for entry in tokens for name in names_in(entry)}
    heads = tuple(name for name in names_in(of_kernel.spec[1]) if name not in taken)
    return NamedSharding(mesh, PartitionSpec(*tokens, heads or None, None))


@jax.jit
def _add_bias(y: Array, bias: Array) -> Array:
    return y + jnp.expand_dims(replicate(bias), range(y.ndim - bias.ndim)).astype(y.dtype)


def split_heads_as(kernel: Any, arrays: Any, axis: int) -> Any:
    """Split the arrays' heads over devices as a kernel's are, if that can be seen."""
    kernel = next(iter(jax.tree.leaves(kernel)), None)
    is_traced = isinstance(kernel, jax.core.Tracer)
    sharding = getattr(jax.typeof(kernel) if is_traced else kernel, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not any(heads := tuple(sharding.spec)[1:2]):
        return arrays
    place: Any = jax.reshard if sharding.mesh.explicit_axes else jax.device_put
    return place(arrays, sharding.update(spec=PartitionSpec(*[None] * axis, *heads)))
