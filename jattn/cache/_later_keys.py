"""Whether a step reads later tokens. It is causal, unless its mask says otherwise.

    causal() & x, padding, segments, windows    causal
    window(w) | lengths(n)                      causal: these first keys are attention sinks
    causal() | x, window(w) | x                 the mask alone decides, as in the full pass
    arrays, functions and biases                causal, unless they are causal in part and also open
                                                a later key. Which was meant is not known: refused

So two spellings of the same pairs never give two results.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._core.additive import SUPPRESSING, is_masked
from jattn._core.grid import Grid, Positions
from jattn._dispatch.options import Options
from jattn.cache._rows import count_from
from jattn.masks import _kinds as kinds
from jattn.masks._kinds import And, Mask, Or, intersect
from jattn.masks._normal_form import operands
from jattn.masks._selected import Selected
from jattn.scores._kinds import FromFn, ScoreMod

_FAR = 2**30  # a query's position that no window of a real model reaches back from
_BLOCK = 128  # rows of a mask that are looked at together


def is_causal(mask: Mask) -> bool:
    if isinstance(mask, And | Or):
        return (any if type(mask) is And else all)(map(is_causal, operands(mask, type(mask))))
    return type(mask) is kinds.Chunked or (type(mask) is kinds.Window and mask.right == 0)


def is_widened(mask: Mask | None) -> bool:
    """`causal() | window(2, 2)` asks for later keys. `window(None, 2)`, its equal, does not."""
    if mask is None or is_causal(mask) or opening_terms(mask):
        return False
    return any(type(each) is kinds.Window and each.widens_causal for each in mask.parts())


def opening_terms(mask: Mask | None) -> list[Mask]:
    """Each x that a union with a causal mask lets read later keys."""

    def within(mask: Mask) -> Iterator[Mask]:
        for term in operands(mask, And):
            choices = list(operands(term, Or))
            if any(map(is_causal, choices)) and not _has_sinks(term):
                yield from (each for each in choices if not is_causal(each))
            elif len(choices) > 1:
                yield from (x for each in choices for x in within(each))

    return [] if mask is None or is_causal(mask) else list(within(mask))


def may_hide_order(options: Options, seq: Any) -> bool:
    """Could it be causal in part, in a way that only its values show?"""
    mask = options.mask
    if jax.export.is_symbolic_dim(seq) or not seq or (mask is not None and is_causal(mask)):
        return False
    return _suppressed(options, seq) is not None or not all(map(_has_no_order, operands(mask, And)))


def _has_sinks(term: Mask) -> bool:
    window, *others = operands(term, Or)  # the normal form has its window first
    is_bounded = type(window) is kinds.Window and window.left != kinds.UNBOUNDED
    return is_bounded and all(type(each) is kinds.Lengths for each in others)


def _has_no_order(term: Mask) -> bool:
    def is_plain(part: Mask) -> bool:
        if type(part) is kinds.Dense:
            return part.array.ndim < 2 or 1 in part.array.shape[-2:]
        return not part.uses_position

    is_window = type(term) in (kinds.Window, kinds.TracedWindow)
    return is_window or _has_sinks(term) or all(map(is_plain, term.parts()))


class _Unsuppressed(Mask):
    """The pairs that a bias or a user's modifier leaves any weight."""

    bias: Array | None
    score_mod: ScoreMod | None

    def on_grid(self, grid: Grid) -> Mask:
        bias = None if self.bias is None else grid.per_score("bias", self.bias)
        return _Unsuppressed(bias, self.score_mod and self.score_mod.on_grid(grid))

    def allows(self, positions: Positions) -> Array:
        scores = jnp.zeros((1,) * positions.rank, jnp.float32)
        if self.score_mod is not None:
            scores = self.score_mod.modify(scores, positions)
        return scores + (0 if self.bias is None else self.bias.astype("f4")) > SUPPRESSING


def _suppressed(options: Options, seq: int) -> Mask | None:
    """A single row shows no order."""
    bias, parts = options.bias, () if options.score_mod is None else options.score_mod.parts()
    is_own = any(isinstance(each, FromFn) and each.uses_position for each in parts)
    if seq > 1 and (is_own or (bias is not None and 1 not in bias.shape[-2:])):
        return _Unsuppressed(bias, options.score_mod if is_own else None)
    return None


