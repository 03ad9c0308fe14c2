"""The loops over the tiles that the table leaves."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.checks import Shape
from jattn._core.squeezed import Squeezed
from jattn._engine.call import Call
from jattn._engine.table import PARTIAL, tile_table, visiting_order
from jattn._engine.tiling import Index, Tiling, unravel
from jattn.masks._kinds import intersect

State = TypeVar("State")
Visit = Callable[[Index, Call, Array | None, State], State]
"""Takes a tile's index, the call cut to it, and the cells that may be read, or None for all."""


class Loops:
    def __init__(self, call: Call, grid: Shape, tile: Shape, platform: str) -> None:
        self.tiling = tiling = Tiling(grid, tile)
        self._call = jax.tree.map(Squeezed, call)
        self._single, self._in_order = grid == tile, call.in_order
        masked = call.mask is not None or call.bias is not None
        self._order = None
        if not self._single and (masked or tiling.ragged(-2) or tiling.ragged(-1)):
            table = tile_table(call, tile, platform=platform)
            if tiling.ragged(-2):
                table = table.at[..., -1, :].min(PARTIAL)
            if tiling.ragged(-1):
                table = table.at[..., -1].min(PARTIAL)
            # Sorted outside the loops, where XLA shares it between passes and layers.
            order, full, needed = visiting_order(table)
            self._order = jnp.concatenate([full[..., None], needed[..., None], order], -1)

    def over_rows(self, visit: Callable[[Index, State], State], state: State) -> State:
        counts = self.tiling.counts[:-1]
        if math.prod(counts) == 1:
            return visit([jnp.int32(0)] * len(counts), state)
        end = jnp.int32(math.prod(counts))
        return lax.fori_loop(jnp.int32(0), end, lambda n, x: visit(unravel(n, counts), x), state)

    def over_keys(self, row: Index, visit: Visit[State], state: State) -> State:
        """Visit a row's tiles: the full ones with no mask, then the partial ones with theirs."""
        tiling = self.tiling

        def unmasked(column: Array, state: State) -> State:
            index = [*row, column]
            return visit(index, self._part(index), None, state)

        def masked(column: Array, state: State) -> State:
            index = [*row, column]
            part = self._part(index)
            mask = intersect(part.readable(), tiling.fresh(index, -2), tiling.fresh(index, -1))
            return visit(index, part, None if mask is None else mask.allows(part.positions), state)

        if self._single:
            return masked(jnp.int32(0), state)
        if self._order is None:
            return lax.fori_loop(jnp.int32(0), jnp.int32(tiling.counts[-1]), unmasked, state)
        by_row = Tiling(self._order.shape, (1,) * len(row) + self._order.shape[-1:])
        plan = by_row.cut(self._order, row).ravel()
        full, needed, order = plan[0], plan[1], plan[2:]
        if tiling.counts[-1] == 1:  # not worth compiling both loops for
            return lax.fori_loop(jnp.int32(0), needed, masked, state)
        state = lax.fori_loop(jnp.int32(0), full, lambda i, state: unmasked(order[i], state), state)
        return lax.fori_loop(full, needed, lambda i, state: masked(order[i], state), state)

    def _part(self, index: Index) -> Call:
        part = self.tiling.cut(self._call, index)
        if not self._in_order:
            return part
        # Counted afresh, so that XLA keeps no array of all the keys' positions.
        shape, length = part.positions.key.shape, self.tiling.grid[-1]
        first = jnp.minimum(index[-1] * shape[-1], length - shape[-1])  # the last tile moves back
        key = first + lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
        return part.replace(positions=part.positions._replace(key=key))
