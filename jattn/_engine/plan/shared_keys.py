"""Examples that share K and V, such as a common prefix, become one group and read them once."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._engine.call import FEW_QUERIES, Call


def fold_sharers(call: Call) -> tuple[Call, Callable[[Array], Array]]:
    """The call with those batch axes moved into its group, and the way back for a result."""
    *batch, _, group, q_len, _ = call.shape
    keys = jax.tree.leaves((call.keys, call.key_list))
    axes = [i for i, n in enumerate(batch) if n > 1 and all(x.shape[i] == 1 for x in keys)]
    if not axes or q_len > FEW_QUERIES:
        return call, lambda x: x
    sizes, at = {i: batch[i] for i in axes} | {len(batch) + 1: group}, len(batch) + 1 - len(axes)
    places = range(at, at + len(sizes))

    def spread(x: Array) -> tuple[int, ...]:
        varies = any(x.shape[i] > 1 for i in sizes)
        return tuple(sizes.get(i, n) if varies else n for i, n in enumerate(x.shape))

    def fold(x: Array) -> Array:
        x = jnp.moveaxis(jnp.broadcast_to(x, spread(x)), list(sizes), places)
        return lax.expand_dims(lax.collapse(x, at, places.stop), axes)

    def unfold(x: Array) -> Array:
        x = x.squeeze(axes)
        x = x.reshape(*x.shape[:at], *sizes.values(), *x.shape[at + 1 :])
        return jnp.moveaxis(x, places, list(sizes))

    # A bias for each head would be copied for every example, which may cost more than it saves.
    if sum(math.prod(spread(x)) - x.size for x in jax.tree.leaves(call)) > call.k.size:
        return call, lambda x: x
    return jax.tree.map(fold, call), unfold
