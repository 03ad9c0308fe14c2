"""What a user's function reads from outside itself."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jattn._core.checks import check_no_wrapping, concrete

_NO_COINCIDENCE = 2**16  # a smaller number may well be in a trace for another reason
_MOST_PARTS = 100  # of one list or object, as the search runs at every call


def variables_of(fn: Any) -> tuple[Any, ...]:
    """The values of the outer and global variables that a plain function names."""
    if inspect.isfunction(fn):
        with contextlib.suppress(ValueError):  # one of them is only assigned later
            named = inspect.getclosurevars(fn)
            return (*named.nonlocals.values(), *named.globals.values())
    return ()


def check_integers(name: str, fn: Any, constants: Sequence[Any]) -> None:
    """Refuse 64-bit integers that the function gave to JAX, and that JAX wrapped around.

    Its trace's `constants` are wrapped already, so the originals are sought in the function. It may
    use those freely in NumPy: only a wrapped value that reached the trace is an error.
    """
    integers = [x for x in constants if x.dtype in (np.int32, np.uint32)]
    integers = [x for x in integers if x.ndim or abs(int(x)) >= _NO_COINCIDENCE]
    for wide in _wide_integers(fn) if integers else ():
        dtype = jax.dtypes.canonicalize_dtype(wide.dtype)
        wrapped = wide.astype(dtype)
        changed = wrapped[wrapped != wide]
        telling = changed[abs(changed) >= _NO_COINCIDENCE]
        for x in map(concrete, integers) if changed.size else ():
            if x is not None and (np.array_equal(x, wrapped) or np.isin(x, telling).any()):
                check_no_wrapping(f"What the function of {name} closes over", wide, dtype)


def _wide_integers(x: Any, depth: int = 3) -> Iterator[np.ndarray]:
    """In a function's variables, its defaults and its `self`, and in what those hold or call."""
    if isinstance(x, np.ndarray | np.generic):
        if x.dtype in (np.int64, np.uint64):
            yield np.asarray(x)
    elif depth and not (inspect.ismodule(x) or inspect.isclass(x) or isinstance(x, jax.Array)):
        for part in itertools.islice(_parts(x), _MOST_PARTS):
            yield from _wide_integers(part, depth - 1)


def _parts(x: Any) -> Iterable[Any]:
    if isinstance(x, functools.partial):
        return x.func, *x.args, *x.keywords.values()
    if inspect.ismethod(x):
        return x.__func__, x.__self__
    if inspect.isfunction(x):
        return *variables_of(x), *(x.__defaults__ or ())
    if isinstance(x, tuple | list):
        return x
    return (x if isinstance(x, dict) else getattr(x, "__dict__", {})).values()
