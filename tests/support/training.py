"""Helpers for the tests of train/."""

import itertools

from train import steps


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
