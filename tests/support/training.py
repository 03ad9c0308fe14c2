"""Helpers for the tests of train/."""

import itertools
import json
import shlex

from train import steps

# Most tests share these settings, so that they share the compiled functions too.
TINY = shlex.split(
    "--set length=3 symbols=7 d_model=8 num_heads=2 num_layers=1 batch_size=5 eval_size=12 "
    "steps=8 eval_every=1 checkpoint_every=2"
)


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    """Every file's bytes, but for a run's lock, which filelock may or may not leave behind."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in files}


def after_step(monkeypatch, number, change):
    """Apply `change(state, loss)` to the result of one training step."""
    real, calls = steps.train_step, itertools.count(1)

    def train_step(*arguments):
        result = real(*arguments)
        return change(*result) if next(calls) == number else result

    monkeypatch.setattr(steps, "train_step", train_step)
