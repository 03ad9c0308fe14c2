"""What pages, int8 and eviction cost a decoding step, beside a plain float32 cache."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from benchmarks.suites import Bench, Races
from benchmarks.timing import Contender, race
from jattn import KVCache


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    stored: int
    width: int
    page_size: int

    def __str__(self) -> str:
        return f"q [{self.batch}, {self.heads}, 1, {self.width}], {self.kv_heads} x {self.stored}"

    def tokens(self, count: int, seed: int) -> list[np.ndarray]:
        """q, k and v."""
        rng, heads = np.random.default_rng(seed), (self.heads, self.kv_heads, self.kv_heads)
        return [rng.standard_normal((self.batch, n, count, self.width), "f4") for n in heads]

    def filled(self, k: np.ndarray, v: np.ndarray, **kind: Any) -> KVCache:
        """A cache of these tokens, with as much room again."""
        kind |= {"capacity": 2 * self.stored, "num_kv_heads": self.kv_heads, "d_k": self.width}
        return KVCache.create(batch=len(k), **kind).append(k, v)

    def pool(self, examples: int, spare: int) -> dict[str, int]:
        pages = examples * -(-self.stored // self.page_size) + spare
        return {"pages": pages, "page_size": self.page_size}


STEPS = Sizes(4, 32, 8, 4096, 128, 64), Sizes(3, 15, 5, 3001, 72, 48), Sizes(4, 8, 8, 512, 64, 64)
BEAMS = Sizes(8, 8, 8, 4096, 64, 64), Sizes(7, 9, 3, 3001, 72, 48)


def _expected(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    """In NumPy, for one query an example. k and v may be shared by the examples."""
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
    scores = grouped @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).reshape(q.shape)


def _stepper(
    name: str,
    cache: KVCache,
    token: list[np.ndarray],
    k: np.ndarray,
    v: np.ndarray,
    first: Callable[[KVCache], KVCache] = lambda cache: cache,
) -> Contender:
    """Decodes `token` after k and v, and takes it back. Its name gives the cache's size."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache: KVCache, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, KVCache]:
        output, cache = jattn.decode(q, k, v, first(cache))
        return output, cache.rewind(1)

    def expected() -> list[np.ndarray]:
        old = (np.broadcast_to(x, (len(token[0]), *x.shape[1:])) for x in (k, v))
        both = (np.concatenate(pair, 2) for pair in zip(old, token[1:], strict=True))
        return [_expected(token[0], *both)]

    arrays, mib = jax.device_put(token), sum(x.nbytes for x in jax.tree.leaves(cache)) / 2**20
    program: Any = step.lower(cache, *arrays).compile()

    def run() -> jax.Array:
        nonlocal cache
        output, cache = program(cache, *arrays)
        return output

    temporaries = program.memory_analysis().temp_size_in_bytes / 2**20
    return Contender(f"{name}, {mib:.1f} MiB", run, expected=expected, temporaries_mib=temporaries)


def caches(bench: Bench) -> Races:
    """a step with a paged, an int8 and an evicted cache, and with beams that share a prompt"""
    for sizes in STEPS:
        sizes = sizes._replace(stored=bench.length(sizes.stored))
        (_, k, v), token = sizes.tokens(sizes.stored, 0), sizes.tokens(1, 1)
        pool, kept = sizes.pool(sizes.batch, sizes.batch), np.arange(0, sizes.stored, 4)
        evicted = sizes.filled(k, v).select(kept[None, None]).resize(len(kept) + 1)
        exact = [
            _stepper("plain", sizes.filled(k, v), token, k, v),
            _stepper("paged", sizes.filled(k, v, **pool), token, k, v),
            _stepper("a quarter kept", evicted, token, k[:, :, kept], v[:, :, kept]),
        ]
        yield race(str(sizes), "decode", exact, 3 * bench.rounds)
        rounded = [
            _stepper(name, sizes.filled(k, v, dtype=jnp.int8, **kind), token, k, v)
            for name, kind in {"int8": {}, "paged int8": pool}.items()
        ]
        yield race(str(sizes), "decode", [exact[0], *rounded], 3 * bench.rounds, tolerance=3e-2)

    for sizes in BEAMS:
        sizes = sizes._replace(stored=bench.length(sizes.stored))
        (_, k, v), token = sizes._replace(batch=1).tokens(sizes.stored, 0), sizes.tokens(1, 1)
        parents = np.arange(sizes.batch) // 2
        contenders = [
            _stepper(
                name,
                sizes.filled(k, v, **kind).reorder(0 * parents),
                token,
                k,
                v,
                first=functools.partial(KVCache.reorder, indices=parents),
            )
            for name, kind in {"plain": {}, "paged": sizes.pool(1, 2 * sizes.batch)}.items()
        ]
        yield race(f"{sizes}, as beams", "reorder+decode", contenders, bench.rounds)