class Pairs(NamedTuple):
    """A mask on the grid of some real queries, from `start` to `stop`, and tokens up to `end`."""

    mask: Mask
    positions: Positions
    start: Array
    stop: Array
    end: Array

    @classmethod
    def of(cls, mask: Mask, grid: Grid, by_slot: bool, *ends: Array) -> "Pairs":
        """Unless the slots are the positions, the keys are those near the queries."""
        first = jnp.int32(0) if by_slot else jnp.maximum(ends[0] - grid.k_len, 0)
        grid = grid if by_slot else replace(grid, k_len=2 * grid.k_len + grid.q_len)
        positions = grid.positions(ends[0], count_from(first, grid.k_len))
        return cls(mask.on_grid(grid), positions, *(grid.per_example("lengths", x) for x in ends))

    def allows(self, queries: Array | None = None, keys: Array | None = None) -> Array:
        """At these positions, or else at all of the call's. An array repeats its last row."""
        own, rank = self.positions, self.positions.rank

        def cut(x: Array) -> Array:
            rows = None if queries is None else queries - self.start
            for axis, index in (rank - 2, rows), (rank - 1, keys):
                if index is not None and x.shape[axis] > 1:
                    index = jnp.expand_dims(index, range(rank, x.ndim))
                    x = jnp.take_along_axis(x, index, axis, mode="clip")
            return x

        query, key = own.query if queries is None else queries, own.key if keys is None else keys
        allowed = jax.tree.map(cut, self.mask).allows(own._replace(query=query, key=key))
        return allowed & (query >= 0) & (key >= 0)

    @property
    def is_known_everywhere(self) -> bool:
        """Can it be asked about any query, and cheaply? An array has only the call's rows."""
        has_rows = any(x.shape[self.positions.rank - 2] > 1 for x in jax.tree.leaves(self.mask))
        return not has_rows and not any(type(x) is _Unsuppressed for x in self.mask.parts())

    def each_block(self, fn: Any) -> Any:
        """The largest results of `fn` on blocks of the queries, each reduced over its pairs."""
        query = self.positions.query
        size = min(query.shape[-2], _BLOCK)

        def one(first: Array) -> Any:
            rows = jnp.minimum(query[..., :size, :] + first, self.stop - 1)
            return jax.tree.map(lambda x: x.max((-2, -1), keepdims=True), fn(rows))

        found = lax.map(one, jnp.arange(0, query.shape[-2], size, dtype=jnp.int32))
        return jax.tree.map(lambda x: x.max(0), found)


def conflicts(
    options: Options, grid: Grid, by_slot: bool, start: Array, counts: Array, end: Array
) -> tuple[Array, Array]:
    """For each entry of the batch: does it open a later key, and is there a reason to refuse that?

    In a packed step, the two may show in different blocks of one example.
    """

    def pairs(mask: Mask | None) -> Pairs:
        assert mask is not None
        return Pairs.of(mask, grid, by_slot, start, start + counts, end)

    def by_entry(flags: Array) -> Array:
        return flags.any((-4, -3, -2, -1)) & (counts > 0)

    if terms := opening_terms(options.mask):
        refused = [by_entry(_opens_unseen_keys(pairs(each))) for each in terms]
        windows = (x for x in pairs(options.mask).mask.parts() if type(x) is kinds.Window)
        if any(x.left != kinds.UNBOUNDED for x in windows) and grid.q_len > 1:
            whole = pairs(options.mask)  # the same pairs as `window(w) | lengths(n)`, perhaps
            refused.append(by_entry(_count_sinks(whole) > whole.start + 1))
        return (jnp.stack(refused).any(0),) * 2
    if not may_hide_order(options, grid.q_len):
        return (jnp.zeros_like(counts, bool),) * 2
    terms = [each for each in operands(options.mask, And) if not isinstance(each, Selected)]
    opens, ordered = _opens_and_has_order(
        pairs(intersect(*terms, _suppressed(options, grid.q_len)))
    )
    return by_entry(opens), by_entry(ordered)


