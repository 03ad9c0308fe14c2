"""Make a JAX primitive from its rules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Rule = Callable[..., Any]


def new_primitive(
    name: str, result_types: Rule, lower: Rule, jvp: Rule, transpose: Rule | None, batch: Rule
) -> Primitive:
    """It has several results. `lower` takes the platform first: "cpu", "cuda", "tpu" or "other"."""
    primitive = Primitive(name)

    def run_now(*arrays: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jax.jit(partial(primitive.bind, **params))(*arrays)

    primitive.multiple_results = True
    # Newer JAX would try to lower the traces among the parameters, which `lower` does itself.
    primitive.is_high = lambda *types, **params: False  # type: ignore[method-assign]
    primitive.def_impl(run_now)
    primitive.def_abstract_eval(result_types)
    ad.primitive_jvps[primitive] = jvp
    if transpose is not None:
        ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, partial(lower, "other"))
    for platform in ("cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, partial(lower, platform), platform=platform)
    return primitive
