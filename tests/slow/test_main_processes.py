"""`python -m jattn`, with faults put into its workers."""

import json
import subprocess
import sys

import pytest

from jattn.__main__ import main
from jattn._check import supervisor

FAULTY_WORKER = """
import ctypes, os, time
from dataclasses import replace
import jax, jattn
from jattn._check import cases, worker

names = os.environ["CASES"].split()
small = replace(cases.CHECKS["causal, padded"], q_len=7, k_len=7, width=8)
cases.CHECKS = {name: replace(small, batch=2 + i) for i, name in enumerate(names)}
step = replace(small, options=cases._decoding, q_len=1, padded=False, cached=True)
cases.timed = lambda on_cpu: {"small": small, "step": step}
attention, runs = jattn.attention, []

def race():
    runs.append(None)
    return jax.numpy.float32(len(runs) == 4)

def faulty(q, *args, backend, **options):
    fault = names[len(q) - 2] if backend == "tiled" else None
    output = attention(q, *args, backend=backend, **options)
    if fault == "crash":
        os.abort()
    if fault == "raise":
        raise RuntimeError("no \\x1b[2J such luck")
    if fault == "race":
        return output + jax.pure_callback(race, jax.ShapeDtypeStruct((), "f4"))
    if fault == "gradient":
        return output + 0.01 * (q - jax.lax.stop_gradient(q))
    return output * float("nan") if fault == "nan" else output

def hang(*args, **options):
    while names[0] == "spin":
        os.path.normpath("a/../b")
    (ctypes.PyDLL(None) if names[0] == "freeze" else time).sleep(600)  # PyDLL keeps the GIL

jattn.attention = faulty
if names[0] in ("sleep", "spin", "freeze"):
    worker.values = hang
worker.main()
"""


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs small cases, each with the fault that it is named for. Gives the status and the JSON."""
    monkeypatch.setattr(supervisor, "WORKER", [sys.executable, "-c", FAULTY_WORKER])

    def run(cases, *args):
        monkeypatch.setenv("CASES", cases)
        status = main([*args, "--json", str(tmp_path / "report.json")])
        return status, json.loads((tmp_path / "report.json").read_text())

    return run


def test_a_sound_backend_is_checked_and_then_timed(check, capsys):
    status, report = check("sound", "tiled")
    assert (status, report["passed"]) == (0, True)
    assert 0 < report["values"][0]["error"] < 1e-5
    timed = [(x["backend"], x["case"], x["both_ms"] is not None) for x in report["speed"]]
    assert timed == [(name, *x) for name in ("auto", "tiled") for x in [("small", 1), ("step", 0)]]
    assert all(row["forward_ms"] > 0 for row in report["speed"])
    assert "jax " in report["machine"]["packages"]
    assert "Passed: tiled.\n" in capsys.readouterr().out


def test_each_fault_costs_one_row(check, capsys):
    status, report = check("gradient crash nan race raise sound", "tiled")
    rows = {row["case"]: row for row in report["values"]}
    results = ["wrong", "crashed", "wrong", "wrong", "failed", "ok"]
    assert [row["result"] for row in rows.values()] == results
    assert (status, report["passed"], report["speed"]) == (1, False, [])
    assert rows["gradient"]["in"] == "dq"
    assert rows["race"]["wrong_runs"] == 1
    assert "in faulty" in rows["crash"]["log"]
    assert "no [2J such luck" in capsys.readouterr().out


@pytest.mark.parametrize("hang", ["sleep", "spin", "freeze"])
def test_a_hang_shows_where_it_stood(check, hang):
    status, report = check(f"{hang} sound", "tiled", "--timeout", "1")
    assert status == 1
    assert [row["result"] for row in report["values"]] == ["timed out", "not run"]
    assert "in hang" in report["values"][0]["log"]
    assert report["values"][0]["log"].endswith("exit status 1")


def test_a_named_backend_that_cannot_run_has_not_passed(check):
    status, report = check("sound", "cudnn")
    assert status == 1
    assert "NVIDIA" in report["values"][0]["reason"]


def test_it_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "jattn", "flash"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "no backend 'flash' to check: choose from tiled" in done.stderr
