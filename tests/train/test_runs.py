import errno
import os
import shutil
import signal
import sys
import tarfile
import tomllib
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.support.training import after_step, contents
from train.manage import checkpoints, display
from train.manage.run_folder import RunFolder

pytestmark = pytest.mark.slow


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_run_leaves_its_config_metrics_and_checkpoints(unbroken, metrics):
    config = tomllib.loads((unbroken / "config.toml").read_text())
    assert (config["d_model"], config["seed"], config["run"]["format_version"]) == (8, 0, 2)
    rows = metrics(unbroken)
    assert [row["step"] for row in rows] == list(range(1, 9))
    assert set(rows[0]) == {"step", "loss", "eval_loss", "eval_accuracy"}
    assert rows[-1]["eval_loss"] < rows[0]["eval_loss"]
    assert names(unbroken / "checkpoints") == ["4", "6", "8"]


def test_the_same_command_twice_makes_two_runs(command, tiny, unbroken, metrics, tmp_path):
    first, second = command(*tiny), command("--config", unbroken / "config.toml")
    assert (first.status, second.status, first.err) == (0, 0, "")
    assert "1 x cpu" in first.out and "step 8/8" in first.out
    assert first.out.count("predicted") == 3
    assert "\x1b" not in first.out and "\r" not in first.out
    assert metrics(tmp_path / "runs/reverse-1") == metrics(tmp_path / "runs/reverse-2")
    assert "reverse-2" in command("--resume").out


def test_nothing_is_overwritten(refusal, tiny, saved, tmp_path):
    before = contents(tmp_path)
    assert "already holds a run" in refusal(*tiny, "--workdir", saved)
    assert "not empty" in refusal(*tiny, "--workdir", tmp_path)
    assert "not a local folder" in refusal(*tiny, "--workdir", saved / "config.toml")
    with RunFolder(saved).locked():
        assert "Another command" in refusal("--resume", "--workdir", saved)
    assert contents(tmp_path) == before and not (tmp_path / ".lock").exists()


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS], ids=errno.errorcode.get)
def test_a_killed_run_resumes_on_a_file_system_that_cannot_lock(command, saved, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with RunFolder(saved).locked():
        shutil.copytree(saved, "as a kill leaves it")
    assert command("--resume", "--workdir", "as a kill leaves it").status == 0


def test_a_signal_saves_first(command, tiny, unbroken, metrics, monkeypatch, tmp_path):
    number = signal.SIGTERM  # test_loop.py sends SIGINT
    handler = signal.getsignal(number)
    after_step(monkeypatch, 3, lambda *result: signal.raise_signal(number) or result)
    stopped = command(*tiny, "--workdir", "my run")
    assert stopped.status == 128 + number
    assert "--resume --workdir 'my run'" in stopped.out
    assert signal.getsignal(number) == handler
    assert "Resuming from step 3" in command("--resume", "--workdir", "my run").out
    assert metrics(tmp_path / "my run") == metrics(unbroken)


@pytest.mark.parametrize("kept", [["4"], []])
def test_resuming_clears_what_a_kill_left(command, saved, unbroken, metrics, kept):
    (saved / "checkpoints/6").rename(saved / "checkpoints/6.orbax-checkpoint-tmp")
    for name in {"4", "8"} - set(kept):
        shutil.rmtree(saved / "checkpoints" / name)
    os.truncate(saved / "metrics.jsonl", (saved / "metrics.jsonl").stat().st_size - 9)
    assert command("--resume", "--workdir", saved).status == 0
    assert metrics(saved) == metrics(unbroken)
    assert names(saved / "checkpoints") == ["4", "6", "8"]


def cut_files(checkpoint):
    for path, data in contents(checkpoint).items():
        path.write_bytes(data[: len(data) // 2])


def lose_an_array(checkpoint):
    (checkpoint / "default/state.params.logits.kernel/0.0").unlink()


def flip_a_bit(checkpoint):
    path = checkpoint / "default/state.params.logits.kernel/0.0"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [cut_files, lose_an_array, flip_a_bit])
def test_a_damaged_checkpoint_is_set_aside(command, saved, unbroken, metrics, damage):
    damage(saved / "checkpoints/8")
    resumed = command("--resume", "--workdir", saved)
    assert "8 is damaged" in resumed.out and "Resuming from step 6" in resumed.out
    assert metrics(saved) == metrics(unbroken)
    assert names(saved / "checkpoints") == ["4", "6", "8", "8.damaged"]


def fail_once(monkeypatch, error):
    """Make the first read of step 8 fail."""
    real, errors = ocp.StandardCheckpointHandler.restore, [error]

    def restore(self, directory, **options):
        if directory.parent.name == "8" and errors:
            raise errors.pop()
        return real(self, directory, **options)

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "restore", restore)


def wrapped(cause):
    error = Exception("Encountered error while reading array")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (OSError(errno.EIO, "Input/output error"), "Input/output error"),
        (wrapped(MemoryError()), "MemoryError"),
        (RuntimeError("can't start new thread"), "new thread"),
    ],
)
def test_a_passing_error_is_not_taken_for_damage(refusal, saved, monkeypatch, error, reason):
    fail_once(monkeypatch, error)
    before = contents(saved)
    line = refusal("--resume", "--workdir", saved)
    assert reason in line and "--resume again" in line
    assert contents(saved) == before


