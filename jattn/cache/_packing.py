"""The tokens of a packed step: several examples' in one row, told apart by `example_ids`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jattn._core.checks import as_indices, concrete, saturated


class Packing(NamedTuple):
    """Where each example's tokens lie. A token that belongs to none is given to example 0."""

    examples: Array  # [tokens]
    offsets: Array  # [tokens]: its place among its example's tokens, or `tokens` if it has none
    stray: Array  # [tokens]: its id is out of range
    first: Array  # [examples]: the example's first token
    counts: Array  # [examples]
    scattered: Array  # [examples]: its tokens are not adjacent

    @classmethod
    def of(cls, ids: Array, examples: int) -> "Packing":
        tokens = jnp.arange(len(ids), dtype=jnp.int32)
        real = (ids >= 0) & (ids < examples)
        owner, zeros = jnp.where(real, ids, examples), jnp.zeros(examples, jnp.int32)
        counts = zeros.at[owner].add(1, mode="drop")
        first = (zeros + len(ids)).at[owner].min(tokens, mode="drop")
        end = zeros.at[owner].max(tokens + 1, mode="drop")
        owner = jnp.where(real, ids, 0)
        offsets = jnp.where(real, tokens - first[owner], len(ids))
        return cls(owner, offsets, ~real & (ids != -1), first, counts, end - first > counts)


def as_example_ids(value: Any, tokens: int, examples: int) -> Array:
    """[tokens] in int32. Raises if they are known to be wrong."""
    if any(map(jax.export.is_symbolic_dim, (tokens, examples))):
        raise ValueError(
            f"A packed step takes no symbolic sizes, got {tokens} tokens and {examples} examples. "
            "Export it for the most of each, and give the spare tokens the id -1."
        )
    ids = as_indices("example_ids", value)
    if ids.shape != (tokens,):
        raise ValueError(
            f"example_ids must have shape ({tokens},), one for each token, got {ids.shape}."
        )
    if (known := concrete(value)) is not None and tokens:
        if not -1 <= known.min() <= known.max() < examples:
            raise ValueError(
                f"example_ids must lie between 0 and {examples - 1}, or be -1 for padding, "
                f"got {known.min()} to {known.max()}."
            )
        runs = known[np.flatnonzero(np.r_[True, known[1:] != known[:-1]])]
        if (repeated := np.flatnonzero(np.bincount(runs[runs >= 0].astype(int)) > 1)).size:
            raise ValueError(
                f"example_ids has the examples {repeated.tolist()} in two places. "
                "Put each example's tokens next to each other."
            )
    return ids if ids.dtype == jnp.int32 else saturated(ids)
