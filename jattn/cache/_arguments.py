"""Checks on a cache's sizes, and on the arguments of its operations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jattn._core.checks import (
    INT32_MAX,
    Shape,
    as_array,
    as_indices,
    as_integers,
    check_count,
    concrete,
    saturated,
)


def head_sizes(k: Array, v: Array) -> tuple[int, int, int]:
    """(num_kv_heads, d_k, d_v), in which stored keys and values must match their layer."""
    return k.shape[-3], k.shape[-1], v.shape[-1]


def as_batch(batch: int | Shape) -> Shape:
    batch = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    for size in batch:
        if not jax.export.is_symbolic_dim(size):
            check_count("batch", size, minimum=0)
    return batch


def check_sizes(
    capacity: int, window: int | None, keep: int, pages: int | None = None, page_size: int = 1
) -> None:
    check_count("capacity", capacity)
    check_count("keep", keep, minimum=0)
    check_count("page_size", page_size)
    if int(capacity) + int(page_size) > INT32_MAX:
        raise ValueError(f"capacity must be less than {INT32_MAX:,}, got {capacity:,}.")
    if pages is not None:
        check_count("pages", pages)
        if int(pages) * int(page_size) >= INT32_MAX:
            raise ValueError(
                f"A pool holds fewer than {INT32_MAX:,} tokens, got {pages} pages of {page_size}."
            )
    if window is None:
        if keep:
            raise ValueError(f"keep={keep} needs a window: a cache without one keeps every token.")
        return
    check_count("window", window, minimum=0)
    if capacity < keep + max(window, 1):
        kept = f" and keep={keep}" if keep else ""
        raise ValueError(
            f"capacity={capacity} cannot hold window={window}{kept}. "
            f"Use capacity={keep + window + 1}."
        )


def per_example(name: str, x: Any, batch: Shape) -> Any:
    """`x` with all of the batch's axes. It may lack the first, which is a stack's layers."""
    if x.shape not in ((), batch, batch[1:]):
        shapes = f"{batch[1:]} or {batch}" if len(batch) > 1 else batch
        raise ValueError(f"{name} must have shape {shapes}, one per example, got {x.shape}.")
    return x[(None,) * (len(batch) - x.ndim)]


def as_reset_flags(where: Any, batch: Shape) -> Array:
    """Integers are refused, as ones and zeros could be flags or indices."""
    flags = as_array("where", where)
    if flags.dtype != jnp.bool_:
        raise TypeError(
            f"reset takes boolean flags, one for each example, got {flags.dtype}. For example i, "
            "write jnp.arange(batch) == i. For flags that are ones and zeros, use .astype(bool)."
        )
    return per_example("where", flags, batch)


def count_examples(method: str, batch: Shape) -> int:
    """The examples lie along the last batch axis. In a stack, the first has the layers."""
    if not batch:
        raise ValueError(f"{method} needs a batch axis, and this cache has batch=().")
    return batch[-1]


def as_order(indices: Any, batch: Shape) -> Array:
    """`reorder`'s argument in int32."""
    order, examples = as_indices("indices", indices), count_examples("reorder", batch)
    if order.ndim != 1:
        raise ValueError(f"indices must have one axis, got shape {order.shape}.")
    if (known := concrete(indices)) is not None and ((known < 0) | (known >= examples)).any():
        raise ValueError(f"indices must lie between 0 and {examples - 1}, got {known.tolist()}.")
    return _as_int32(order)


def as_place(index: Any, batch: Shape, inserted: Shape) -> Array:
    """`insert`'s index in int32, for examples with the batch shape `inserted`."""
    room = count_examples("insert", batch) - count_examples("insert", inserted)
    if batch[:-1] != inserted[:-1]:
        raise ValueError(
            f"The caches must have the same layers, got batch={batch} and batch={inserted}."
        )
    place, known = as_integers("index", index), concrete(index)
    if place.ndim or room < 0 or (known is not None and not 0 <= known <= room):
        raise ValueError(
            f"{inserted[-1]} examples do not fit among {batch[-1]} from index {index}. "
            "Give one index, between 0 and their difference."
        )
    return _as_int32(place)


def as_layer(layer: Any, batch: Shape) -> Array | None:
    """One int32 index into the first of the batch's axes. If traced, it may be out of range."""
    if layer is None:
        return None
    if not batch:
        raise ValueError("layer= goes with a cache of batch=(layers, ...), and this has batch=().")
    index, known = as_integers("layer", layer), concrete(layer)
    if index.ndim or (known is not None and not 0 <= known < batch[0]):
        raise ValueError(f"layer must be one index between 0 and {batch[0] - 1}, got {layer}.")
    return _as_int32(index)


