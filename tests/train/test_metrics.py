"""An edited metrics.jsonl is kept, or refused with the cause."""

import json
import re
import shutil

import pytest

from tests.support.training import contents
from train.config import Config
from train.errors import TrainError
from train.manage import metrics as metrics_file
from train.manage.run_folder import RunFolder
from train.tasks import make_task

SAVED_AS = {
    "utf-8-sig": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: text.replace("\n", "\n \n").encode(),
    "no-last-line-end": lambda text: text.rstrip().encode(),
    "float-steps": lambda text: text.replace(', "loss"', '.0, "loss"').encode(),
    "power-cut": lambda text: text.encode() + b'{"step": 9, "l\0\0\0',
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_rows_survive_however_they_were_saved(saved, unbroken, metrics, save):
    path = saved / "metrics.jsonl"
    path.write_bytes(save(path.read_text()))
    RunFolder(saved).begin(Config(), 0, step=8)
    assert metrics(saved) == metrics(unbroken)


def test_additions_are_kept_as_written(command, saved):
    shutil.rmtree(saved / "checkpoints/8")
    path = saved / "metrics.jsonl"
    edited = '{"note":"café", "step":0}\n'.encode("cp1252") + path.read_bytes()
    path.write_bytes(edited)
    assert command("--resume", "--workdir", saved).status == 0
    assert path.read_bytes() == edited


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"loss": 1.0}\n', '"step"'),
        ('{"step": "3"}\n', '"step"'),
        ('{"step": true}\n', '"step"'),
        ('{"step": 1.5}\n', '"step"'),
        ('{"step": NaN}\n', '"step"'),
        ('{"step": 3, "eval_loss": "0,5"}\n', '"eval_loss"'),
        ("[3]\n", "not a JSON object"),
        ('{"step": 3\n', "not a JSON object"),
        ('{"step": 3},', "not a JSON object"),
        ("# my note\x1b[2J", "'# my note\\x1b[2J'"),
        pytest.param("[" * 100_000, "not a JSON object", id="nested"),
    ],
)
def test_a_bad_row_is_named(tmp_path, line, cause):
    (tmp_path / "rows").write_text('{"step": 1}\n' + line)
    with pytest.raises(TrainError, match=f"Line 2 of .*{re.escape(cause)}"):
        metrics_file.read(tmp_path / "rows")


def test_after_a_bad_row_nothing_is_touched(refusal, saved):
    with (saved / "metrics.jsonl").open("a") as file:
        file.write("# my note\x1b[2J")
    before = contents(saved)
    message = refusal("--resume", "--workdir", saved, "--set", "steps=9")
    assert "Line 9 of" in message and "metrics.jsonl" in message and "\x1b" not in message
    assert contents(saved) == before


def test_curves_are_drawn_in_order_with_gaps(tmp_path, monkeypatch):
    figure = pytest.importorskip("matplotlib.figure")
    from train.manage import pictures

    rows = [{"step": 3, "loss": 1}, {"step": 1, "loss": 2.5}, {"step": 2, "loss": None}]
    (tmp_path / "rows").write_text("\n".join(map(json.dumps, rows)))
    drawn = []
    monkeypatch.setattr(figure.Figure, "savefig", lambda self, *_, **__: drawn.append(self))
    pictures.draw_curves(metrics_file.read(tmp_path / "rows"), make_task(Config()), tmp_path)
    points = drawn[0].axes[0].lines[0].get_xydata().ravel().tolist()
    assert points == pytest.approx([1, 2.5, 2, float("nan"), 3, 1], nan_ok=True)
