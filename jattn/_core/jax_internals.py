"""Everything that jattn takes from outside JAX's stable API, each use with its reason.

If a new JAX breaks jattn, look here first. The kernels' tables of operations also depend on JAX, as
they go by the names of its primitives. But an unknown name only sends a call to `tiled`.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, compress
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero as SymbolicZero
from jax.experimental.custom_partitioning import custom_partitioning as custom_partitioning
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters.partial_eval import dce_jaxpr, dce_rules
from jax.sharding import AbstractMesh, get_abstract_mesh, use_abstract_mesh

from jattn._core.qwix import without_qwix

Rule = Callable[..., Any]

# Primitives of our own. With `custom_vjp` there would be no forward mode, `vmap` would run skipped
# tiles, and a kernel would be chosen before the platform is known. Their rules need these:
Zero = ad.Zero
instantiate_zeros = ad.instantiate_zeros
is_undefined_primal = ad.is_undefined_primal
lower_fun = mlir.lower_fun


def new_primitive(
    name: str, result_types: Rule, lower: Rule, jvp: Rule, transpose: Rule | None, batch: Rule
) -> core.Primitive:
    """It has several results. `lower` takes the platform first: "cpu", "cuda", "tpu" or "other"."""
    primitive = core.Primitive(name)
    lower, jvp, batch = without_qwix(lower), without_qwix(jvp), without_qwix(batch)

    def run_now(*arrays: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jax.jit(partial(primitive.bind, **params))(*arrays)

    def batch_if_mapped(_: Any, arrays: Any, axes: Any, **params: Any) -> Any:
        if any(axis is not None for axis in axes):
            return batch(arrays, axes, **params)
        results = primitive.bind(*arrays, **params)
        return results, [None] * len(results)

    primitive.multiple_results = True
    # Newer JAX would try to lower the traces among the parameters, which `lower` does itself.
    primitive.is_high = lambda *types, **params: False  # type: ignore[method-assign]
    primitive.def_impl(run_now)
    primitive.def_abstract_eval(result_types)
    ad.primitive_jvps[primitive] = jvp
    if transpose is not None:
        ad.primitive_transposes[primitive] = without_qwix(transpose)
    batching.fancy_primitive_batchers[primitive] = batch_if_mapped
    mlir.register_lowering(primitive, partial(lower, "other"))
    for platform in ("cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, partial(lower, platform), platform=platform)
    return primitive


def drop_unused_results(primitive: core.Primitive, prune: Rule) -> None:
    """XLA cannot drop only some results of a kernel, but JAX's own dead-code elimination can.

    `prune(used, *types, **params)` gives the parameters for the used results alone, or None.
    """

    def rule(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        equation = rest[-1]  # newer JAX passes one more argument before it
        if not any(used):
            return [False] * len(equation.invars), None
        with equation.ctx.manager:
            types = (each.aval for each in equation.invars)
            params = None if all(used) else prune(used, *types, **equation.params)
        if params is not None:
            equation = equation.replace(params=params, outvars=[*compress(equation.outvars, used)])
        return [True] * len(equation.invars), equation

    dce_rules[primitive] = rule


def is_for_export(context: Any) -> bool:
    """An exported program must run without jattn's kernels. Only a lowering's context tells."""
    return bool(context.module_context.lowering_parameters.for_export)


def device_count(context: Any) -> int:
    """Of a lowering. Without a mesh, the types do not show that a program has several devices."""
    return getattr(context.module_context.axis_context, "num_devices", 1)


def as_linear(fn: Rule, transpose: Rule, x: Any) -> Any:
    """An elementwise `fn(x)` that counts as linear. `custom_vjp` would have no forward mode."""
    return _linear_p.bind(x, fns=(fn, transpose))


_linear_p = core.Primitive("jattn_linear")
_linear_p.def_impl(lambda x, fns: fns[0](x))
_linear_p.def_abstract_eval(lambda x, fns: x)
ad.deflinear2(_linear_p, lambda dy, x, fns: [_linear_p.bind(dy, fns=fns[::-1])])
batching.defvectorized(_linear_p)
mlir.register_lowering(_linear_p, lower_fun(_linear_p.impl, multiple_results=False))


# Traces, as `jax.make_jaxpr` gives them. A user's function is kept as its trace, and the kernels
# translate that. Older JAX wraps a jaxpr and its constants in a second class; newer JAX has one.
Literal = core.Literal
jaxpr_as_fun = core.jaxpr_as_fun

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
# Under `jax_custom_jvp3` and its like, one primitive stands for these, and a parameter says which.
_NEWER_CALLS = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "checkpoint",
}


def jaxpr_of(trace: Any) -> Any:
    return getattr(trace, "jaxpr", trace)


def constants_of(trace: Any) -> Sequence[Any]:
    return getattr(trace, "consts", ())


def is_trace(value: Any) -> bool:
    return isinstance(jaxpr_of(value), core.Jaxpr)


def name_of(equation: Any) -> str:
    return _NEWER_CALLS.get(type(equation.params.get("_prim")).__name__, equation.primitive.name)


def called_trace(equation: Any) -> Any:
    """What an equation runs, if it only calls a function, as `jax.jit` does. Else None."""
    if name_of(equation) not in _CALLS:
        return None
    if (newer := equation.params.get("_prim")) is not None:
        return getattr(newer, "traced", newer).jaxpr
    return equation.params.get("jaxpr", equation.params.get("call_jaxpr"))


def _inner_traces(equation: Any) -> list[Any]:
    if (called := called_trace(equation)) is not None:
        return [called]
    return list(filter(is_trace, jax.tree.leaves(equation.params, is_leaf=is_trace)))


def equations(trace: Any) -> Iterator[Any]:
    """All of them, those of nested traces too."""
    for equation in jaxpr_of(trace).eqns:
        yield equation
        for inner in _inner_traces(equation):
            yield from equations(inner)


def all_constants(trace: Any) -> list[Any]:
    """The arrays and integers that a trace holds, and those of the functions that it calls."""
    inner = list(equations(trace))
    traces = [trace, *(x for each in inner for x in _inner_traces(each))]
    arrays = [x for each in traces for x in constants_of(each)]
    atoms = chain(*(x.invars for x in inner), *(jaxpr_of(x).outvars for x in traces))
    literals: list[Any] = [x for x in atoms if isinstance(x, Literal)]
    integers = (x for x in literals if jax.dtypes.issubdtype(x.aval.dtype, np.integer))
    return arrays + [np.array(x.val, x.aval.dtype) for x in integers]


def run_with_constants(trace: Any, constants: Sequence[Any], *arguments: Any) -> list[Any]:
    """With other values for the arrays that the function closed over."""
    return list(jax.core.eval_jaxpr(jaxpr_of(trace), constants, *arguments))


def arguments_needed(trace: Any, results: Sequence[int]) -> list[bool]:
    """For each argument: do these results depend on it?"""
    used = [i in results for i in range(len(trace.out_avals))]
    return dce_jaxpr(jaxpr_of(trace), used)[1]


def run_for_results(trace: Any, results: Sequence[int], *arguments: Any) -> list[Any]:
    """Some results of a trace, without the work that only the others need."""
    used = [i in results for i in range(len(trace.out_avals))]
    jaxpr, _ = dce_jaxpr(jaxpr_of(trace), used, instantiate=True)
    return run_with_constants(jaxpr, trace.consts, *arguments)


# Inside `shard_map`, an array's type lists the mesh axes along which it varies between devices. A
# trace that was made outside expects arrays without that list, and no public function removes it.


def varying_axes(x: Any) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def set_varying_axes(x: Any, names: frozenset[str]) -> Any:
    """Changes the type alone. Unlike that of `lax.pcast`, its transpose sums nothing."""
    return _retype_p.bind(x, old=varying_axes(x), new=names)


def _retyped(x: Any, old: frozenset[str], new: frozenset[str]) -> Any:
    sharding = x.sharding.update(mesh=get_abstract_mesh()) if new else x.sharding
    return x.update(sharding=sharding, manual_axis_type=x.manual_axis_type.update(varying=new))


_retype_p = core.Primitive("jattn_retype")
_retype_p.def_impl(lambda x, old, new: x)
_retype_p.def_abstract_eval(_retyped)
ad.deflinear2(_retype_p, lambda dy, x, old, new: [_retype_p.bind(dy, old=new, new=old)])
batching.defvectorized(_retype_p)
mlir.register_lowering(_retype_p, lambda context, x, old, new: [x])


def without_varying_checks(make: Callable[[], Any]) -> Any:
    """Splash cannot be traced under `check_vma`, and only a `shard_map` can switch that off."""
    mesh, made, nothing = get_abstract_mesh(), [], AbstractMesh((), ())

    def body() -> None:
        with use_abstract_mesh(nothing), use_abstract_mesh(mesh):
            made.append(make())

    with use_abstract_mesh(nothing):
        one = AbstractMesh((1,), ("unchecked",))
        jax.eval_shape(jax.shard_map(body, mesh=one, in_specs=(), out_specs=None, check_vma=False))
    return made[0]
