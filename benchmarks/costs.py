"""jattn beside itself: what a mask, a modifier, a narrower type or a longer sequence costs."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

import jattn
from benchmarks.peers import Case
from benchmarks.suites import MODES, Bench, Races
from benchmarks.timing import Contender, Result, compiled, race
from jattn import masks, scores

Keywords = Callable[[jax.Array], dict[str, Any]]
"""`attention`'s, from one array that XLA cannot take for a constant."""


def both_modes(
    name: str, case: Case, options: Keywords, table: Any = None, learns: bool = False
) -> list[Contender]:
    """`auto` in each of MODES, checked against `tiled`. With `learns`, the table learns."""
    arrays = jax.device_put([*case.arrays, table])

    def run(backend: str, backward: bool, q: Any, k: Any, v: Any, d_out: Any, table: Any) -> Any:
        def attention(q: Any, k: Any, v: Any, table: Any = table) -> Any:
            return jattn.attention(q, k, v, **options(table), backend=backend)

        if not backward:
            return [attention(q, k, v)]
        out, pull_back = jax.vjp(attention, q, k, v, *[table][:learns])
        return [out, *pull_back(d_out)]

    both = functools.cache(lambda: jax.jit(functools.partial(run, "tiled", True))(*arrays))
    return [
        compiled(name, functools.partial(run, "auto", False), *arrays, expected=lambda: both()[:1]),
        compiled(name, functools.partial(run, "auto", True), *arrays, expected=both),
    ]


def race_both_modes(bench: Bench, label: str, entries: list[list[Contender]]) -> Races:
    for mode, contenders in zip(MODES, zip(*entries, strict=True), strict=True):
        yield race(label, mode, list(contenders), bench.rounds)


def _tilted(score: Any, head: Any, query: Any, key: Any) -> Any:
    distance = query - key
    return jnp.where(distance < 16, 1.5 * score, score) - 0.002 * (head + 1) * distance


