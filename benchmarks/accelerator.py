"""The suites for a GPU or TPU, in bfloat16. A contender that is wrong costs only its own row."""

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from benchmarks import peers, timing
from benchmarks.peers import Case
from benchmarks.suites import MODES, Bench, Races
from benchmarks.timing import Contender, compiled, race

TOLERANCE = 5e-2
CAP = 30.0
# For each of the Mosaic kernels: rows held x rows streamed past them x steps in flight.
MOSAIC_BLOCKS = {
    "forward": ("128x128x3", "128x128x2", "128x64x4", "128x192x2", "64x128x3"),
    "dq": ("128x64x4", "128x64x2", "128x128x2", "64x128x3"),
    "dkv": ("128x64x4", "128x64x2", "64x64x4", "64x128x2"),
    "decode": ("64x128x3", "64x128x2", "64x64x4", "64x64x6"),
}

Build = Callable[[Any, bool], Contender]


@dataclass(frozen=True)
class Variant(Case):
    dtype: str = "bfloat16"
    modifier: str = ""

    def __str__(self) -> str:
        return f"{self.modifier} {super().__str__()}".strip()


def accelerator(bench: Bench) -> Races:
    """no mask, causal and a window, beside cuDNN, PyTorch and Flax"""
    cases = (
        Variant((8, 16, 2048, 128)),
        Variant((8, 16, 2048, 128), "causal"),
        Variant((2, 32, 4096, 64), "causal", keys=(8, 4096)),
        Variant((1, 16, 8192, 128), "window"),
    )
    rivals = {name: peers.PEERS[name] for name in ("cudnn", "pytorch", "flax")}
    yield from _races(bench, ((case, MODES, _backends("mosaic") | rivals) for case in cases))


def variants(bench: Bench) -> Races:
    """packed documents, a soft cap and ALiBi, beside tiled and FlexAttention"""
    shape = (2, 16, 4096, 128)
    cases = [Variant(shape, "packed")]
    cases += [Variant(shape, "causal", modifier=name) for name in ("capped", "alibi")]
    builders = _backends("mosaic", "tiled") | {"flex": _flex}
    yield from _races(bench, ((case, MODES, builders) for case in cases))


def bandwidth(bench: Bench) -> Races:
    """decoding, beside PyTorch and the time that it takes to read K and V once"""
    cases = [Variant((n, 32, 1, 128), keys=(8, 2**18 // n)) for n in (2, 32)]
    builders = _backends("mosaic", "tiled") | {"pytorch": peers.pytorch, "reading": _reading}
    yield from _races(bench, ((case, ["forward"], builders) for case in cases))


def sweep(bench: Bench) -> Races:
    """the Mosaic kernels' block sizes, one kernel at a time"""

    def entry(kernel: str) -> tuple[Variant, list[str], dict[str, Build]]:
        case = Variant((4, 16, 4096, 128), "causal")
        if kernel == "decode":
            case = Variant((8, 32, 1, 128), keys=(8, 32768))
        settings = [f"{kernel}={each}" for each in MOSAIC_BLOCKS[kernel]]
        builders = {each: functools.partial(_with_blocks, each) for each in settings}
        mode = "forward+backward" if kernel in ("dq", "dkv") else "forward"
        return case, [mode], _backends() | builders

    yield from _races(bench, map(entry, MOSAIC_BLOCKS))


def _races(bench: Bench, entries: Iterable[tuple[Variant, Any, dict[str, Build]]]) -> Races:
    wrong = []
    for case, modes, builders in entries:
        case = _sized(bench, case)
        for mode in modes:
            contenders: list[Contender] = []
            for name, build in builders.items():
                for each in bench.enter(name, functools.partial(build, case, MODES[mode])):
                    try:
                        timing.check(f"{case}, {mode}", [*contenders[:1], each], TOLERANCE)
                    except RuntimeError as error:
                        print(f"left out: {error}", flush=True)
                        bench.skipped[f"{name} in {case}, {mode}"] = str(error)
                        wrong.append(each.name)
                    else:
                        contenders.append(replace(each, flops=case.flops(MODES[mode])))
            if contenders:
                yield race(str(case), mode, contenders, bench.rounds, TOLERANCE)
    if wrong:
        raise RuntimeError(f"These failed or disagreed: {', '.join(sorted(set(wrong)))}")


def _sized(bench: Bench, case: Variant) -> Variant:
    if not bench.small:
        return case
    _, heads, length, width = case.shape
    keys = case.keys and (1, min(bench.length(case.keys[1]), 256))
    return replace(case, shape=(1, heads // 8, bench.length(length), width), keys=keys)


def _backends(*names: str) -> dict[str, Build]:
    return {name: functools.partial(_ours, name) for name in ("auto", *names)}


def _ours(backend: str, case: Variant, backward: bool) -> Contender:
    modifiers = {"capped": jattn.scores.soft_cap(CAP), "alibi": jattn.scores.alibi(case.shape[1])}
    return peers.ours(backend, case, backward, score_mod=modifiers.get(case.modifier))


def _with_blocks(setting: str, case: Variant, backward: bool) -> Contender:
    jax.clear_caches()  # the setting is read when the kernel is traced
    try:
        with mock.patch.dict(os.environ, JATTN_MOSAIC_BLOCKS=setting):
            return replace(_ours("mosaic", case, backward), name=setting)
    finally:
        jax.clear_caches()


def _flex(case: Variant, backward: bool) -> Contender:
    import torch

    heads = case.shape[1]  # a power of two, for which ALiBi's slopes are one geometric series
    modifiers = {
        "capped": lambda score, *_: CAP * torch.tanh(score / CAP),
        "alibi": lambda score, _, head, query, key: (
            score + (key - query) * torch.exp2(-8 * (head + 1) / heads)
        ),
    }
    return peers.flex(case, backward, score_mod=modifiers.get(case.modifier))


def _reading(case: Variant, backward: bool) -> Contender:
    """No decoding kernel can be faster than this."""

    def read(k: jax.Array, v: jax.Array) -> jax.Array:
        return k.sum(dtype=np.float32) + v.sum(dtype=np.float32)

    arrays = (jnp.array(x, case.dtype) for x in case.arrays[1:3])
    return compiled("read K and V", read, *arrays, arrays=None)


ACCELERATOR_SUITES = (accelerator, variants, bandwidth, sweep)
