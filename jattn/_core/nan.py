"""Giving NaN as a signal, and keeping it from where it does not belong."""

import jax.numpy as jnp
from jax import Array, lax

from jattn._core.jax_internals import as_linear


def nan_where(flags: Array, x: Array) -> Array:
    # The root of -1, as a constant NaN trips jax.debug_nans when jit is disabled, used or not.
    return jnp.where(flags, jnp.sqrt(-flags.astype(x.dtype)), x)


def add_nan(x: Array, *flags: Array) -> Array:
    """`nan_where` for flags of whole rows or columns, through which derivatives still pass."""
    return sum((nan_where(each, jnp.zeros((), x.dtype)) for each in flags), x)


def split_finite(x: Array, rank: int) -> tuple[Array, Array]:
    """x with zeros for NaN and infinity, and flags for its first `rank` axes: where it had any.

    A masked weight is 0, but 0 * NaN is NaN. So a matrix product gets the first result, and the
    second makes NaN of just those pairs that the mask allows.
    """
    return _finite(x), ~jnp.isfinite(x).all(tuple(range(rank, x.ndim)))


def zero_or_nan(x: Array, rank: int) -> Array:
    """For x's first `rank` axes: NaN where it is not finite. This is linear in x."""
    return (0 * x.astype(jnp.float32)).sum(tuple(range(rank, x.ndim)))


def nan_of_readers(allowed: Array, by_query: Array, by_key: Array) -> Array:
    """From `zero_or_nan` of the queries and the keys, that of each query's output.

    Transposed, it takes a cotangent's NaN back along the same pairs.
    """
    lengths = by_query.shape[-2], by_key.shape[-1]
    pairs = jnp.broadcast_to(allowed, (*allowed.shape[:-2], *lengths)).astype(jnp.float32)
    counts = jnp.einsum("...qk,...xk->...qx", pairs, as_linear(_count, _uncount, by_key))
    return as_linear(_uncount, _count, counts) + jnp.where(
        allowed.any(-1, keepdims=True), by_query, 0
    )


def with_nan_rows(output: Array, rows: Array) -> Array:
    """Put `nan_of_readers` into an output computed from finite numbers, and into its gradients."""
    rows = rows.astype(output.dtype)[..., None]
    return (as_linear(_same, _finite, output) + rows) * (1 + lax.stop_gradient(rows))


def _same(x: Array) -> Array:
    return x


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, jnp.zeros_like(x))


def _count(x: Array) -> Array:
    return (~jnp.isfinite(x)).astype(x.dtype)


def _uncount(counts: Array) -> Array:
    return nan_where(counts > 0, jnp.zeros_like(counts))
