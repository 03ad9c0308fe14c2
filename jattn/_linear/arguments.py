"""The checks on `linear_attention`'s arrays."""

from typing import Any

from jax import Array

from jattn._core.checks import Shape, as_array, check_floating


def check_heads(q: Array, k: Array, v: Array) -> None:
    check_floating(q=q, k=k, v=v)
    got = f"Got q {q.shape}, k {k.shape} and v {v.shape}, read as [..., heads, seq, d]."
    if q.ndim < 3 or not q.ndim == k.ndim == v.ndim:
        raise ValueError(
            f"q, k and v need the same rank, 3 or more. {got} Add a missing axis with x[None]."
        )
    if not q.shape[-2] == k.shape[-2] == v.shape[-2]:
        raise ValueError(
            f"q, k and v must be the same tokens. {got} For [..., seq, heads, d], swap the axes. "
            "To go on from earlier tokens, pass their state=."
        )
    if q.shape[-1] != k.shape[-1] or q.shape[-1] == 0:
        raise ValueError(f"q and k need the same width d_k, 1 or more. {got}")
    if not all(_broadcasts(x.shape[:-3], q.shape[:-3]) for x in (k, v)):
        raise ValueError(f"Each batch axis of k and v must have q's size, or size 1. {got}")
    queries, keys, values = (x.shape[-3] for x in (q, k, v))
    if keys == 0 or keys not in (queries, values) or queries % keys or values % keys:
        raise ValueError(
            "Either k has v's heads and q a multiple of them, or q and k have the same heads and "
            f"v a multiple of them. {got}"
        )


def as_log_decay(value: Any, per_token: Shape, d_k: int) -> Array:
    """With a last axis of size 1 or d_k."""
    x = _as_floats("log_decay", value)
    if x.ndim == len(per_token) + 1 and _broadcasts(x.shape, (*per_token, d_k)):
        return x
    return _per_token("log_decay", x, per_token, f" or, for each feature, {(*per_token, d_k)}")


def as_beta(value: Any, per_token: Shape) -> Array:
    """With a last axis of size 1."""
    return _per_token("beta", _as_floats("beta", value), per_token)


def as_state(value: Any, shape: Shape) -> Array:
    x = _as_floats("state", value)
    if x.shape[-2:] != shape[-2:] or not _broadcasts(x.shape, shape):
        raise ValueError(f"state must be [..., v_heads, d_k, d_v], here {shape}, got {x.shape}.")
    return x


def as_scale(value: Any) -> Array:
    x = as_array("scale", value)
    if x.shape:
        raise ValueError(
            f"scale must be one number, got shape {x.shape}. Multiply q by it instead."
        )
    return x


def _as_floats(name: str, value: Any) -> Array:
    x = as_array(name, float(value) if type(value) is int else value)
    check_floating(**{name: x})
    return x


def _per_token(name: str, x: Array, shape: Shape, other_shape: str = "") -> Array:
    if x.ndim and not _broadcasts(x.shape, shape):
        raise ValueError(
            f"{name} must be [..., v_heads, seq], here {shape}{other_shape}, got {x.shape}. "
            "Give it all of those axes, with size 1 where it is shared."
        )
    return x[(None,) * (len(shape) - x.ndim)][..., None]


def _broadcasts(shape: Shape, full: Shape) -> bool:
    pairs = zip(shape, full, strict=False)
    return len(shape) == len(full) and all(size in (1, whole) for size, whole in pairs)
