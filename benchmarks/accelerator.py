"""The suites for a GPU or TPU, in bfloat16.

Each contender runs in a process of its own, under the supervisor of `python -m jattn`. The peers go
first and our own kernel last, so that a crash or a hang of ours costs no other row.
"""

import sys
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from benchmarks.contender import Variant
from benchmarks.suites import MODES, Bench, Races
from benchmarks.timing import Result
from jattn._check import supervisor

WORKER = [sys.executable, "-m", "benchmarks.contender"]
SECONDS = 200  # for all of one contender's rows
# For each of the Mosaic kernels: rows held x rows streamed past them x steps in flight.
MOSAIC_BLOCKS = {
    "forward": ("128x128x3", "128x128x2", "128x64x4", "128x192x2", "64x128x3"),
    "dq": ("128x64x4", "128x64x2", "128x128x2", "64x128x3"),
    "dkv": ("128x64x4", "128x64x2", "64x64x4", "128x64x3"),
    "decode": ("64x128x3", "64x128x2", "64x64x4", "64x64x6"),
}


def headline(bench: Bench) -> Races:
    """auto beside cuDNN and Flax: a training step's attention, and a decoding step"""
    causal = Variant((4, 16, 2048, 128), "causal")
    cases = [causal, replace(causal, mask="packed"), Variant((8, 32, 1, 128), keys=(8, 8192))]
    yield from _races(bench, cases, ["cudnn", "flax", "auto"], ["forward+backward"])


def accelerator(bench: Bench) -> Races:
    """no mask, causal and a window, beside cuDNN, PyTorch and Flax"""
    cases = (
        Variant((8, 16, 2048, 128)),
        Variant((8, 16, 2048, 128), "causal"),
        Variant((2, 32, 4096, 64), "causal", keys=(8, 4096)),
        Variant((1, 16, 8192, 128), "window"),
    )
    yield from _races(bench, cases, ["cudnn", "pytorch", "flax", "auto", "mosaic"])


def variants(bench: Bench) -> Races:
    """packed documents, a soft cap and ALiBi, beside tiled and FlexAttention"""
    shape = (2, 16, 4096, 128)
    cases = [Variant(shape, "packed")]
    cases += [Variant(shape, "causal", modifier=name) for name in ("capped", "alibi")]
    yield from _races(bench, cases, ["flex", "auto", "tiled", "mosaic"])


def bandwidth(bench: Bench) -> Races:
    """decoding through a KVCache, beside PyTorch and the time that it takes to read K and V once"""
    cases = [Variant((n, 32, 1, 128), keys=(8, 2**18 // n)) for n in (2, 32)]
    cases.append(Variant((8, 32, 1, 128), keys=(8, 2048), filled=1 / 16))
    yield from _races(bench, cases, ["pytorch", "reading", "auto", "tiled", "mosaic"])


def sweep(bench: Bench) -> Races:
    """the Mosaic kernels' block sizes, one kernel at a time"""
    for kernel, sizes in MOSAIC_BLOCKS.items():
        case = Variant((4, 16, 4096, 128), "causal")
        if kernel == "decode":
            case = Variant((8, 32, 1, 128), keys=(8, 32768))
        mode = "forward+backward" if kernel in ("dq", "dkv") else "forward"
        names = ["auto", *(f"mosaic {kernel}={each}" for each in sizes)]
        yield from _races(bench, [case], names, [mode])


def _races(
    bench: Bench, cases: Iterable[Variant], names: list[str], modes: Iterable[str] = MODES
) -> Races:
    """Yields each row as it comes. The peers' rows get their ratio once auto has run."""
    entries = [
        {"case": asdict(_sized(bench, case)), "mode": mode}
        for case in cases
        for mode in (["forward"] if case.decodes else modes)
    ]
    races: dict[str, list[Result]] = {}
    with tempfile.TemporaryDirectory(prefix="jattn-") as folder:
        job: dict[str, Any] = {"command": WORKER, "folder": folder, "turns": bench.rounds}
        for name in (each for each in names if each.split()[0] not in bench.without):
            for row in supervisor.rows("race", name, entries, SECONDS, **job):
                label = f"{Variant.of(row['case']['case'])}, {row['case']['mode']}"
                if row["result"] == "refused":
                    bench.skip(name, row["reason"])
                elif row["result"] != "ok":
                    why = f"{row['result']}: {row.get('log', 'out of time')}"
                    bench.failed[f"{name} in {label}"] = why
                    print(f"{name} in {label} {why}", flush=True)
                else:
                    races.setdefault(label, []).append(result := Result(**row["measured"]))
                    _set_ratios(races[label])
                    yield [result]


def _set_ratios(race: list[Result]) -> None:
    auto = next((each.ms for each in race if each.name == "jattn auto"), None)
    for each in race if auto else ():
        each.ratio = each.ms and auto and each.ms / auto


def _sized(bench: Bench, case: Variant) -> Variant:
    if not bench.small:
        return case
    _, heads, length, width = case.shape
    keys = case.keys and (1, min(bench.length(case.keys[1]), 256))
    return replace(case, shape=(1, heads // 8, bench.length(length), width), keys=keys)


ACCELERATOR_SUITES = (headline, accelerator, variants, bandwidth, sweep)
