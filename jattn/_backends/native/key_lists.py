"""How the kernel takes `masks.selected`, which the engine has cut into blocks of queries.

The engine pads the last block, and may move the heads. Here that is undone, and XLA then cancels
both steps: the kernel reads q and writes the output where the caller has them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.native.layout import Layout
from jattn._core.checks import Shape
from jattn._engine.call import Call
from jattn._engine.plan.key_list import with_length
from jattn.masks._normal_form import sort_terms

# Times, in that of one query and one key in a full tile. They are fitted to the suite `selected`.
_READING_A_KEY = 5
_GATHERING_A_SINGLE_KEY = 8
_GATHERING_A_KEY_OF_A_RUN = 2
_SHORTEST_RUN = 8


class QueryBlocks(NamedTuple):
    """The grid is [..., blocks, group, size, k_len], and joined [..., 1, group, q_len, k_len]."""

    axis: int  # of the blocks
    blocks: int
    size: int
    q_len: int

    @classmethod
    def of(cls, call: Call) -> "QueryBlocks":
        assert call.key_list is not None
        *outer, count, _, size, _ = call.shape
        # A device may have only some of the blocks, or of their queries. Any filler then stays.
        return cls(len(outer), count, size, min(call.key_list.q_len, count * size))

    @property
    def last_size(self) -> int:
        return self.q_len - (self.blocks - 1) * self.size

    def vary_in(self, shape: Shape) -> bool:
        return shape[self.axis] > 1 or shape[self.axis + 2] > 1

    def joined(self, shape: Shape) -> Shape:
        return (*shape[: self.axis], 1, shape[self.axis + 1], self.q_len, *shape[self.axis + 3 :])

    def join(self, x: Array) -> Array:
        if not self.vary_in(x.shape):
            return x
        at, (*outer, _, group, _) = self.axis, x.shape[: self.axis + 3]
        x = jnp.broadcast_to(x, (*outer, self.blocks, group, self.size, *x.shape[at + 3 :]))
        x = lax.collapse(x.swapaxes(at, at + 1), at + 1, at + 3)
        return jnp.expand_dims(with_length(x, at + 1, self.q_len), at)

    def cut(self, x: Array) -> Array:
        """The way back."""
        at = self.axis + 1
        x = with_length(x.squeeze(self.axis), at, self.blocks * self.size)
        x = x.reshape(*x.shape[:at], self.blocks, self.size, *x.shape[at + 1 :])
        return x.swapaxes(at - 1, at)


class JoinedLayout(NamedTuple):
    """A `Layout` for an array with an entry for each query."""

    blocks: QueryBlocks
    shape: Shape
    gathers: bool  # so the kernel's grid has the blocks, and not the joined queries

    @property
    def _layout(self) -> Layout:
        return Layout(self.blocks.joined(self.shape), self.blocks.axis + 4, seq_major=False)

    @property
    def strides(self) -> list[int]:
        *outer, _, group, query, key = strides = self._layout.strides
        if not self.gathers:
            return strides
        _, count, size, _ = self.blocks
        return [*outer, query * size if count > 1 else 0, group, query if size > 1 else 0, key]

    @property
    def squeezed(self) -> Shape:
        return self._layout.squeezed

    def store(self, x: Array) -> Array:
        return self._layout.store(self.blocks.join(x))

    def restore(self, x: Array) -> Array:
        return self.blocks.cut(self._layout.restore(x))


def gathering_pays(call: Call, tile_side: int) -> bool:
    """Else the lists are a mask on ordinary tiles, in which many more queries share each key."""
    *_, count, group, size, k_len = call.shape

    def time_per_key(queries: int) -> float:
        return queries + _READING_A_KEY * -(-queries // tile_side)

    assert call.key_list is not None
    in_runs = call.key_list.size >= _SHORTEST_RUN
    gathering = _GATHERING_A_KEY_OF_A_RUN if in_runs else _GATHERING_A_SINGLE_KEY
    gathered = count * min(call.key_count, k_len) * (time_per_key(group * size) + gathering)
    return gathered < _keys_in_tiles(call, tile_side) * time_per_key(group * size * count)


def _keys_in_tiles(call: Call, tile_side: int) -> float:
    """About how many keys a row of ordinary tiles holds, once the empty ones are skipped."""
    *_, count, _, size, k_len = call.shape
    later = min(count * size, k_len) / 2  # than the average query, if the queries are the last
    if (window := sort_terms(call.mask).window) is None:
        return k_len - 0.4 * later  # the lists may be causal by themselves, or not
    return min(k_len - 0.9 * later, window.left + window.right + 2 * tile_side)
