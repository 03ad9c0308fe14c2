"""Segment ids, renumbered so that the range of those in a tile says which documents it holds."""

import jax.numpy as jnp
from jax import Array, lax

from jattn._core.grid import map_axes
from jattn._core.varying import match_varying_axes


def in_order_of_appearance(q_ids: Array, k_ids: Array) -> tuple[Array, Array]:
    """Ids that are equal where the given ones are, and rise from each document to the next.

    A tile with documents 3 and 900 would otherwise seem to hold all those between them.
    """
    if 1 in (q_ids.shape[-2], k_ids.shape[-1]) or q_ids.dtype.itemsize < 4:
        return q_ids, k_ids

    def renumber(q_ids: Array, k_ids: Array) -> tuple[Array, Array]:
        q_ids, k_ids = lax.optimization_barrier((q_ids, k_ids))  # XLA sorts constants slowly
        q, k = map_axes(_first_keys, q_ids.ndim - 2)(q_ids[..., 0], k_ids[..., 0, :])
        return q[..., None], k[..., None, :]

    leading = jnp.broadcast_shapes(q_ids.shape[:-2], k_ids.shape[:-2])
    ids = [jnp.broadcast_to(x, leading + x.shape[-2:]) for x in match_varying_axes((q_ids, k_ids))]
    # Most ids rise already, and sorting them would cost a few percent of the call.
    rising = (k_ids[..., 1:] >= k_ids[..., :-1]).all()
    return lax.cond(rising, lambda *ids: ids, renumber, *ids)


def _first_keys(q_ids: Array, k_ids: Array) -> tuple[Array, Array]:
    """For each id, the first key that has it, or the number of keys if none has."""
    order = jnp.argsort(k_ids, stable=True)
    ids = jnp.concatenate([q_ids, k_ids])
    first = order[jnp.minimum(jnp.searchsorted(k_ids[order], ids), len(k_ids) - 1)]
    first = jnp.where(k_ids[first] == ids, first, len(k_ids)).astype(ids.dtype)
    return first[: len(q_ids)], first[len(q_ids) :]
