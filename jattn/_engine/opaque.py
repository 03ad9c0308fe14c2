"""One wrapper for the kernels that hide their backward pass, cuDNN and splash.

Each pass is a primitive on the grid, so `vmap` adds a batch axis and sharding splits one. The
output's tangent transposes into the kernel's backward pass. Whatever else is asked of it, and any
platform but the kernel's, goes to the loops over tiles.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.grid import grid_shape
from jattn._core.jax_internals import (
    Zero,
    instantiate_zeros,
    is_for_export,
    is_undefined_primal,
    lower_fun,
    new_primitive,
)
from jattn._core.varying import match_varying_axes
from jattn._engine import sharding, whole_rows
from jattn._engine.call import Backend, Call
from jattn._engine.device import Device
from jattn._engine.kernel import Takes
from jattn._engine.residuals import SplitVjp, inputs_of

Arrays = Sequence[Array]

_HIGHEST = jax.lax.Precision.HIGHEST
_FIRST_ORDER = "it has only first-order reverse-mode derivatives (jax.grad, jax.vjp)"


@dataclass(frozen=True)
class Opaque:
    """A backend, for a kernel that can only be called and given to `jax.vjp`.

    Attributes:
        platform: "cuda" or "tpu"; None for an interpreter, which runs anywhere.
        limits: why it refuses a call that `takes` lets through, from static facts alone.
        drawback: why `auto` does without it on a call that it takes.
        loops: the backend for all that the kernel cannot do. Without one, that is an error.
        splits_by_rule: whether the platform's compiler takes a partitioning rule from Python.
    """

    name: str
    platform: str | None
    device_refusal: Callable[[Device], str | None]
    takes: Takes
    limits: Callable[[Call], str | None]
    drawback: Callable[[Call], str | None]
    passes: SplitVjp
    splits_by_rule: bool
    loops: Backend | None = None

    def refusal(self, call: Call, device: Device) -> str | None:
        if reason := self.device_refusal(device):
            return reason
        query_axis = call.positions.rank - 2
        if any(any(sharding.type_spec(x)[query_axis:]) for x in jax.tree.leaves(call)):
            return "the sequence is sharded"
        return self.takes.refusal(call) or self.limits(call)

    def table(self, call: Call, device: Device) -> None:
        return None

    def run(self, call: Call) -> Array:
        arrays, tree = jax.tree.flatten(call)
        return _Pass(self, tree, "output").bind(arrays)[0]


@dataclass(frozen=True, eq=False, repr=False)
class _Pass:
    """Takes the call's leaves, then what "forward" saved, then the arrays that it is linear in."""

    kernel: Opaque
    tree: Any
    role: str  # "output", "forward" (which also saves), "tangent" or "backward"
    saved: int = 0
    differentiated: tuple[str, ...] = ()  # the inputs whose tangents or gradients are meant

    def __repr__(self) -> str:
        return f"{self.kernel.name} {self.role}"

    def unpack(self, arrays: Sequence[Any]) -> tuple[Call, Arrays, Arrays]:
        end = self.tree.num_leaves
        call = self.tree.unflatten(arrays[:end])
        return call, arrays[end : end + self.saved], arrays[end + self.saved :]

    def whole(self, arrays: Arrays) -> Arrays:
        """The same, with every array that has a derivative or serves one given all batch axes."""
        call, saved, linear = self.unpack(match_varying_axes(arrays))
        batch = grid_shape(arrays, call.positions.rank - 4)

        def spread(x: Array) -> Array:
            shape = (*batch, *x.shape[len(batch) :])  # in float32, as its transpose is a sum
            return (
                x if x.shape == shape else jnp.broadcast_to(x.astype("f4"), shape).astype(x.dtype)
            )

        inputs, rest = jax.tree.map(spread, (inputs_of(call), [*saved, *linear]))
        return [*jax.tree.leaves(call.replace(**inputs)), *rest]

    def bind(self, arrays: Arrays) -> Arrays:
        arrays, traced = self.whole(arrays), None
        if self.role != "tangent":
            # Traced now, because JAX must find a partitioning rule before it starts lowering.
            rank = self.unpack(arrays)[0].positions.rank
            traced = whole_rows.trace(self.by_kernel, arrays, rank, self.kernel.splits_by_rule)
        return _pass_p.bind(*arrays, step=self, traced=traced)

    def by_kernel(self, *arrays: Array) -> list[Array]:
        (call, saved, linear), passes = self.unpack(arrays), self.kernel.passes
        with jax.default_matmul_precision("highest" if call.precision == _HIGHEST else "default"):
            if self.role == "backward":
                gradients = passes.backward(call, saved, *linear)
                return [gradients[name] for name in self.differentiated]
            return passes.forward(call) if self.role == "forward" else [passes.attend(call)]

    def by_loops(self, reason: str, *arrays: Array) -> list[Array]:
        """The same results, less those that are saved. It reads none of the saved arrays."""
        (call, _, linear), loops = self.unpack(arrays), self.kernel.loops
        if loops is None:
            raise ValueError(
                f"backend={self.kernel.name!r} cannot take this call: {reason}. "
                "Use backend='tiled' or 'auto', which take it."
            )

        def attend(*differentiated: Array) -> Array:
            moved = call.replace(**dict(zip(self.differentiated, differentiated, strict=True)))
            return loops.run(moved).astype(call.q.dtype)

        differentiated = [getattr(call, name) for name in self.differentiated]
        if self.role == "tangent":
            return [jax.jvp(attend, differentiated, list(linear))[1]]
        if self.role == "backward":
            return list(jax.vjp(attend, *differentiated)[1](*linear))
        return [attend(*differentiated)]


