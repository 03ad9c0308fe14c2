"""Summaries of the attention weights, and their definitions in terms of the whole matrix."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jattn._core.checks import Shape
from jattn._core.export import register_for_export
from jattn._core.grid import Grid


class Statistics(struct.PyTreeNode):
    """What each head reads, before any dropout. Every shape starts with [..., heads].

    Under `jax.jit`, a field that nothing uses is not computed. No gradient flows through them.

    Attributes:
        entropy: [q_len], `-sum(w * log(w))` over the keys. 0 for a query that reads nothing.
        max_score: [q_len], the largest readable score, after modifiers and bias, or -inf.
        key_mass: [k_len], the weights summed over the queries.
        top_keys: [q_len, top], the indices of the keys read most, best first. Of equal scores
            the earlier key comes first. -1 where fewer keys are readable.
        top_weights: [q_len, top], their weights, or 0.
        weight_map: [rows, columns], the weights in blocks of `ceil(len / map_size)` queries or
            keys: summed over a block's keys, and averaged over its queries.
    """

    entropy: Array
    max_score: Array
    key_mass: Array
    top_keys: Array
    top_weights: Array
    weight_map: Array


register_for_export(Statistics)


class Request(struct.PyTreeNode):
    """The sizes of the statistics of one call.

    A backend answers with `Statistics` on the grid: [..., q_len, 1] for each query, [..., 1, k_len]
    for each key, and [..., 1, 1, rows, columns] for the map. Its map holds sums, not yet averages,
    so that the answers for several devices' queries add up.
    """

    map_row: Array  # of each query, on the grid. It is data, as a device may hold any queries.
    top: int = struct.field(pytree_node=False)
    block: Shape = struct.field(pytree_node=False)  # the queries and keys in one cell of the map
    map_shape: Shape = struct.field(pytree_node=False)

    @classmethod
    def of(cls, shape: Shape, top: int, map_size: int) -> "Request":
        """For a call whose grid has this shape."""
        grid = Grid(shape[:-4], *shape[-4:])
        block = tuple(jax.core.max_dim(1, -(-length // map_size)) for length in shape[-2:])
        map_shape = tuple(-(-length // n) for length, n in zip(shape[-2:], block, strict=True))
        map_row = jnp.arange(grid.q_len, dtype=jnp.int32) // jnp.int32(block[0])
        return cls(grid.per_query("queries", map_row), top, block, map_shape)


def from_weights(scores: Array, weights: Array, request: Request) -> Statistics:
    """The textbook version. Both arrays are [..., q_len, k_len], and a masked score is -inf."""
    weights = jnp.where(scores == -jnp.inf, 0, weights)  # even in a row with a NaN
    leading = [(0, 0)] * (scores.ndim - 1)
    ranked = jnp.where(jnp.isnan(scores), jnp.inf, scores)  # top_k would go by a NaN's sign
    enough = jnp.pad(ranked, [*leading, (0, request.top)], constant_values=-jnp.inf)
    best, keys = lax.top_k(enough, request.top)
    top_weights = jnp.take_along_axis(weights, keys, -1, mode="fill", fill_value=0)

    (rows, columns), width = request.map_shape, request.block[1]
    padded = jnp.pad(weights, [*leading, (0, columns * width - weights.shape[-1])])
    by_column = padded.reshape(*weights.shape[:-1], columns, width).sum(-1)
    cells = jnp.zeros_like(by_column, shape=(*weights.shape[:-2], rows, columns))
    return Statistics(
        entropy=jax.scipy.special.entr(weights).sum(-1, keepdims=True),
        max_score=scores.max(-1, keepdims=True),
        key_mass=weights.sum(-2, keepdims=True),
        top_keys=jnp.where(best == -jnp.inf, -1, keys)[..., None, :],
        top_weights=top_weights[..., None, :],
        weight_map=cells.at[..., request.map_row.ravel(), :].add(by_column)[..., None, None, :, :],
    )
