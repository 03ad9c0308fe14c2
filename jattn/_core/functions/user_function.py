"""A user's function of one score: as `from_fn` keeps it, and as it is traced at a call.

The backends run it much later, once for each pass. By then, the Python variables that it reads may
have changed. So the backends get only its trace.
"""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.dtypes import float0

from jattn._core.functions.fingerprint import fingerprint, primitives
from jattn._core.functions.wrapping import Narrowed
from jattn._core.grid import Positions, map_axes
from jattn._core.jax_internals import (
    arguments_needed,
    jaxpr_as_fun,
    jaxpr_of,
    run_with_constants,
)
from jattn._core.varying import call_unmarked

_INDEX = jax.ShapeDtypeStruct((), jnp.int32)


@dataclass(frozen=True)
class Traced:
    """Takes the score if it is a modifier, then head, query and key, then the flat arrays.

    Equal traces are equal, so `jax.jit` compiles once for them.
    """

    fingerprint: tuple[Any, ...] = field(repr=False)
    traces: dict[Any, Any] = field(compare=False, repr=False)  # by the score's type; a mask's: None
    reads_head: bool
    reads_query: bool

    def __call__(
        self, scores: Array | None, positions: Positions, arrays: Sequence[Array]
    ) -> Array:
        """Its value for each score, with size 1 along the axes that it does not look at."""
        dtype = None if scores is None else scores.dtype
        trace = self.traces.get(dtype) or self.traces.get(np.dtype("float64"))
        if trace is None:
            raise TypeError(
                f"The function given to scores.from_fn fails on a {dtype} score, which this call "
                "has. Give its constants the score's type, with .astype(score.dtype)."
            )
        score = [] if scores is None else [scores.astype(trace.in_avals[0].dtype)]
        arguments = [*score, *positions, *arrays]
        read = {id(x) for eqn in jaxpr_of(trace).eqns for x in eqn.invars}
        read |= set(map(id, jaxpr_of(trace).outvars))
        arguments = [
            x
            if id(name) in read
            else jnp.zeros((1,) * positions.rank + x.shape[positions.rank :], x.dtype)
            for x, name in zip(arguments, jaxpr_of(trace).invars, strict=True)
        ]
        on_grid = map_axes(lambda *xs: jnp.asarray(jaxpr_as_fun(trace)(*xs)[0]), positions.rank)
        return call_unmarked(on_grid, arguments)


@dataclass(frozen=True)
class UserFunction:
    """Two are equal only if the variables that the function reads are equal too.

    A jitted function that is given a mask thus retraces when one of those changes.
    """

    reads_query: ClassVar[bool] = True  # until its trace shows otherwise

    fn: Callable[..., Any]
    variables: tuple[Any, ...]
    kept_alive: tuple[Any, ...] = field(compare=False, repr=False)  # so that no id is reused

    @classmethod
    def of(cls, fn: Any) -> "UserFunction":
        if not callable(fn):
            raise TypeError(f"from_fn takes a function first, got {type(fn).__name__}.")
        values, plain = _variables_of(fn), (int, float, str, type(None))
        return cls(fn, tuple(repr(x) if isinstance(x, plain) else id(x) for x in values), values)

    def trace(self, types: Sequence[Any], *, takes_score: bool) -> tuple[Traced, list[Array]]:
        """The trace on arrays of these types, and the constants that it takes after them."""
        name, result = ("scores", jnp.floating) if takes_score else ("masks", jnp.bool_)
        dtypes: list[Any] = [None]
        if takes_score:  # only the backend knows which it will compute in
            dtypes = list({jnp.dtype("float32"): 0, jax.dtypes.canonicalize_dtype(float): 0})
        _check_arity(name, self.fn, takes_score, len(types))
        traces: dict[Any, tuple[Any, int]] = {}
        constants: list[Any] = []

        def trace_for(dtype: Any) -> Any:
            score = [] if dtype is None else [jax.ShapeDtypeStruct((), dtype)]
            # A new lambda, as JAX would remember an earlier trace of the function itself.
            return jax.make_jaxpr(lambda *xs: self.fn(*xs))(*score, *[_INDEX] * 3, *types)

        # With no mesh in it, a trace can run on any device's share.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            for dtype in dtypes:
                try:
                    trace = trace_for(dtype)
                except (TypeError, ValueError):  # it may suit only one type of score
                    if traces or dtype != dtypes[-1]:
                        continue
                    raise
                _check(f"{name}.from_fn", trace, result)
                traces[dtype], narrowed = (trace, len(constants)), Narrowed(trace)
                constants += [x if isinstance(x, Array) else np.array(x) for x in trace.consts]
            opened = {
                dtype: _constants_as_arguments(*each, constants) for dtype, each in traces.items()
            }
            del trace, traces
            narrowed.check(f"{name}.from_fn", lambda: trace_for(dtypes[0]))
            head, query = (1, 2) if takes_score else (0, 1)
            needed = [arguments_needed(each, [0]) for each in opened.values()]
            reads_head, reads_query = any(x[head] for x in needed), any(x[query] for x in needed)
            if takes_score:
                opened = {dtype: _with_traced_vjp(each) for dtype, each in opened.items()}
            fingerprints = tuple(map(fingerprint, opened.values()))
            traced = Traced(fingerprints, opened, reads_head, reads_query)
        return traced, [jnp.asarray(x) for x in constants]


