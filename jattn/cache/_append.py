"""Storing new tokens, in two steps, so that the codec can look at them in between."""

import jax.numpy as jnp
from jax import Array

from jattn.cache import _rows
from jattn.cache._slots import Rolling, slots_of
from jattn.cache._state import State, edit, split_as, with_auto_axes
from jattn.cache._storage import Rows, storage_of
from jattn.cache._tokens import Tokens


@edit
def release_old_pages(cache: State, counts: Array) -> State:
    """For a rolling paged cache, after a step."""
    return Rolling(cache).after_step(counts)


def reserve(cache: State, tokens: Tokens) -> tuple[State, Tokens]:
    """Make room for the tokens. An example that overflows, or has before, is left with none."""
    if cache.page_table is not None:
        cache = _reserve_pages(cache, tokens.counts)
    return cache, tokens.replace(counts=jnp.where(cache.overflowed, 0, tokens.counts))


@edit
def _reserve_pages(cache: State, counts: Array) -> State:
    slots = slots_of(cache)
    end = slots.end + jnp.where(cache.overflowed, 0, counts)
    return storage_of(cache).reserve(slots.spans(slots.end, end))


def write(cache: State, rows: Rows, tokens: Tokens) -> State:
    """Put rows in the room that `reserve` made. They include `positions`, if the cache has it."""
    slots, examples = slots_of(cache), tokens.examples
    first = tokens.spread(slots.end)
    targets = slots.slot_of(first + tokens.offsets, first + tokens.spread(tokens.counts))
    targets = jnp.where(tokens.real, targets, cache.capacity)  # padding's place may pass int32
    cache = storage_of(cache).write(
        {n: x for n, x in rows.items() if n != "positions"}, targets, examples
    )
    if cache.positions is not None:
        outer = [] if examples is None else [examples]
        cache = cache.replace(
            positions=_rows.write(cache.positions, rows["positions"], outer, [targets])
        )
    return cache.replace(lengths=cache.lengths + tokens.counts)


def read(cache: State, slots: Array, examples: Array | None = None) -> Rows:
    """Rows as `write` takes them, from slots of [*batch, n]."""
    rows = storage_of(cache).read(slots[..., None, :], examples)
    if cache.positions is not None:
        outer = [] if examples is None else [examples[None]]
        rows["positions"] = _rows.read(cache.positions, outer, [slots[..., None, :]])
    return rows


def set_aside(cache: State, rows: Rows, tokens: Tokens) -> tuple[Rows, Rows]:
    """The rows to write to a ring, and for each the one that it displaces, with its position."""

    def both(cache: State, rows: Rows, tokens: Tokens) -> tuple[Rows, Rows]:
        ring, start = Rolling(cache), tokens.spread(cache.lengths)
        positions, axis = start + tokens.offsets - ring.size, start.ndim
        old = read(cache, ring.slot_of(positions, start), tokens.examples)
        is_new, displaced, written = (tokens.offsets >= ring.size)[..., None, :], {}, {}
        for name, x in rows.items():
            displaced[name] = _rows.where_rows(is_new, jnp.roll(x, ring.size, axis), old[name])
            # XLA copies the cache, unless what is written to it depends on what was read.
            written[name] = _rows.where_rows(tokens.real[..., None, :], x, old[name])
        exists = (tokens.real & (positions >= ring.keep))[..., None, :]
        positions = displaced.get("positions", positions[..., None, :])
        positions = jnp.broadcast_to(jnp.where(exists, positions, -1), rows["k"].shape[:-1])
        return written, displaced | {"positions": positions}

    specs = split_as((rows, rows | {"positions": rows["k"][..., 0]}))
    return with_auto_axes(both, specs, cache, rows, tokens)
