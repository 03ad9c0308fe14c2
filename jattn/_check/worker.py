"""The process that touches the devices. It reports each row as a marked line of JSON."""

import faulthandler
import importlib.metadata
import json
import os
import platform
import re
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from jattn._check import cases, measure
from jattn._check.supervisor import MARK, Row
from jattn._dispatch import choice
from jattn._engine.static_values import interprets
from jattn._linear import attention as linear

REPEATS = 2 if interprets() else 10
TURNS = 5
FROZEN_SECONDS = 2
# As shares of the largest right value: a few roundings of the inputs' type.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
PACKAGES = re.compile(r"jattn|jax.*|flax|numpy|libtpu|nvidia.(cudnn|cuda.nvcc|cuda.runtime).*")


def describe() -> Row:
    """The machine, and for each backend and case why it does not run, or None."""
    found = {each.name: each.version for each in importlib.metadata.distributions() if each.name}
    device = jax.devices()[0]
    # Our own GPU kernel goes last: if it hangs the card, the other results are already in.
    backends = [
        *(x for x in reversed(choice.BACKENDS) if x not in ("reference", "mosaic")),
        "mosaic",
    ]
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
        "result": "ok",
        "machine": machine,
        "dtype": _dtype().name,
        "repeats": REPEATS,
        "interpreted": interprets(),
        "timed_shape": some.shapes()["q"],
        "auto": {name: _explain(case, "auto").backend for name, case in timed.items()},
        **{
            task: {each: _refusals(all_, each) for each in backends}
            for task, all_ in (("values", cases.CHECKS), ("speed", timed))
        },
    }


def values(name: str, backend: str, folder: str) -> Row:
    """The largest error in the output and the gradients, over several runs of one program."""
    case = cases.CHECKS[name].smaller() if interprets() else cases.CHECKS[name]
    inputs = case.draw(_dtype())
    expected = measure.computed_once(Path(folder, f"{name}.npz"), lambda: _expected(case, inputs))
    run = case.runner(*inputs, backend)
    errors = [
        max((measure.relative_error(got[key], x), key) for key, x in expected.items())
        for got in [run() for _ in range(REPEATS)]
    ]
    wrong = sum(error > TOLERANCES[_dtype().name] for error, _ in errors)
    error, where = max(errors)
    row = {"error": error if np.isfinite(error) else None, "in": where, "wrong_runs": wrong}
    return {"result": "wrong" if wrong else "ok", **row}


def speed(name: str, backend: str, folder: str) -> Row:
    case = cases.timed(_on_cpu())[name]
    arrays, cotangent = case.draw(_dtype())

    def milliseconds(cotangent: Any) -> float:
        return 1e3 * measure.median_time(case.runner(arrays, cotangent, backend), TURNS)

    both = milliseconds(cotangent) if case.has_gradients else None
    return {"result": "ok", "forward_ms": milliseconds(None), "both_ms": both}


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _dtype() -> np.dtype:
    """What this device's kernels are made for."""
    return jnp.dtype("float32" if _on_cpu() and not interprets() else "bfloat16")


def _explain(case: cases.Case, backend: str) -> jattn.Explanation:
    arrays = {name: np.zeros(shape, _dtype()) for name, shape in case.shapes().items()}
    return case.call(arrays, jattn.explain, backend=backend)


def _refusals(all_: Mapping[str, cases.Case], backend: str) -> dict[str, str | None]:
    """A backend that is only for softmax attention is not asked about the linear cases."""
    return {
        name: _refusal(case, backend)
        for name, case in all_.items()
        if backend in linear.BACKENDS or not isinstance(case, cases.LinearCase)
    }


def _refusal(case: cases.Case, backend: str) -> str | None:
    try:
        if isinstance(case, cases.LinearCase):
            jax.eval_shape(partial(case.call, backend=backend), case.draw(_dtype())[0])
            return None
        plan = _explain(case, backend)
    except ValueError as error:
        if reason := refusal_in(error):
            return reason
        raise
    lacks_gradients = case.has_gradients and "q" not in plan.backward
    return "it has no backward pass for this call" if lacks_gradients else None


def refusal_in(error: Exception) -> str | None:
    """The reason, if this error is a backend's refusal and not a fault."""
    found = re.search(r"cannot take this call: (.*?)\. Use backend=", str(error))
    return found[1] if found and isinstance(error, ValueError) else None


def _expected(case: cases.Case, inputs: Any) -> cases.Arrays:
    """From `reference`, in float32."""
    run = jax.jit(partial(case.results, backend="reference", precision="highest"))
    return run(*jax.tree.map(lambda x: x.astype(np.float32), inputs))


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


def serve(tasks: Mapping[str, Callable[..., Row]]) -> None:
    """Do the job that the supervisor gave this process: one task, on each of some cases."""
    job = json.loads(sys.argv[1])
    faulthandler.enable()
    _exit_after(job.pop("seconds"))
    task = tasks[job.pop("task")]
    for case in job.pop("cases"):
        try:
            row = task(case, **job)
        except Exception:
            # A device that has failed once may fail all that follows, so start afresh.
            print(f"\n{MARK}{json.dumps({'result': 'failed', 'log': traceback.format_exc()})}")
            return
        print(f"\n{MARK}{json.dumps(row)}", flush=True)


def main() -> None:
    serve({"describe": lambda *_, **__: describe(), "values": values, "speed": speed})


if __name__ == "__main__":
    main()