def _variables_of(fn: Any) -> tuple[Any, ...]:
    """The values of the outer and global variables that a plain function names."""
    if inspect.isfunction(fn):
        with contextlib.suppress(ValueError):  # one of them is only assigned later
            named = inspect.getclosurevars(fn)
            return (*named.nonlocals.values(), *named.globals.values())
    return ()


def type_of(x: Any, without: int = 0) -> jax.ShapeDtypeStruct:
    """An array's shape, less some leading axes, and its element type."""
    weak = getattr(x, "weak_type", False)
    return jax.ShapeDtypeStruct(x.shape[without:], x.dtype, weak_type=weak)


def _check_arity(name: str, fn: Any, takes_score: bool, arrays: int) -> None:
    expected = ["score"] * takes_score + ["head", "query", "key"]
    if inspect.isfunction(fn) or inspect.ismethod(fn):
        try:
            inspect.signature(fn, follow_wrapped=False).bind(*expected, *range(arrays))
        except TypeError as error:
            raise TypeError(
                f"The function given to {name}.from_fn must take ({', '.join(expected)}) and then "
                f"the {arrays} arguments given after it: {error}."
            ) from None


def _check(name: str, trace: Any, dtype: type) -> None:
    if any(isinstance(constant, jax.core.Tracer) for constant in trace.consts):
        raise TypeError(
            f"The function given to {name} closes over a traced array, which the backends "
            f"cannot see or differentiate. Pass it as an argument instead: {name}(fn, array)."
        )
    results = list(trace.out_avals)
    if len(results) != 1 or results[0].shape or not jnp.issubdtype(results[0].dtype, dtype):
        raise TypeError(
            f"The function given to {name} must return one {dtype.__name__} scalar for one "
            f"head, query and key, got {', '.join(map(str, results)) or 'nothing'}."
        )


def _constants_as_arguments(trace: Any, start: int, constants: list[Any]) -> Any:
    """The trace with `constants` as its last arguments. Its own begin at `start`."""
    if not constants:
        return trace
    count = len(trace.in_avals)

    def run(*xs: Array) -> Any:
        own = xs[count + start :][: len(trace.consts)]
        return run_with_constants(trace, own, *xs[:count])

    return jax.make_jaxpr(run)(*map(type_of, [*trace.in_avals, *constants]))


def _with_traced_vjp(trace: Any) -> Any:
    """Trace a `custom_vjp`'s rules now. JAX would call them only in the backward pass."""
    if "custom_vjp_call" not in primitives(trace):
        return trace
    run, types = jaxpr_as_fun(trace), list(map(type_of, trace.in_avals))
    pullback = jax.make_jaxpr(lambda dy, *xs: jax.vjp(run, *xs)[1]([dy]))
    backward = jaxpr_as_fun(pullback(type_of(trace.out_avals[0]), *types))
    fixed = jax.custom_vjp(lambda *xs: run(*xs)[0])
    fixed.defvjp(
        lambda *xs: (fixed(*xs), xs),
        lambda xs, dy: tuple(None if x.dtype == float0 else x for x in backward(dy, *xs)),
    )
    return jax.make_jaxpr(fixed)(*types)
