"""Keys that a model chooses, a prefix that a batch shares, and masks given as a bias."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from benchmarks.costs import both_modes, race_both_modes
from benchmarks.peers import Case
from benchmarks.suites import Bench, Races
from benchmarks.timing import Contender, Result, compiled, race
from jattn import masks

_KEYS = 256  # that each query reads


def _selection(case: Case, q_block: int, k_block: int, name: str) -> list[Contender]:
    batch, heads, length, _ = case.shape
    kv_heads = case.keys[0] if case.keys else heads
    shape = (batch, kv_heads, -(-length // q_block), _KEYS // k_block)
    indices = np.random.default_rng(0).integers(0, length // k_block, shape, np.int32)

    def options(indices: jax.Array) -> dict[str, Any]:
        return {"mask": masks.selected(indices, q_block=q_block, k_block=k_block)}

    return both_modes(name, case, options, indices)


def _window(case: Case) -> list[Contender]:
    return both_modes("window(255)", case, lambda _: {"mask": masks.window(_KEYS - 1)})


def selected(bench: Bench) -> Races:
    """`masks.selected` with 256 random keys for each query, beside a window of as many"""
    for heads, length, width in (8, 16384, 64), (7, 12007, 72):
        length = max(bench.length(length), _KEYS)
        plain = Case((1, heads, length, width))
        entries = [_window(plain), _selection(plain, 64, 64, "4 blocks for 64 queries")]
        yield from race_both_modes(bench, str(list(plain.shape)), entries)
        grouped = Case(plain.shape, keys=(1, length))
        entries = [_window(grouped), _selection(grouped, 1, 64, "4 blocks for each query")]
        entries.append(_selection(grouped, 1, 1, "256 keys for each query"))
        yield from race_both_modes(bench, f"{list(plain.shape)}, one key head", entries)
    for label, q_block, k_block in ("blocks", 64, 64), ("single keys", 1, 1):
        lengths = [max(bench.length(4096), _KEYS) * times for times in (1, 10)]
        cases = [Case((1, 8, n, 64), keys=(1, n)) for n in lengths]
        entries = [_selection(x, q_block, k_block, f"length {x.shape[2]}") for x in cases]
        yield from race_both_modes(bench, label, entries)


def _beside_an_array(case: Case, count: int, form: str) -> list[list[Contender]]:
    length, causal = case.shape[2], form == "causal"
    draws = np.random.default_rng(0).random((1, 1, length, length), np.float32)
    draws += ~np.tri(length, dtype=bool) if causal else 0
    indices = np.argpartition(draws, count - 1)[..., :count].astype(np.int32)
    flags = np.zeros(draws.shape, bool)
    np.put_along_axis(flags, indices, True, -1)
    flags = ~flags if form == "negated" else flags & (draws < 1)

    def listed(indices: jax.Array) -> dict[str, Any]:
        mask = masks.selected(indices)
        mask = ~mask if form == "negated" else mask
        return {"mask": mask & masks.causal() if causal else mask}

    array = both_modes("boolean array", case, lambda flags: {"mask": flags}, flags)
    contenders = both_modes("selected", case, listed, indices)
    return [array, contenders]


def long_lists(bench: Bench) -> Races:
    """`masks.selected` with many single keys, beside the same mask as a boolean array"""
    cases = [(4096, 1024, group, "") for group in (1, 2, 8)]
    cases += [(4096, 1024, 4, "causal"), (3001, 190, 1, ""), (3001, 700, 7, "causal")]
    cases += [(4096, 2048, 1, ""), (4096, 1024, 1, "negated"), (3001, 700, 3, "negated")]
    for length, count, group, form in cases:
        short = bench.length(length)
        case = Case((1, group, short, 64), keys=(1, short))
        entries = _beside_an_array(case, max(count * short // length, 1), form)
        label = f"{count} of {length} keys, {group} heads {form}".rstrip()
        yield from race_both_modes(bench, label, entries)


def _folded_by_hand(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jattn.attention(q.swapaxes(0, 2), k, v).swapaxes(0, 2)


def _plain_indexer(q: jax.Array, k: jax.Array, weights: jax.Array, top: int) -> jax.Array:
    """For queries that are the last tokens."""
    products = jnp.einsum("bhqd,bkd->bhqk", q, k[:, 0])
    scores = (weights[..., None] * jax.nn.relu(products)).sum(1, keepdims=True)
    q_len, k_len = scores.shape[-2:]
    causal = jnp.tri(q_len, k_len, k_len - q_len, dtype=bool)
    best, keys = jax.lax.top_k(jnp.where(causal, scores, -jnp.inf), top)
    return jnp.where(best == -jnp.inf, -1, keys)


def _causal_indexer(q: jax.Array, k: jax.Array, weights: jax.Array, top: int) -> jax.Array:
    offset = k.shape[2] - q.shape[2]
    return jattn.select_keys(q, k, weights, top=top, mask=masks.causal(), q_offset=offset, scale=1)


def _indexer_memory(length: int, dtype: str) -> list[Result]:
    """Only compiled, at DeepSeek's sizes."""
    shapes = (1, 64, length, 128), (1, 1, length, 128), (1, 64, length)
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    memory = (
        jax.jit(_causal_indexer, static_argnums=3).lower(*types, 2048).compile().memory_analysis()
    )
    assert memory is not None
    temporaries, label = memory.temp_size_in_bytes, f"{list(shapes[0])} in {dtype}"
    ratio = temporaries / (memory.argument_size_in_bytes + memory.output_size_in_bytes)
    name = "over inputs and output"
    return [Result(label, "temporaries", name, ratio=ratio, temporaries_mib=temporaries / 2**20)]


