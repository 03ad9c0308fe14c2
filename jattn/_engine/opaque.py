"""Guard a kernel that has one reverse-mode derivative and no dependable rule for `vmap`.

Used bare, cuDNN fails obscurely on other derivatives, and mishandles some mapped arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jattn._core.varying import varying_alike
from jattn._engine import sharding

Kernel = Callable[..., Array]


def first_order(kernel: Kernel, *arrays: Array) -> Array:
    """`kernel(q, k, v, *integers)`: all have the batch first, and the result is shaped like q."""

    def bind(arrays: Sequence[Array]) -> Array:
        arrays = varying_alike(arrays)
        # Traced now, because JAX must find cuDNN's partitioning rule before it starts lowering.
        return _kernel_p.bind(*arrays, kernel=kernel, traced=jax.make_jaxpr(kernel)(*arrays))

    return sharding.on_shards(bind, arrays, rank=2)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "The cuDNN backend has only first-order reverse-mode derivatives (jax.grad, jax.vjp). "
        "For jax.jvp or higher orders, pass backend='tiled'."
    )


def _sealed(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses to be differentiated, and runs one example after the other under `vmap`."""
    sealed = jax.custom_jvp(sequential_vmap(fn))
    sealed.defjvp(_refuse)
    return sealed


def _run(*arrays: Array, kernel: Kernel, traced: Any) -> Array:
    return jaxpr_as_fun(traced)(*arrays)[0]


def _batch(
    arrays: Sequence[Array], axes: Sequence[int | None], kernel: Kernel, traced: Any
) -> tuple[Array, int]:
    def folded(arrays: Sequence[Array]) -> Array:
        leading = jnp.broadcast_shapes(*(x.shape[:2] for x in arrays))
        full = [jnp.broadcast_to(x, (*leading, *x.shape[2:])) for x in arrays]
        return first_order(kernel, *(jax.lax.collapse(x, 0, 2) for x in full)).reshape(
            full[0].shape
        )

    return sharding.on_shards(folded, sharding.mapped_axis_first(arrays, axes), rank=3), 0


def _jvp(
    arrays: Sequence[Array], tangents: Sequence[Any], kernel: Kernel, traced: Any
) -> tuple[Array, Array]:
    trees: list[Any] = []

    def forward(*arrays: Array) -> tuple[Array, list[Array]]:
        output, pullback = jax.vjp(lambda *qkv: kernel(*qkv, *arrays[3:]), *arrays[:3])
        saved, tree = jax.tree.flatten(pullback)
        trees.append(tree)
        return output, saved

    output, saved = _sealed(forward)(*arrays)
    backward = _sealed(lambda cotangent, *saved: trees[0].unflatten(saved)(cotangent))
    moving = {i: x for i, x in enumerate(tangents[:3]) if not isinstance(x, ad.Zero)}
    operands = output, *saved, *moving.values()
    return output, _tangent_p.bind(*operands, backward=backward, moving=tuple(moving))


def _transpose(cotangent: Any, *operands: Any, backward: Any, moving: tuple[int, ...]) -> list[Any]:
    known = operands[: -len(moving)]
    gradients = backward(ad.instantiate_zeros(cotangent), *known[1:])
    return [None] * len(known) + [gradients[i] for i in moving]


_kernel_p = Primitive("jattn_first_order")
_kernel_p.def_impl(_run)
_kernel_p.def_abstract_eval(lambda q, *others, **params: q)
ad.primitive_jvps[_kernel_p] = _jvp
batching.primitive_batchers[_kernel_p] = _batch
mlir.register_lowering(_kernel_p, mlir.lower_fun(_run, multiple_results=False))

# Stands for the output's tangent. It cannot be computed, only transposed into the backward pass.
_tangent_p = Primitive("jattn_first_order_tangent")
_tangent_p.def_impl(_refuse)
_tangent_p.def_abstract_eval(lambda output, *others, **params: output)
ad.primitive_jvps[_tangent_p] = _refuse
ad.primitive_transposes[_tangent_p] = _transpose
batching.primitive_batchers[_tangent_p] = _refuse
mlir.register_lowering(_tangent_p, _refuse)
