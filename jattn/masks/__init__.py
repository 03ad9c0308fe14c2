"""Masks say which keys a query may read. They combine with `&`, `|` and `~`, arrays included.

A mask is a pytree with no length baked in, so new data of the same shape does not retrace.

>>> mask = causal() & padding(jnp.array([1, 1, 0]))
>>> q = k = jnp.zeros((1, 3, 8))
>>> print(jattn.attention(q, k, jnp.eye(3)[None], mask=mask)[0])
[[1.  0.  0. ]
 [0.5 0.5 0. ]
 [0.5 0.5 0. ]]
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jattn._core.checks import (
    as_array,
    as_counts,
    as_flags,
    as_indices,
    as_integers,
    check_count,
    saturated,
)
from jattn._core.export import register_for_export
from jattn._core.functions.user_function import UserFunction
from jattn.masks import _kinds as kinds
from jattn.masks._kinds import Mask
from jattn.masks._selected import Selected

__all__ = [
    "Mask",
    "causal",
    "chunked",
    "from_fn",
    "lengths",
    "padding",
    "prefix_lm",
    "segments",
    "selected",
    "window",
]

register_for_export(Selected, prefix="jattn.masks")


def causal() -> Mask:
    """Each query reads the keys up to its own position."""
    return window(None)


def window(left: ArrayLike | None, right: ArrayLike | None = 0) -> Mask:
    """Keys from `position - left` to `position + right`, both included. None is unbounded.

    A side may be an array, traced or one per example, as when scanned layers differ.
    """

    def side(name: str, size: Any) -> Any:
        if size is None:
            return kinds.UNBOUNDED
        if isinstance(size, jax.Array | np.ndarray | list):
            return as_counts(f"window's {name}", size)
        check_count(f"window's {name}", size, minimum=0)
        return min(int(size), kinds.UNBOUNDED)

    sides = side("left", left), side("right", right)
    if all(isinstance(each, int) for each in sides):
        return kinds.Window(*sides)
    return kinds.TracedWindow(*(jnp.asarray(each, jnp.int32) for each in sides))


def chunked(size: int) -> Mask:
    """Causal within blocks of `size` positions: a query reads its own block, up to itself."""
    check_count("chunked's size", size)
    return kinds.Chunked(min(int(size), kinds.UNBOUNDED))


def padding(valid: ArrayLike) -> Mask:
    """The keys where `valid`, [..., k_len], is True or a tokenizer's 1."""
    return kinds.Padding(as_flags("padding's valid", valid))


def lengths(n: ArrayLike) -> Mask:
    """The first `n` keys. `n` is an int, or one int per example."""
    return kinds.Lengths(as_counts("A number of keys", n))


def segments(ids: ArrayLike, kv_ids: ArrayLike | None = None) -> Mask:
    """The keys with the query's own id. `ids` is [..., q_len]; `kv_ids` defaults to `ids`."""
    ids = as_integers("segments' ids", ids)
    kv_ids = ids if kv_ids is None else as_integers("kv_ids", kv_ids)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(ids, kv_ids, jnp.int32) if ids.dtype != kv_ids.dtype else ids.dtype
    return kinds.Segments(ids.astype(dtype), kv_ids.astype(dtype))


def prefix_lm(n: ArrayLike) -> Mask:
    """Causal, and every query also reads the first `n` keys."""
    return causal() | lengths(n)


def selected(indices: ArrayLike, *, q_block: int = 1, k_block: int = 1) -> Mask:
    """The keys that `indices`, [..., heads, ceil(q_len / q_block), n], list.

    Row r serves the queries from `r * q_block` on. An entry b lets them read the `k_block` keys
    from `b * k_block` on. -1 names nothing, a repeat counts once, and order does not matter.
    The cost follows the number of keys listed, not `k_len`.
    """
    check_count("selected's q_block", q_block)
    check_count("selected's k_block", k_block)
    array = as_indices("selected's indices", indices)
    if array.ndim < 3:
        raise ValueError(
            f"selected's indices must be [..., heads, blocks of queries, n], got {array.shape}. "
            "For one list that all heads share, write indices[..., None, :, :]."
        )
    array = array if array.dtype == jnp.int32 else saturated(array)
    return Selected(array, min(int(q_block), kinds.UNBOUNDED), min(int(k_block), kinds.UNBOUNDED))


def from_fn(fn: Callable[..., Any], *arrays: ArrayLike) -> Mask:
    """The keys where `fn(head, query_position, key_position, *arrays)` is True.

    `fn` gets scalars, and one example's part of each array. The arrays start with the batch's
    axes; give size 1 to one that all examples share. `fn` is traced each time that attention is
    called, and that trace is what runs.
    """
    return kinds.FromFn(
        tuple(as_array("from_fn's argument", x) for x in arrays), UserFunction.of(fn)
    )