def indexer(bench: Bench) -> Races:
    """`select_keys` with a causal mask, beside the same steps in plain JAX"""
    sizes = [
        (1, 32, 4096, 4096, 128, 2048),
        (2, 7, 3001, 3001, 72, 100),
        (8, 64, 1, 32768, 128, 2048),
    ]
    for batch, heads, q_len, k_len, width, top in sizes:
        q_len, k_len, top = map(bench.length, (q_len, k_len, top))
        shapes = (batch, heads, q_len, width), (batch, 1, k_len, width), (batch, heads, q_len)
        # With whole numbers and a scale of 1, neither rounds, so both must give the same list.
        rng = np.random.default_rng(0)
        arrays = jax.device_put([rng.integers(-9, 10, x).astype(np.float32) for x in shapes])
        ours = functools.partial(_causal_indexer, top=top)
        contenders = [
            compiled("jattn", ours, *arrays),
            compiled("plain JAX", functools.partial(_plain_indexer, top=top), *arrays),
        ]
        label = f"{list(shapes[0])}, {top} of {k_len} keys"
        yield race(label, "forward", contenders, bench.rounds, tolerance=0)
    for length, dtype in itertools.product((4096, 100_000), ("float32", "bfloat16")):
        yield _indexer_memory(bench.length(length), dtype)


def prefix(bench: Bench) -> Races:
    """one step on keys that the whole batch shares, beside folding the batch into the queries"""
    for batch, heads, keys, width in (32, 8, 4096, 64), (27, 7, 5003, 72):
        q, k, v, _ = Case((batch, heads, 1, width), keys=(heads, bench.length(keys))).arrays
        arrays = jax.device_put([q, k[:1], v[:1]])
        ways: dict[str, Callable[..., Any]] = {"by hand": _folded_by_hand, "jattn": jattn.attention}
        contenders = [compiled(name, each, *arrays) for name, each in ways.items()]
        yield race(f"{list(q.shape)} on {k.shape[2]} keys", "forward", contenders, bench.rounds)


def additive(bench: Bench) -> Races:
    """a causal mask given as a bias, as transformers builds it, beside `masks.causal()`"""
    for batch, heads, length, width in (1, 8, 4096, 64), (2, 7, 2011, 72):
        case = Case((batch, heads, bench.length(length), width))
        entries = [both_modes("causal", case, lambda _: {"mask": masks.causal()})]
        for name, fill in ("finfo.min", jnp.finfo(jnp.float32).min), ("-inf", -np.inf):
            bias = np.where(np.tri(case.shape[2], dtype=bool), np.float32(0), np.float32(fill))
            entries.append(both_modes(name, case, lambda bias: {"bias": bias}, bias))
        yield from race_both_modes(bench, str(list(case.shape)), entries)


CHOSEN_SUITES = (selected, long_lists, indexer, prefix, additive)
