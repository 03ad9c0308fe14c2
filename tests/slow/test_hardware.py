"""The commands for a GPU or TPU keep their evidence when something goes wrong."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import accelerator
from benchmarks.__main__ import SUITES, main
from benchmarks.contender import Variant

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "benchmarks" / "hardware.sh"
FAULTY_WORKER = """
import os
from dataclasses import replace
from benchmarks import contender, peers
from jattn._check import worker
from jattn._engine.device import Device

def negated(case, backward):
    right = peers.jax_nn(case, backward)
    return replace(right, run=lambda: [-x for x in right.run()])

def ours(backend, case, backward, usual=contender._ours):
    if backend == "tiled":
        raise RuntimeError("ptxas exited with an error")
    return usual(backend, case, backward)

peers.PEERS |= {"negated": negated, "crash": lambda *_: os.abort()}
contender._ours = ours
if os.environ["CARD"] == "H100":
    contender.target = lambda: Device("cuda", "NVIDIA H100", 9.0)
worker.serve({"race": contender.race})
"""


@pytest.fixture
def race(monkeypatch, tmp_path):
    """Runs one small decoding case. Gives the exit status and the JSON."""
    monkeypatch.setattr(accelerator, "WORKER", [sys.executable, "-c", FAULTY_WORKER])
    monkeypatch.chdir(ROOT)

    def run(card, *names):
        case = Variant((2, 4, 1, 8), keys=(2, 9), filled=0.5)
        monkeypatch.setenv("CARD", card)
        monkeypatch.setitem(SUITES, "bandwidth", lambda x: accelerator._races(x, [case], names))
        status = main(["bandwidth", "--rounds", "1", "--json", str(tmp_path / "results.json")])
        return status, json.loads((tmp_path / "results.json").read_text())

    return run


def test_each_fault_costs_only_its_own_row(race):
    status, report = race("none", "negated", "crash", "flax", "auto", "tiled", "mosaic")
    flax, auto = report["suites"]["bandwidth"]
    assert (flax["name"], auto["name"]) == ("Flax", "jattn auto")
    assert flax["ratio"] == flax["ms"] / auto["ms"]
    failed = {name.split()[0]: why.split(":")[0] for name, why in report["failed"].items()}
    assert (status, failed) == (1, {"negated": "wrong", "crash": "crashed", "tiled": "failed"})
    assert list(report["skipped"]) == ["mosaic"]


def test_mosaic_may_not_be_skipped_on_a_hopper(race):
    status, report = race("H100", "mosaic")
    assert (status, report["skipped"], len(report["failed"])) == (1, {}, 1)


def test_the_benchmarks_leave_the_device_to_their_workers():
    environment = os.environ | {"JAX_PLATFORMS": "none"}  # so that starting a backend raises
    command = [sys.executable, "-c", "import benchmarks.__main__, jattn.__main__"]
    assert subprocess.run(command, env=environment, cwd=ROOT).returncode == 0


def test_the_first_stage_outlasts_a_hang_and_names_what_must_run(tmp_path):
    python = tmp_path / "python"
    python.write_text(
        f"#!{sys.executable}\n"
        "import pathlib, sys, time\n"
        "def stuck():\n"
        "    time.sleep(60)\n"
        "if sys.argv[1] == '-c':\n"
        "    print('cuda tiled cudnn mosaic')\n"
        "    sys.exit()\n"
        "for option in {'--json', '--workdir'} & set(sys.argv):\n"
        "    pathlib.Path(sys.argv[sys.argv.index(option) + 1]).write_text('')\n"
        "print(*sys.argv[2:6])\n"
        "if sys.argv[2] == 'benchmarks':\n"
        "    stuck()\n"
    )
    python.chmod(0o755)
    settings = {"PYTHON": str(python), "OUT": "my results", "STAGE_SECONDS": "10"}
    done = subprocess.run(
        [SCRIPT, "first"], env=os.environ | settings, cwd=tmp_path, capture_output=True
    )
    logs = {each.name: each.read_text() for each in (tmp_path / "my results").iterdir()}
    assert done.returncode == 1
    assert done.stdout.endswith(b"Failed: first-speed.\n")
    assert "in stuck" in logs["first-speed.log"]
    assert logs["first-values.log"] == "jattn tiled cudnn mosaic\n"
    verdicts = [line.split()[1] for line in logs["summary.txt"].splitlines()]
    assert verdicts == ["FAILED", "passed", "passed"]
    assert len(logs) <= 8
