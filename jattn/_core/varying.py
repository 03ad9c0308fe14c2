"""Inside `shard_map`, an array's type says along which mesh axes it differs between devices."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def match_varying_axes(arrays: Any, like: Any = ()) -> Any:
    """Mark all arrays as differing between devices wherever one does."""
    names = frozenset().union(*map(_varying, jax.tree.leaves((arrays, like))))

    def mark(x: Array) -> Array:
        missing = tuple(sorted(names - _varying(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, arrays)


def call_unmarked(fn: Callable[..., Array], arrays: Sequence[Array]) -> Array:
    """Run a trace that was made outside `shard_map`, and so expects arrays without the marks."""
    arrays = match_varying_axes(arrays)
    names = _varying(arrays[0])
    if not names:
        return fn(*arrays)
    result = fn(*(_mark_p.bind(x, old=names, new=frozenset()) for x in arrays))
    return _mark_p.bind(result, old=_varying(result), new=names | _varying(result))


def _varying(x: Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def _marked(x: Any, old: frozenset[str], new: frozenset[str]) -> Any:
    sharding = x.sharding.update(mesh=jax.sharding.get_abstract_mesh()) if new else x.sharding
    return x.update(sharding=sharding, manual_axis_type=x.manual_axis_type.update(varying=new))


# Changes the type alone. Unlike `lax.pcast`, its transpose sums nothing.
_mark_p = Primitive("jattn_mark")
_mark_p.def_impl(lambda x, old, new: x)
_mark_p.def_abstract_eval(_marked)
ad.deflinear2(_mark_p, lambda cotangent, x, old, new: [_mark_p.bind(cotangent, old=new, new=old)])
batching.primitive_batchers[_mark_p] = lambda xs, axes, **marks: (_mark_p.bind(*xs, **marks), *axes)
mlir.register_lowering(_mark_p, lambda context, x, old, new: [x])
