"""Which position lies in which slot: in order, after eviction, or in a ring that rolls.

A token's place counts the slots that were filled before it. It is the token's slot, until a ring
wraps around. An empty slot has the position -1.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.checks import INT32_MAX
from jattn.cache._rows import cut_or_pad
from jattn.cache._state import State, all_slots, sizes
from jattn.cache._storage import Spans, storage_of
from jattn.masks import Mask, lengths, window


def slots_of(cache: State) -> "Slots":
    if cache.window is not None:
        return Rolling(cache)
    return (InOrder if cache.positions is None else Evicted)(cache)


class Slots:
    """Filled from the first one on, unless a subclass says otherwise."""

    are_positions = False  # if so, no position reaches the capacity, and a mask may go by slot

    def __init__(self, cache: State) -> None:
        self.cache, self.capacity = cache, cache.capacity

    @property
    def end(self) -> Array:
        """The next token's place."""
        return self.cache.lengths

    @property
    def limit(self) -> int:
        """No place reaches this."""
        return self.capacity

    def slot_of(self, places: Array, end: Array) -> Array:
        """The capacity stands for a token that is not held once the places up to `end` are."""
        return jnp.where(places < end, places, self.capacity)

    def spans(self, first: Array, end: Array) -> Spans:
        """The slots of these places."""
        return [(first, end)]

    def positions(self) -> Array:
        """[*batch, kv_heads or 1, capacity]"""
        slots = all_slots(self.cache)
        return jnp.where(slots < self.cache.lengths[..., None], slots, -1)[..., None, :]

    def held_positions(self) -> Array:
        """`positions`, without those that are lost."""
        return self.positions()

    def mask(self, ahead: int | None) -> Mask | None:
        """The keys that a token reads, with up to `ahead` later ones."""
        return None if ahead is None else window(None, ahead)

    def displaces(self, seq: int) -> bool:
        """Might a step's later tokens overwrite keys that its earlier ones need?"""
        return False

    def is_lost(self, positions: Array) -> Array:
        """For [*batch, n] positions: did the example have that token, and lose it unasked?"""
        return jnp.zeros_like(positions, bool)

    def lacks_keys_for(self, position: Array) -> Array:
        """Does a query at this position, or after it, need a key that is lost?"""
        return jnp.zeros_like(position, bool)

    def truncated(self, lengths: Array) -> State:
        """Without the tokens from these positions on."""
        cache = self.cache.replace(lengths=lengths)
        if cache.positions is not None:
            kept = cache.positions < lengths[..., None, None]
            cache = cache.replace(positions=jnp.where(kept, cache.positions, -1))
        if cache.oldest is not None:
            cache = cache.replace(oldest=jnp.minimum(cache.oldest, lengths))
        return release(cache)

    def rewound(self, lengths: Array) -> State:
        """`truncated`, for an example that goes on with its earlier tokens."""
        return self.truncated(lengths)


class InOrder(Slots):
    """The token at position p is in slot p."""

    are_positions = True


class Evicted(Slots):
    """After `select`, `cache.positions` says where each slot's token stands."""

    @property
    def end(self) -> Array:
        after = all_slots(self.cache)[..., None, :] + 1
        return jnp.where(self.cache.positions >= 0, after, 0).max((-2, -1))

    def positions(self) -> Array:
        return self.cache.positions

    def selected(self, lists: Array) -> State:
        """Move the tokens of these slots, [*batch, kv_heads or 1, n], to the first ones."""
        cache, count, slots = self.cache, lists.shape[-1], all_slots(self.cache)
        positions = jnp.take_along_axis(cache.positions, lists, -1, mode="clip")
        positions = cut_or_pad(jnp.where(lists >= 0, positions, -1), self.capacity, -1)
        rows, end = storage_of(cache).read(lists), (lists >= 0).sum(-1, dtype=jnp.int32).max(-1)
        # Tokens that stay where they are may go on sharing their pages.
        stays = (lists == slots[..., None, :count]).all(-2).sum(-1, dtype=jnp.int32)
        stays = jnp.where(cache.overflowed, self.end, stays)
        end = jnp.where(cache.overflowed, stays, end)
        after = storage_of(cache).release_from(stays)
        after = storage_of(after).reserve([(stays, end)])
        moves = (slots >= stays[..., None]) & ~after.overflowed[..., None]
        targets = jnp.where(moves & (slots < end[..., None]), slots, self.capacity)
        kept = jnp.where((slots < stays[..., None])[..., None, :], cache.positions, -1)
        after = storage_of(after).write(rows, targets[..., :count])
        return release(after.replace(positions=jnp.where(moves[..., None, :], positions, kept)))


