import shutil
from typing import NamedTuple

import pytest

from tests.support.training import TINY, read_metrics
from train.cli import main
from train.manage import results


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def tiny():
    return TINY


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run the command in an empty folder, without the slow pictures."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(results, "draw_pictures", lambda *_: None)

    def run(*arguments):
        return Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture
def refusal(command):
    """Run the command, require that it fails with one line, and return the line."""

    def run(*arguments):
        outcome = command(*arguments)
        assert outcome.status == 1
        assert outcome.err.startswith("error: ") and outcome.err.count("\n") == 1
        return outcome.err

    return run


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A finished run. Read only."""
    folder = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(results, "draw_pictures", lambda *_: None)
        assert main([*TINY, "--workdir", str(folder)]) == 0
    return folder


@pytest.fixture
def saved(unbroken, tmp_path):
    """A copy of the finished run, with checkpoints 4, 6 and 8."""
    return shutil.copytree(unbroken, tmp_path / "my run [é] 100%")


@pytest.fixture
def metrics():
    return read_metrics
