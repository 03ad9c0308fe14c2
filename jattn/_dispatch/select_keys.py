"""`select_keys`: check the arguments, lay them on the grid, and rank the keys."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jattn._backends.native import backend as native
from jattn._core.checks import as_array, check_count, check_floating
from jattn._core.grid import ungroup_heads
from jattn._core.qwix import without_qwix
from jattn._dispatch.options import Options, grid_of, length_of, queries_of
from jattn._engine.device import target
from jattn._engine.keys import Keys
from jattn._engine.loops.selection import best_keys, best_keys_at_once
from jattn._engine.sharding import shards
from jattn.masks._kinds import Mask

_INVALID = -2  # out of range for `masks.selected`, which then gives NaN for that example


@without_qwix
def select_keys(
    q: ArrayLike,
    k: ArrayLike,
    weights: ArrayLike,
    *,
    top: int,
    mask: Mask | ArrayLike | None = None,
    q_offset: ArrayLike | None = None,
    scale: ArrayLike | None = None,
) -> Array:
    """Each query's best keys by DeepSeek's indexer, in memory linear in length.

    A key's score is the sum over heads of `weight * relu(scale * q . k)`.

    Args:
        q: [..., heads, q_len, d].
        k: [..., 1, k_len, d]. All heads share it.
        weights: [..., heads, q_len].
        top: how many keys to list for each query.
        mask: the keys to choose from, as in `attention` with one head.
        q_offset: the key position of the first query, as in `attention`.
        scale: by default 1 / sqrt(d).

    Returns:
        [..., 1, q_len, top] in int32, for `masks.selected`. The best key comes first, and a tie
        goes to the earlier key. A score of NaN counts as infinite. -1 fills a short row.

    >>> q, k = jnp.ones((2, 3, 1)), jnp.array([[[1.0], [5.0], [5.0]]])
    >>> print(select_keys(q, k, jnp.ones((2, 3)), top=2, mask=jattn.masks.causal())[0])
    [[ 0 -1]
     [ 1  0]
     [ 1  2]]
    """
    q, k, weights = as_array("q", q), as_array("k", k), as_array("weights", weights)
    check_count("top", top)
    check_floating(weights=weights)
    if q.ndim == k.ndim >= 3 and k.shape[-3] != 1:
        raise ValueError(
            f"select_keys needs k as [..., 1, k_len, d], one head that all of q's share, got "
            f"{k.shape}. For a list per key head, move those heads into the batch's axes."
        )
    if grid_of(q, k, None).heads == 0:
        raise ValueError(f"select_keys needs q with one head or more, got {q.shape}.")
    if weights.shape != q.shape[:-1]:
        raise ValueError(
            f"weights must be [..., heads, q_len], which is {q.shape[:-1]} for q {q.shape}, got "
            f"{weights.shape}. For [..., q_len, heads], swap the last two axes."
        )
    options = Options.of(queries_of(q), length_of(k), mask=mask, q_offset=q_offset, scale=scale)
    return choose_keys(q, Keys(k, k), weights, options, int(top))


@partial(jax.jit, static_argnums=4)
def choose_keys(q: Array, keys: Keys, weights: Array, options: Options, top: int) -> Array:
    """`select_keys` after its checks. The keys are floats, not in pages, and may have positions."""
    q, keys, weights, options = lax.stop_gradient((q, keys, weights, options))
    with shards.on_mesh_of((q, keys, weights, options)):
        call = options.on_grid(q.sum(-3, keepdims=True), keys)  # for the shape of one head
        if 0 in call.shape:
            return jnp.full((*q.shape[:-3], 1, q.shape[-2], top), -1, jnp.int32)
        # Only the scale's sign changes the order. Its size would add roundings, which break ties.
        if options.array_scale is not None:
            q *= jnp.sign(options.array_scale).astype(q.dtype)
        call = call.replace(q=_heads_last(q), scale=float(np.sign(call.scale)))
        weights = _heads_last(weights[..., None])
        if call.has_symbolic_sizes:
            found = ungroup_heads(best_keys_at_once(call, weights, top))
        else:
            kernel = native.select_keys if native.selects_keys(call, target(call)) else None
            found = ungroup_heads(best_keys(call, weights, top, kernel))
        for valid in options.in_range(*call.shape[-2:]):
            valid = valid.reshape(valid.shape + (1,) * (q.ndim - valid.ndim))
            found = jnp.where(valid, found, _INVALID)
        return found


def _heads_last(x: Array) -> Array:
    """From [..., heads, q_len, n] to the grid, with `heads * n` as the array's own axis."""
    return lax.collapse(x.swapaxes(-3, -2), x.ndim - 2)[..., None, None, :, None, :]