class Rolling(Slots):
    """The first `keep` slots stay, and the others are used in turn.

    After a rewind, a forgotten token's slot would pass for that of the older one that it replaced.
    That older token is lost. With pages, all before `cache.oldest` are. Without, the stored format
    has no leaf to spare, so the slot itself is marked: see `_marks`.
    """

    def __init__(self, cache: State) -> None:
        super().__init__(cache)
        self.window, self.keep = cache.window or 0, cache.keep
        self.size = self.capacity - self.keep

    @property
    def limit(self) -> int:
        return INT32_MAX

    def slot_of(self, places: Array, end: Array) -> Array:
        is_kept = places < self.keep
        slots = jnp.where(is_kept, places, self.keep + (places - self.keep) % self.size)
        held = (places < end) & (is_kept | (places >= end - self.size))
        return jnp.where(held, slots, self.capacity)

    def spans(self, first: Array, end: Array) -> Spans:
        rolling = jnp.maximum(jnp.maximum(first, self.keep), end - self.size)
        start = self.keep + (rolling - self.keep) % self.size
        stop = start + (end - rolling)
        wrapped = jnp.full_like(start, self.keep), stop - self.size
        kept = first, jnp.minimum(end, self.keep)
        return [kept, (start, jnp.minimum(stop, self.capacity)), wrapped]

    def positions(self) -> Array:
        if self.cache.positions is not None:
            return self.cache.positions
        return self.latest_positions()[..., None, :]

    def latest_positions(self) -> Array:
        """[*batch, capacity]: the last position that each slot was given."""
        slots, last = all_slots(self.cache), self.cache.lengths[..., None] - 1
        in_turn = last - (last - slots) % self.size
        return jnp.where(slots > last, -1, jnp.where(slots < self.keep, slots, in_turn))

    def held_positions(self) -> Array:
        return jnp.where(self.is_lost(self.latest_positions())[..., None, :], -1, self.positions())

    def mask(self, ahead: int | None) -> Mask | None:
        recent = window(self.window, ahead)
        if not self.keep:
            return recent
        return (recent | lengths(self.keep)) & window(None, ahead)

    def displaces(self, seq: int) -> bool:
        return jax.export.is_symbolic_dim(seq) or self.window + seq > self.size

    def is_lost(self, positions: Array) -> Array:
        cache, end = self.cache, self.cache.lengths[..., None]
        slots = self.slot_of(positions, end)
        if cache.oldest is None:
            marks = _marks(storage_of(cache).read(slots[..., None, :]))
            lost = ~(marks > jnp.finfo(marks.dtype).min).any(-2)
        else:
            lost = positions < cache.oldest[..., None]
        return (positions >= self.keep) & (positions < end) & (lost | (slots == self.capacity))

    def lacks_keys_for(self, position: Array) -> Array:
        return self.is_lost(jnp.maximum(position - self.window, self.keep)[..., None])[..., 0]

    def after_step(self, counts: Array) -> State:
        """Give back the pages behind the window, but for what the step, or a page, rewinds into."""
        cache = self.cache
        reach = jnp.minimum(jnp.maximum(counts, cache.k.shape[-2]), self.size - self.window)
        behind = jnp.where(counts > 0, cache.lengths - self.window - reach, 0)
        return release(cache.replace(oldest=jnp.maximum(cache.oldest, behind)))

    def rewound(self, lengths: Array) -> State:
        after = Rolling(self.truncated(lengths))
        turn = after.latest_positions()
        overwritten = (turn >= self.keep) & (turn < self.cache.lengths[..., None] - self.size)
        return release(after.with_lost(overwritten))

    def with_lost(self, lost: Array) -> State:
        """Note that the tokens of these slots, [*batch, capacity], are lost too."""
        cache = self.cache
        if cache.oldest is not None:
            oldest = jnp.where(lost, self.latest_positions() + 1, 0).max(-1)
            return cache.replace(oldest=jnp.maximum(cache.oldest, oldest))
        marks = _marks(vars(cache))
        marks = jnp.where(lost[..., None, :], jnp.finfo(marks.dtype).min, marks)
        if "k_scale" in vars(cache):
            return cache.replace(k_scale=marks)
        return cache.replace(k=jnp.asarray(cache.k).at[..., 0].set(marks))

    def selected(self, lists: Array) -> State:
        """A position decides its slot, so the tokens stay where they are."""
        cache, lists = self.cache, jnp.where(lists < 0, self.capacity, lists)
        chosen = jnp.zeros((*lists.shape[:-1], self.capacity), bool)
        chosen = jnp.put_along_axis(chosen, lists, True, -1, inplace=False, mode="drop")
        kept = chosen | cache.overflowed[..., None, None]
        return release(cache.replace(positions=jnp.where(kept, cache.positions, -1)))


def _marks(rows: dict[str, Array]) -> Array:
    """A lost key's scale, or else its first feature, is the lowest finite number, or NaN."""
    return rows["k_scale"] if "k_scale" in rows else rows["k"][..., 0]


def release(cache: State) -> State:
    """Give back the pages that hold no token."""
    if cache.page_table is None or slots_of(cache).are_positions:
        return storage_of(cache).release_from(cache.lengths)
    return storage_of(cache).release((slots_of(cache).held_positions() >= 0).any(-2))


def positions_by_head(cache: State) -> Array:
    """[*batch, kv_heads, capacity]"""
    shape = (*cache.lengths.shape, sizes(cache)[0], cache.capacity)
    return jnp.broadcast_to(slots_of(cache).held_positions(), shape)
