"""A cache beside plain lists of tokens that say what it should hold, changed together at random."""

from dataclasses import dataclass, replace

import jax
import numpy as np

import jattn
from jattn import KVCache, scores
from tests.support import oracle

BATCH, KV_HEADS, WIDTH, PACKED = 3, 2, 4, 9
COUNTED = "rows", "overflowed", "shared", "out of pages"
PARTS = np.s_[:4, :6], np.s_[4:6, :6], np.s_[6:, :5]  # q, k and v within a token's [8, 6] numbers
SLOPES = np.array(oracle.alibi_slopes(4))[:, None, None]  # so that a wrong position shows
DECODE = jax.jit(lambda *args, **more: jattn.decode(*args, **more, score_mod=scores.alibi(4)))
NAMES = "append", "read", "fits", "rewind", "select", "reorder", "reset", "insert"
METHODS = {name: jax.jit(getattr(KVCache, name)) for name in NAMES}
METHODS["resize"] = jax.jit(KVCache.resize, static_argnums=1)


@dataclass(frozen=True)
class Example:
    tokens: tuple = ()
    held: tuple = ((),) * KV_HEADS  # for each head, the positions that were not evicted, or None
    lost: frozenset = frozenset()  # the positions that a rolling cache has overwritten
    overflowed: bool = False

    def with_held(self, held):
        """Slots that no head uses are free if they come last."""
        used = max((i + 1 for each in held for i, p in enumerate(each) if p is not None), default=0)
        return replace(self, held=tuple((*each, *[None] * used)[:used] for each in held))


FAILED = Example(overflowed=True)


