"""The shape that all passes share.

A thread block holds some rows of one side (queries, say) and streams the other side past them.
Each step has three phases: products of held and streamed matrices, weights from those products,
and sums of streamed matrices by those weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.mosaic.blocks import Blocks
from jattn._backends.mosaic.layout import Flat, matrix, pad_to, per_score, round_up
from jattn._backends.mosaic.program import Program
from jattn._core.checks import Shape
from jattn._engine.plan.runs import EMPTY, FULL, PARTIAL
from jattn._engine.plan.search import BlockList

Arrays = Sequence[Array]


class State(NamedTuple):
    """What a warpgroup keeps in registers from step to step, and stores after the last."""

    sums: Sequence[Any]  # [rows, width]
    running: Sequence[Any]  # [rows]


class Tile(NamedTuple):
    products: Arrays  # the first is q . k
    program: Program
    value: Callable[[str], Array]  # one of the program's results
    allowed: Array | None  # None in a full tile

    def times(self, factor: str, x: Array) -> Array:
        return x * self.value(factor) if factor in self.program.results else x


@dataclass(frozen=True)
class KernelSpec:
    name: str
    blocks: Blocks
    shape: Shape  # [*leading, rows, columns]: rows are held, and columns streamed
    program: Program
    weigh: Callable[[Tile, State], tuple[Arrays, State]]
    finish: Callable[[State], State]
    summed: Sequence[int]  # the streamed matrix that each weight applies to
    fills: Sequence[float]  # what replaces a flagged column in each streamed matrix
    running: Sequence[float] = ()  # the first values of State.running
    repeats: int = 1  # the size of the last leading axis, if a block walks along it
    splits: int = 1  # how many blocks share one row's steps
    backwards: bool = False  # under a causal mask, the longest rows should start first
    # `launch` fills these in.
    axes: Sequence[tuple[int, ...]] = ()  # per input of the program: 0 if it has rows, 1 if columns
    staged: Sequence[int] = ()  # the inputs that come through shared memory

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def grid(self) -> Shape:
        """Of thread blocks."""
        return (self.splits, *self.shape[:-2], -(-self.shape[-2] // self.blocks.held))


class Given(NamedTuple):
    """A kernel's arrays. Each starts with its leading axes, and may have size 1 along any."""

    held: Arrays  # [rows, width]
    streamed: Arrays  # [columns, width]
    inputs: Arrays  # the program's: [rows or 1, columns or 1]
    streamed_blocks: BlockList
    maybe_nan_keys: Array | None  # [1, columns]: which may hold NaN without being read


class Operands(NamedTuple):
    """The same, as the kernel reads them."""

    held: Sequence[Flat]
    streamed: Sequence[Flat]
    inputs: Sequence[Flat]
    order: Flat
    counts: Flat  # of full tiles, and of all that are needed
    maybe_nan_keys: tuple[Flat, Flat] | None  # by column, and by tile


def arrange(spec: KernelSpec, given: Given) -> Operands:
    blocks, rank, (listed, cover) = spec.blocks, len(spec.shape) - 2, given.streamed_blocks
    rows, columns = spec.grid[-1] * blocks.held, round_up(spec.columns, blocks.step)
    if columns > spec.columns:  # the last tile's spare columns must be masked
        cover = jnp.where(listed == columns // blocks.step - 1, jnp.minimum(cover, PARTIAL), cover)
    _, order = lax.sort((FULL - cover, listed))  # the full ones first, and the empty ones last
    counts = [x.sum(-1, dtype=jnp.int32) for x in (cover == FULL, cover != EMPTY)]
    maybe_nan_keys = None
    if given.maybe_nan_keys is not None:
        flags = jnp.broadcast_to(
            given.maybe_nan_keys, (*given.maybe_nan_keys.shape[:-1], spec.columns)
        )
        flags = pad_to(flags[..., 0, :].astype(jnp.int32), columns)
        by_tile = flags.reshape(*flags.shape[:-1], -1, blocks.step).max(-1)
        maybe_nan_keys = Flat.of(flags, rank), Flat.of(by_tile, rank)
    return Operands(
        [matrix(x, blocks.held) for x in given.held],
        [matrix(x, blocks.step) for x in given.streamed],
        [per_score(x, rows, columns) for x in given.inputs],
        Flat.of(order, rank + 1),
        Flat.of(jnp.stack(counts, -1), rank + 1),
        maybe_nan_keys,
    )
