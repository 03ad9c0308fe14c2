"""`python -m train` in real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

STEPS = 24
SETTINGS = (
    "--set length=3 symbols=7 d_model=8 num_heads=2 batch_size=5 eval_size=12 "
    f"steps={STEPS} eval_every=1 checkpoint_every=2"
).split()


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    started, elsewhere = [], tmp_path_factory.mktemp("cwd")

    def run(folder, *arguments, devices=1):
        # Without proxies, so that the processes talk over loopback only.
        env = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
        env |= {
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # halves the time spent compiling
        }
        command = [sys.executable, "-m", "train", "--workdir", str(folder), *arguments]
        pipe = subprocess.PIPE
        started.append(
            subprocess.Popen(command, env=env, cwd=elsewhere, stdout=pipe, stderr=pipe, text=True)
        )
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


def finish(process, status=0):
    out, err = process.communicate(timeout=180)
    assert process.returncode == status, err
    return out + err


def wait_for(folder, pattern, process):
    deadline = time.monotonic() + 180
    while not list(folder.glob(pattern)):
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def cluster_of(count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", f"--num-processes={count}"]


def start_pair(start, folder, *arguments, second=()):
    cluster = cluster_of(2)
    return (
        start(folder, *cluster, "--process-id", "0", *arguments),
        start(folder, *cluster, "--process-id", "1", *arguments, *second),
    )


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    finish(start(folder, *SETTINGS))
    return rows(folder)


def test_a_run_killed_while_and_after_saving_resumes_exactly(start, unbroken, tmp_path):
    for arguments, moment in ((SETTINGS, "6.orbax-checkpoint-tmp*"), (["--resume"], "14")):
        process = start(tmp_path, *arguments)
        wait_for(tmp_path / "checkpoints", moment, process)
        process.kill()
        finish(process, -signal.SIGKILL)
    assert "Resuming" in finish(start(tmp_path, "--resume"))
    assert rows(tmp_path) == unbroken


def test_two_processes_then_three_devices_train_as_one(start, unbroken, tmp_path):
    leader, other = start_pair(start, tmp_path, *SETTINGS)
    wait_for(tmp_path / "checkpoints", "4", leader)
    other.terminate()
    assert "2 x cpu in 2 processes" in finish(leader, 128 + signal.SIGTERM)
    assert "step" not in finish(other, 128 + signal.SIGTERM)

    leader, other = start_pair(start, tmp_path, "--resume")
    wait_for(tmp_path / "checkpoints", "14", leader)
    leader.send_signal(signal.SIGINT)
    assert "Resuming" in finish(leader, 128 + signal.SIGINT)
    finish(other, 128 + signal.SIGINT)

    assert "3 x cpu" in finish(start(tmp_path, "--resume", devices=3))
    assert rows(tmp_path) == [pytest.approx(row, rel=1e-5) for row in unbroken]


def test_two_processes_fail_together(start, tmp_path):
    for process in start_pair(start, tmp_path, *SETTINGS, second=["seed=1"]):
        assert "differ in seed" in finish(process, 1)
    (tmp_path / "notes.txt").touch()
    for process in start_pair(start, tmp_path, *SETTINGS):
        assert "is not empty" in finish(process, 1)


def test_two_processes_stop_at_the_same_step_between_checkpoints(start, tmp_path):
    seldom = ["steps=1000000", "eval_every=50", "checkpoint_every=1000000"]
    leader, other = start_pair(start, tmp_path, *SETTINGS, *seldom)
    assert any(line.startswith("step") for line in leader.stdout)
    other.send_signal(signal.SIGINT)
    finish(leader, 128 + signal.SIGINT)
    finish(other, 128 + signal.SIGINT)
    (saved,) = (tmp_path / "checkpoints").iterdir()
    assert int(saved.name) // 50 == len(rows(tmp_path))


def test_a_peer_that_never_comes_gets_one_line(start, tmp_path):
    options = [*cluster_of(3), "--join-timeout=2"]
    for process in [start(tmp_path, *options, f"--process-id={index}") for index in (0, 1)]:
        (line,) = finish(process, 1).splitlines()
        assert line.startswith("error: Not all the processes met at 127.0.0.1:")
    assert not list(tmp_path.iterdir())


def test_ctrl_c_ends_the_wait_for_a_process(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(180)
        cluster = [f"--coordinator=127.0.0.1:{silent.getsockname()[1]}", "--num-processes=2"]
        process = start(tmp_path, *cluster, "--process-id=1")
        with silent.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in finish(process, -signal.SIGINT)


def test_a_peer_that_dies_gets_a_line(start, tmp_path):
    leader, other = start_pair(start, tmp_path, *SETTINGS, "steps=1000000")
    wait_for(tmp_path / "checkpoints", "2", leader)
    other.kill()
    output = finish(leader, 1)
    assert "another process died" in output and "Traceback" not in output


def test_the_default_run_learns_to_reverse(start, tmp_path):
    lines = finish(start(tmp_path)).splitlines()
    assert rows(tmp_path)[-1]["eval_accuracy"] >= 0.99
    inputs = [line.split()[1:-1] for line in lines if line.startswith("input")]
    predictions = [line.split()[1:] for line in lines if line.startswith("predicted")]
    assert inputs and predictions == [symbols[::-1] for symbols in inputs]
