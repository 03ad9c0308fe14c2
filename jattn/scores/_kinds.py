"""What each kind of score modifier does for a backend."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jattn._core.export import register_for_export
from jattn._core.functions.user_function import UserFunction, type_of
from jattn._core.grid import Grid, Positions, map_axes
from jattn.functional import widen

# Beyond these, score / cap or its derivative leaves float32. Within float32, nothing more changes.
CAPS = 2.0**-60, 2.0**80


class ScoreMod(struct.PyTreeNode):
    """A change to the scores. Make one with the functions of `jattn.scores`."""

    public_name: ClassVar[str] = ""
    uses_position: ClassVar[bool] = True

    def traced(self) -> "ScoreMod":
        """The same modifier with each of the user's functions replaced by its trace."""
        return self

    def on_grid(self, grid: Grid) -> "ScoreMod":
        """The same modifier with its arrays checked and laid on the grid."""
        raise NotImplementedError

    def modify(self, scores: Array, positions: Positions) -> Array:
        raise NotImplementedError

    def parts(self) -> tuple["ScoreMod", ...]:
        """The simple modifiers that this one applies, in order."""
        return (self,)


def as_score_mod(value: Any) -> ScoreMod:
    if not isinstance(value, ScoreMod):
        raise TypeError(
            f"score_mod must come from jattn.scores, got {type(value).__name__}. "
            "Wrap a function in scores.from_fn, and pass an array as bias=."
        )
    return value


class SoftCap(ScoreMod):
    public_name: ClassVar[str] = "soft_cap"
    uses_position: ClassVar[bool] = False
    cap: Array

    def on_grid(self, grid: Grid) -> ScoreMod:
        return self.replace(cap=grid.shared(jnp.clip(abs(widen(self.cap)), *CAPS)))

    def modify(self, scores: Array, positions: Positions) -> Array:
        cap = self.cap.astype(scores.dtype)
        return cap * jnp.tanh(scores / cap)


class Shift(ScoreMod):
    """Adds one number to all of a query's scores. An int8 cache gives its keys' mean back so."""

    public_name: ClassVar[str] = "an int8 cache's shift"
    uses_position: ClassVar[bool] = False
    amount: Array  # [..., heads, q_len, 1]

    def on_grid(self, grid: Grid) -> ScoreMod:
        return self.replace(amount=grid.per_score("shift", self.amount))

    def modify(self, scores: Array, positions: Positions) -> Array:
        return scores + self.amount.astype(scores.dtype)


class Alibi(ScoreMod):
    public_name: ClassVar[str] = "alibi"
    slopes: Array

    def on_grid(self, grid: Grid) -> ScoreMod:
        return self.replace(slopes=grid.per_head("alibi", widen(self.slopes)))

    def modify(self, scores: Array, positions: Positions) -> Array:
        distance = abs(positions.query - positions.key).astype(scores.dtype)
        return scores - self.slopes.astype(scores.dtype) * distance


class RelativeBias(ScoreMod):
    public_name: ClassVar[str] = "relative_bias"
    table: Array
    bidirectional: bool = struct.field(pytree_node=False)
    max_distance: int = struct.field(pytree_node=False)

    def on_grid(self, grid: Grid) -> ScoreMod:
        return self.replace(table=grid.per_head("relative_bias's table", widen(self.table).T))

    def modify(self, scores: Array, positions: Positions) -> Array:
        reach = self.max_distance
        by_distance = self.table.astype(scores.dtype)[..., self._buckets()]
        index = jnp.clip(positions.key - positions.query, -reach, reach) + reach
        return scores + map_axes(lambda row, i: row[i], positions.rank)(by_distance, index)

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
    public_name: ClassVar[str] = "from_fn"
    arrays: tuple[Any, ...]  # the user's pytrees, and from the call on their leaves
    fn: Any = struct.field(pytree_node=False)  # a UserFunction, and from the call on its Traced

    @property
    def uses_position(self) -> bool:  # type: ignore[override]
        return bool(self.fn.reads_query)

    def traced(self) -> ScoreMod:
        if not isinstance(self.fn, UserFunction):
            return self
        params = jax.tree.map(_widen_floats, self.arrays)
        fn, constants = self.fn.trace(jax.tree.map(type_of, params), takes_score=True)
        return self.replace(arrays=(*jax.tree.leaves(params), *constants), fn=fn)

    def on_grid(self, grid: Grid) -> ScoreMod:
        return self.replace(arrays=tuple(map(grid.shared, self.arrays)))

    def modify(self, scores: Array, positions: Positions) -> Array:
        modified = self.fn(scores, positions, self.arrays).astype(scores.dtype)
        return jnp.broadcast_to(modified, jnp.broadcast_shapes(modified.shape, scores.shape))


def _widen_floats(x: Array) -> Array:
    """A parameter's gradient is a sum over all scores, too long for half precision."""
    return widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


class Chain(ScoreMod):
    modifiers: tuple[ScoreMod, ...]

    def traced(self) -> ScoreMod:
        return Chain(tuple(modifier.traced() for modifier in self.modifiers))

    def on_grid(self, grid: Grid) -> ScoreMod:
        return Chain(tuple(modifier.on_grid(grid) for modifier in self.modifiers))

    def modify(self, scores: Array, positions: Positions) -> Array:
        for modifier in self.modifiers:
            scores = modifier.modify(scores, positions)
        return scores

    def parts(self) -> tuple[ScoreMod, ...]:
        return self.modifiers


register_for_export(SoftCap, Alibi, RelativeBias, FromFn, Chain, prefix="jattn.scores")