def test_an_array_that_the_system_cannot_open_is_not_damaged(refusal, saved):
    path = saved / "checkpoints/8/default/state.params.logits.kernel/0.0"
    path.unlink()
    path.symlink_to(path.name)  # unlike a lack of permission, this stops root too
    assert os.strerror(errno.ELOOP) in refusal("--resume", "--workdir", saved)
    assert names(saved / "checkpoints") == ["4", "6", "8"]


def test_a_file_that_seems_missing_once_is_read_again(command, saved, monkeypatch):
    fail_once(monkeypatch, FileNotFoundError("File not found"))
    assert "Resuming from step 8" in command("--resume", "--workdir", saved).out
    assert names(saved / "checkpoints") == ["4", "6", "8"]


def test_with_no_sound_checkpoint_nothing_is_touched(refusal, saved):
    config = saved / "config.toml"
    config.write_text(config.read_text().replace("d_model = 8", "d_model = 16"))
    before = contents(saved)
    assert "Undo any edit" in refusal("--resume", "--workdir", saved)
    assert contents(saved) == before


def test_a_failed_save_loses_no_checkpoint(command, refusal, saved, unbroken, metrics):
    resource = pytest.importorskip("resource")
    shutil.rmtree(saved / "checkpoints/8")
    before, limits = contents(saved / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # fails as a full disk does
    try:
        line = refusal("--resume", "--workdir", saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Could not save step 8" in line and os.strerror(errno.EFBIG) in line
    assert before.items() <= contents(saved / "checkpoints").items()
    assert checkpoints.saved_steps(saved / "checkpoints") == [4, 6]
    assert command("--resume", "--workdir", saved).status == 0
    assert metrics(saved) == metrics(unbroken)


def test_a_full_disk_leaves_the_config_and_metrics_whole(refusal, saved, monkeypatch):
    def fsync(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(saved)
    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space left" in refusal("--resume", "--workdir", saved)
    assert before.items() <= contents(saved).items()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state, loss: (state, loss * np.inf),
        lambda state, loss: (
            state._replace(params=jax.tree.map(lambda array: array * np.nan, state.params)),
            loss,
        ),
    ],
    ids=["loss", "weights"],
)
def test_a_non_finite_value_stops_the_run(refusal, tiny, metrics, monkeypatch, tmp_path, spoil):
    after_step(monkeypatch, 4, spoil)
    line = refusal(*tiny, "--workdir", "run")
    assert "at step 4" in line and "step 2 is kept" in line
    assert names(tmp_path / "run/checkpoints") == ["2"]
    assert len(metrics(tmp_path / "run")) == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--set d_model=16 seed=2", "d_model from 8 to 16, seed from 0 to 2"),
        ("--config sort", "task from 'reverse' to 'sort'"),
        ("--set steps=5", "the run is at step 8"),
    ],
)
def test_a_config_that_does_not_fit_is_named(refusal, saved, arguments, cause):
    before = contents(saved)
    assert cause in refusal("--resume", "--workdir", saved, *arguments.split())
    assert contents(saved) == before


def test_a_later_format_is_refused(refusal, saved):
    (saved / "config.toml").write_text("new_key = 1\n[run]\nformat_version = 3")
    assert "format_version 3" in refusal("--resume", "--workdir", saved)


@pytest.mark.parametrize("release", ["1bca73d", "e0e68d9", "4650772"])
def test_a_released_run_resumes_to_the_releases_metrics(command, metrics, tmp_path, release):
    """Each fixture is that release's unbroken run, with only the checkpoint of step 2 kept.

    Never make them again: they stand for the runs that users have.
    """
    folder = tmp_path / "run"
    with tarfile.open(Path(__file__).with_name(f"run-{release}.tar.xz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    released = metrics(folder)
    assert "Resuming from step 2 of 8" in command("--resume", "--workdir", folder).out
    # Processors and backends round differently.
    assert metrics(folder) == [pytest.approx(row, rel=1e-6) for row in released]
    assert names(folder / "checkpoints") == ["4", "6", "8"]


def test_a_terminal_gets_a_bar_and_unchanged_text(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with display.progress_bar(2, 9) as advance:
        advance(5, 0.25)
        display.say("[red]a[/red] :smile:")
    out = capsys.readouterr().out
    assert "5/9" in out and "loss 0.2500" in out and "[red]a[/red] :smile:" in out


def test_a_kill_during_the_trial_save_does_not_block_the_folder(command, tiny, tmp_path):
    (tmp_path / "run #1?/trial.unfinished/0").mkdir(parents=True)
    assert command(*tiny, "--workdir", "run #1?").status == 0
    assert set(names(tmp_path / "run #1?")) - {".lock"} == {
        "checkpoints",
        "config.toml",
        "metrics.jsonl",
    }
