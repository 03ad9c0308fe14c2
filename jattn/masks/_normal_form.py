"""A mask's normal form, so that nothing else needs to know how its user spelled it.

`normalize` rewrites the tree once, when attention is called. `sort_terms` then tells a backend what
the mask asks for. Kinds are matched exactly, as a subclass may mean something else.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jattn._core.grid import Positions
from jattn.masks import _kinds as kinds
from jattn.masks._kinds import UNBOUNDED, And, Mask, Not, Or, Window

_INTERVALS = Window, kinds.TracedWindow, kinds.Chunked
_EVERYTHING = Window(UNBOUNDED, UNBOUNDED)


def normalize(mask: Mask, negated: bool = False) -> Mask:
    """The same pairs, with `~` only on simple masks, and one window in each `&` or `|`."""
    while type(mask) is Not:
        mask, negated = mask.mask, not negated
    if type(mask) not in (And, Or):
        return Not(mask) if negated else mask
    join = And if (type(mask) is And) != negated else Or
    inner = (normalize(each, negated) for each in operands(mask, type(mask)))
    terms = [term for each in inner for term in operands(each, join)]
    windows = [each for each in terms if type(each) is Window]
    terms = [each for each in terms if type(each) is not Window]
    if windows:
        # Every window holds the query's own position, so a union of windows is one too.
        pick = min if join is And else max
        window = Window(pick(x.left for x in windows), pick(x.right for x in windows))
        if not (join is And and terms and window == _EVERYTHING):
            widens = any(x.widens_causal or x.right == 0 for x in windows) and window.right > 0
            terms.insert(0, window.replace(widens_causal=widens))
    return _balanced(join, terms)


def operands(mask: Mask | None, join: type) -> Iterator[Mask]:
    """The masks that a chain of `And`, or of `Or`, joins. Any other mask is its own only one."""
    waiting = [] if mask is None else [mask]
    while waiting:
        each = waiting.pop()
        if type(each) is join and isinstance(each, And | Or):
            waiting += each.second, each.first
        else:
            yield each


def _balanced(join: type[And | Or], terms: Sequence[Mask]) -> Mask:
    """A shallow tree, as a chain of hundreds of masks would reach Python's recursion limit."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return join(_balanced(join, terms[:half]), _balanced(join, terms[half:]))


def is_window(mask: Mask | None) -> bool:
    """Is it absent, or only windows of known size? Each query then reads its own position."""
    return all(type(each) is Window for each in operands(mask, And))


@dataclass(frozen=True)
class Terms:
    """The operands of a mask's `&`, by kind. A query reads a key if every one allows it."""

    intervals: tuple[Mask, ...]  # each gives a query one range of key positions
    valid: tuple[Array, ...]  # one flag per key
    segments: tuple[kinds.Segments, ...]
    per_query_flags: tuple[Array, ...]
    rest: Mask | None  # what a kernel must evaluate score by score

    @property
    def window(self) -> Window | None:
        """The intervals that are windows of known size, as one."""
        windows = [each for each in self.intervals if isinstance(each, Window)]
        if not windows:
            return None
        return Window(min(x.left for x in windows), min(x.right for x in windows))

    @property
    def chunks(self) -> tuple[kinds.Chunked, ...]:
        return tuple(each for each in self.intervals if isinstance(each, kinds.Chunked))

    @property
    def lengths(self) -> tuple[kinds.Lengths, ...]:
        return tuple(each for each in self.intervals if isinstance(each, kinds.Lengths))

    @property
    def only_window_and_lengths(self) -> bool:
        others = self.valid or self.segments or self.per_query_flags or self.rest is not None
        return not others and all(type(x) in (Window, kinds.Lengths) for x in self.intervals)

    def span(self, positions: Positions) -> tuple[Array, Array] | None:
        """The first and last key position that the intervals leave each query."""
        if not self.intervals:
            return None
        firsts, lasts = zip(*(_span(each, positions) for each in self.intervals), strict=True)
        first, last = functools.reduce(jnp.maximum, firsts), functools.reduce(jnp.minimum, lasts)
        shape = jnp.broadcast_shapes(first.shape, last.shape, positions.query.shape)
        return jnp.broadcast_to(first, shape), jnp.broadcast_to(last, shape)

    def key_count(self) -> Array | None:
        counts = [each.n for each in self.lengths]
        return functools.reduce(jnp.minimum, counts) if counts else None


def sort_terms(mask: Mask | None) -> Terms:
    """`mask` is on the grid. Sorting its terms computes nothing."""
    intervals, segments, rest = [], [], []
    flags: list[Array] = []
    for term in operands(mask, And):
        if type(term) in _INTERVALS or _is_prefix(term):
            intervals.append(term)
        elif type(term) is kinds.Dense or type(term) is kinds.Padding:
            flags.append(term.array)
        elif type(term) is kinds.Segments:
            segments.append(term)
        else:
            rest.append(term)
    valid = tuple(x for x in flags if x.shape[-2] == 1)
    arrays = tuple(x for x in flags if x.shape[-2] > 1)
    return Terms(tuple(intervals), valid, tuple(segments), arrays, kinds.intersect(*rest))


def _is_prefix(mask: Mask) -> bool:
    """Does it give each query all keys up to some position? A union of such masks does too."""
    return all(
        type(each) is kinds.Lengths or (type(each) is Window and each.left == UNBOUNDED)
        for each in operands(mask, Or)
    )


def _span(mask: Mask, positions: Positions) -> tuple[Array, Array]:
    spans = [x.span(positions) for x in operands(mask, Or) if isinstance(x, kinds.Interval)]
    return spans[0][0], functools.reduce(jnp.maximum, [last for _, last in spans])
