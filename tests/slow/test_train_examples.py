"""Whole runs that each compile a model of their own."""

import re
import shutil
import sys
import tomllib
from pathlib import Path

import jax
import pytest

from tests.support.training import TINY, read_metrics
from train import minimal
from train.cli import main


def test_a_run_saved_in_format_1_opens_and_goes_on(tmp_path, capsys):
    """Never make this fixture again: it stands for the runs that users have."""
    folder = tmp_path / "run"
    shutil.unpack_archive(Path(__file__).parents[1] / "train/format-1-run.zip", folder)
    before = read_metrics(folder)
    assert main(["--resume", "--workdir", str(folder), "--set", "steps=201"]) == 0
    out = capsys.readouterr().out
    assert "steps from 200 to 201" in out and "Resuming from step 200" in out
    *old, new = read_metrics(folder)
    assert old == before and new["step"] == 201
    # The weights still mean what they meant: one step at the final rate hardly moves the loss.
    assert new["eval_loss"] == pytest.approx(old[-1]["eval_loss"], rel=0.02)
    assert new["eval_loss"] < old[0]["eval_loss"] / 2


def test_a_text_run_draws_pictures_and_knows_its_text(tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    text, folder = tmp_path / "book.txt", tmp_path / "run"
    text.write_bytes(b"$x$ [red]\x1b[2J\n" * 30 + b"\xe9")
    settings = ["task=text", f"text_file={text}", "length=12", "dtype=bfloat16", "steps=1"]
    assert main([*TINY, *settings, "--workdir", str(folder)]) == 0
    out = capsys.readouterr().out
    assert "\\x1b" in out and "\x1b" not in out
    assert "is not UTF-8" in out and "Byte frequencies" in out
    for name in ("loss.png", "attention-block-0.png"):
        assert (folder / name).read_bytes().startswith(b"\x89PNG")

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    (folder / "attention.html").unlink()
    moved = text.rename(tmp_path / "moved.txt")
    assert main(["--resume", "--workdir", str(folder), "--set", f"text_file={moved}"]) == 0
    assert "install matplotlib" in capsys.readouterr().out
    assert '"name":"block 0"' in (folder / "attention.html").read_text(encoding="utf-8")
    moved.write_text("another text " * 30)
    assert main(["--resume", "--workdir", str(folder)]) == 1
    assert "is not the text" in capsys.readouterr().err


def test_a_run_with_a_list_of_backends_trains_and_resumes(tmp_path, capsys):
    assert main([*TINY, "steps=2", "backend=[mosaic, tiled]", "--workdir", str(tmp_path)]) == 0
    assert "tiled attention" in capsys.readouterr().out
    assert tomllib.loads((tmp_path / "config.toml").read_text())["backend"] == ["mosaic", "tiled"]
    assert main(["--resume", "--workdir", str(tmp_path), "--set", "backend=mosaic,tiled"]) == 0
    out = capsys.readouterr().out
    assert "Resuming from step 2" in out and "Changing" not in out


def test_the_minimal_example_learns_to_reverse(capsys):
    with jax.numpy_dtype_promotion("standard"):
        minimal.main()
    *_, given, predicted, result = capsys.readouterr().out.splitlines()
    assert float(result.partition("%")[0]) >= 99
    symbols = re.findall(r"\d", given)
    assert len(symbols) == minimal.LENGTH and re.findall(r"\d", predicted) == symbols[::-1]
