"""A user's function of one score: as `from_fn` keeps it, and as it is traced at a call.

The backends run it much later, once for each pass, when the variables that it reads may have
changed. So they get only its trace.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun, jaxprs_in_params

from jattn._core.grid import Cells, map_axes
from jattn._core.varying import call_unmarked

_INDEX = jax.ShapeDtypeStruct((), jnp.int32)


@dataclass(frozen=True)
class Traced:
    """Takes the score if it is a modifier, then head, query and key, then the flat arrays.

    Equal traces are equal, so `jax.jit` compiles once for them.
    """

    fingerprint: tuple[Any, ...] = field(repr=False)
    traces: dict[Any, Any] = field(compare=False, repr=False)  # by the score's type; a mask's: None

    def jaxpr(self, score_dtype: Any = None) -> Jaxpr:
        return self._trace(score_dtype).jaxpr

    def __call__(self, scores: Array | None, cells: Cells, arrays: Sequence[Array]) -> Array:
        """Its value for each cell, with size 1 along the axes that it does not look at."""
        trace = self._trace(None if scores is None else scores.dtype)
        arguments = [*([] if scores is None else [scores]), *cells, *arrays]
        read = {id(x) for eqn in trace.jaxpr.eqns for x in eqn.invars}
        read |= set(map(id, trace.jaxpr.outvars))
        arguments = [
            x if id(name) in read else jnp.zeros((1,) * cells.rank + x.shape[cells.rank :], x.dtype)
            for x, name in zip(arguments, trace.jaxpr.invars, strict=True)
        ]
        on_grid = map_axes(lambda *xs: jaxpr_as_fun(trace)(*xs)[0], cells.rank)
        return call_unmarked(on_grid, arguments)

    def _trace(self, score_dtype: Any) -> Any:
        return self.traces[None if None in self.traces else jnp.dtype(score_dtype)]


@dataclass(frozen=True)
class UserFunction:
    """Compared with the variables that it names, for a mask that is passed to a jitted function."""

    fn: Callable[..., Any]
    variables: tuple[Any, ...]
    kept_alive: tuple[Any, ...] = field(compare=False, repr=False)  # so that no id is reused

    @classmethod
    def of(cls, fn: Any) -> "UserFunction":
        if not callable(fn):
            raise TypeError(f"from_fn takes a function first, got {type(fn).__name__}.")
        values: tuple[Any, ...] = ()
        if inspect.isfunction(fn):
            named = inspect.getclosurevars(fn)
            values = (*named.nonlocals.values(), *named.globals.values())
        plain = (int, float, str, type(None))
        return cls(fn, tuple(repr(x) if isinstance(x, plain) else id(x) for x in values), values)

    def trace(self, types: Sequence[Any], *, takes_score: bool) -> tuple[Traced, list[Array]]:
        """The trace on arrays of these types, and the constants that it takes after them."""
        name, result = ("scores", jnp.floating) if takes_score else ("masks", jnp.bool_)
        dtypes: list[Any] = [None]
        if takes_score:  # only the backend knows which it will compute in
            dtypes = list({jnp.dtype("float32"): 0, jax.dtypes.canonicalize_dtype(float): 0})
        traces = {}
        constants: list[Any] = []
        # With no mesh in it, a trace can run on any device's share.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            for dtype in dtypes:
                score = [] if dtype is None else [jax.ShapeDtypeStruct((), dtype)]
                # A new lambda, as JAX would remember an earlier trace of the function itself.
                trace = jax.make_jaxpr(lambda *xs: self.fn(*xs))(*score, *[_INDEX] * 3, *types)
                _check(f"{name}.from_fn", trace, result)
                traces[dtype] = trace, len(constants)
                constants += [x if isinstance(x, Array) else np.array(x) for x in trace.consts]
            opened = {dtype: _opened(*each, constants) for dtype, each in traces.items()}
            traced = Traced(tuple(map(_identity, opened.values())), opened)
        return traced, [jnp.asarray(x) for x in constants]


def type_of(x: Any, without: int = 0) -> jax.ShapeDtypeStruct:
    """An array's shape, less some leading axes, and its element type."""
    weak = getattr(x, "weak_type", False)
    return jax.ShapeDtypeStruct(x.shape[without:], x.dtype, weak_type=weak)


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


def _opened(trace: Any, start: int, constants: list[Any]) -> Any:
    """The trace with `constants` as its last arguments. Its own begin at `start`."""
    if not constants:
        return trace
    count = len(trace.in_avals)

    def run(*xs: Array) -> Any:
        own = xs[count + start :][: len(trace.consts)]
        return jax.core.eval_jaxpr(trace.jaxpr, own, *xs[:count])

    return jax.make_jaxpr(run)(*map(type_of, [*trace.in_avals, *constants]))


def _identity(trace: Any) -> tuple[Any, ...]:
    """All that a trace computes. Custom derivatives are traced lazily, so that is done here too."""
    if "custom_jvp_call" not in _primitives(trace.jaxpr):
        return _fingerprint(trace)

    def derivative(*xs: Array) -> Any:
        tangents = tuple(
            x if jnp.issubdtype(x.dtype, jnp.inexact) else np.zeros(x.shape, jax.dtypes.float0)
            for x in xs
        )
        return jax.jvp(jaxpr_as_fun(trace), xs, tangents)

    try:
        return _fingerprint((trace, jax.make_jaxpr(derivative)(*map(type_of, trace.in_avals))))
    except (TypeError, ValueError, NotImplementedError):  # it may still run forward
        return (object(),)


def _primitives(jaxpr: Jaxpr) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        for inner in jaxprs_in_params(eqn.params):
            yield from _primitives(inner)


def _fingerprint(value: Any) -> Any:
    """Hashable, and equal for equal programs, though their variables are other objects."""
    if isinstance(value, tuple | list):
        return tuple(map(_fingerprint, value))
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    jaxpr: Any = getattr(value, "jaxpr", value)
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
        params = [each for each in eqn.params.items() if each[0] != "jvp_jaxpr_fun"]
        return eqn.primitive, names(eqn.invars), _fingerprint(params), names(eqn.outvars)

    inputs = names([*jaxpr.constvars, *jaxpr.invars])
    constants = tuple(map(_bits, getattr(value, "consts", ())))
    return inputs, constants, *map(step, jaxpr.eqns), names(jaxpr.outvars)


def _bits(x: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    with jax.ensure_compile_time_eval():
        return np.asarray(jax.random.key_data(x) if is_key else x).tobytes()
