"""A pass of `tiled` or `native` as one JAX primitive.

`jax.custom_vjp` would rule out forward mode, and would choose the kernel before the platform is
known. Here the derivative of the forward pass is a pass that is linear in the tangents, and its
transpose is the backward pass. Any further derivative is JAX's own, of `tiled`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.jax_internals import (
    Zero,
    instantiate_zeros,
    is_for_export,
    is_undefined_primal,
    jaxpr_as_fun,
    lower_fun,
    new_primitive,
)
from jattn._core.varying import match_varying_axes
from jattn._engine import device
from jattn._engine.sharding import shards
from jattn._linear import native, tiled
from jattn._linear.operands import Arithmetic, Pair, Tokens

Arrays = Sequence[Array]


@dataclass(frozen=True)
class Pass:
    """A function of flat arrays, of which the first are the leaves of `(tokens, state)`."""

    tree: Any
    how: Arithmetic
    kernel: bool  # use the C++ where it can run
    falls_back: bool
    kind: str = "forward"
    # The "tangent" pass takes the tangents of these leaves next. The "backward" pass takes the two
    # cotangents, and gives these leaves' gradients.
    moving: tuple[int, ...] = ()

    def __call__(self, *arrays: Array) -> list[Array]:
        arrays, split = match_varying_axes(arrays), None
        types = [jax.typeof(x) for x in arrays]
        on_cpu = self.uses_kernel and device.target(arrays).platform == "cpu"
        if on_cpu and shards.may_be_split_by_compiler(shards.mesh_of(types)):
            # Traced now, because JAX must find a partitioning rule before it starts lowering.
            results, rank = _result_types(*types, of=self), types[0].ndim - 2
            run = shards.partitioned(partial(self.run, native), types, results, rank)
            split = jax.make_jaxpr(run)(*types)
        return list(_pass_p.bind(*arrays, of=self, split=split))

    @property
    def uses_kernel(self) -> bool:
        return self.kernel and self.kind != "tangent"

    def run(self, backend: Any, *arrays: Array) -> list[Array]:
        leaves, rest = arrays[: self.tree.num_leaves], arrays[self.tree.num_leaves :]
        tokens, state = self.tree.unflatten(leaves)
        if self.kind == "forward":
            return list(backend.forward(tokens, state, self.how))
        if self.kind == "backward":
            gradients, d_state = backend.backward(tokens, state, rest, self.how)
            every = jax.tree.leaves((tokens.with_floats(gradients), d_state))
            return [every[i] for i in self.moving]
        forward = partial(replace(self, kind="forward").run, backend)
        return _jvp_of(forward, leaves, dict(zip(self.moving, rest, strict=True)))[1]

    def check_falls_back(self, job: str) -> None:
        if not self.falls_back:
            raise ValueError(f"backend='native' cannot do {job}. Use backend='auto' or 'tiled'.")


def forward(tokens: Tokens, state: Array, how: Arithmetic, kernel: bool, falls_back: bool) -> Pair:
    leaves, tree = jax.tree.flatten((tokens, state))
    output, state = Pass(tree, how, kernel, falls_back)(*leaves)
    return output, state


def _jvp_of(fn: Any, arrays: Arrays, tangents: dict[int, Array]) -> tuple[Any, list[Array]]:
    def of_moving(moving: dict[int, Array]) -> Any:
        return fn(*(moving.get(i, x) for i, x in enumerate(arrays)))

    return jax.jvp(of_moving, ({i: arrays[i] for i in tangents},), (tangents,))


def _result_types(*types: Any, of: Pass, **_: Any) -> list[Any]:
    if of.kind == "backward":
        return [types[i].update(weak_type=False) for i in of.moving]
    tokens, state = of.tree.unflatten(types[: of.tree.num_leaves])
    output = tokens.q.update(shape=tokens.output_shape, weak_type=False)
    return [output, state.update(weak_type=False)]


def _lower(platform: str, context: Any, *arrays: Any, of: Pass, split: Any) -> Any:
    run: Any = partial(of.run, tiled)
    if of.uses_kernel and platform == "cpu" and not (is_for_export(context) and of.falls_back):
        run = partial(of.run, native) if split is None else jaxpr_as_fun(split)
    else:
        of.check_falls_back("forward mode" if platform == "cpu" else "any work off a CPU")
    return lower_fun(run)(context, *arrays)


def _jvp(arrays: Arrays, tangents: Sequence[Any], of: Pass, **_: Any) -> tuple[Any, Any]:
    moving = {i: each for i, each in enumerate(tangents) if not isinstance(each, Zero)}
    if of.kind == "forward":
        tangent = replace(of, kind="tangent", moving=tuple(moving))
        return of(*arrays), tangent(*arrays, *moving.values())
    of.check_falls_back("second derivatives")
    return _jvp_of(partial(of.run, tiled), arrays, moving)


def _transpose(cotangents: Any, *arrays: Any, of: Pass, **_: Any) -> list[Array | None]:
    count = of.tree.num_leaves
    backward = replace(of, kind="backward")
    gradients = backward(*arrays[:count], *map(instantiate_zeros, cotangents))
    pairs = zip(gradients, arrays[count:], strict=True)
    return [None] * count + [gradient if is_undefined_primal(x) else None for gradient, x in pairs]


def _batch(arrays: Arrays, axes: Sequence[int | None], of: Pass, **_: Any) -> tuple[Any, Any]:
    def whole(arrays: Arrays) -> list[Array]:
        (size,) = jnp.broadcast_shapes(*(x.shape[:1] for x in arrays))
        return of(*(jnp.broadcast_to(x, (size, *x.shape[1:])) for x in arrays))

    arrays = shards.mapped_axis_first(arrays, axes)
    results = shards.on_shards(whole, arrays, arrays[0].ndim - 2)
    return results, [0] * len(results)


_pass_p = new_primitive("jattn_linear", _result_types, _lower, _jvp, _transpose, _batch)
