"""What one call of `decode` asks of its cache, and what may stand in the way."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jattn._core.checks import INT32_MAX, Shape, as_integers, concrete, saturated
from jattn._core.grid import batch_axes
from jattn.cache import KVCache
from jattn.cache._checks import check_per_example
from jattn.cache._slots import count_from
from jattn.masks._kinds import UNBOUNDED, And, Lengths, Mask, Or, Window

_CAUSAL = Window(UNBOUNDED, 0)


class Step(struct.PyTreeNode):
    counts: Array  # the real tokens: one number, or one per example
    layer: Array | None  # the entry of a stack of caches
    batch: Shape = struct.field(pytree_node=False)
    causal: bool = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls, cache: Any, batch: Shape, seq: int, lengths: Any, causal: Any, layer: Any, mask: Any
    ) -> "Step":
        """Check the arguments. Raises if the tokens are known not to fit."""
        if not isinstance(cache, KVCache):
            raise TypeError(f"cache must come from KVCache.create, got {type(cache).__name__}.")
        if not isinstance(causal, bool):
            raise TypeError(f"causal must be True or False, got {type(causal).__name__}.")
        if batch != cache.lengths.shape[layer is not None :]:
            raise ValueError(
                f"The new tokens have batch {batch} and length {seq}, but the cache is for batch "
                f"{cache.lengths.shape}. One token per example still needs its axis, as in "
                "x[:, None]. An input without a batch needs batch=(), and layer= goes with "
                "batch=(layers, ...)."
            )
        counts = seq if lengths is None else lengths
        symbolic = jax.export.is_symbolic_dim(seq)
        array = jnp.asarray(seq) if counts is seq else as_integers("lengths", counts)
        check_per_example("lengths", array, batch)
        step = cls(
            array if array.dtype == jnp.int32 else saturated(array),
            _as_layer(layer, cache),
            batch,
            causal,
        )

        new, start = None if symbolic else concrete(counts), concrete(cache.lengths)
        if layer is not None and start is not None:
            start = None if concrete(layer) is None else start[int(layer)]
        if new is not None:
            for flags, message in step.replace(counts=new).problems(cache, start, seq, mask):
                if flags.any():
                    raise ValueError(message())
        return step

    def problems(
        self, cache: KVCache, start: Any, seq: int, mask: Mask | None
    ) -> Iterator[tuple[Any, Callable[[], str]]]:
        """For each way to fail, the examples concerned and a message. NumPy arrays work too."""
        counts = self.counts
        yield (
            (counts < 0) | (counts > seq),
            lambda: f"lengths must lie between 0 and the {seq} new tokens, got {counts.tolist()}.",
        )
        if start is None:
            return
        if cache.window is None:
            yield (
                counts > cache.capacity - start,
                lambda: (
                    f"The cache would overflow: its capacity is {cache.capacity} and the examples "
                    f"need {(start + counts).tolist()}. Give it a larger capacity, or a window so "
                    "that it rolls."
                ),
            )
        else:
            yield (
                (counts > 0) & (start > INT32_MAX - seq),
                lambda: f"Positions end at {INT32_MAX:,}. Reset the examples that near it.",
            )
        for _, given in prefixes(mask):
            n = given if isinstance(start, Array) else concrete(given)
            if n is not None:
                n = n.reshape(batch_axes("prefix_lm's n", n.shape, self.batch))
                yield (
                    (counts > 0) & (n.astype(start.dtype) > start + counts),
                    lambda: (
                        "The prefix of prefix_lm reaches past the tokens so far, "
                        f"{(start + counts).tolist()}. Give decode the whole prefix in one call."
                    ),
                )

    def own(self, stacked: Any) -> Any:
        """This layer's entry of each array."""
        if self.layer is None:
            return stacked
        return jax.tree.map(lambda x: x.at[self.layer].get(mode="clip"), stacked)

    def real(self, seq: int) -> Array:
        """[*batch, seq], with size 1 where the examples agree."""
        counts = self.counts if self.counts.ndim else self.counts[(None,) * len(self.batch)]
        return count_from(-counts, seq) < 0

    def overflowed(self, cache: KVCache) -> Array:
        if self.layer is None:
            return cache.overflowed
        return self.own(cache.overflowed) | (self.layer == len(cache.overflowed))


def prefixes(mask: Mask | None) -> Iterator[tuple[Mask, Array]]:
    """Each `masks.prefix_lm(n)` within a mask, written either way round, and its n."""
    if isinstance(mask, Or) and mask.first == _CAUSAL and isinstance(mask.second, Lengths):
        yield mask, mask.second.n
    elif isinstance(mask, Or) and mask.second == _CAUSAL and isinstance(mask.first, Lengths):
        yield mask, mask.first.n
    elif isinstance(mask, And | Or):
        yield from prefixes(mask.first)
        yield from prefixes(mask.second)


def _as_layer(layer: Any, stack: KVCache) -> Array | None:
    """An index outside the stack becomes its length."""
    if layer is None:
        return None
    index, known, layers = as_integers("layer", layer), concrete(layer), len(stack.lengths)
    if index.ndim or (known is not None and not 0 <= known < layers):
        raise ValueError(f"layer must be one index between 0 and {layers - 1}, got {layer}.")
    return jnp.where((index < 0) | (index > layers), layers, index).astype(jnp.int32)
