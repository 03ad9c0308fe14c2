"""Random sequences of operations, beside lists of tokens that say what the cache should hold."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import KVCache
from tests.support import oracle

CAPACITIES, WIDTHS = (6, 9), (1, 4)
HEADS = np.s_[:4, :6], np.s_[4:6, :6], np.s_[6:, :5]  # q, k and v within a token's [8, 6] numbers
DECODE, REWIND, REORDER, RESET, INSERT = map(
    jax.jit, (jattn.decode, KVCache.rewind, KVCache.reorder, KVCache.reset, KVCache.insert)
)
RESIZE = jax.jit(KVCache.resize, static_argnums=1)


@dataclass(frozen=True)
class Example:
    tokens: tuple = ()
    lost: frozenset = frozenset()  # the positions that a rolling cache has overwritten
    loud: bool = False


class Pair:
    """A cache and its examples, changed together. A cache may be loud only where it has to be."""

    def __init__(self, rng, batch, **kind):
        self.rng, self.kind, self.examples = rng, kind, [Example()] * batch
        self.window, self.keep = kind.get("window"), kind.get("keep", 0)
        sizes = {"capacity": int(rng.choice(CAPACITIES)), "num_kv_heads": 2, "d_k": 6, "d_v": 5}
        self.cache, self.rows_checked = KVCache.create(batch=batch, **sizes, **kind), 0

    def fitted(self, example):
        length, capacity = len(example.tokens), self.cache.capacity
        if self.window is None:
            return replace(example, loud=example.loud or length > capacity)
        overwritten = range(self.keep, length - capacity + self.keep)
        return replace(example, lost=example.lost.union(overwritten))

    def full_pass(self, tokens):
        q, k, v = (np.stack([token[part] for token in tokens], 1)[None] for part in HEADS)
        if "dtype" in self.kind:  # rounded to 255 levels, for each token and head
            steps = (np.abs(x).max(-1, keepdims=True) / np.float32(127) for x in (k, v))
            k, v = (np.round(x / step) * step for x, step in zip((k, v), steps, strict=True))
        i, j = np.ogrid[: len(tokens), : len(tokens)]
        near = True if self.window is None else (i - j <= self.window) | (j < self.keep)
        return oracle.attention(q, k, v, allowed=(j <= i) & near)[0][0]

    def decode(self):
        batch, width = len(self.examples), self.rng.choice(WIDTHS)
        new = self.rng.normal(size=(batch, width, 8, 6)).astype("f4")
        counts = np.minimum(self.rng.integers(0, width + 3, batch), width)
        new[np.arange(width) >= counts[:, None]] = np.nan
        qkv = (new[(..., *part)].swapaxes(1, 2) for part in HEADS)
        outputs, self.cache = DECODE(*qkv, self.cache, counts)
        for i, (output, count) in enumerate(zip(np.asarray(outputs), counts, strict=True)):
            tokens = (*self.examples[i].tokens, *new[i, :count])
            self.examples[i] = self.fitted(replace(self.examples[i], tokens=tokens))
            if self.examples[i].loud:
                assert np.isnan(output).all()
                continue
            assert not output[:, count:].any()
            if count:
                oracle.assert_close(output[:, :count], self.full_pass(tokens)[:, -count:])
                self.rows_checked += count

    def rewind(self):
        counts = [self.rng.integers(0, min(len(each.tokens), 4) + 1) for each in self.examples]
        counts = np.where(self.rng.random(len(counts)) < 0.05, 99, counts)
        self.cache = REWIND(self.cache, counts)
        for i, (example, count) in enumerate(zip(self.examples, counts, strict=True)):
            length = len(example.tokens) - count
            lost = frozenset(position for position in example.lost if position < length)
            needed = any(position >= length - self.window for position in lost)
            loud = example.loud or length < 0 or needed
            self.examples[i] = Example(example.tokens[:length], lost, loud)

    def reorder(self):
        indices = self.rng.integers(0, 3, 3)
        self.cache = REORDER(self.cache, indices)
        self.examples = [self.examples[i] for i in indices]

    def reset(self):
        where = np.array([each.loud or self.rng.random() < 0.1 for each in self.examples])
        self.cache = RESET(self.cache, where)
        self.examples = [Example() if where[i] else each for i, each in enumerate(self.examples)]

    def insert(self):
        other, index = Pair(self.rng, 1, **self.kind), self.rng.integers(0, 3)
        for _ in range(3):
            other.decode()
        self.cache = INSERT(self.cache, index, other.cache)
        self.examples[index] = self.fitted(other.examples[0])

    def resize(self):
        self.cache = RESIZE(self.cache, int(self.rng.choice(CAPACITIES)))
        self.examples = list(map(self.fitted, self.examples))


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"window": 3},
        {"window": 2, "keep": 2},
        {"dtype": jnp.int8},
        {"dtype": jnp.int8, "window": 3, "keep": 1},
    ],
    ids=["plain", "rolling", "keeping", "int8", "int8-keeping"],
)
def test_every_output_equals_the_full_pass_or_the_cache_is_loud(kind):
    pair, times_loud = Pair(np.random.default_rng(0), 3, **kind), 0
    operations = [*["decode"] * 4, "rewind", "rewind", "reorder", "reset", "insert", "resize"]
    for name in pair.rng.choice(operations, 400):
        getattr(pair, name)()
        assert pair.cache.overflowed.tolist() == [each.loud for each in pair.examples], name
        for example, length in zip(pair.examples, pair.cache.lengths.tolist(), strict=True):
            assert example.loud or length == len(example.tokens)
        times_loud += any(each.loud for each in pair.examples)
    assert pair.rows_checked > 200
    assert times_loud > 10
