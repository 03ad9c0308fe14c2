"""How results are compared and timed, in `python -m jattn` and in the benchmarks."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

TURN_SECONDS = 0.05  # a fast function is called many times in one turn
Wait = Callable[[Any], Any]


def relative_error(got: Any, expected: Any) -> float:
    """The largest difference over the largest expected value. NaN counts as infinitely wrong."""
    got, expected = np.asarray(got, np.float32), np.asarray(expected, np.float32)
    if got.shape != expected.shape:
        return np.inf
    error = float(abs(got - expected).max()) / (float(abs(expected).max()) or 1)
    return error if np.isfinite(error) else np.inf


def computed_once(path: Path, compute: Callable[[], Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """The first worker that needs these arrays leaves them in a file for the others."""
    if not path.exists():
        unfinished = path.with_suffix(".part.npz")
        np.savez(unfinished, **compute())
        unfinished.replace(path)
    with np.load(path) as saved:
        return dict(saved)


def time_turn(run: Callable[[], Any], wait: Wait = jax.block_until_ready) -> float:
    """Seconds for one call of a function that is already compiled."""
    # An accelerator is given work ahead, as in a real program, so launching is not what is timed.
    ahead = 1 if jax.default_backend() == "cpu" else 10
    time.sleep(0.005)  # the threads of whatever ran last spin for a moment
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
        wait([run() for _ in range(ahead)])
        calls += ahead
    return elapsed / calls


def median_time(run: Callable[[], Any], turns: int, wait: Wait = jax.block_until_ready) -> float:
    """Seconds for one call, after a call that warms up."""
    wait(run())
    return statistics.median(time_turn(run, wait) for _ in range(turns))
