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

from jax.typing import ArrayLike

from jattn._core.checks import as_array, as_flags, as_integers, check_count, concrete
from jattn._core.user_function import CellFunction
from jattn.masks import _kinds as kinds
from jattn.masks._kinds import Mask

__all__ = ["Mask", "causal", "from_fn", "lengths", "padding", "prefix_lm", "segments", "window"]


def causal() -> Mask:
    """Each query reads the keys up to its own position."""
    return window(None)


def window(left: int | None, right: int | None = 0) -> Mask:
    """Keys from `position - left` to `position + right`, both included. None is unbounded."""

    def side(name: str, size: int | None) -> int:
        if size is None:
            return kinds.UNBOUNDED
        check_count(f"window's {name}", size, minimum=0)
        return min(int(size), kinds.UNBOUNDED)

    return kinds.Window(side("left", left), side("right", right))


def padding(valid: ArrayLike) -> Mask:
    """The keys where `valid`, [..., k_len], is True or a tokenizer's 1."""
    return kinds.Padding(as_flags("padding's valid", valid))


def lengths(n: ArrayLike) -> Mask:
    """The first `n` keys. `n` is an int, or one int per example."""
    counts = as_integers("A number of keys", n)
    if (known := concrete(n)) is not None and (known < 0).any():
        raise ValueError(f"A number of keys cannot be negative, got {known.min()}.")
    return kinds.Lengths(counts)


def segments(ids: ArrayLike, kv_ids: ArrayLike | None = None) -> Mask:
    """The keys with the query's own id. `ids` is [..., q_len]; `kv_ids` defaults to `ids`."""
    ids = as_integers("segments' ids", ids)
    return kinds.Segments(ids, ids if kv_ids is None else as_integers("kv_ids", kv_ids))


def prefix_lm(n: ArrayLike) -> Mask:
    """Causal, and every query also reads the first `n` keys."""
    return causal() | lengths(n)


def from_fn(fn: Callable[..., Any], *arrays: ArrayLike) -> Mask:
    """The keys where `fn(head, query_position, key_position, *arrays)` is True.

    `fn` gets scalars, and one example's part of each array. The arrays start with the batch's
    axes; give size 1 to one that all examples share.
    """
    return kinds.FromFn(
        tuple(as_array("from_fn's argument", x) for x in arrays), CellFunction.of(fn)
    )
