"""How large `plot.explore`'s page is, and how long a browser takes to open it."""

import contextlib
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jattn
from benchmarks.suites import Bench, Races
from benchmarks.timing import Result
from jattn import masks, plot

HEADS, WIDTH = 9, 64
_NO_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@contextlib.contextmanager
def chromium() -> Iterator[Any]:
    """The `chromium` on PATH, headless, as a Playwright browser."""
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium")):
        raise FileNotFoundError("no `chromium` is on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_NO_NETWORK)


def wait_until_drawn(frame: Any) -> None:
    """The open head, and the thumbnails in view."""
    frame.wait_for_function("() => window.map && !document.querySelector('[aria-busy=true]')")


def _milliseconds_to_open(tab: Any, file: Path) -> float:
    tab.goto("about:blank")
    start = time.perf_counter()
    tab.goto(file.as_uri())
    wait_until_drawn(tab)
    return (time.perf_counter() - start) * 1e3


def _layer(kind: str, length: int, causal: bool) -> Any:
    """Random scores with a deviation of 3, which compress worse than a trained model's."""
    rng, mask = np.random.default_rng(0), masks.causal() if causal else None
    if kind == "Statistics":
        q, k = rng.standard_normal((2, HEADS, length, WIDTH), np.float32)
        return jattn.statistics(3 * q, k, mask=mask)
    features = HEADS * WIDTH
    x = rng.standard_normal((length, features), np.float32)
    w_q, w_k, w_v, w_o = rng.standard_normal((4, features, features), np.float32) / features**0.5
    trace = jattn.trace(x, 3 * w_q, w_k, w_v, w_o, HEADS, mask=mask)
    return trace if kind == "Trace" else trace.weights


def page(bench: Bench) -> Races:
    """plot.explore's file, and the time that headless Chromium takes to open and draw it"""
    cases = [
        ("Statistics", 30, 512, True),
        ("Statistics", 30, 512, False),
        ("weights", 30, 512, True),
        ("Trace", 30, 512, True),
        ("Statistics", 1, 16384, True),
    ]
    with contextlib.ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "page.html"
        try:
            tab = stack.enter_context(chromium()).new_page(viewport={"width": 1440, "height": 900})
        except (ImportError, FileNotFoundError) as error:
            tab = None
            bench.skipped["Chromium"] = f"{error}; opening needs it and the `browser` extra"
            print(f"skipped Chromium: {bench.skipped['Chromium']}", flush=True)
        for kind, layers, length, causal in cases:
            length = bench.length(length)
            words = [f" word{index % 997}" for index in range(length)]
            # Every head is compressed alone, so repeating a layer saves no space.
            plot.explore([_layer(kind, length, causal)] * layers, queries=words).save(file)
            case = f"{layers} x {HEADS} heads, {length} tokens{', causal' * causal}"
            result = Result(case, "open", kind, file_mib=file.stat().st_size / 2**20)
            if tab:
                times = [_milliseconds_to_open(tab, file) for _ in range(bench.rounds)]
                result.ms = statistics.median(times)
            yield [result]
