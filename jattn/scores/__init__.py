"""Score modifiers change each scaled score before the bias, the mask and the softmax.

They are pytrees, and their arrays get gradients without a [q_len, k_len] array being built.

>>> q = k = v = jnp.ones((4, 16, 8))
>>> jattn.attention(q, k, v, score_mod=chain(soft_cap(30.0), alibi(4))).shape
(4, 16, 8)
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jattn._core.checks import as_array, check_count, check_floating, concrete
from jattn._core.grid import Cells, Grid, map_axes
from jattn._core.user_function import CellFunction
from jattn.functional import widen

__all__ = ["ScoreMod", "alibi", "chain", "from_fn", "relative_bias", "soft_cap"]


class ScoreMod(struct.PyTreeNode):
    """A change to the scores. Make one with the functions of `jattn.scores`."""

    uses_position: ClassVar[bool] = True

    def on_grid(self, grid: Grid) -> "ScoreMod":
        """The same modifier with its arrays checked and laid on the grid."""
        raise NotImplementedError

    def modify(self, scores: Array, cells: Cells) -> Array:
        raise NotImplementedError

    def parts(self) -> tuple["ScoreMod", ...]:
        """The simple modifiers that this one applies, in order."""
        return (self,)


def soft_cap(cap: ArrayLike) -> ScoreMod:
    """`cap * tanh(score / cap)`, which keeps scores between -cap and cap."""
    array, known = as_array("cap", cap), concrete(cap)
    if array.shape or (known is not None and not 0 < known < math.inf):
        raise ValueError(
            f"soft_cap takes one positive, finite number, got {cap}. For no cap, leave it out."
        )
    return SoftCap(array * 1.0)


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
    return RelativeBias(table, bool(bidirectional), int(max_distance))


def from_fn(fn: Callable[..., Any], *params: Any) -> ScoreMod:
    """Replace each score by `fn(score, head, query_position, key_position, *params)`.

    `fn` gets scalars and the whole `params`, which are arrays or pytrees of arrays.
    """
    arrays = jax.tree.map(lambda x: as_array("from_fn's parameter", x), params)
    return FromFn(arrays, CellFunction.of(fn))


def chain(*modifiers: ScoreMod) -> ScoreMod:
    """Apply the modifiers from left to right."""
    return Chain(tuple(part for each in modifiers for part in as_score_mod(each).parts()))


def as_score_mod(value: Any) -> ScoreMod:
    if not isinstance(value, ScoreMod):
        raise TypeError(
            f"score_mod must come from jattn.scores, got {type(value).__name__}. "
            "Wrap a function in scores.from_fn, and pass an array as bias=."
        )
    return value


class SoftCap(ScoreMod):
    uses_position: ClassVar[bool] = False
    cap: Array

    def on_grid(self, grid: Grid) -> ScoreMod:
        return SoftCap(grid.shared(widen(self.cap)))

    def modify(self, scores: Array, cells: Cells) -> Array:
        cap = self.cap.astype(scores.dtype)
        return cap * jnp.tanh(scores / cap)


class Alibi(ScoreMod):
    slopes: Array

    def on_grid(self, grid: Grid) -> ScoreMod:
        return Alibi(grid.per_head("alibi", widen(self.slopes)))

    def modify(self, scores: Array, cells: Cells) -> Array:
        distance = abs(cells.query - cells.key).astype(scores.dtype)
        return scores - self.slopes.astype(scores.dtype) * distance


class RelativeBias(ScoreMod):
    table: Array
    bidirectional: bool = struct.field(pytree_node=False)
    max_distance: int = struct.field(pytree_node=False)

    def on_grid(self, grid: Grid) -> ScoreMod:
        return self.replace(table=grid.per_head("relative_bias's table", widen(self.table).T))

    def modify(self, scores: Array, cells: Cells) -> Array:
        reach = self.max_distance
        by_distance = self.table.astype(scores.dtype)[..., self._buckets()]
        index = jnp.clip(cells.key - cells.query, -reach, reach) + reach
        return scores + map_axes(lambda row, i: row[i], cells.rank)(by_distance, index)

    def _buckets(self) -> np.ndarray:
        """The bucket of each distance from -max_distance to max_distance."""
        ahead = np.arange(-self.max_distance, self.max_distance + 1)
        count = self.table.shape[-1] // (2 if self.bidirectional else 1)
        distance = abs(ahead) if self.bidirectional else np.maximum(-ahead, 0)
        exact = count // 2
        share = np.log(np.maximum(distance, exact) / exact) / math.log(self.max_distance / exact)
        # The nudge keeps a distance that lies exactly on a boundary from rounding down.
        far = np.minimum(exact + (share * (count - exact) + 1e-9).astype(int), count - 1)
        return np.where(distance < exact, distance, far) + count * (ahead > 0) * self.bidirectional


class FromFn(ScoreMod):
    params: tuple[Any, ...]
    fn: CellFunction = struct.field(pytree_node=False)

    def on_grid(self, grid: Grid) -> ScoreMod:
        score, index = jax.ShapeDtypeStruct((), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
        params = jax.tree.map(_widen_floats, self.params)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
        arguments = (score, index, index, index, *shapes)
        self.fn.check("scores.from_fn", jnp.floating, *arguments)
        return FromFn(jax.tree.map(grid.shared, params), self.fn)

    def modify(self, scores: Array, cells: Cells) -> Array:
        return map_axes(self.fn, cells.rank)(scores, *cells, *self.params).astype(scores.dtype)


def _widen_floats(x: Array) -> Array:
    """A parameter's gradient is a sum over all scores, too long for half precision."""
    return widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


class Chain(ScoreMod):
    modifiers: tuple[ScoreMod, ...]

    def on_grid(self, grid: Grid) -> ScoreMod:
        return Chain(tuple(modifier.on_grid(grid) for modifier in self.modifiers))

    def modify(self, scores: Array, cells: Cells) -> Array:
        for modifier in self.modifiers:
            scores = modifier.modify(scores, cells)
        return scores

    def parts(self) -> tuple[ScoreMod, ...]:
        return self.modifiers
