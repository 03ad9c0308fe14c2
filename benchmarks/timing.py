"""Races: check that the contenders agree, then time them in turn."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jattn._check.measure import relative_error, time_turn

ROUND_SECONDS = 0.9  # a race of slower rounds runs fewer of them, but three at least


@dataclass
class Contender:
    name: str
    run: Callable[[], Any]
    # Turns run's result into arrays to compare. None for a yardstick that computes something else.
    arrays: Callable[[Any], list[Any]] | None = jax.tree.leaves
    wait: Callable[[Any], Any] = jax.block_until_ready
    # Gives the right arrays, for one whose task differs from that of the first contender.
    expected: Callable[[], list[Any]] | None = None
    flops: float | None = None
    bytes_read: int | None = None
    tokens: int | None = None
    compile_s: float | None = None
    temporaries_mib: float | None = None


@dataclass
class Result:
    case: str
    mode: str
    name: str
    ms: float | None = None
    ratio: float | None = None  # its time over jattn's, which is first in a race
    gflops: float | None = None
    gb_per_s: float | None = None
    tokens_per_s: float | None = None
    compile_s: float | None = None
    temporaries_mib: float | None = None
    process_mib: float | None = None
    file_mib: float | None = None


def compiled(name: str, function: Callable[..., Any], *args: Any, **fields: Any) -> Contender:
    start = time.perf_counter()
    program = jax.jit(function).lower(*args).compile()
    seconds, memory = time.perf_counter() - start, program.memory_analysis()
    mib = None if memory is None else memory.temp_size_in_bytes / 2**20
    return Contender(name, lambda: program(*args), compile_s=seconds, temporaries_mib=mib, **fields)


def race(
    case: str, mode: str, contenders: list[Contender], rounds: int, tolerance: float = 1e-4
) -> list[Result]:
    """Each contender's median over the rounds. Taking turns spreads the machine's noise fairly."""
    check(f"{case}, {mode}", contenders, tolerance)
    deadline = time.perf_counter() + rounds * ROUND_SECONDS
    times: list[list[float]] = []
    while len(times) < rounds and (len(times) < 3 or time.perf_counter() < deadline):
        times.append([time_turn(each.run, each.wait) for each in contenders])
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    results = [result_of(case, mode, *each) for each in zip(contenders, medians, strict=True)]
    for i, each in enumerate(contenders):
        results[i].ratio = statistics.median(x[i] / x[0] for x in times) if each.arrays else None
    return results


def result_of(case: str, mode: str, contender: Contender, seconds: float) -> Result:
    return Result(
        case,
        mode,
        contender.name,
        ms=seconds * 1e3,
        gflops=contender.flops and contender.flops / seconds / 1e9,
        gb_per_s=contender.bytes_read and contender.bytes_read / seconds / 1e9,
        tokens_per_s=contender.tokens and contender.tokens / seconds,
        compile_s=contender.compile_s,
        temporaries_mib=contender.temporaries_mib,
    )


def check(label: str, contenders: list[Contender], tolerance: float) -> None:
    """This first call is also the warm-up."""
    expected: list[np.ndarray] = []
    for each in contenders:
        result = each.run()
        each.wait(result)
        if each.arrays is None:
            continue
        got = [np.asarray(x, np.float32) for x in each.arrays(result)]
        expected = expected or got
        other = "its reference" if each.expected else contenders[0].name
        own = each.expected and [np.asarray(x, np.float32) for x in each.expected()]
        for a, b in zip(got, own or expected, strict=True):
            if relative_error(a, b) > tolerance:
                raise RuntimeError(f"{label}: {each.name} and {other} disagree")
