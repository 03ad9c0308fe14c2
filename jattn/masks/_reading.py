"""The one reading of a mask that all kernels share: its `&` terms, sorted by what they ask for."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jattn._core.grid import Cells
from jattn.masks import _kinds as kinds
from jattn.masks._kinds import Mask

_INTERVALS = kinds.Window, kinds.TracedWindow, kinds.Chunked


@dataclass(frozen=True)
class Reading:
    """A query reads a key if every term allows it. Sorting them computes nothing."""

    intervals: tuple[Mask, ...]  # each gives a query one run of key positions
    valid: tuple[Array, ...]  # one flag per key
    segments: kinds.Segments | None
    arrays: tuple[Array, ...]  # flags that vary with the query
    rest: Mask | None  # what a kernel must evaluate cell by cell

    @property
    def window(self) -> kinds.Window | None:
        """The intervals that are windows of known size, as one."""
        windows = [each for each in self.intervals if isinstance(each, kinds.Window)]
        if not windows:
            return None
        return kinds.Window(min(x.left for x in windows), min(x.right for x in windows))

    @property
    def lengths(self) -> tuple[kinds.Lengths, ...]:
        return tuple(each for each in self.intervals if isinstance(each, kinds.Lengths))

    def span(self, cells: Cells) -> tuple[Array, Array] | None:
        """The first and last key position that the intervals leave each query."""
        if not self.intervals:
            return None
        firsts, lasts = zip(*(_span(each, cells) for each in self.intervals), strict=True)
        first, last = functools.reduce(jnp.maximum, firsts), functools.reduce(jnp.minimum, lasts)
        shape = jnp.broadcast_shapes(first.shape, last.shape, cells.query.shape)
        return jnp.broadcast_to(first, shape), jnp.broadcast_to(last, shape)

    def key_count(self) -> Array | None:
        counts = [each.n for each in self.lengths]
        return functools.reduce(jnp.minimum, counts) if counts else None

    def valid_keys(self) -> Array | None:
        return functools.reduce(jnp.logical_and, self.valid) if self.valid else None

    def array(self) -> Array | None:
        return functools.reduce(jnp.logical_and, self.arrays) if self.arrays else None


def read(mask: Mask | None) -> Reading:
    """`mask` is on the grid. Types must match exactly, as a subclass may mean something else."""
    intervals, rest, segments = [], [], None
    flags: list[Array] = []
    for term in _terms(mask):
        if type(term) in _INTERVALS or _is_prefix(term):
            intervals.append(term)
        elif type(term) is kinds.Dense or type(term) is kinds.Padding:
            flags.append(term.array)
        elif type(term) is kinds.Segments and segments is None:
            segments = term
        else:
            rest.append(term)
    valid = tuple(x for x in flags if x.shape[-2] == 1)
    arrays = tuple(x for x in flags if x.shape[-2] > 1)
    return Reading(tuple(intervals), valid, segments, arrays, kinds.intersect(*rest))


def _terms(mask: Mask | None) -> Iterator[Mask]:
    if type(mask) is kinds.And:
        yield from (*_terms(mask.first), *_terms(mask.second))
    elif mask is not None:
        yield mask


def _is_prefix(mask: Mask) -> bool:
    """Does it give each query all keys up to some position? A union of such masks does too."""
    if type(mask) is kinds.Or:
        return _is_prefix(mask.first) and _is_prefix(mask.second)
    return type(mask) is kinds.Lengths or (
        type(mask) is kinds.Window and mask.left == kinds.UNBOUNDED
    )


def _span(mask: Mask, cells: Cells) -> tuple[Array, Array]:
    if isinstance(mask, kinds.Or):
        (first, last), (_, other_last) = _span(mask.first, cells), _span(mask.second, cells)
        return first, jnp.maximum(last, other_last)
    assert isinstance(mask, kinds.Interval)
    return mask.span(cells)
