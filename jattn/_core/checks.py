"""Checks on single arguments. Each error says what came, what was expected and what to do."""

import difflib
import numbers
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Shape = tuple[int, ...]

INT32_MAX = 2**31 - 1

_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


def as_array(name: str, value: Any) -> Array:
    """It refuses integers that JAX would wrap around, as it narrows them to 32 bits."""
    try:
        array = jnp.asarray(value)
    except OverflowError as error:
        raise ValueError(f"{name} must fit in int32, got {value}.") from error
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}.") from error
    if not isinstance(value, Array) and jnp.issubdtype(array.dtype, jnp.integer):
        whole = concrete(value)  # a list may hold both traced and known arrays
        for known in map(concrete, jax.tree.leaves(value)) if whole is None else [whole]:
            check_no_wrapping(name, known, array.dtype)
    return array


def check_no_wrapping(name: str, known: np.ndarray | None, dtype: Any) -> None:
    if known is None or not known.size or np.can_cast(known.dtype, dtype):
        return
    least, most, limits = int(known.min()), int(known.max()), jnp.iinfo(dtype)
    if least < limits.min or most > limits.max:
        raise ValueError(
            f"{name} must fit in {dtype}, got values from {least} to {most}. Make them smaller "
            "first, as by subtracting the least, or renumber them with np.unique."
        )


def as_integers(name: str, value: Any) -> Array:
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"{name} must hold integers, got {array.dtype}. Convert it with .astype(int)."
        )
    return array


def as_indices(name: str, value: Any) -> Array:
    """Flags are refused, as converting them would give the indices 0 and 1."""
    if as_array(name, value).dtype == jnp.bool_:
        raise TypeError(
            f"{name} must list indices, got booleans. Find the True ones with "
            "jnp.flatnonzero(flags, size=n, fill_value=-1)."
        )
    return as_integers(name, value)


def as_counts(name: str, value: Any) -> Array:
    """Numbers of keys, in int32. No position is larger, so larger ones mean all keys."""
    known = concrete(value)
    if known is not None and not isinstance(value, Array) and _all_integers(known):
        value = np.asarray(np.clip(known.astype(object), -INT32_MAX, INT32_MAX), np.int32)
    array = as_integers(name, value)
    if known is not None and (known < 0).any():
        raise ValueError(f"{name} cannot be negative: it must be at least 0, got {known.min()}.")
    return array if array.dtype == jnp.int32 else saturated(array)


def _all_integers(x: np.ndarray) -> bool:
    """NumPy keeps those beyond 64 bits as objects."""
    return x.dtype.kind in "iu" or (x.dtype == object and all(isinstance(n, int) for n in x.flat))


def saturated(x: Array) -> Array:
    """Integers as int32, stopping at its ends where a cast would wrap."""
    limits = jnp.iinfo(x.dtype)
    low, high = (
        np.array(n, x.dtype) for n in (max(limits.min, -INT32_MAX), min(limits.max, INT32_MAX))
    )
    return jnp.clip(x, low, high).astype(jnp.int32)


def as_flags(name: str, value: Any) -> Array:
    """Booleans, or the integer ones and zeros that a tokenizer gives."""
    array = as_array(name, value)
    if array.dtype == jnp.bool_:
        return array
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be boolean or integer ones and zeros, got {array.dtype}. For float ones "
            "and zeros use .astype(bool); pass values to be added to the scores as bias=."
        )
    if (known := concrete(value)) is not None and not np.isin(known, (0, 1)).all():
        raise ValueError(
            f"{name} must hold only ones and zeros, got values from {known.min()} to "
            f"{known.max()}. For token ids, write ids != pad_id."
        )
    return array != 0


def concrete(value: Any) -> np.ndarray | None:
    """The value, where it can be looked at: not traced, and not spread over other hosts.

    Give it the caller's own value. Under `jax.jit`, `jnp.asarray` makes even a constant traced.
    """
    for x in jax.tree.leaves(value):
        if isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True):
            return None
    return np.asarray(value)


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python int, got {type(value).__name__}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")


def check_keywords(public_name: str, given: Iterable[str], known: Collection[str]) -> None:
    for keyword in given:
        if keyword not in known:
            nearest = difflib.get_close_matches(keyword, list(known), 1)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else f"It takes {', '.join(known)}."
            raise TypeError(f"{public_name} takes no keyword {keyword!r}. {advice}")


def check_floating(**arrays: Array) -> None:
    for name, array in arrays.items():
        if array.dtype not in _FLOATS:
            raise TypeError(
                f"{name} must be float16, bfloat16, float32 or float64, got {array.dtype}. "
                "Convert it with .astype(jnp.float32)."
            )


def check_boolean(mask: Array) -> None:
    if not hasattr(mask, "dtype"):
        raise TypeError(
            f"mask must be a boolean array here, got {type(mask).__name__}. "
            "The masks of jattn.masks go to jattn.attention and the layers."
        )
    if mask.dtype != jnp.bool_:
        raise TypeError(
            f"mask must be boolean (True means 'may read'), got {mask.dtype}. For ones and zeros "
            "use mask.astype(bool), or masks.padding(mask) if they are a tokenizer's; "
            "pass values to be added to the scores as bias=."
        )


def check_fits(name: str, shape: Shape, scores: Shape) -> None:
    """`shape` broadcasts to the scores' shape without enlarging it."""
    pairs = zip(reversed(shape), reversed(scores), strict=False)
    if len(shape) > len(scores) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"{name} has shape {shape}, which does not broadcast to the scores' shape {scores}. "
            "Each axis must have the scores' size or size 1."
        )
