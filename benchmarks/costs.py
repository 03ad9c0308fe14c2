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
from jattn._dispatch.attention import attend
from jattn._dispatch.options import Options

Keywords = Callable[[jax.Array], dict[str, Any]]
"""`attention`'s, given a table of [32, heads] that it may use."""


def _both_modes(name: str, case: Case, options: Keywords, learns: bool = False) -> list[Contender]:
    """`auto` in each of MODES, checked against `tiled`. With `learns`, the table learns."""
    table = np.random.default_rng(1).standard_normal((32, case.shape[1]), np.float32)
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


def _races(bench: Bench, label: str, entries: list[list[Contender]]) -> Races:
    for mode, contenders in zip(MODES, zip(*entries, strict=True), strict=True):
        yield race(label, mode, list(contenders), bench.rounds)


def _tilted(score: Any, head: Any, query: Any, key: Any) -> Any:
    distance = query - key
    return jnp.where(distance < 16, 1.5 * score, score) - 0.002 * (head + 1) * distance


def _features(bench: Bench, case: Case) -> Races:
    _, heads, length, _ = case.shape
    causal, window, side = masks.causal(), masks.window(length // 16), math.isqrt(length)

    def neighbours(head: Any, i: Any, j: Any) -> Any:
        return (abs(i // side - j // side) <= 3) & (abs(i % side - j % side) <= 3)

    def entry(name: str, mask: Any = causal, **options: Any) -> list[Contender]:
        return _both_modes(name, case, lambda _: {"mask": mask, **options})

    def t5(table: jax.Array) -> dict[str, Any]:
        return {"mask": causal, "score_mod": scores.relative_bias(table, bidirectional=False)}

    beside_causal = [
        entry("causal"),
        entry("ALiBi", score_mod=scores.alibi(heads)),
        _both_modes("T5's bias", case, t5),
        _both_modes("T5's bias, learned", case, t5, learns=True),
        entry("dropout", dropout_rate=0.1, rng=jax.random.key(0)),
        entry("scores.from_fn", score_mod=scores.from_fn(_tilted)),
        entry("masks.from_fn, blocks", masks.from_fn(lambda _, i, j: j // 48 <= i // 48)),
    ]
    yield from _races(bench, str(list(case.shape)), beside_causal)
    beside_window = [
        entry(f"window({length // 16})", window),
        entry("or the first four keys", window | masks.lengths(4)),
        entry("masks.from_fn, 7 x 7", masks.from_fn(neighbours)),
    ]
    yield from _races(bench, str(list(case.shape)), beside_window)


def features(bench: Bench) -> Races:
    """masks, modifiers and dropout, beside the plain call that is most like them"""
    for batch, heads, length, width in (1, 8, 4096, 64), (2, 3, 2011, 72):
        yield from _features(bench, Case((batch, heads, bench.length(length), width)))


def _decode_step(q: Any, k: np.ndarray, v: np.ndarray, dtype: str) -> Contender:
    """k and v hold small whole numbers, which every type stores exactly."""
    size = k.size * jnp.dtype(dtype).itemsize + v.size * jnp.dtype(dtype).itemsize
    stored = jnp.asarray(k, dtype), jnp.asarray(v, dtype)
    if dtype != "int8":
        return compiled(dtype, jattn.attention, q, *stored, bytes_read=size)
    ones = jnp.ones(k.shape[:-1])
    options = Options.of((len(q), 1)).replace(k_scale=ones, v_scale=ones)
    return compiled(dtype, attend, q, *stored, options, bytes_read=size + 2 * ones.nbytes)


def reading(bench: Bench) -> Races:
    """decoding in each type, beside a sum of as many bytes and beside float32"""
    rng = np.random.default_rng(0)
    for batch, heads, kv_heads, keys, width in (4, 32, 8, 8192, 128), (7, 15, 5, 9001, 88):
        shape = (batch, kv_heads, bench.length(keys), width)
        q = jnp.asarray(rng.standard_normal((batch, heads, 1, width), np.float32) / 4)
        k, v = rng.integers(-8, 9, (2, *shape), np.int8)
        steps = [_decode_step(q, k, v, x) for x in ("float32", "bfloat16", "float16", "int8")]
        label = f"{list(q.shape)} keys {list(shape[1:3])}"
        yield race(label, "forward", steps, bench.rounds)
        for step in steps[:3]:
            x = jnp.ones((step.bytes_read or 0) // 4)
            read = compiled("sum, XLA", jnp.sum, x, arrays=None, bytes_read=x.nbytes)
            yield race(label, "forward", [read, step], bench.rounds)


def growth(bench: Bench) -> Races:
    """ten times the length, a gradient that a batch shares, and compiling 24 layers"""

    def thinned(length: int) -> Any:
        return masks.window(63) & masks.from_fn(lambda _, i, j: (i + j) % 3 != 1)

    def unsorted(length: int) -> Any:
        ids = np.random.default_rng(0).permutation(length // 128 + 1)
        return masks.segments(ids[np.arange(length) // 128][None])

    def entry(mask: Callable[[int], Any], n: int) -> list[Contender]:
        return _both_modes(f"length {n}", Case((1, 2, n, 64)), lambda _: {"mask": mask(n)})

    for label, mask in ("window(63) & from_fn", thinned), ("unsorted documents of 128", unsorted):
        entries = [entry(mask, times * bench.length(4096)) for times in (1, 10)]
        yield from _races(bench, label, entries)
    yield _shared_gradient(bench)
    yield _many_layers(2 if bench.small else 24, bench.length(1024))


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
