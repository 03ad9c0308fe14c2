"""Races: check that the contenders agree, then time them in turn."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

TURN_SECONDS = 0.05  # a fast contender is called many times a turn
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
    ratio: float | None = None  # its time over the first contender's in the same round; the median
    gflops: float | None = None
    gb_per_s: float | None = None
    tokens_per_s: float | None = None
    compile_s: float | None = None
    temporaries_mib: float | None = None
    process_mib: float | None = None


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
        times.append([_turn(each) for each in contenders])
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    return [
        Result(
            case,
            mode,
            each.name,
            ms=seconds * 1e3,
            ratio=statistics.median(x[i] / x[0] for x in times) if each.arrays else None,
            gflops=each.flops and each.flops / seconds / 1e9,
            gb_per_s=each.bytes_read and each.bytes_read / seconds / 1e9,
            tokens_per_s=each.tokens and each.tokens / seconds,
            compile_s=each.compile_s,
            temporaries_mib=each.temporaries_mib,
        )
        for i, (each, seconds) in enumerate(zip(contenders, medians, strict=True))
    ]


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
            if a.shape != b.shape or not abs(a - b).max() <= tolerance * abs(b).max():
                raise RuntimeError(f"{label}: {each.name} and {other} disagree")


def _turn(contender: Contender) -> float:
    # An accelerator is given work ahead, as in a real program, so launching is not what is timed.
    ahead = 1 if jax.default_backend() == "cpu" else 10
    time.sleep(0.005)  # the last contender's threads spin for a moment
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
        contender.wait([contender.run() for _ in range(ahead)])
        calls += ahead
    return elapsed / calls
