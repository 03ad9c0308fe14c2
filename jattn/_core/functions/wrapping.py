"""Refuse a user's function into whose trace JAX has wrapped 64-bit integers around to 32 bits.

The function is traced once more with 64-bit types, which shows its integers as they were.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jattn._core.checks import check_no_wrapping
from jattn._core.jax_internals import all_constants

_LARGE = 2**20  # a wrapped integer is nearly always larger
# JAX's own functions hold these in 64-bit mode, as the ends of a range or the bits of 1.0.
_JAX_OWN = (2**63 - 1, -(2**63), 2**64 - 1, 2**32 - 1, 0x3FF << 52)


class Narrowed:
    """The integers in a trace with 32-bit types.

    While any trace holds an array, JAX reuses its conversion, even in 64-bit mode. So drop the
    trace before `check`. This object holds the floats, so that JAX keeps those narrow.
    """

    def __init__(self, trace: Any) -> None:
        constants = [x for x in all_constants(trace) if isinstance(x, np.ndarray)]
        self._floats = [x for x in constants if x.dtype.kind not in "iu"]
        self._integers = [(np.array(x), weakref.ref(x)) for x in constants if x.dtype.kind in "iu"]

    def check(self, name: str, trace_again: Callable[[], Any]) -> None:
        if not self._integers or jax.enable_x64.value:
            return
        unchecked = [x for x, original in self._integers if original() is not None]
        if (wide := _wide_integers(trace_again)) is None:
            wide, unchecked = [], [x for x, _ in self._integers if x.ndim]
        for x in wide:
            wrapped = x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
            if any(np.array_equal(wrapped, each) for each, _ in self._integers):
                check_no_wrapping(f"What the function of {name} closes over", x, wrapped.dtype)
        if any((abs(x.astype(np.int64)) >= _LARGE).any() for x in unchecked):
            raise ValueError(
                f"What the function of {name} closes over must fit in int32, and jattn cannot "
                f"tell whether its large integers did. Pass them as an argument: {name}(fn, array)."
            )


def _wide_integers(trace_again: Callable[[], Any]) -> list[np.ndarray] | None:
    """None for a function that works with 32-bit types only."""
    try:
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
            constants = all_constants(trace_again())
    except (TypeError, ValueError):
        return None
    wide = (x for x in constants if x.dtype in (np.int64, np.uint64))
    return [np.array(x) for x in wide if x.ndim or int(x) not in _JAX_OWN]
