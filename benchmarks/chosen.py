"""Keys that a model chooses, a prefix that a batch shares, and masks given as a bias."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from benchmarks.costs import both_modes, race_both_modes
from benchmarks.peers import Case
from benchmarks.suites import Bench, Races
from benchmarks.timing import Contender, compiled, race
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


def _folded_by_hand(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jattn.attention(q.swapaxes(0, 2), k, v).swapaxes(0, 2)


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


CHOSEN_SUITES = (selected, prefix, additive)
