"""A sum over tiles, whose derivatives of every order are again sums over the same tiles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.grid import map_axes
from jattn._core.squeezed import Squeezed
from jattn._core.varying import match_varying_axes
from jattn._engine.call import Call
from jattn._engine.loops.visit import Loops
from jattn._engine.plan.tiling import Tile
from jattn._engine.primitive.sweep import Arrays, Result, Sweep


@dataclass(frozen=True, eq=False, repr=False)
class TileSum(Sweep):
    """The sum of `term(call, allowed, *other arrays)`, each cut to a tile, over all tiles.

    The derivative of a sum is the sum of the derivatives, forward or in reverse. So every order
    of derivative is linear in memory and skips the same tiles.
    """

    term: Callable[..., Arrays]
    # Fields for the transpose with respect to the arrays at these positions, such as its kernels.
    transposed: tuple[tuple[int, ...], Mapping[str, Any]] = ((), {})
    # Changes a masked tile of the other arrays, but no finite sum. So it needs no derivative.
    before_masked_term: Callable[..., Arrays] = lambda *others: others

    def loop(self, loops: Loops, arrays: Arrays) -> Arrays:
        others = [Squeezed(x) for x in arrays[self.call_tree.num_leaves :]]

        def visit(tile: Tile, part: Call, allowed: Array | None, sums: Arrays) -> Arrays:
            cut = tile.cut(others)
            terms = self.term(
                part, allowed, *(cut if allowed is None else self.before_masked_term(*cut))
            )
            return [tile.add(x, term) for x, term in zip(sums, terms, strict=True)]

        return loops.over_tiles(visit, self.zeros(loops.grid, arrays))

    def batched(self) -> Self:
        return replace(super().batched(), term=map_axes(self.term, 1))

    def jvp(self, arrays: Arrays, tangents: dict[int, Array]) -> tuple[Arrays, Arrays]:
        derivative = self.derivative(len(arrays), tuple(tangents))
        return self(*arrays), derivative(*arrays, *tangents.values())

    def derivative(self, count: int, differentiated: tuple[int, ...]) -> "TileSum":
        """Takes the `count` arrays, then a tangent for each of the positions in `moving`."""

        def term(call: Call, allowed: Array | None, *others: Array) -> Arrays:
            tiles = [*jax.tree.leaves(call), *others]

            def of_differentiated(*values: Array) -> Arrays:
                return self._term_at(call, allowed, _put(tiles[:count], differentiated, values))

            return jax.jvp(of_differentiated, [tiles[i] for i in differentiated], tiles[count:])[1]

        return TileSum(self.call_tree, self.results, self.tile, term)

    def transpose(self, types: Mapping[int, Any]) -> "TileSum":
        rank, cotangents = self.rank, len(self.results)
        results = tuple(
            Result(tuple(n != 1 for n in each.shape[:rank]), each.shape[rank:], each.dtype)
            for each in types.values()
        )

        def term(call: Call, allowed: Array | None, *others: Array) -> Arrays:
            tiles = [*jax.tree.leaves(call), *others]

            def of_linear(*values: Array) -> Arrays:
                arrays = tiles[:-cotangents]
                for position, value in zip(types, values, strict=True):
                    arrays.insert(position, value)
                return list(self._term_at(call, allowed, arrays))

            zeros = [jnp.zeros(each.shape_in(call, tiles), each.dtype) for each in results]
            transposed = jax.linear_transpose(of_linear, *match_varying_axes(zeros, tiles))
            return transposed(tiles[-cotangents:])

        positions, fields = self.transposed
        fields = fields if positions == tuple(types) else {}
        return TileSum(self.call_tree, results, self.tile, term, **fields)

    def _term_at(self, like: Call, allowed: Array | None, arrays: Arrays) -> Arrays:
        count = self.call_tree.num_leaves
        call = jax.tree.unflatten(jax.tree.structure(like), arrays[:count])
        return self.term(call, allowed, *arrays[count:])


def _put(items: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
    changes = dict(zip(positions, values, strict=True))
    return [changes.get(i, item) for i, item in enumerate(items)]
