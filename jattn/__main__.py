"""Check that each backend that can run on this machine is right here, then time it."""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

from jattn._check import supervisor
from jattn._check.advice import faster_than_auto
from jattn._check.supervisor import Row

__all__: list[str] = []

_LINE = "{:<9}{:<22}{}"


def _parse(argv: list[str] | None) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        prog="python -m jattn",
        description=__doc__,
        epilog="The exit status is 1 if a value is wrong, or a backend fails, crashes or hangs.",
    )
    add = parser.add_argument
    add("backends", nargs="*", help="default: all that can run here")
    add("--json", type=Path, metavar="FILE", help="write the results here too, as they come")
    add("--no-speed", action="store_true", help="check the values only")
    add(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="for each backend's values, and again for its speed (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    if not 0 < args.timeout <= 86400:
        parser.error(f"--timeout must be above 0 and at most 86400, got {args.timeout:g}")
    if args.json:
        try:
            args.json.open("a").close()
        except OSError as error:
            parser.error(f"--json cannot write {str(args.json)!r}: {error.strerror}")
    return parser, args


class _Report:
    """Prints each row and rewrites the JSON at once, so that an interrupted check loses nothing."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.content: dict[str, Any] = {"machine": {}, "values": [], "speed": [], "passed": None}

    def add(self, task: str, row: Row) -> None:
        self.content[task].append(row)
        print(_LINE.format(row["backend"], row["case"], self._text(task, row)), flush=True)
        for line in row.get("log", "").strip().splitlines():
            print("    " + "".join(filter(str.isprintable, line)), flush=True)
        self.save()

    def save(self) -> None:
        if self.path:
            self.path.write_text(json.dumps(self.content, indent=1) + "\n")

    def failing(self) -> list[str]:
        rows = self.content["values"] + self.content["speed"]
        return sorted({row["backend"] for row in rows if row["result"] not in ("ok", "refused")})

    def _text(self, task: str, row: Row) -> str:
        if row["result"] == "refused":
            return f"refused: {row['reason']}"
        if row["result"] not in ("ok", "wrong"):
            return row["result"].upper()
        if task == "values":
            error = math.nan if row["error"] is None else row["error"]
            verdict = f"WRONG in {row['wrong_runs']} runs" if row["wrong_runs"] else "ok"
            return f"{verdict}: error {error:.1e} in {row['in']}"
        both = "" if row["both_ms"] is None else f"{row['both_ms']:.2f}"
        text, key = f"{row['forward_ms']:>10.2f}{both:>18}", "both_ms" if both else "forward_ms"
        for other in self.content["speed"]:
            if (other["backend"], other["case"], other["result"]) == ("auto", row["case"], "ok"):
                text += f"{other[key] / row[key]:>17.2f}"
        return text


def _run(task: str, backend: str, refusals: dict[str, Any], report: _Report, **job: Any) -> None:
    if all(refusals.values()):
        refusals = {"all": next(iter(refusals.values()))}
    for row in supervisor.rows(task, backend, [x for x in refusals if not refusals[x]], **job):
        report.add(task, row)
    for case, reason in refusals.items():
        if reason:
            row = {"backend": backend, "case": case, "result": "refused", "reason": reason}
            report.add(task, row)


def main(argv: list[str] | None = None) -> int:
    parser, args = _parse(argv)
    report = _Report(args.json)
    (plan,) = supervisor.rows("describe", "JAX", ["finding the devices"], max(args.timeout, 120))
    if plan["result"] != "ok":
        report.content["passed"] = False
        report.add("values", plan)
        return 1
    if unknown := [name for name in args.backends if name not in plan["values"]]:
        parser.error(f"no backend {unknown[0]!r} to check: choose from {', '.join(plan['values'])}")
    report.content |= {
        key: plan[key] for key in ("machine", "dtype", "interpreted", "timed_shape", "auto")
    }
    report.save()
    for key, value in plan["machine"].items():
        print(f"{key:<10}{value}")

    backends = [name for name in plan["values"] if name in args.backends or not args.backends]
    able = [name for name in backends if not all(plan["values"][name].values())]
    with tempfile.TemporaryDirectory(prefix="jattn-") as folder:
        job = {"seconds": args.timeout, "folder": folder}
        if plan["interpreted"]:
            print("\nJATTN_INTERPRET=1: Pallas kernels are interpreted, and nothing is timed.")
        print(f"\nValues and gradients in {plan['dtype']} against reference,", end=" ")
        print(f"{plan['repeats']} runs each", flush=True)
        for name in backends:
            _run("values", name, plan["values"][name], report, **job)
        right = [name for name in able if name not in report.failing()]
        if right and not args.no_speed and not plan["interpreted"]:
            print(f"\nSpeed at {plan['timed_shape']}")
            print(_LINE.format("", "", "forward ms  with backward ms  speed over auto"), flush=True)
            _run("speed", "auto", dict.fromkeys(plan["auto"]), report, **job)
            for name in right:
                _run("speed", name, plan["speed"][name], report, **job)
            print("auto takes", ", ".join(f"{x} for {case}" for case, x in plan["auto"].items()))

    # A backend that was asked for by name has not passed if it never ran.
    failing = report.failing() + [name for name in args.backends if name not in able]
    passed = [name for name in able if name not in failing]
    advice = faster_than_auto(report.content["speed"], plan["auto"], passed)
    report.content |= {"passed": not failing, "advice": advice}
    report.save()
    print(f"\nNot passed: {', '.join(failing)}." if failing else f"\nPassed: {', '.join(able)}.")
    if advice:
        names = ", ".join(f'"{name}"' for name in advice)
        print(f"This passed and was faster than auto on this machine:\nbackend=({names})")
    return 1 if failing else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