def _damped(score: Any, head: Any, query: Any, key: Any) -> Any:
    return score * (1 + head) / (2 + abs(query - key) // 100)


def _features(bench: Bench, case: Case) -> Races:
    _, heads, length, _ = case.shape
    causal, window, side = masks.causal(), masks.window(length // 16), math.isqrt(length)

    def neighbours(head: Any, i: Any, j: Any) -> Any:
        return (abs(i // side - j // side) <= 3) & (abs(i % side - j % side) <= 3)

    def entry(name: str, mask: Any = causal, **options: Any) -> list[Contender]:
        return both_modes(name, case, lambda _: {"mask": mask, **options})

    def t5(table: jax.Array) -> dict[str, Any]:
        return {"mask": causal, "score_mod": scores.relative_bias(table, bidirectional=False)}

    table = np.random.default_rng(1).standard_normal((32, heads), np.float32)
    beside_causal = [
        entry("causal"),
        entry("ALiBi", score_mod=scores.alibi(heads)),
        both_modes("T5's bias", case, t5, table),
        both_modes("T5's bias, learned", case, t5, table, learns=True),
        entry("dropout", dropout_rate=0.1, rng=jax.random.key(0)),
        entry("scores.from_fn", score_mod=scores.from_fn(_tilted)),
        entry("scores.from_fn, damped", score_mod=scores.from_fn(_damped)),
        entry("masks.from_fn, blocks", masks.from_fn(lambda _, i, j: j // 48 <= i // 48)),
    ]
    yield from race_both_modes(bench, str(list(case.shape)), beside_causal)
    beside_window = [
        entry(f"window({length // 16})", window),
        entry("or the first four keys", window | masks.lengths(4)),
        entry("masks.from_fn, 7 x 7", masks.from_fn(neighbours)),
    ]
    yield from race_both_modes(bench, str(list(case.shape)), beside_window)


def features(bench: Bench) -> Races:
    """masks, modifiers and dropout, beside the plain call that is most like them"""
    for batch, heads, length, width in (1, 8, 4096, 64), (2, 3, 2011, 72):
        yield from _features(bench, Case((batch, heads, bench.length(length), width)))


def _decode_step(q: Any, k: np.ndarray, v: np.ndarray, dtype: str) -> Contender:
    """Into the last slot of a donated cache. Every type stores small whole numbers exactly."""
    batch, heads, capacity, width = k.shape
    cache: Any = jattn.KVCache.create(
        batch=batch, capacity=capacity, num_kv_heads=heads, d_k=width, dtype=dtype
    )
    cache = cache.replace(k=jnp.array(k, dtype), v=jnp.array(v, dtype))
    cache = cache.replace(lengths=cache.lengths + capacity - 1)
    if dtype == "int8":
        cache = cache.replace(k_scale=cache.k_scale + 1, v_scale=cache.v_scale + 1)
    size = sum(x.nbytes for x in jax.tree.leaves(cache))

    @functools.partial(jax.jit, donate_argnums=1)
    def step(q: jax.Array, cache: jattn.KVCache) -> Any:
        token = jnp.zeros((batch, heads, 1, width))
        y, cache = jattn.decode(q, token, token, cache)
        return y, cache.replace(lengths=cache.lengths - 1)

    def run() -> jax.Array:
        nonlocal cache
        y, cache = step(q, cache)
        return y

    return Contender(dtype, run, bytes_read=size)


def reading(bench: Bench) -> Races:
    """`decode` with each type of cache, beside float32 and a sum of as many bytes"""
    rng = np.random.default_rng(0)
    sizes = (4, 32, 8, 8192, 128), (4, 8, 8, 8192, 128), (7, 15, 5, 9001, 88)
    for batch, heads, kv_heads, keys, width in sizes:
        shape = (batch, kv_heads, bench.length(keys), width)
        q = jnp.asarray(rng.standard_normal((batch, heads, 1, width), np.float32) / 4)
        k, v = rng.integers(-8, 9, (2, *shape), np.int8)
        k[..., -1, :] = v[..., -1, :] = 0  # the new token's
        steps = [_decode_step(q, k, v, x) for x in ("float32", "float16", "bfloat16", "int8")]
        stored = jnp.array(k, jnp.bfloat16), jnp.array(v, jnp.bfloat16)
        size = steps[1].bytes_read
        steps += [compiled("bfloat16, no cache", jattn.attention, q, *stored, bytes_read=size)]
        label = f"{list(q.shape)} keys {list(shape[1:3])}"
        yield race(label, "forward", steps, bench.rounds)
        for step in (each for each in steps if each.name != "int8"):
            x = jnp.ones((step.bytes_read or 0) // 4)
            read = compiled("sum, XLA", jnp.sum, x, arrays=None, bytes_read=x.nbytes)
            yield race(label, "forward", [read, step], bench.rounds)


def growth(bench: Bench) -> Races:
    """ten times the length, a gradient that a batch shares, and compiling 24 layers"""

    def thinned(_: jax.Array) -> dict[str, Any]:
        return {"mask": masks.window(63) & masks.from_fn(lambda _, i, j: (i + j) % 3 != 1)}

    def unsorted(ids: jax.Array) -> dict[str, Any]:
        return {"mask": masks.segments(ids[None])}

    def entry(options: Keywords, n: int) -> list[Contender]:
        ids = np.random.default_rng(0).permutation(n // 128 + 1)[np.arange(n) // 128]
        return both_modes(f"length {n}", Case((1, 2, n, 64)), options, ids)

    for label, options in ("window(63) & from_fn", thinned), ("unsorted documents", unsorted):
        entries = [entry(options, times * bench.length(4096)) for times in (1, 10)]
        yield from race_both_modes(bench, label, entries)
    lengths = (times * bench.length(400_000) for times in (1, 10))
    entries = [both_modes(f"length {n}", Case((1, 1, n, 8)), _narrow_window) for n in lengths]
    yield from race_both_modes(bench, "window(64)", entries)
    yield _shared_gradient(bench)
    yield _many_layers(2 if bench.small else 24, bench.length(1024))


def _narrow_window(_: jax.Array) -> dict[str, Any]:
    return {"mask": masks.window(64)}


def _shared_gradient(bench: Bench) -> list[Result]:
    q, k, v, _ = Case((64, 8, 16, 64), keys=(8, bench.length(2048))).arrays

    def contender(backend: str) -> Contender:
        def loss(k: Any, v: Any, q: Any) -> Any:
            return jnp.square(jattn.attention(q, k, v, backend=backend)).sum()

        gradient = jax.grad(loss, (0, 1))
        return compiled(f"jattn {backend}", gradient, *jax.device_put([k[:1], v[:1], q]))

    contenders = [contender("auto"), contender("tiled")]
    return race("K and V shared by a batch of 64", "forward+backward", contenders, 1)


def _many_layers(count: int, length: int) -> list[Result]:
    """Only compiled, not run."""
    x, causal = jax.ShapeDtypeStruct((2, length, 256), jnp.float32), masks.causal()
    flax = linen.MultiHeadDotProductAttention(num_heads=4, use_bias=False)
    weights = [jax.eval_shape(flax.init, jax.random.key(0), x)] * count
    layers: dict[str, Callable[..., Any]] = {
        f"jattn {name}": functools.partial(
            jattn.MultiHeadAttention(num_heads=4, backend=name).apply, mask=causal
        )
        for name in ("auto", "tiled")
    }
    layers["Flax"] = lambda each, x: flax.apply(each, x, mask=linen.make_causal_mask(x[..., 0]))
    results, empty = [], Result(f"{count} layers on {list(x.shape)}", "forward+backward", "")
    for name, apply in layers.items():

        def loss(weights: Any, x: Any, apply: Any = apply) -> Any:
            return functools.reduce(lambda x, each: x + apply(each, x), weights, x).sum()

        start = time.perf_counter()
        jax.jit(jax.grad(loss)).lower(weights, x).compile()
        results.append(replace(empty, name=name, compile_s=time.perf_counter() - start))
    return results
