"""The commands for a GPU or TPU keep their evidence when something goes wrong."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import accelerator, peers
from benchmarks.__main__ import main

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "hardware.sh"


def test_a_peer_that_disagrees_costs_only_its_own_row(tmp_path, monkeypatch, promotion):
    def negated(case, backward):
        right = peers.jax_nn(case, backward)
        return replace(right, name="negated", run=lambda: [-x for x in right.run()])

    monkeypatch.setattr(accelerator.peers, "pytorch", negated)
    path = tmp_path / "results.json"
    with pytest.raises(RuntimeError, match="disagreed: negated"):
        main(["bandwidth", "--small", "--rounds", "1", "--json", str(path)])
    report = json.loads(path.read_text())
    names = [each["name"] for each in report["suites"]["bandwidth"]]
    assert names == 2 * ["jattn auto", "jattn tiled", "read K and V"]
    assert any("negated and jattn auto disagree" in why for why in report["skipped"].values())


def test_a_stage_that_hangs_leaves_a_traceback_and_the_next_one_runs(tmp_path):
    python = tmp_path / "python"
    python.write_text(
        f"#!{sys.executable}\n"
        "import pathlib, sys, time\n"
        "def stuck():\n"
        "    time.sleep(60)\n"
        "if sys.argv[1] == '-c':\n"
        "    print('gpu')\n"
        "elif sys.argv[2] == 'jattn':\n"
        "    stuck()\n"
        "else:\n"
        "    pathlib.Path(sys.argv[sys.argv.index('--workdir') + 1]).write_text('checkpoint')\n"
        "    print('trained')\n"
    )
    python.chmod(0o755)
    settings = {"PYTHON": str(python), "OUT": "my results", "STAGE_SECONDS": "2"}
    done = subprocess.run(
        [SCRIPT, "check", "train"], env=os.environ | settings, cwd=tmp_path, capture_output=True
    )
    logs = {each.name: each.read_text() for each in (tmp_path / "my results").iterdir()}
    assert done.returncode == 1
    assert done.stdout.endswith(b"Failed: check.\n")
    assert "in stuck" in logs.pop("check.log")
    assert logs == {"train.log": "trained\n"}
