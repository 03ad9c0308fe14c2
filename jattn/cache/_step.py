"""What one call of `decode` asks of its cache, and what may stand in the way."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jattn._core.checks import INT32_MAX, Shape, as_integers, concrete, saturated
from jattn._core.grid import batch_axes
from jattn.cache._cache import KVCache
from jattn.cache._checks import raise_if_overflowed
from jattn.cache._edits import slots_in_use
from jattn.cache._masks import needs_probing, openers
from jattn.cache._slots import count_from, of_layer
from jattn.masks._kinds import Lengths, Mask, has_entry_per_key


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
        if has_entry_per_key(mask):
            check_slots_are_positions(cache)
            for part in mask.parts():
                part.check_known(cache.capacity)
        counts = seq if lengths is None else lengths
        symbolic = jax.export.is_symbolic_dim(seq)
        array = jnp.asarray(seq) if counts is seq else as_integers("lengths", counts)
        if array.shape not in ((), batch):
            raise ValueError(
                f"lengths must have shape {batch}, one per example, got {array.shape}."
            )
        step = cls(
            array if array.dtype == jnp.int32 else saturated(array),
            _as_layer(layer, cache),
            batch,
            causal,
        )

        new, state = None if symbolic else concrete(counts), concrete(_progress(cache))
        if layer is not None and state is not None:
            state = None if concrete(layer) is None else state[:, int(layer)]
        if new is not None:
            start, used = (None, None) if state is None else state
            for flags, message in step.replace(counts=new).problems(cache, start, used, seq, mask):
                if flags.any():
                    raise ValueError(message())
        return step

    def progress(self, cache: KVCache) -> tuple[Array, Array]:
        """This layer's next positions, and the slots that it has used."""
        start = self.select_layer(cache.lengths)
        if _has_freed_slots(cache):
            return start, slots_in_use(self.select_layer(cache._contents["positions"]))
        return start, start

    def problems(
        self, cache: KVCache, start: Any, used: Any, seq: int, mask: Mask | None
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
                counts > cache.capacity - used,
                lambda: (
                    f"The cache would overflow: its capacity is {cache.capacity} and the examples "
                    f"need {(used + counts).tolist()}. Give it a larger capacity, or a window so "
                    "that it rolls."
                ),
            )
        if not cache._slots_are_positions:
            yield (
                (counts > 0) & (start > INT32_MAX - seq),
                lambda: f"Positions end at {INT32_MAX:,}. Reset the examples that near it.",
            )
        for prefix in (each.n for each in openers(mask) if type(each) is Lengths):
            n = prefix if isinstance(start, Array) else concrete(prefix)
            if n is not None:
                n = n.reshape(batch_axes("prefix_lm's n", n.shape, self.batch))
                yield (
                    (counts > 0) & (n.astype(start.dtype) > start + counts),
                    lambda: (
                        "The prefix of prefix_lm reaches past the tokens so far, "
                        f"{(start + counts).tolist()}. Give decode the whole prefix in one call."
                    ),
                )

    def raise_if_failed(self, before: KVCache, after: KVCache, seq: int, mask: Mask | None) -> None:
        """For the problems that only the step itself finds, where its result is not traced."""
        opening, opaque = needs_probing(mask, seq, self.causal)
        causes = {
            "the pool has no free page left: reset some examples, or give it more pages": (
                before._is_paged
            ),
            "a mask joined to causal() with | opens keys past the tokens so far: give decode all "
            "the tokens that read each other in one call": opening,
            "a function or array in the mask opens a prefix, which decode would keep causal: write "
            "masks.prefix_lm(n), or pass causal=False": opaque,
        }
        if possible := [cause for cause, applies in causes.items() if applies]:
            raise_if_overflowed(before, after, f"decode failed, as {'; or '.join(possible)}")

    def select_layer(self, stacked: Any) -> Any:
        """This layer's entry of each array."""
        return of_layer(stacked, self.layer)

    def real(self, seq: int) -> Array:
        """[*batch, seq], with size 1 where the examples agree."""
        counts = self.counts if self.counts.ndim else self.counts[(None,) * len(self.batch)]
        return count_from(-counts, seq) < 0

    def overflowed(self, cache: KVCache) -> Array:
        if self.layer is None:
            return cache.overflowed
        return self.select_layer(cache.overflowed) | (self.layer == len(cache.overflowed))


def check_slots_are_positions(cache: KVCache) -> None:
    """A mask or bias with an entry per key would silently come to mean other tokens."""
    if not cache._slots_are_positions:
        kind = "A rolling cache" if cache.window is not None else "After select, a cache"
        raise ValueError(
            f"{kind} reuses its slots, so it takes no mask or bias with one entry per key, "
            "nor masks.selected. Pad on the right and pass lengths=, or look keys up by "
            "position with from_fn."
        )


def _has_freed_slots(cache: KVCache) -> bool:
    return cache._has_positions and cache.window is None


def _progress(cache: KVCache) -> tuple[Array, Array]:
    """`Step.progress` for all layers, which computes nothing unless the cache has had `select`."""
    if _has_freed_slots(cache):
        return cache.lengths, slots_in_use(cache._contents["positions"])
    return cache.lengths, cache.lengths


def _as_layer(layer: Any, stack: KVCache) -> Array | None:
    """An index outside the stack becomes its length."""
    if layer is None:
        return None
    index, known, layers = as_integers("layer", layer), concrete(layer), len(stack.lengths)
    if index.ndim or (known is not None and not 0 <= known < layers):
        raise ValueError(f"layer must be one index between 0 and {layers - 1}, got {layer}.")
    if stack._is_paged and stack.lengths.ndim == 1:
        raise ValueError(
            f"A paged stack needs an axis for its examples: create it with batch=({layers}, 1), "
            "and give the input that axis too."
        )
    return jnp.where((index < 0) | (index > layers), layers, index).astype(jnp.int32)
