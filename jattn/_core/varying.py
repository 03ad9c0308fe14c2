"""Inside `shard_map`, an array's type says along which mesh axes it differs between devices."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from jattn._core.jax_internals import set_varying_axes, varying_axes


def match_varying_axes(arrays: Any, like: Any = ()) -> Any:
    """Mark all arrays as differing between devices wherever one does."""
    names = frozenset().union(*map(varying_axes, jax.tree.leaves((arrays, like))))

    def mark(x: Array) -> Array:
        missing = tuple(sorted(names - varying_axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, arrays)


def call_unmarked(fn: Callable[..., Array], arrays: Sequence[Array]) -> Array:
    """Run a trace that was made outside `shard_map`, and so expects arrays without the marks."""
    arrays = match_varying_axes(arrays)
    names = varying_axes(arrays[0])
    if not names:
        return fn(*arrays)
    result = fn(*(set_varying_axes(x, frozenset()) for x in arrays))
    return set_varying_axes(result, names | varying_axes(result))