class Model:
    """A cache may overflow only where it has to. A stack's layer n holds n + 1 times the values."""

    def __init__(self, rng, batch, capacity, layers=0, evicts=False, **kind):
        self.rng, self.examples, self.counts = rng, [Example()] * batch, dict.fromkeys(COUNTED, 0)
        self.layers, self.evicts, self.kind = list(range(layers)) or [None], evicts, kind
        self.window, self.keep = kind.get("window"), kind.get("keep", 0)
        self.pages, self.page_size = kind.get("pages"), kind.get("page_size")
        self.is_rounded = kind.get("dtype") == "int8"
        sizes = {"capacity": capacity, "num_kv_heads": KV_HEADS, "d_k": 6, "d_v": 5}
        self.cache = KVCache.create(batch=(layers, batch) if layers else batch, **sizes, **kind)
        if evicts:  # at once, so that the operations compile for one structure only
            self.cache = self.cache.select([[[-1]]])

    def apply(self, name, *arguments, **keywords):
        self.cache = METHODS[name](self.cache, *arguments, **keywords)

    def first_layer(self, x):
        return np.asarray(x) if self.layers == [None] else np.asarray(x)[0]

    # What the examples should hold

    def fitted(self, example):
        length, capacity = len(example.tokens), self.cache.capacity
        if self.window is None:
            return FAILED if len(example.held[0]) > capacity else example
        return self.without(example, length - capacity + self.keep)

    def without(self, example, end):
        return replace(example, lost=example.lost.union(range(self.keep, end)))

    def after_giving_back(self, example, count):
        if not self.pages or self.window is None or not count:
            return example
        return self.without(example, len(example.tokens) - self.window - max(self.page_size, count))

    def lacks_keys(self, example, position):
        first = 0 if self.window is None else position - self.window
        return any(p >= first or p < self.keep for p in example.lost)

    def slot(self, position):
        size = self.cache.capacity - self.keep
        return position if position < self.keep else self.keep + (position - self.keep) % size

    def positions(self, example):
        found = np.full((KV_HEADS, self.cache.capacity), -1)
        for head, held in enumerate(example.held):
            for i, p in enumerate(held):
                if p is not None and p not in example.lost:
                    found[head, i if self.window is None else self.slot(p)] = p
        return found

    def check_rows(self, example, output, layer):
        """`output` is [heads, n, d], for the example's last tokens."""
        q, k, v = (np.stack([token[part] for token in example.tokens], 1)[None] for part in PARTS)
        i, j = np.ogrid[: len(example.tokens), : len(example.tokens)]
        near = True if self.window is None else (i - j <= self.window) | (j < self.keep)
        held = np.repeat([[[p in each for p in j[0]]] for each in example.held], 2, 0)
        rows = oracle.attention(q, k, v, allowed=(j <= i) & near & held, bias=SLOPES * (j - i))[0]
        self.assert_close(output / factor(layer), rows[0][:, -output.shape[1] :])
        self.counts["rows"] += output.shape[1]

    def assert_close(self, got, wanted):
        if self.is_rounded:
            np.testing.assert_allclose(got, wanted, atol=0.07)
        else:
            oracle.assert_close(got, wanted)

    # Pages

    def table(self):
        return self.first_layer(self.cache.page_table).copy() if self.pages else None

    def excuse_for_lack_of_pages(self, table, slots):
        """`slots` has those that each example may have written, and `table` is from before."""
        if not self.pages:
            return
        own = [table[i, sorted({s // self.page_size for s in x})] for i, x in enumerate(slots)]
        wanted = [sum(page < 0 or (table == page).sum() > 1 for page in each) for each in own]
        for i, example in enumerate(self.examples):
            if self.first_layer(self.cache.overflowed)[i] and not example.overflowed:
                assert wanted[i] > 0
                assert sum(wanted) > self.pages - len(pages_in(table))
                self.examples[i] = FAILED
                self.counts["out of pages"] += 1

    def check_pages(self, before, moved):
        table = self.table()
        for example, row in zip(self.examples, table, strict=True):
            if not example.overflowed:
                used = np.flatnonzero((self.positions(example) >= 0).any(0)) // self.page_size
                assert set(np.flatnonzero(row >= 0)) == set(used), (
                    "a page has leaked, or is missing"
                )
        assert (np.asarray(self.cache.free_pages) == self.pages - len(pages_in(table))).all()
        old = self.first_layer(before.page_table)
        shared = [x for x in pages_in(table) if (table == x).sum() > 1 and x in old and not moved]
        for name in "k", "v", *["k_scale", "v_scale"] * ("dtype" in self.kind):
            pools = (self.first_layer(getattr(x, name))[:, shared] for x in (before, self.cache))
            np.testing.assert_array_equal(*pools, "a shared page was written")
        self.counts["shared"] += len(shared)

    # The operations

    def draw_tokens(self, limit):
        counts = np.minimum(self.rng.integers(0, limit + 3, len(self.examples)), limit)
        return np.minimum(counts, 1) if self.rng.random() < 0.3 else counts

    def step(self, counts, run):
        """`run(tokens, layer)` stores them, and gives each example's output if it attends."""
        new = [self.rng.normal(size=(count, 8, 6)).astype("f4") for count in counts]
        table, slots = self.table(), []
        for i, (example, tokens) in enumerate(zip(self.examples, new, strict=True)):
            start, used = len(example.tokens), len(example.held[0])
            added = range(start, start + len(tokens))
            slots.append(
                range(used, used + len(added)) if self.window is None else [*map(self.slot, added)]
            )
            held = tuple((*each, *added) for each in example.held)
            example = replace(example, held=held)
            self.examples[i] = self.fitted(replace(example, tokens=(*example.tokens, *tokens)))
            slots[-1] = [] if self.examples[i].overflowed else slots[-1]
        outputs = [run(new, layer) for layer in self.layers]
        self.excuse_for_lack_of_pages(table, slots)
        self.check_outputs(outputs, counts)
        self.examples = list(map(self.after_giving_back, self.examples, counts))

    def check_outputs(self, outputs, counts):
        for layer, rows in zip(self.layers, outputs, strict=True):
            for example, output, count in zip(self.examples, rows or (), counts, strict=False):
                if example.overflowed:
                    assert np.isnan(output).all()
                    continue
                assert not output[:, count:].any()
                if count:
                    self.check_rows(example, output[:, :count], layer)

    def decode(self, counts=None, width=WIDTH):
        def run(new, layer):
            output, self.cache = DECODE(
                *padded_qkv(new, width, layer), self.cache, counts, layer=layer
            )
            return list(np.asarray(output))

        counts = self.draw_tokens(width) if counts is None else counts
        self.step(counts, run)

    def decode_one(self):
        self.decode(width=1)

    def decode_what_fits(self):
        counts, failed = self.draw_tokens(WIDTH), [each.overflowed for each in self.examples]
        fits = np.asarray(METHODS["fits"](self.cache, counts))
        for example, count, flag in zip(self.examples, counts, fits, strict=True):
            has_room = (
                self.window is not None or len(example.held[0]) + count <= self.cache.capacity
            )
            assert flag == (has_room and not example.overflowed) or (
                self.pages and count and not flag
            )
        self.decode(counts * fits)
        assert [each.overflowed for each in self.examples] == failed

    def decode_packed(self):
        counts = self.draw_tokens(PACKED // BATCH + 2)
        counts[self.rng.integers(BATCH)] = 0 if counts.sum() > PACKED else counts[0]
        counts = np.diff(np.minimum(np.cumsum([0, *counts]), PACKED))
        runs = [[i] * counts[i] for i in range(BATCH)] + [[-1]] * (PACKED - counts.sum())
        ids = np.array([i for n in self.rng.permutation(len(runs)) for i in runs[n]])

        def run(new, layer):
            tokens = np.full((PACKED, 8, 6), np.nan, "f4")
            for i, own in enumerate(new):
                tokens[ids == i] = own
            qkv = (x[0] for x in padded_qkv([tokens], PACKED, layer))
            output, self.cache = DECODE(*qkv, self.cache, example_ids=ids, layer=layer)
            assert not np.asarray(output)[:, ids < 0].any()
            return [np.asarray(output)[:, ids == i] for i in range(BATCH)]

        self.step(counts, run)

    def append(self):
        def run(new, layer):
            self.apply("append", *padded_qkv(new, WIDTH, layer)[1:], counts, layer=layer)

        counts = self.draw_tokens(WIDTH)
        self.step(counts, run)

    def decode_without_storing(self):
        lengths = [len(each.tokens) for each in self.examples]
        counts = np.minimum(self.draw_tokens(WIDTH), lengths) + (self.rng.random(BATCH) < 0.02)
        counts, last, outputs = np.minimum(counts, WIDTH), [], []
        for i, (example, n) in enumerate(zip(self.examples, counts, strict=True)):
            last.append(np.reshape(example.tokens[max(lengths[i] - n, 0) :], (-1, 8, 6)))
            if n > lengths[i] or (n and self.lacks_keys(example, lengths[i] - n)):
                self.examples[i] = FAILED
        before = self.cache
        for layer in self.layers:
            q = padded_qkv(last, WIDTH, layer)[0]
            output, self.cache = DECODE(q, None, None, self.cache, counts, layer=layer)
            outputs.append(list(np.asarray(output)))
        unchanged = self.cache.replace(overflowed=before.overflowed)
        jax.tree.map(np.testing.assert_array_equal, unchanged, before)
        self.check_outputs(outputs, counts)

    def read(self):
        layer = self.layers[self.rng.integers(len(self.layers))]
        found = map(np.asarray, METHODS["read"](self.cache, layer))
        for example, k, v, positions in zip(self.examples, *found, strict=True):
            if example.overflowed:
                continue
            np.testing.assert_array_equal(positions, self.positions(example))
            tokens = np.stack([*example.tokens, np.zeros((8, 6))], 1)  # the last is for empty slots
            for got, part in (k, PARTS[1]), (v / factor(layer), PARTS[2]):
                wanted = np.take_along_axis(tokens[part[0], :, part[1]], positions[..., None], 1)
                self.assert_close(got, wanted)

    def random_list(self, limit, size):
        """Increasing indices below `limit`, then -1. Now and then it is not valid."""
        if self.rng.random() < 0.02:
            return [[limit], [-1, 0], [0, 0], [-2]][self.rng.integers(4)], False
        return np.flatnonzero(self.rng.random(limit) < 0.7)[:size].tolist(), True

    def rewind(self, with_path=False):
        counts = [self.rng.integers(0, min(len(each.tokens), 4) + 1) for each in self.examples]
        paths = [self.random_list(n, 3) if with_path else ([], True) for n in counts]
        counts = np.where(self.rng.random(len(counts)) < 0.03, 99, counts)
        table, slots = self.table(), []
        for i, (n, (path, valid)) in enumerate(zip(counts, paths, strict=True)):
            example = self.examples[i]
            failed = example.overflowed or n > len(example.tokens) or not valid
            self.examples[i] = after = FAILED if failed else self.rewound(example, n, path)
            places = range(len(after.held[0]))[-len(path) :] if path else []
            slots.append(places if self.window is None else [*map(self.slot, places)])
        self.apply("rewind", counts, padded([path for path, _ in paths], 3) if with_path else None)
        self.excuse_for_lack_of_pages(table, slots)

    def rewind_to_path(self):
        self.rewind(with_path=True)

    def rewound(self, example, n, path):
        base, last = len(example.tokens) - n, tuple(range(len(example.tokens)))[::-1][:n][::-1]
        tokens = (*example.tokens[:base], *(example.tokens[base + i] for i in path))
        moved = {base + old: base + new for new, old in enumerate(path) if old != new}
        if self.window is None:
            if moved and any(each[-n:] != last for each in example.held):
                return FAILED
            held = [[None if p is None or p >= len(tokens) else p for p in x] for x in example.held]
            return replace(example, tokens=tokens).with_held(held)
        held = [
            (
                *each[:base],
                *(None if each[base + i] is None else base + n for n, i in enumerate(path)),
            )
            for each in example.held
        ]
        lost = frozenset(p for p in example.lost if p < len(tokens) - len(moved))
        after = Example(tokens, tuple(held), lost)
        return (
            FAILED if self.lacks_keys(after, len(tokens)) or moved.keys() & example.lost else after
        )

    def select(self):
        capacity, lists, table = self.cache.capacity, [], self.table()
        for i, example in enumerate(self.examples):
            used = min(len(example.held[0]), capacity)
            own, valid = zip(*(self.random_list(used, 6) for _ in range(KV_HEADS)), strict=True)
            lists.append(padded(own, 6))
            pairs = list(zip(example.held, own, strict=True))
            if example.overflowed or not all(valid):
                self.examples[i] = FAILED
            elif self.window is None:
                self.examples[i] = example.with_held([[x[s] for s in own] for x, own in pairs])
            else:
                held = (
                    tuple(p if self.slot(p or 0) in own else None for p in x) for x, own in pairs
                )
                self.examples[i] = replace(example, held=tuple(held))
        self.apply("select", np.array(lists))
        self.excuse_for_lack_of_pages(table, [range((x >= 0).sum(1).max()) for x in lists])

    def reorder(self):
        indices = self.rng.integers(0, len(self.examples), len(self.examples))
        self.apply("reorder", indices)
        self.examples = [self.examples[i] for i in indices]

    def reset(self):
        where = np.array([each.overflowed or self.rng.random() < 0.1 for each in self.examples])
        self.apply("reset", where)
        self.examples = [Example() if where[i] else each for i, each in enumerate(self.examples)]

    def insert(self, other):
        """`other` is a model of two examples, of any kind."""
        index, table = self.rng.integers(0, BATCH - 1), self.table()
        self.apply("insert", index, other.cache)
        self.is_rounded |= other.is_rounded
        for i, example in enumerate(other.examples, index):
            self.examples[i] = self.taken_in(example, other)
        if self.pages:
            table[index : index + 2] = -1
            self.excuse_for_lack_of_pages(table, self.slots_in_use(range(index, index + 2)))

    def taken_in(self, example, other):
        length = len(example.tokens)
        if example.overflowed or self.lacks_keys(example, length):
            return FAILED
        if self.window is None:
            too_long = other.window is not None and length > self.cache.capacity
            return FAILED if too_long else self.fitted(example.with_held(example.held))
        held = tuple(
            tuple(p if p in each else None for p in range(length)) for each in example.held
        )
        return self.fitted(replace(example, held=held))

    def slots_in_use(self, examples):
        flags = [
            (self.positions(x) >= 0).any(0) & (i in examples) for i, x in enumerate(self.examples)
        ]
        return [np.flatnonzero(each) for each in flags]

    def resize(self):
        """There and back, so that the other operations compile for one capacity only."""
        for capacity in 6 if self.window is None else 10, self.cache.capacity:
            self.apply("resize", capacity)
            self.examples = list(map(self.fitted, self.examples))
            if self.pages and self.window is not None:  # its tokens move to other pages
                nothing = np.full_like(self.table(), -1)
                slots = zip(self.examples, self.slots_in_use(range(BATCH)), strict=True)
                # An example that has overflowed keeps tokens that the model has forgotten.
                slots = [range(capacity) if x.overflowed else own for x, own in slots]
                self.excuse_for_lack_of_pages(nothing, slots)

    def check(self, before, operation):
        flags = [each.overflowed for each in self.examples]
        assert (np.asarray(self.cache.overflowed) == flags).all(), operation
        for example, lengths in zip(self.examples, np.asarray(self.cache.lengths).T, strict=True):
            assert example.overflowed or (lengths == len(example.tokens)).all(), operation
        self.counts["overflowed"] += any(flags)
        if self.pages:
            self.check_pages(before, moved=operation in ("insert", "resize"))


def factor(layer):
    return 1 + (layer or 0)


def padded_qkv(examples, width, layer):
    tokens = np.full((len(examples), width, 8, 6), np.nan, "f4")
    for row, own in zip(tokens, examples, strict=True):
        row[: len(own)] = own
    q, k, v = (tokens[(..., *part)].swapaxes(1, 2) for part in PARTS)
    return q, k, v * factor(layer)


def padded(lists, size):
    return np.array([(*each, *[-1] * size)[:size] for each in lists], np.int32)


def pages_in(table):
    return sorted(set(np.ravel(table).tolist()) - {-1})
