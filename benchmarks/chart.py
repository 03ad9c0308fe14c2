"""Draws the chart of docs/performance.md: python -m benchmarks.chart RESULTS.json CHART.png"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

SUITES = ("dense", "sparse", "decode")
MODES = {"forward": "#0072b2", "forward+backward": "#e69f00"}


def draw(report: dict) -> Figure:
    rows = [row for name in SUITES for row in report["suites"].get(name, [])]
    ratios = {(row["case"], row["mode"]): row["ratio"] for row in rows if row["name"] == "PyTorch"}
    if not ratios:
        raise ValueError(f"no PyTorch times in it: run one of the suites {', '.join(SUITES)}")
    cases = list(dict.fromkeys(case for case, _ in ratios))
    figure = Figure(figsize=(8, 1.2 + 0.4 * len(cases)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for shift, (mode, color) in zip((-0.2, 0.2), MODES.items(), strict=True):
        found = {cases.index(case) + shift: x for (case, m), x in ratios.items() if m == mode}
        widths = [x - 1 for x in found.values()]
        bars = axes.barh(list(found), widths, height=0.38, left=1, color=color, label=mode)
        axes.bar_label(bars, [f"{x:.2f}" for x in found.values()], padding=3, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(0.8 * min(1, *ratios.values()), 1.3 * max(1, *ratios.values()))
    axes.set_yticks(range(len(cases)), cases)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("times as fast as PyTorch (log scale)")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="written by python -m benchmarks --json")
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    try:
        draw(json.loads(args.results.read_text())).savefig(args.chart)
    except (OSError, ValueError, KeyError) as error:
        parser.exit(1, f"error: cannot draw {args.results}: {error}\n")