def as_lengths(lengths: Any, batch: Shape) -> Array:
    """How many of a step's tokens are real, in int32: one number, or one per example."""
    counts = as_integers("lengths", lengths)
    if counts.shape not in ((), batch):
        raise ValueError(f"lengths must have shape {batch}, one per example, got {counts.shape}.")
    return _as_int32(counts)


def check_known_lengths(lengths: Any, seq: int) -> None:
    if (known := concrete(lengths)) is not None and ((known < 0) | (known > seq)).any():
        raise ValueError(
            f"lengths must lie between 0 and the {seq} new tokens, got {known.tolist()}."
        )


def examples_of_step(held: Shape, batch: Shape, lengths: Any, layer: Any, ids: Any) -> Shape:
    """The batch of one layer of a cache for the batch `held`, if the new tokens' suits it."""
    own = held[layer is not None :]
    if ids is None and batch != own:
        raise ValueError(
            f"The new tokens have batch {batch}, but the cache is for batch {held}. One token per "
            "example still needs its axis, as in x[:, None]. An input without a batch needs "
            "batch=() or example_ids=, and layer= goes with batch=(layers, ...)."
        )
    if ids is not None and (batch or len(own) != 1 or own[0] == 0):
        raise ValueError(
            "With example_ids, the new tokens have no batch axis and the cache has one, after "
            f"a stack's layers. Got batch {batch} and a cache for batch {held}."
        )
    if ids is not None and lengths is not None:
        raise TypeError("Give lengths or example_ids, not both. An id of -1 marks padding.")
    return own


def fit_in_all_layers(lengths: Any, batch: Shape, fit: Callable[[Array], Array]) -> Array:
    """The flags that `fit` gives for checked lengths. Those may lack a stack's axis of layers."""
    is_stack = len(batch) > 1 and np.shape(lengths) != batch
    flags = fit(per_example("lengths", as_lengths(lengths, batch[is_stack:]), batch))
    return flags.all(0) if is_stack else flags


def as_index_lists(name: str, value: Any, batch: Shape, heads: Shape, limit: Any) -> Array:
    """[*batch, *heads, n] in int32. Raises if a list is known not to be valid below `limit`."""
    lists, wanted = as_indices(name, value), (*batch, *heads)
    if not batch and lists.shape[: -len(wanted) - 1] == (1,):  # written for any batch
        lists = lists[0]
    missing = len(wanted) + 1 - lists.ndim
    leading = (1,) * missing + lists.shape[:-1]
    may_lack_layers = len(batch) > 1
    if not 0 <= missing <= may_lack_layers or any(
        size not in (1, full) for size, full in zip(leading, wanted, strict=True)
    ):
        axes = "[batch, kv_heads or 1, n]" if heads else "[batch, m]"
        shape = ", ".join(map(str, (*wanted, "any")))
        raise ValueError(f"{name} must be {axes}, here [{shape}], got shape {lists.shape}.")
    if (known := concrete(value)) is not None:
        bound = concrete(limit)
        bound = np.asarray(INT32_MAX) if bound is None else bound
        if not lists_are_valid(known.astype(np.int64), bound[..., None]).all():
            raise ValueError(
                f"Each list in {name} must increase, from 0 or more to less than {bound.tolist()}, "
                f"with -1 at its end for none. Got {np.array2string(known, threshold=50)}."
            )
    return _as_int32(lists)[(None,) * missing]


def lists_are_valid(lists: Any, limit: Any) -> Any:
    """For each list: does it increase, stay below `limit`, and have -1 only at its end?"""
    earlier, later = lists[..., :-1], lists[..., 1:]
    in_order = (later == -1) | ((earlier >= 0) & (later > earlier))
    return in_order.all(-1) & ((lists >= -1) & (lists < limit)).all(-1)


def raise_if_overflowed(before: Any, after: Any, why: str) -> None:
    """Outside `jax.jit`, an error is better than a flag."""
    flags = concrete([before.overflowed, after.overflowed])
    if flags is not None and (new := flags[1] & ~flags[0]).any():
        examples = np.flatnonzero(new.any(tuple(range(new.ndim - 1))))
        raise ValueError(
            f"{why}. This concerns examples {examples.tolist()}, "
            f"and the lengths are {before.lengths.tolist()}."
        )


def _as_int32(x: Array) -> Array:
    return x if x.dtype == jnp.int32 else saturated(x)
