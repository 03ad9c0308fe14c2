"""A folder in which checkpoints would be lost is refused before any work."""

import os
import sys

import pytest

from tests.support.training import contents
from train import steps

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems take other names")

UNUSABLE = {
    "backslash": ("runs\\one", "backslash"),
    "latin-1": (os.fsdecode(b"caf\xe9"), "not UTF-8"),
    "reserved": ("a.__lock", "a trial failed"),
    "like-a-url": ("gs:", "a trial failed"),
}
unusable = pytest.mark.parametrize(("name", "cause"), UNUSABLE.values(), ids=UNUSABLE)


@pytest.fixture(autouse=True)
def no_work(unbroken, monkeypatch):
    monkeypatch.delattr(steps, "initial_state")


@unusable
@pytest.mark.slow
def test_a_new_run_leaves_nothing(refusal, tiny, tmp_path, name, cause):
    assert cause in refusal(*tiny, "--workdir", f"{name}/run")
    assert not list(tmp_path.iterdir())


@unusable
def test_a_run_moved_there_is_not_touched(refusal, saved, tmp_path, name, cause):
    saved.rename(tmp_path / name)
    before = contents(tmp_path)
    assert cause in refusal("--resume", "--workdir", name)
    assert contents(tmp_path) == before


def test_a_path_with_no_room_for_the_arrays_names(refusal, tiny, tmp_path):
    room = os.pathconf(tmp_path, "PC_PATH_MAX") - len(str(tmp_path)) - 70
    path = (("a" * 199 + "/") * 30)[:room]
    assert "a trial failed" in refusal(*tiny, "--workdir", path)
    assert not list(tmp_path.iterdir())


def test_the_full_path_counts(refusal, tiny, saved, tmp_path, monkeypatch):
    bad = tmp_path / "a\\b"
    bad.mkdir()
    (tmp_path / "link").symlink_to(bad)
    assert "backslash" in refusal(*tiny, "--workdir", "link")
    (saved / "checkpoints").rename(tmp_path / "elsewhere")
    (saved / "checkpoints").symlink_to(bad)
    assert "backslash" in refusal("--resume", "--workdir", saved)
    monkeypatch.chdir(bad)
    assert "backslash" in refusal(*tiny)
    assert not list(bad.iterdir())
