"""A step's queries attend to what the cache holds, and to the keys that the step displaced."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.grid import Grid
from jattn._dispatch.attention import attend
from jattn._dispatch.merge import merge_attention
from jattn._dispatch.options import Options
from jattn._engine.keys import Keys
from jattn.cache._codecs import codec_for
from jattn.cache._edits import examples_then_heads
from jattn.cache._later_keys import opening_terms
from jattn.cache._mask_arrays import for_group, with_more_slots
from jattn.cache._rows import count_from, cut_or_pad
from jattn.cache._slots import positions_by_head, slots_of
from jattn.cache._state import State, all_slots, calibration, with_auto_axes
from jattn.cache._step import Step
from jattn.cache._storage import Rows, as_keys, entry_for_each, storage_of
from jattn.cache._tokens import Group, Tokens
from jattn.masks._kinds import Dense, Lengths, intersect


class Queries(NamedTuple):
    """A step whose tokens are stored."""

    q: Array
    start: Array  # the position of each example's first query
    tokens: Tokens
    cache: State  # this layer's
    displaced: Rows | None  # from `set_aside`
    step: Step
    grid: Grid  # of all the examples, tokens and slots
    options: Options

    def attend(self) -> Any:
        """What `attention` gives, with any values for padding."""
        groups = enumerate(self.tokens.groups())
        return self.tokens.ungroup([self._attend_group(group, n) for n, group in groups])

    def as_one_call(self) -> tuple[Array, Keys, Options]:
        """Arguments for `attend` with the same scores. The first keys are the cache's slots."""
        (group,) = self.tokens.groups()
        joined = self.displaced is not None
        count = self.cache.capacity if joined else storage_of(self.cache).key_count
        q, options = self._adapted(group, count, return_lse=True)  # so that no score is shifted
        if not joined:
            return q, self._held_keys(group), options.replace(return_lse=False)

        def join(cache: State, displaced: Rows) -> Rows:
            slots = all_slots(cache)[..., None, :]
            rows = storage_of(cache).read(slots) | {"positions": positions_by_head(cache)}
            return {n: jnp.concatenate([x, displaced[n]], slots.ndim - 1) for n, x in rows.items()}

        rows = with_auto_axes(join, examples_then_heads(self.cache), self.cache, self.displaced)
        keys = as_keys(rows).replace(positions=rows["positions"])
        return q, keys, options.replace(return_lse=False)

    def _attend_group(self, group: Group, number: int) -> Any:
        q, options = self._adapted(group, storage_of(self.cache).key_count)
        if number and options.rng is not None:
            options = options.replace(rng=jax.random.fold_in(options.rng, number))
        if self.displaced is None:
            result = attend(q, self._held_keys(group), options)
        else:
            both = options.replace(return_lse=True)
            result = merge_attention(
                attend(q, self._held_keys(group), both),
                attend(q, self._displaced_keys(group), both.replace(sinks=None)),
            )
            result = result if options.return_lse else result[0]
        output, *lse = result if options.return_lse else [result]
        output = codec_for(self.cache.k.dtype).adapt_output(self._calibrated(group), output)
        return (output.astype(self.q.dtype), *lse) if lse else output.astype(self.q.dtype)

    def options_for(self, group: Group) -> Options:
        """The caller's options for a group, with the masks and positions that the cache adds."""
        cache, options = self.cache, for_group(self.options, group, self.grid)
        seq = self.step.seq if group.tokens is None else group.tokens.shape[-1]
        is_causal = self.step.causal and not opening_terms(options.mask)
        # Padding, and an example without new tokens, read nothing and so cost nothing.
        held = Lengths(jnp.where(group.counts > 0, group.of_examples(cache.lengths), 0))
        mask = intersect(options.mask, slots_of(cache).mask(0 if is_causal else None), held)
        if self.step.is_ragged and seq != 1:
            real = (count_from(-group.counts, seq) < 0)[..., None, :, None]
            mask = intersect(mask, Dense(real))
        start = group.of_examples(self.start) + group.offsets
        return options.replace(mask=mask, q_offset=start, q_offset_is_zero=False)

    def _adapted(self, group: Group, key_count: int, **changes: Any) -> tuple[Array, Options]:
        """The group's queries and options, for the keys as they are stored."""
        options = with_more_slots(self.options_for(group), self.cache.capacity, key_count)
        return codec_for(self.cache.k.dtype).adapt_query(
            self._calibrated(group), group.queries(self.q), options.replace(**changes)
        )

    def _calibrated(self, group: Group) -> State:
        return self.cache.replace(**jax.tree.map(group.of_examples, calibration(self.cache)))

    def _held_keys(self, group: Group) -> Keys:
        storage, slots = storage_of(self.cache), slots_of(self.cache)
        keys = storage.keys(group.examples)
        if slots.are_positions:
            return keys
        positions = group.of_examples(cut_or_pad(slots.positions(), storage.key_count, -1))
        return keys.replace(positions=positions)

    def _displaced_keys(self, group: Group) -> Keys:
        assert self.displaced is not None
        keys = as_keys(self.displaced).replace(positions=self.displaced["positions"])
        if self.tokens.examples is None:
            return keys
        keys = jax.tree.map(lambda x: x[None], keys)  # every entry sees all, and reads its own
        examples = group.of_examples(jnp.arange(len(self.start), dtype=jnp.int32))
        is_own = (examples[:, None] == self.tokens.examples[None])[:, None]
        keys = keys.replace(positions=jnp.where(is_own, keys.positions, -1))
        return keys.map_stored(lambda x: x[None]).replace(entry=entry_for_each(examples, 0))
