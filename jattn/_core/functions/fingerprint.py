"""What a trace computes, as a hashable value: JAX itself compares traces by identity."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.dtypes import float0

from jattn._core.jax_internals import (
    Literal,
    called_trace,
    constants_of,
    equations,
    is_trace,
    jaxpr_as_fun,
    jaxpr_of,
    name_of,
)

_CUSTOM = {"custom_jvp_call", "custom_vjp_call"}


def fingerprint(trace: Any) -> tuple[Any, ...]:
    """All that a trace computes. Custom derivatives are traced lazily, so that is done here too."""
    custom = primitives(trace) & _CUSTOM
    if not custom or trace.out_avals[0].dtype == bool:
        return _structure(trace)

    def derivative(*xs: Array) -> Any:
        if "custom_vjp_call" in custom:
            results, pull_back = jax.vjp(jaxpr_as_fun(trace), *xs)
            return pull_back(results)
        tangents = tuple(
            x if jnp.issubdtype(x.dtype, jnp.inexact) else np.zeros(x.shape, float0) for x in xs
        )
        return jax.jvp(jaxpr_as_fun(trace), xs, tangents)

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in trace.in_avals]
    try:
        return _structure((trace, jax.make_jaxpr(derivative)(*types)))
    except (TypeError, ValueError, NotImplementedError):  # it may still run forward
        return (object(),)


def primitives(trace: Any) -> set[str]:
    return {name_of(each) for each in equations(trace)}


def _structure(value: Any) -> Any:
    """Hashable, and equal for equal programs, though their variables are other objects."""
    if isinstance(value, tuple | list):
        return tuple(map(_structure, value))
    if not is_trace(value):
        return value
    jaxpr = jaxpr_of(value)
    numbers: dict[int, int] = {}

    def names(variables: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            (
                x.aval,
                _bits(x.val) if isinstance(x, Literal) else numbers.setdefault(id(x), len(numbers)),
            )
            for x in variables
        )

    def step(eqn: Any) -> tuple[Any, ...]:
        # A custom rule is a new Python object each time. The derivative's trace stands for it.
        is_new = name_of(eqn) in _CUSTOM or ("_prim" in eqn.params and called_trace(eqn))
        params = called_trace(eqn) if is_new else [*eqn.params.items()]
        return (
            name_of(eqn),
            eqn.primitive,
            names(eqn.invars),
            _structure(params),
            names(eqn.outvars),
        )

    inputs = names([*jaxpr.constvars, *jaxpr.invars])
    constants = tuple(map(_bits, constants_of(value)))
    return inputs, constants, *map(step, jaxpr.eqns), names(jaxpr.outvars)


def _bits(x: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    with jax.ensure_compile_time_eval():
        return np.asarray(jax.random.key_data(x) if is_key else x).tobytes()
