"""Score modifiers change each scaled score before the bias, the mask and the softmax.

They are pytrees, and their arrays get gradients without a [q_len, k_len] array being built.

>>> q = k = v = jnp.ones((4, 16, 8))
>>> jattn.attention(q, k, v, score_mod=chain(soft_cap(30.0), alibi(4))).shape
(4, 16, 8)
"""

import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jattn._core.checks import as_array, check_count, check_floating, concrete
from jattn._core.functions.user_function import UserFunction
from jattn.functional import widen
from jattn.scores._kinds import Alibi, Chain, FromFn, RelativeBias, ScoreMod, SoftCap, as_score_mod

__all__ = ["ScoreMod", "alibi", "chain", "from_fn", "relative_bias", "soft_cap"]

_FURTHEST = 2**24  # the bias is looked up in a table with an entry for each distance


def soft_cap(cap: ArrayLike) -> ScoreMod:
    """`cap * tanh(score / cap)`, which keeps scores between -cap and cap."""
    known = concrete(cap)
    # A Python number may be beyond int32 or float32.
    array = as_array("cap", min(cap, 1e38) * 1.0 if isinstance(cap, int | float) else cap)
    if array.shape or (known is not None and not 0 < known < math.inf):
        raise ValueError(
            f"soft_cap takes one positive, finite number, got {cap}. For no cap, leave it out."
        )
    if isinstance(cap, int | float):  # it stays one under `jit`, where splash needs its value
        return SoftCap(cast(Array, float(min(cap, 1e38))))
    return SoftCap(array if jnp.issubdtype(array.dtype, jnp.floating) else widen(array))


def alibi(num_heads: int) -> ScoreMod:
    """Subtract `slope * |query_position - key_position|`, with ALiBi's fixed slope per head."""
    check_count("alibi's num_heads", num_heads)
    # The largest power of two gets a geometric series; further heads fall between its terms.
    power = 2 ** (int(num_heads).bit_length() - 1)
    steps = np.concatenate([np.arange(1, power + 1), np.arange(num_heads - power) + 0.5])
    return Alibi(jnp.asarray(2.0 ** (-8 * steps / power)))


def relative_bias(
    table: ArrayLike, bidirectional: bool = True, max_distance: int = 128
) -> ScoreMod:
    """Add T5's learned bias: `table`, [buckets, heads], looked up by distance.

    Near distances have a bucket each; further ones share buckets of growing width up to
    `max_distance`. With `bidirectional`, half of the buckets are for later keys.
    """
    table = as_array("table", table)
    check_floating(table=table)
    fewest = 4 if bidirectional else 2
    if table.ndim != 2 or table.shape[0] < fewest:
        raise ValueError(
            f"relative_bias takes a table of shape [buckets, heads] with at least {fewest} "
            f"buckets, got {table.shape}."
        )
    check_count("max_distance", max_distance, minimum=table.shape[0] // fewest + 1)
    if max_distance > _FURTHEST:
        raise ValueError(f"max_distance must be at most {_FURTHEST:,}, got {max_distance:,}.")
    return RelativeBias(table, bool(bidirectional), int(max_distance))


def from_fn(fn: Callable[..., Any], *params: Any) -> ScoreMod:
    """Replace each score by `fn(score, head, query_position, key_position, *params)`.

    `fn` gets scalars and the whole `params`, which are arrays or pytrees of arrays.
    """
    arrays = jax.tree.map(lambda x: as_array("from_fn's parameter", x), params)
    return FromFn(arrays, UserFunction.of(fn))


def chain(*modifiers: ScoreMod) -> ScoreMod:
    """Apply the modifiers from left to right."""
    return Chain(tuple(part for each in modifiers for part in as_score_mod(each).parts()))
