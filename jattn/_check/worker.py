"""The process that touches the devices. It reports each row as a marked line of JSON."""

import faulthandler
import importlib.metadata
import json
import os
import platform
import re
import statistics
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from jattn._check import cases
from jattn._check.supervisor import MARK, Row
from jattn._dispatch import choice
from jattn._engine.constants import interprets

REPEATS = 2 if interprets() else 10
TIMING_SECONDS = 0.4
FROZEN_SECONDS = 2
# As shares of the largest right value: a few roundings of the inputs' type.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
PACKAGES = re.compile(r"jattn|jax.*|flax|numpy|libtpu|nvidia.(cudnn|cuda.nvcc|cuda.runtime).*")


def describe() -> Row:
    """The machine, and for each backend and case why it does not run, or None."""
    found = {each.name: each.version for each in importlib.metadata.distributions() if each.name}
    device, backends = jax.devices()[0], [name for name in choice.names() if name != "reference"]
    timed = cases.timed(_on_cpu())
    some = next(iter(timed.values()))
    machine = {
        "python": platform.python_version(),
        "system": f"{platform.platform()}, {os.cpu_count()} cores",
        "packages": ", ".join(
            f"{name} {found[name]}" for name in sorted(filter(PACKAGES.fullmatch, found))
        ),
        "devices": f"{jax.device_count()} x {device.device_kind}",
        "runtime": " ".join(device.client.platform_version.split()),
    }
    return {
        "machine": machine,
        "dtype": _dtype().name,
        "repeats": REPEATS,
        "interpreted": interprets(),
        "timed_shape": some.shapes()["q"],
        "auto": {name: _explain(case, "auto").backend for name, case in timed.items()},
        **{
            task: {each: {name: _refusal(x, each) for name, x in all_.items()} for each in backends}
            for task, all_ in (("values", cases.CHECKS), ("speed", timed))
        },
    }


def values(backend: str, name: str, folder: Path) -> Row:
    """The largest error in the output and the gradients, over several runs of one program."""
    case = cases.CHECKS[name].smaller() if interprets() else cases.CHECKS[name]
    inputs = case.draw(_dtype())
    expected = _expected(case, inputs, folder / f"{name}.npz")
    run = jax.jit(partial(case.with_gradients, backend=backend))
    runs = [run(*inputs) for _ in range(REPEATS)]
    errors = [max((_error(got[key], x), key) for key, x in expected.items()) for got in runs]
    wrong = sum(error > TOLERANCES[_dtype().name] for error, _ in errors)
    error, where = max(errors)
    row = {"error": error if np.isfinite(error) else None, "in": where, "wrong_runs": wrong}
    return {"result": "wrong" if wrong else "ok", **row}


def speed(backend: str, name: str, folder: Path) -> Row:
    case = cases.timed(_on_cpu())[name]
    arrays, cotangent = jax.device_put(case.draw(_dtype()))
    return {
        "result": "ok",
        "forward_ms": _time(partial(case.call, backend=backend), arrays),
        "both_ms": _time(partial(case.with_gradients, backend=backend), arrays, cotangent),
    }


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _dtype() -> np.dtype:
    """What this device's kernels are made for."""
    return jnp.dtype("float32" if _on_cpu() and not interprets() else "bfloat16")


def _explain(case: cases.Case, backend: str) -> jattn.Explanation:
    arrays = {name: np.zeros(shape, _dtype()) for name, shape in case.shapes().items()}
    return case.call(arrays, jattn.explain, backend=backend)


def _refusal(case: cases.Case, backend: str) -> str | None:
    try:
        _explain(case, backend)
    except ValueError as error:
        reason = re.search(r"cannot take this call: (.*?)\. Use backend=", str(error))
        if reason is None:
            raise
        return reason[1]
    return None


def _expected(case: cases.Case, inputs: Any, path: Path) -> dict[str, np.ndarray]:
    """`reference` in float32. The first worker leaves it for the others."""
    if not path.exists():
        run = jax.jit(partial(case.with_gradients, backend="reference", precision="highest"))
        unfinished = path.with_suffix(".part.npz")
        np.savez(unfinished, **run(*jax.tree.map(lambda x: x.astype(np.float32), inputs)))
        unfinished.replace(path)
    with np.load(path) as saved:
        return dict(saved)


def _error(got: Any, expected: np.ndarray) -> float:
    error = abs(np.asarray(got).astype(np.float32) - expected).max() / abs(expected).max()
    return float(error) if np.isfinite(error) else np.inf


def _time(function: Any, *args: Any) -> float:
    run, times = jax.jit(function), list[float]()
    jax.block_until_ready(run(*args))
    ahead = 1 if _on_cpu() else 5  # so that launching is not what is timed
    while len(times) < 3 or sum(times) < TIMING_SECONDS:
        start = time.perf_counter()
        jax.block_until_ready([run(*args) for _ in range(ahead)])
        times.append(time.perf_counter() - start)
    return statistics.median(times) / ahead * 1e3


def _exit_after(seconds: float) -> None:
    """Ends the process then, and shows where it hung."""

    def show_and_exit() -> None:
        faulthandler.dump_traceback()
        os._exit(1)

    timer = threading.Timer(seconds, show_and_exit)
    timer.daemon = True
    timer.start()
    # This one also gets through a hang that holds the GIL, but crashes on frames that still move.
    faulthandler.dump_traceback_later(seconds + FROZEN_SECONDS, exit=True)


def main() -> None:
    job = json.loads(sys.argv[1])
    faulthandler.enable()
    _exit_after(job["seconds"])
    for name in job["cases"]:
        try:
            if job["task"] == "describe":
                row = {"result": "ok", **describe()}
            else:
                task = {"values": values, "speed": speed}[job["task"]]
                row = task(job["backend"], name, Path(job["folder"]))
        except Exception:
            # A device that has failed once may fail all that follows, so start afresh.
            print(f"\n{MARK}{json.dumps({'result': 'failed', 'log': traceback.format_exc()})}")
            return
        print(f"\n{MARK}{json.dumps(row)}", flush=True)


if __name__ == "__main__":
    main()
