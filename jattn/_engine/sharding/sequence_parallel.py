"""Attention inside `shard_map` when queries and keys are split along the sequence.

Each step gathers one short run of keys from every device, so no device ever holds them all, and
every step has early and late keys alike. The softmax is built up step by step as over tiles.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jattn._core.checks import Shape
from jattn._core.jax_internals import SymbolicZero
from jattn._core.squeezed import Squeezed
from jattn._core.varying import match_varying_axes
from jattn._engine.call import CHECKPOINT_NAME, Call, Output
from jattn._engine.loops.online import Tiled
from jattn._engine.rows import Rows, finish, merge, row_tangents
from jattn.masks._kinds import Dense, depends_on_position, intersect

_SHORTEST_RUN = 128  # tiles hold no more keys than a run, and narrower ones are slow
_STEPS_PER_DEVICE = 4  # so a step's keys take a quarter of the memory of a device's own


def prepare(call: Call, names: tuple[str, ...], devices: int) -> tuple[Call, "Split"]:
    """From the whole call: the call to shard, and what each device is to do with its share."""
    own = call.shape[-1] // devices
    run = _SHORTEST_RUN
    while run * _STEPS_PER_DEVICE * devices < own:
        run *= 2
    run = min(run, own)
    if own % run:  # each device pads its keys, and this mask with them
        real = jnp.ones(call.positions.key.shape[-1], bool).reshape(
            *[1] * (call.positions.rank - 1), -1
        )
        call = call.replace(mask=intersect(call.mask, Dense(real)))
    rank, arrays = call.positions.rank, jax.tree.leaves(call.replace(sinks=None))
    by_query, by_key = (tuple(x.shape[axis] > 1 for x in arrays) for axis in (rank - 2, rank - 1))
    return call, Split(names, devices, rank, run, -(-own // run), by_query, by_key)


@dataclass(frozen=True)
class Split:
    names: tuple[str, ...]
    devices: int
    rank: int
    run: int
    steps: int
    # Which of the call's arrays vary with the query, and which with the key. One that varies with
    # both, such as a bias, is split by query only.
    by_query: tuple[bool, ...]
    by_key: tuple[bool, ...]

    def attend(self, backend: Tiled, call: Call) -> Output:
        arrays, tree = jax.tree.flatten(call.replace(sinks=None, with_lse=False))
        arrays = [self._pad(x, i) for i, x in enumerate(arrays)]
        balance = depends_on_position(call.mask)
        if balance:
            arrays = [
                self._trade(x) if on else x for x, on in zip(arrays, self.by_query, strict=True)
            ]
        rows = self._rows(self._within_runs(backend), tree, match_varying_axes(arrays))
        output = finish(rows, call)
        return jax.tree.map(self._trade, output) if balance else output

    def _trade(self, x: Array) -> Array:
        """Swap the later half of the queries with the device at the other end of the sequence.

        Under a causal mask, every device then has the same work. A second trade undoes the first.
        """
        axis = self.rank - 2
        kept, sent = jnp.split(x, [x.shape[axis] // 2], axis)
        mirror = [(i, self.devices - 1 - i) for i in range(self.devices)]
        return jnp.concatenate([kept, lax.ppermute(sent, self.names, mirror)], axis)

    def _rows(self, backend: Tiled, tree: Any, arrays: list[Array]) -> Rows:
        steps: Any = np.arange(self.steps, dtype=np.int32)  # not traced, as the rules close over it

        def chunk(inputs: Sequence[Squeezed], step: Array) -> Call:
            return tree.unflatten(
                [self._gather(x.restore(), i, step) for i, x in enumerate(inputs)]
            )

        @jax.custom_jvp
        def rows(*arrays: Array) -> Rows:
            def add(rows: Rows, step: Array) -> tuple[Rows, None]:
                return merge(rows, backend.rows(chunk(inputs, step))), None

            call, inputs = tree.unflatten(arrays), [Squeezed(x) for x in arrays]
            shape = call.q.shape[:-1]
            sizes = (*shape, call.v.shape[-1]), shape, shape
            empty = match_varying_axes(
                Rows._make(jnp.zeros(each, call.dtype) for each in sizes), arrays
            )
            return lax.scan(add, empty, steps)[0]

        def rows_jvp(arrays: Sequence[Array], tangents: Sequence[Any]) -> tuple[Rows, Rows]:
            result = checkpoint_name(rows(*arrays), CHECKPOINT_NAME)
            inputs = [Squeezed(x) for x in arrays]
            differentiated = {
                i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)
            }

            @jax.checkpoint  # the backward pass gathers the keys again instead of keeping them
            def term(step: Array) -> Sequence[Array]:
                gathered = {i: self._gather(x, i, step) for i, x in differentiated.items()}
                return backend.sum_tangents(chunk(inputs, step), result, gathered)

            def add(sums: list[Array], step: Array) -> tuple[list[Array], None]:
                return [a + b for a, b in zip(sums, term(step), strict=True)], None

            sums, _ = lax.scan(
                add, [jnp.zeros_like(x) for x in (result.output, result.total)], steps
            )
            output, total = row_tangents(result, *sums)
            return result, Rows(output, jnp.zeros_like(result.peak), total)

        rows.defjvp(rows_jvp, symbolic_zeros=True)
        return rows(*arrays)

    def _pad(self, x: Array, i: int) -> Array:
        """Pad each device's keys to whole runs. An array with all keys gets [device, key]."""
        if not self.by_key[i]:
            return x
        axis = self.rank - 1
        if self.by_query[i]:
            x, axis = x.reshape(*x.shape[:axis], self.devices, -1), axis + 1
        spare = [(0, 0)] * x.ndim
        spare[axis] = (0, self.steps * self.run - x.shape[axis])
        return jnp.pad(x, spare)

    def _gather(self, x: Array, i: int, step: Array) -> Array:
        if not self.by_key[i]:
            return x
        axis, start = self.rank - 1, step * self.run
        if self.by_query[i]:
            return lax.collapse(lax.dynamic_slice_in_dim(x, start, self.run, axis + 1), axis)
        own = lax.dynamic_slice_in_dim(x, start, self.run, axis)
        # Sent flat: XLA would otherwise copy all of x into a layout with the keys first.
        runs = lax.all_gather(own.ravel(), self.names).reshape(self.devices, *own.shape)
        return lax.collapse(jnp.moveaxis(runs, 0, axis), axis, axis + 2)

    def _within_runs(self, backend: Tiled) -> Tiled:
        """A tile that spanned two runs would reach across the sequence, and never be skipped."""

        def choose_tile(call: Call, platform: str) -> Shape:
            *others, keys = backend.choose_tile(call, platform)
            return (*others, min(self.run, 2 ** (keys.bit_length() - 1)))

        return replace(backend, choose_tile=choose_tile)
