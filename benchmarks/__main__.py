"""Times jattn and its peers, after checking that their results agree."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import statistics
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.accelerator import ACCELERATOR_SUITES
from benchmarks.caches import caches
from benchmarks.chosen import CHOSEN_SUITES
from benchmarks.costs import features, growth, reading
from benchmarks.drop_ins import drop_ins
from benchmarks.latent import latent
from benchmarks.linear import LINEAR_SUITES
from benchmarks.mixed_steps import mixed
from benchmarks.models import bias, onnx, torch_layer
from benchmarks.page import page
from benchmarks.peers import PEERS
from benchmarks.statistics import statistics as statistics_suite
from benchmarks.suites import MAIN_SUITES, Bench
from benchmarks.timing import Result
from jattn._backends.native import library

CPU_SUITES = (
    *(*MAIN_SUITES, features, reading, growth, onnx, bias, torch_layer),
    *(drop_ins, page, statistics_suite, caches, mixed, latent, *CHOSEN_SUITES, *LINEAR_SUITES),
)
SUITES = {each.__name__: each for each in (*CPU_SUITES, *ACCELERATOR_SUITES)}
ROW = "{:<48}{:<18}{:<32}{:>10}{:>8}{:>10}{:>11}{:>10}  {}"


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:<13}{f.__doc__}" for name, f in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", help="default: accelerator if JAX has one, else all the others")
    add("--json", type=Path, metavar="FILE", help="write the results here too")
    add("--rounds", type=int, default=9, help="turns for each contender (default: %(default)s)")
    add("--small", action="store_true", help="tiny sizes, to check that everything runs")
    peers = [*PEERS, "onnxruntime", "transformers"]
    add("--without", action="append", default=[], choices=peers, help="a peer")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"no suite {unknown[0]!r}: choose from {', '.join(SUITES)}")
    if args.rounds < 1:
        parser.error(f"--rounds must be 1 or more, got {args.rounds}")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, got {str(args.json)!r}")
    return args


def device_kind() -> str:
    """Asked in a child, as this process must leave a TPU free for the contenders' own."""
    ask = "import jax; print(jax.devices()[0].device_kind)"
    return subprocess.check_output([sys.executable, "-c", ask], text=True).strip()


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    return {
        "device": device_kind(),
        "processor": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "kernel": library.missing() or os.environ.get("JATTN_ISA") or library.instruction_sets()[0],
        **{
            name: installed.get(name) for name in ("jax", "flax", "torch", "onnxruntime", "tokamax")
        },
    }


def print_race(results: list[Result], rate_unit: float) -> None:
    def number(value: float | None, spec: str) -> str:
        return "" if value is None else format(value, spec)

    for i, x in enumerate(results):
        row = ROW.format(
            *(("", "") if i else (x.case, x.mode)),
            x.name,
            number(x.ms, ".3f"),
            number(x.ratio, ".2f"),
            number(x.gflops and x.gflops / rate_unit, ".1f"),
            number(x.compile_s, ".2f"),
            number(x.temporaries_mib, ".1f"),
            (f"{x.tokens_per_s:.1f} tokens/s" if x.tokens_per_s else "")
            + (f"{x.gb_per_s:.1f} GB/s" if x.gb_per_s else "")
            + (f"{x.process_mib:.0f} MiB in the process" if x.process_mib else "")
            + (f"{x.file_mib:.1f} MiB file" if x.file_mib else ""),
        )
        print(row.rstrip(), flush=True)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    bench = Bench(args.rounds, args.small, args.without)
    report = {"machine": machine(), "skipped": bench.skipped, "failed": bench.failed, "suites": {}}
    on_cpu = report["machine"]["device"] == "cpu"
    default = [each.__name__ for each in CPU_SUITES] if on_cpu else ["accelerator"]

    def save() -> None:
        if args.json:
            args.json.write_text(json.dumps(report, indent=1, default=asdict) + "\n")

    print(", ".join(f"{key} {value}" for key, value in report["machine"].items() if value))
    rate, rate_unit = ("GFLOP/s", 1) if on_cpu else ("TFLOP/s", 1e3)
    for name in args.suites or default:
        print(f"\n{name}: {SUITES[name].__doc__}")
        print(ROW.format("", "", "", "ms", "ratio", rate, "compile s", "temp MiB", "").rstrip())
        results = report["suites"][name] = []
        for race in SUITES[name](bench):
            print_race(race, rate_unit)
            results += race
            save()  # after every race, so an interrupted run keeps what it has
        for peer in "PyTorch", "ONNX Runtime", "jax.nn cudnn", "Flax":
            ratios = [x.ratio for x in results if x.name == peer and x.ratio]
            if len(ratios) > 1:
                mean, least = statistics.geometric_mean(ratios), min(ratios)
                print(f"{peer}'s time over jattn's: geometric mean {mean:.2f}, least {least:.2f}")
    save()
    if bench.failed:
        print("\nFailed:", *bench.failed, sep="\n  ")
    return 1 if bench.failed else 0


if __name__ == "__main__":
    sys.exit(main())
