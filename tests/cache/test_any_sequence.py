"""Random sequences of operations, beside lists of tokens that say what the cache should hold."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest

import jattn
from jattn import KVCache, scores
from tests.support import oracle

OTHER_CAPACITIES, WIDTHS, BATCH, KV_HEADS = (6, 14), (1, 4), 3, 2
HEADS = np.s_[:4, :6], np.s_[4:6, :6], np.s_[6:, :5]  # q, k and v within a token's [8, 6] numbers
SLOPES = np.array(oracle.alibi_slopes(4))[:, None, None]  # so that a wrong position shows
DECODE = jax.jit(lambda *args: jattn.decode(*args, score_mod=scores.alibi(4)))
REWIND, SELECT, REORDER, RESET, INSERT = map(
    jax.jit, (KVCache.rewind, KVCache.select, KVCache.reorder, KVCache.reset, KVCache.insert)
)
RESIZE = jax.jit(KVCache.resize, static_argnums=1)


@dataclass(frozen=True)
class Example:
    tokens: tuple = ()
    held: tuple = ((),) * KV_HEADS  # for each head, the position in each slot in use, or None
    lost: frozenset = frozenset()  # the positions that a rolling cache has overwritten
    overflowed: bool = False

    def with_held(self, held):
        """Slots that no head uses are free if they come last."""
        used = max((i + 1 for each in held for i, p in enumerate(each) if p is not None), default=0)
        return replace(self, held=tuple((*each, *[None] * used)[:used] for each in held))


class Pair:
    """A cache and its examples, changed together. A cache may overflow only where it has to."""

    def __init__(self, rng, batch, capacity, **kind):
        self.rng, self.kind, self.examples = rng, kind, [Example()] * batch
        self.window, self.keep = kind.get("window"), kind.get("keep", 0)
        sizes = {"capacity": capacity, "num_kv_heads": KV_HEADS, "d_k": 6, "d_v": 5}
        self.cache, self.rows_checked = KVCache.create(batch=batch, **sizes, **kind), 0
        self.pages, self.page_size = kind.get("pages"), kind.get("page_size")
        self.times_out_of_pages = 0

    def fitted(self, example):
        length, capacity = len(example.tokens), self.cache.capacity
        if self.window is None:
            return replace(
                example, overflowed=example.overflowed or len(example.held[0]) > capacity
            )
        overwritten = range(self.keep, length - capacity + self.keep)
        return replace(example, lost=example.lost.union(overwritten))

    def full_pass(self, example):
        q, k, v = (np.stack([token[part] for token in example.tokens], 1)[None] for part in HEADS)
        i, j = np.ogrid[: len(example.tokens), : len(example.tokens)]
        near = True if self.window is None else (i - j <= self.window) | (j < self.keep)
        held = np.repeat([[[p in each for p in j[0]]] for each in example.held], 2, 0)
        return oracle.attention(q, k, v, allowed=(j <= i) & near & held, bias=SLOPES * (j - i))[0][
            0
        ]

    def excuse_for_lack_of_pages(self, before, wanted):
        """`wanted` is the most new pages that each example can have needed."""
        for i, example in enumerate(self.examples):
            if self.pages and self.cache.overflowed[i] and not example.overflowed:
                assert wanted[i] > 0
                assert sum(wanted) > self.pages - len(pages_in(before.page_table))
                self.examples[i] = replace(example, overflowed=True)
                self.times_out_of_pages += 1

    def pages_to_write(self, i, first, end):
        """How many of the pages for these slots are missing or shared."""
        if not self.pages or first >= end:
            return 0
        table = np.asarray(self.cache.page_table)
        own = table[i, first // self.page_size : -(-end // self.page_size)]
        return sum(page < 0 or (table == page).sum() > 1 for page in own)

    def decode(self, width=None):
        batch, width = len(self.examples), width or self.rng.choice(WIDTHS)
        new = self.rng.normal(size=(batch, width, 8, 6)).astype("f4")
        counts = np.minimum(self.rng.integers(0, width + 3, batch), width)
        new[np.arange(width) >= counts[:, None]] = np.nan
        wanted, before = [], self.cache
        for i, (example, count) in enumerate(zip(self.examples, counts, strict=True)):
            start = len(example.tokens)
            held = tuple((*each, *range(start, start + count)) for each in example.held)
            tokens = (*example.tokens, *new[i, :count])
            self.examples[i] = self.fitted(replace(example, tokens=tokens, held=held))
            first = 0 if "dtype" in self.kind and count else start  # int8 may round them anew
            wanted.append(self.pages_to_write(i, first, start + count))
        qkv = (new[(..., *part)].swapaxes(1, 2) for part in HEADS)
        outputs, self.cache = DECODE(*qkv, self.cache, counts)
        self.excuse_for_lack_of_pages(before, wanted)
        for example, output, count in zip(self.examples, np.asarray(outputs), counts, strict=True):
            if example.overflowed:
                assert np.isnan(output).all()
                continue
            assert not output[:, count:].any()
            if count and "dtype" in self.kind:
                rows = self.full_pass(example)[:, -count:]
                np.testing.assert_allclose(output[:, :count], rows, atol=0.05)
            elif count:
                oracle.assert_close(output[:, :count], self.full_pass(example)[:, -count:])
            self.rows_checked += count

    def random_list(self, limit, size):
        """Increasing indices below `limit`, then -1. Now and then it is not valid."""
        if self.rng.random() < 0.02:
            return [[limit], [-1, 0], [0, 0], [-2]][self.rng.integers(4)], False
        chosen = np.flatnonzero(self.rng.random(limit) < 0.6)[:size]
        return chosen.tolist(), True

    def rewind(self, with_path=False):
        counts = [self.rng.integers(0, min(len(each.tokens), 4) + 1) for each in self.examples]
        paths = [self.random_list(n, 3) if with_path else ([], True) for n in counts]
        counts = np.where(self.rng.random(len(counts)) < 0.03, 99, counts)
        wanted, before = [], self.cache
        for i, (example, n, (path, valid)) in enumerate(
            zip(self.examples, counts, paths, strict=True)
        ):
            base = len(example.tokens) - n
            failed = example.overflowed or base < 0 or not valid
            wanted.append(0 if failed else self.pages_to_write(i, base, base + len(path)))
            self.examples[i] = (
                Example(overflowed=True) if failed else self.rewound(example, n, path)
            )
        keep = padded([path for path, _ in paths], 3) if with_path else None
        self.cache = REWIND(self.cache, counts, keep)
        self.excuse_for_lack_of_pages(before, wanted)

    def rewind_to_path(self):
        self.rewind(with_path=True)

    def rewound(self, example, n, path):
        base, last = len(example.tokens) - n, tuple(range(len(example.tokens)))[::-1][:n][::-1]
        tokens = (*example.tokens[:base], *(example.tokens[base + i] for i in path))
        moved = {base + old: base + new for new, old in enumerate(path) if old != new}
        if self.window is None:
            failed = bool(moved) and any(each[-n:] != last for each in example.held)
            held = [[None if p is None or p >= len(tokens) else p for p in x] for x in example.held]
            return replace(example, tokens=tokens, overflowed=failed).with_held(held)
        # A token that moves to an overwritten position is lost; so is one that was marked before.
        overwritten = range(self.keep, len(example.tokens) - self.cache.capacity + self.keep)
        lost = {p for p in example.lost if p < len(tokens)}
        lost -= {p for p in moved.values() if p not in overwritten}
        failed = any(p >= len(tokens) - self.window for p in lost) or moved.keys() & example.lost
        held = [
            (
                *each[:base],
                *(None if each[base + i] is None else base + new for new, i in enumerate(path)),
            )
            for each in example.held
        ]
        return Example(tokens, tuple(held), frozenset(lost), bool(failed))

    def select(self):
        capacity, slots = self.cache.capacity, []
        for i, example in enumerate(self.examples):
            used = min(len(example.held[0]), capacity)
            lists, valid = zip(*(self.random_list(used, 6) for _ in range(KV_HEADS)), strict=True)
            slots.append(padded(lists, 6))
            if example.overflowed or not all(valid):
                self.examples[i] = Example(overflowed=True)
                continue
            pairs = list(zip(example.held, lists, strict=True))
            if self.window is None:
                self.examples[i] = example.with_held([[x[s] for s in own] for x, own in pairs])
                continue
            size = capacity - self.keep
            slot = [p if p < self.keep else self.keep + (p - self.keep) % size for p in range(999)]
            held = (tuple(p if slot[p or 0] in own else None for p in x) for x, own in pairs)
            self.examples[i] = replace(example, held=tuple(held))
        self.cache = SELECT(self.cache, np.array(slots))

    def reorder(self):
        indices = self.rng.integers(0, BATCH, BATCH)
        self.cache = REORDER(self.cache, indices)
        self.examples = [self.examples[i] for i in indices]

    def reset(self):
        where = np.array([each.overflowed or self.rng.random() < 0.1 for each in self.examples])
        self.cache = RESET(self.cache, where)
        self.examples = [Example() if where[i] else each for i, each in enumerate(self.examples)]

    def insert(self):
        other, index = Pair(self.rng, 1, 14, **self.kind), self.rng.integers(0, BATCH)
        for _ in range(3):
            other.decode(WIDTHS[1])
        before, self.cache = self.cache, INSERT(self.cache, index, other.cache)
        self.examples[index] = self.fitted(other.examples[0])
        if self.pages:
            others = before.replace(page_table=np.delete(before.page_table, index, 0))
            length = len(self.examples[index].tokens)
            self.excuse_for_lack_of_pages(
                others, np.eye(BATCH)[index] * -(-length // self.page_size)
            )

    def resize(self):
        """There and back, so that the other operations compile for one capacity only."""
        for capacity in int(self.rng.choice(OTHER_CAPACITIES)), self.cache.capacity:
            self.cache = RESIZE(self.cache, capacity)
            self.examples = list(map(self.fitted, self.examples))

    def check_pages(self, before):
        table, lengths = np.asarray(self.cache.page_table), np.asarray(self.cache.lengths)
        starts = np.arange(table.shape[1]) * self.page_size
        np.testing.assert_array_equal(table >= 0, starts < lengths[:, None], "a page has leaked")
        assert self.cache.free_pages == self.pages - len(pages_in(table))
        shared = [page for page in pages_in(table) if (table == page).sum() > 1]
        for name, pool in self.cache._contents.items():
            old, new = (np.asarray(x)[:, shared] for x in (getattr(before, name), pool))
            np.testing.assert_array_equal(new, old, "a shared page was written")
        return len(shared)


def padded(lists, size):
    return np.array([(*each, *[-1] * size)[:size] for each in lists], np.int32)


def pages_in(table):
    return sorted(set(np.ravel(table).tolist()) - {-1})


KINDS = {
    "plain": {},
    "evicting": {"evicts": True},
    "rolling-evicting": {"window": 2, "keep": 2, "evicts": True},
    "paged": {"pages": 7, "page_size": 3},
}


@pytest.mark.parametrize("name", KINDS)
def test_every_output_equals_the_full_pass_or_the_example_has_overflowed(name):
    check_random_sequence(**KINDS[name])


def check_random_sequence(evicts=False, **kind):
    pair = Pair(np.random.default_rng(0), BATCH, 7 if "window" in kind else 11, **kind)
    operations = [*["decode"] * 5, "rewind", "rewind_to_path", "rewind_to_path"]
    operations += ["reorder", "reset", "reset", "insert", "resize", *["select"] * 2 * evicts]
    if evicts:  # at once, so that the steps compile for one structure only
        pair.cache = pair.cache.select(np.full((1, 1, 1), -1))
    times_overflowed = times_shared = 0
    for operation in pair.rng.choice(operations, 400):
        before = pair.cache
        getattr(pair, operation)()
        flags = [each.overflowed for each in pair.examples]
        assert pair.cache.overflowed.tolist() == flags, operation
        for example, length in zip(pair.examples, pair.cache.lengths.tolist(), strict=True):
            assert example.overflowed or length == len(example.tokens)
        times_overflowed += any(flags)
        times_shared += pair.check_pages(before) if pair.pages else 0
    assert pair.rows_checked > 200
    assert times_overflowed > 10
    assert not pair.pages or (times_shared > 50 and pair.times_out_of_pages > 3)