def _output_type(q: Any, v: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*q.shape[:-1], v.shape[-1]), q.dtype)


def _result_types(*types: Any, step: _Pass, traced: Any) -> list[Any]:
    q, _, v = types[:3]
    results = [_output_type(q, v)] if traced is None else traced.out_avals
    unsplit = jax.NamedSharding(sharding.mesh_of(types), jax.P())
    return [
        q.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=unsplit) for x in results
    ]


def _lower(platform: str, context: Any, *arrays: Any, step: _Pass, traced: Any) -> Any:
    kernel = step.kernel
    if traced is None:
        reason = _FIRST_ORDER
    elif kernel.platform not in (None, platform):
        reason = f"it is for {kernel.platform}, and this program is for another device"
    elif not kernel.splits_by_rule and whole_rows.missed_a_mesh(context):
        reason = "it runs on several devices, and needs their mesh: call it under jax.set_mesh"
    elif is_for_export(context) and kernel.loops is not None:
        reason = "an exported program must run on any JAX"
    else:
        rank, by_rule = step.unpack(context.avals_in)[0].positions.rank, kernel.splits_by_rule
        return whole_rows.lower(step.by_kernel, traced, rank, by_rule, context, *arrays)

    def run(*arrays: Array) -> list[Array]:
        return _filled(step.by_loops(reason, *arrays), context.avals_out, arrays)

    return lower_fun(run)(context, *arrays)


def _filled(results: Arrays, types: Sequence[Any], like: Arrays) -> list[Array]:
    """With zeros for what the kernel would have saved."""
    zeros = [jnp.zeros(x.shape, x.dtype) for x in types[len(results) :]]
    return [*results, *match_varying_axes(zeros, like)]


def _jvp(arrays: Arrays, tangents: Sequence[Any], step: _Pass, traced: Any) -> tuple[Any, Any]:
    if step.role in ("tangent", "backward"):
        differentiated = [i for i, x in enumerate(tangents) if not isinstance(x, Zero)]

        def of_differentiated(*values: Array) -> list[Array]:
            moved = dict(enumerate(arrays)) | dict(zip(differentiated, values, strict=True))
            return step.by_loops(_FIRST_ORDER, *moved.values())

        return jax.jvp(
            of_differentiated,
            [arrays[i] for i in differentiated],
            [tangents[i] for i in differentiated],
        )
    # A mask has no derivative, and any other option that these kernels take is a constant.
    given = inputs_of(step.unpack(tangents)[0])
    linear = {name: x for name, x in given.items() if not isinstance(x, Zero)}
    results = replace(step, role="forward").bind(arrays)
    d_results: list[Any] = [Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    if linear:
        tangent = replace(
            step, role="tangent", saved=len(results) - 1, differentiated=tuple(linear)
        )
        (d_results[0],) = tangent.bind([*arrays, *results[1:], *linear.values()])
    return results[: len(traced.out_avals)], d_results[: len(traced.out_avals)]


def _transpose(cotangents: Any, *arrays: Any, step: _Pass, traced: Any) -> list[Array | None]:
    linear = step.unpack(arrays)[2]
    known = arrays[: -len(linear)]
    other = replace(step, role="backward" if step.role == "tangent" else "tangent")
    results = other.bind([*known, *map(instantiate_zeros, cotangents)])
    pairs = zip(linear, results, strict=True)
    return [*[None] * len(known), *(y if is_undefined_primal(x) else None for x, y in pairs)]


def _batch(arrays: Arrays, axes: Sequence[int | None], step: _Pass, traced: Any) -> tuple[Any, Any]:
    def run(arrays: Arrays) -> Arrays:
        whole = step.whole(arrays)
        call = step.unpack(whole)[0]
        types = [_output_type(call.q, call.v)]
        if traced is not None:
            types = [x.update(shape=(call.shape[0], *x.shape)) for x in traced.out_avals]
        if not call.shape[0]:
            return _filled([], types, whole)
        if reason := step.kernel.limits(call):  # the mapped axis made it too large
            # Nothing is saved, which is right: the backward pass is at least as large.
            return _filled(step.by_loops(reason, *whole), types, whole)
        return step.bind(whole)

    arrays = sharding.mapped_axis_first(arrays, axes)
    results = sharding.on_shards(run, arrays, step.unpack(arrays)[0].positions.rank)
    return results, [0] * len(results)


_pass_p = new_primitive("jattn_opaque", _result_types, _lower, _jvp, _transpose, _batch)
