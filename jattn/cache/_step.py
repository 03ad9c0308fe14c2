"""What one call of `decode` asks of its cache, and what may stand in the way."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jattn._core.checks import INT32_MAX, Shape, concrete
from jattn._core.nan import nan_where
from jattn._dispatch.options import Options
from jattn._engine.sharding.shards import type_spec
from jattn.cache._arguments import (
    as_layer,
    as_lengths,
    check_known_lengths,
    examples_of_step,
    raise_if_overflowed,
)
from jattn.cache._later_keys import is_widened, may_hide_order, opening_terms
from jattn.cache._packing import Packing, as_example_ids
from jattn.cache._slots import slots_of
from jattn.cache._state import State, of_layer, with_auto_axes
from jattn.cache._storage import check_pool
from jattn.cache._tokens import Packed, Padded, Tokens
from jattn.masks._kinds import And, Mask, has_entry_per_key
from jattn.masks._normal_form import operands
from jattn.masks._selected import Selected


class StepArguments(NamedTuple):
    """What `decode` takes beyond the arguments of `attention`, as the caller gave it."""

    cache: Any
    lengths: Any
    causal: Any
    layer: Any
    example_ids: Any

    def check(self, tokens: Shape, stores: bool, options: dict[str, Any]) -> tuple[Options, "Step"]:
        """For new tokens of `(*batch, seq)`. Raises if they are known not to fit."""
        (cache, lengths, causal, layer, ids), seq = self, tokens[-1]
        if not isinstance(cache, State):
            raise TypeError(f"cache must come from KVCache.create, got {type(cache).__name__}.")
        batch = examples_of_step(cache.lengths.shape, tokens[:-1], lengths, layer, ids)
        checked = Options.of((*batch, seq), **options)
        check_pool(cache)
        if not isinstance(causal, bool):
            raise TypeError(f"causal must be True or False, got {type(causal).__name__}.")
        if layer is not None and cache.page_table is not None and not batch:
            raise ValueError(
                "A paged stack needs an axis for its examples: create it with "
                f"batch=({len(cache.lengths)}, 1), and give the input that axis too."
            )
        _check_mask(cache, checked.mask, causal, stores)
        step = Step(
            None if lengths is None else as_lengths(lengths, batch),
            None if ids is None else as_example_ids(ids, seq, batch[0]),
            as_layer(layer, cache.lengths.shape),
            *(batch, seq, causal, stores),
        )
        if not jax.export.is_symbolic_dim(seq):
            step.raise_if_known_to_fail(cache, seq if lengths is None else lengths, ids, layer)
        return checked, step


class Step(struct.PyTreeNode):
    counts: Array | None  # the real tokens, if not all: one number, or one per example
    example_ids: Array | None
    layer: Array | None  # the entry of a stack of caches
    batch: Shape = struct.field(pytree_node=False)  # of the examples, in a packed step too
    seq: int = struct.field(pytree_node=False)
    causal: bool = struct.field(pytree_node=False)
    stores: bool = struct.field(pytree_node=False)  # or else its queries are the last tokens stored

    @property
    def is_ragged(self) -> bool:
        return self.counts is not None or self.example_ids is not None

    def tokens(self, cache: State) -> Tokens:
        """`cache` is this layer's."""
        if self.example_ids is not None:
            packing = Packing.of(self.example_ids, self.batch[0])
            return Packed(packing.counts, self.seq, packing)
        counts = jnp.int32(self.seq) if self.counts is None else self.counts
        return Padded(counts + jnp.zeros_like(cache.lengths), self.seq)

    def start(self, cache: State, tokens: Tokens) -> Array:
        """The position of each example's first query."""
        return cache.lengths if self.stores else cache.lengths - tokens.counts

    def positions(self, stack: State) -> Array:
        """[*batch, seq], or [seq] if packed: where each query stands."""

        def find(tokens: Tokens, cache: State) -> Array:
            return tokens.spread(self.start(cache, tokens)) + tokens.offsets

        return self._by_token(find, stack)

    def padded_with(self, x: Array, padding: float, after: State, axis: int) -> Array:
        """A result with `padding` for the tokens that are, and NaN for those that failed."""

        def flags(tokens: Tokens, cache: State) -> tuple[Array, Array]:
            failed = tokens.spread(cache.overflowed)
            if isinstance(tokens, Packed):
                failed = (failed & (tokens.offsets < self.seq)) | tokens.packing.stray
            return tokens.real, failed

        real, failed = self._by_token(flags, after)
        others = [i for i in range(real.ndim - 1, x.ndim) if i != axis]
        x = jnp.where(jnp.expand_dims(real, others), x, padding) if self.is_ragged else x
        return nan_where(jnp.expand_dims(failed, others), x)

    def failures(self, stack: State, cache: State, tokens: Tokens) -> Array:
        """The examples that overflow now. Only a mask's faults and a lack of pages show later."""
        failed = cache.overflowed | (tokens.counts < 0) | (tokens.counts > self.seq)
        for flags, _ in self._problems(cache, tokens.counts, cache.lengths, slots_of(cache).end):
            failed |= flags
        if isinstance(tokens, Packed):
            failed |= tokens.packing.scattered
        if self.layer is not None:
            failed |= (self.layer < 0) | (self.layer >= len(stack.lengths))
        if not self.stores:
            lacks = with_auto_axes(
                lambda cache, start: slots_of(cache).lacks_keys_for(start),
                jax.P(*type_spec(cache.lengths)),
                *(cache, self.start(cache, tokens)),
            )
            failed |= lacks & (tokens.counts > 0)
        return failed

    def raise_if_known_to_fail(self, cache: State, lengths: Any, ids: Any, layer: Any) -> None:
        """The arguments are the caller's own, and may be known where the step's are traced."""
        counts = concrete(lengths if ids is None else ids)
        if counts is None:
            return
        if ids is None:
            check_known_lengths(counts, self.seq)
        else:
            counts = np.bincount(counts[counts >= 0].astype(int), minlength=self.batch[0])
        state = concrete([cache.lengths, slots_of(cache).end])
        if state is None or (layer is not None and concrete(layer) is None):
            return
        start, end = state if layer is None else state[:, int(layer)]
        for flags, message in self._problems(cache, counts.astype(np.int64), start, end):
            if flags.any():
                raise ValueError(message())

    def raise_if_failed(self, before: State, after: State, options: Options | None = None) -> None:
        """For the problems that only the step itself finds, where its result is not traced."""
        mask = options.mask if options is not None and self.causal else None
        opens = bool(opening_terms(mask))
        hides = options is not None and self.causal and may_hide_order(options, self.seq)
        causes = {
            "the pool has no free page left: reset some examples, give it more pages, or ask "
            "cache.fits first": self.stores and before.page_table is not None,
            "the rolling cache has overwritten keys that these queries read: give it room for "
            "keep + window + the queries": not self.stores and before.window is not None,
            "a mask joined to a causal one with | opens keys past the tokens so far: give decode "
            "a whole prefix in one call, with all the tokens that read each other. Or it opens the "
            "first keys beside a window: join masks.causal() with &, or pass causal=False": opens,
            "an array, function or bias is causal in part, and yet opens later keys: to open "
            "them, write masks.prefix_lm(n), or pass causal=False. To close them, join "
            "masks.causal() with &": hides and not opens,
        }
        if possible := [cause for cause, applies in causes.items() if applies]:
            raise_if_overflowed(before, after, f"decode failed, as {'; or '.join(possible)}")

    def _by_token(self, fn: Callable[[Tokens, State], Any], stack: State) -> Any:
        def run(step: Step, stack: State) -> Any:
            cache = of_layer(stack, step.layer)
            return fn(step.tokens(cache), cache)

        return (
            run(self, stack)
            if self.example_ids is None
            else with_auto_axes(run, jax.P(), self, stack)
        )

    def _problems(
        self, cache: State, counts: Any, lengths: Any, end: Any
    ) -> Iterator[tuple[Any, Callable[[], str]]]:
        """For each way to fail, the examples concerned and a message. NumPy arrays work too."""
        if not self.stores:
            yield (
                counts > lengths,
                lambda: (
                    f"Without k and v, the queries are the last tokens stored, but there are "
                    f"{counts.tolist()} queries and {lengths.tolist()} tokens. Append those first."
                ),
            )
        elif cache.window is None:
            yield (
                counts > cache.capacity - end,
                lambda: (
                    f"The cache would overflow: its capacity is {cache.capacity} and the examples "
                    f"need {(end + counts).tolist()}. Give it a larger capacity, or a window so "
                    "that it rolls."
                ),
            )
        if self.stores and not slots_of(cache).are_positions:
            yield (
                (counts > 0) & (lengths > INT32_MAX - self.seq),
                lambda: f"Positions end at {INT32_MAX:,}. Reset the examples that near it.",
            )


def _check_mask(cache: State, mask: Mask | None, causal: bool, stores: bool) -> None:
    # A step that only reads may list slots, as `cache.read` has shown them.
    terms = (x for x in operands(mask, And) if stores or not isinstance(x, Selected))
    if any(map(has_entry_per_key, terms)):
        check_slots_are_positions(cache)
    for part in () if mask is None else mask.parts():
        part.check_known(cache.capacity)
    if causal and is_widened(mask):
        raise ValueError(
            "The mask joins a causal one with a window that has two sides, which decode would "
            "keep causal. To read the later keys, pass causal=False."
        )


def check_slots_are_positions(cache: State) -> None:
    """A mask or bias with an entry per key would silently come to mean other tokens."""
    if not slots_of(cache).are_positions:
        kind = "A rolling cache" if cache.window is not None else "After select, a cache"
        raise ValueError(
            f"{kind} reuses its slots, so it takes no mask or bias with one entry per key. Pad on "
            "the right and pass lengths=, or look keys up by position with from_fn. "
            "For masks.selected, append first and then decode without k and v."
        )