def _opens_unseen_keys(pairs: Pairs) -> Array:
    mask, key = pairs.mask, pairs.positions.key
    if type(mask) is kinds.Lengths:
        return mask.n > pairs.end
    if isinstance(mask, Selected):  # a list is quicker to check than its pairs
        lists = mask.indices[..., 0, 0, :, :]
        first_query = lax.broadcasted_iota(jnp.int32, lists.shape, lists.ndim - 2) * mask.q_block
        unseen = (lists >= pairs.end // mask.k_block) & (pairs.end < key.shape[-1])
        return unseen & (first_query < pairs.stop - pairs.start)
    return pairs.each_block(lambda rows: pairs.allows(rows) & (key >= pairs.end))


def _count_sinks(pairs: Pairs) -> Array:
    """How many first keys a late query reads, if it then skips some that are no padding."""
    row = jnp.maximum(pairs.stop - 1, _FAR if pairs.is_known_everywhere else 0)
    skipped = jnp.where(pairs.allows(row), _FAR, pairs.positions.key).min(-1, keepdims=True)
    return jnp.where((skipped < row) & pairs.allows(skipped, skipped), skipped, 0)


def _is_window_with_sinks(pairs: Pairs) -> Array:
    """Are its pairs those of `window(w) | lengths(n)`, for some w and n?"""
    key, n = pairs.positions.key, _count_sinks(pairs)

    def look(rows: Array) -> tuple[Array, Array, Array]:
        allowed = pairs.allows(rows)
        first = jnp.where(allowed & (key >= n), key, rows).min(-1, keepdims=True)
        differs = allowed != ((key < n) | ((key >= first) & (key <= rows)))
        return differs, rows - first, jnp.where(first > n, first - rows, -_FAR)

    differs, widest, narrowest = pairs.each_block(look)  # of those that do not reach the sinks
    return (n > 0) & ~differs & (widest <= -narrowest)


def _opens_and_has_order(pairs: Pairs) -> tuple[Array, Array]:
    """Does a query read a later key? And does one not read the next key, while a later reads it?

    The second sets a causal mask apart from padding, segments and windows with two sides.
    """
    start, stop, end, query, key = *pairs[2:], *pairs.positions[1:]
    is_live = pairs.allows(keys=query) & (query < stop)
    if pairs.is_known_everywhere:
        at = key.mT
        skips_next = pairs.allows(at, at) & ~pairs.allows(at, at + 1)
        may_have_order = has_order = _any(
            skips_next & pairs.allows(at + 1, at) & pairs.allows(at + 1, at + 1)
        )
        may_have_order |= _any(is_live & ~pairs.allows(keys=query + 1))
    else:
        may_have_order = _any(is_live & ~pairs.allows(keys=query + 1) & (query + 1 < end))
        # Tokens that all read each other, and nothing after some key, may be an image or a prefix.
        first, last = (
            jnp.where(pairs.allows(row), key, -1).max(-1, keepdims=True)
            for row in (start, stop - 1)
        )
        has_order = (
            (stop > start + 1) & (first == last) & (last >= stop - 1) & (last < key[..., -1:])
        )
        has_order |= may_have_order & (
            stop < end
        )  # the later query may lie in another block of a packed step
        may_have_order |= has_order

    def look(rows: Array) -> tuple[Array, Array]:
        later = pairs.allows(rows) & (key > rows)
        # A look-up past its array's end repeats the last entry, and then reads all keys to come.
        later &= (key < end) | ~later[..., -1:]
        read_one_way = pairs.allows(keys=rows.mT).mT & ~pairs.allows(rows, query.mT)
        skips_next = pairs.allows(rows, rows) & ~pairs.allows(rows, rows + 1)
        return later, read_one_way & is_live.mT & (query.mT > rows) & skips_next

    def only_if(flags: Array, find: Callable[[], Any], otherwise: Any) -> Any:
        """One row is quicker to look at than a GPU is to take a branch."""
        return find() if query.shape[-2] == 1 else lax.cond(flags.any(), find, lambda: otherwise)

    def check_all_rows() -> tuple[Array, Array]:
        opens, ordered = pairs.each_block(look)
        opens = only_if(opens, lambda: opens & ~_is_window_with_sinks(pairs), opens)
        return opens | no_flags, ordered | has_order | no_flags

    no_flags = jnp.zeros_like(may_have_order)
    return only_if(may_have_order, check_all_rows, (no_flags, no_flags))


def _any(flags: Array) -> Array:
    return flags.any((-2, -1), keepdims=True)


def readable_slots(options: Options, grid: Grid, start: Array, counts: Array) -> Array | None:
    """[*batch, kv_heads, capacity]: the slots that the arrays let the last new token read."""
    terms = [
        term
        for term in operands(options.mask, And)
        if any(isinstance(part, kinds.Dense | kinds.Segments) for part in term.parts())
    ]
    if options.bias is not None:
        terms.append(kinds.Dense(~is_masked(options.bias)))
    if (mask := intersect(*terms)) is None or grid.q_len == 0:
        return None
    pairs = Pairs.of(mask, grid, True, start, start + counts, start + counts)
    readable = pairs.allows(jnp.maximum(pairs.stop - 1, 0)).any((-3, -2))
    return jnp.broadcast_to(readable, (*grid.batch, grid.kv_heads, grid.k_len))
