"""A user's function of one score's place, as `masks.from_fn` and `scores.from_fn` keep it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class CellFunction:
    """Part of `jax.jit`'s cache key, together with the variables that it names.

    `attention` is jitted inside. An eager caller who changes such a variable would otherwise get
    the old results, with no `jax.jit` of their own to suspect.
    """

    fn: Callable[..., Any]
    variables: tuple[Any, ...]
    kept_alive: tuple[Any, ...] = field(compare=False, repr=False)  # so that no id is reused

    @classmethod
    def of(cls, fn: Any) -> "CellFunction":
        if not callable(fn):
            raise TypeError(f"from_fn takes a function first, got {type(fn).__name__}.")
        values: tuple[Any, ...] = ()
        if inspect.isfunction(fn):
            named = inspect.getclosurevars(fn)
            values = (*named.nonlocals.values(), *named.globals.values())
        plain = (int, float, str, type(None))
        return cls(fn, tuple(repr(x) if isinstance(x, plain) else id(x) for x in values), values)

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args)

    def check(self, name: str, dtype: type, *arguments: Any) -> None:
        """It gives one value of the right kind, and takes traced arrays only as arguments."""
        traced = jax.make_jaxpr(lambda *arrays: self.fn(*arrays))(*arguments)
        if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
            raise TypeError(
                f"The function given to {name} closes over a traced array, which the backends "
                f"cannot see or differentiate. Pass it as an argument instead: {name}(fn, array)."
            )
        results: list[Any] = list(traced.out_avals)
        if len(results) != 1 or results[0].shape or not jnp.issubdtype(results[0].dtype, dtype):
            raise TypeError(
                f"The function given to {name} must return one {dtype.__name__} scalar for one "
                f"head, query and key, got {', '.join(map(str, results)) or 'nothing'}."
            )
