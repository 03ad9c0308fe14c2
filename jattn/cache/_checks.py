"""Checks on a cache's sizes, and on the arguments of its operations."""

from typing import Any

import numpy as np
from jax import Array

from jattn._core.checks import Shape, check_count, concrete


def head_sizes(k: Array, v: Array) -> tuple[int, int, int]:
    """(num_kv_heads, d_k, d_v), in which stored keys and values must match their layer."""
    return k.shape[-3], k.shape[-1], v.shape[-1]


def check_sizes(capacity: int, window: int | None, keep: int) -> None:
    check_count("capacity", capacity)
    check_count("keep", keep, minimum=0)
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


def check_per_example(name: str, x: Array, batch: Shape) -> Array:
    if x.shape not in ((), batch):
        raise ValueError(f"{name} must have shape {batch}, one per example, got {x.shape}.")
    return x


def raise_if_overflowed(before: Any, after: Any, why: str) -> None:
    """Outside `jax.jit`, an error is better than a flag."""
    flags = concrete([before.overflowed, after.overflowed])
    if flags is not None and (new := flags[1] & ~flags[0]).any():
        raise ValueError(
            f"{why}. This concerns examples {np.flatnonzero(new).tolist()}, "
            f"and the lengths are {before.lengths.tolist()}."
        )
