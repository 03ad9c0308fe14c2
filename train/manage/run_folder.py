"""The folder of one run. Every change to it leaves a state from which the run can resume."""

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from train.config import IMMUTABLE, Config
from train.errors import TrainError
from train.manage import checkpoints, config_files, display, metrics

FORMAT_VERSION = 2
_RUNS = Path("runs")
_TRIAL, _LOCK = "trial.unfinished", ".lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.toml"
        self.metrics_file = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"

    @classmethod
    @contextlib.contextmanager
    def created(cls, path: Path | None, task: str) -> Iterator["RunFolder"]:
        """Make the folder `path`, or else the next free one of runs/TASK-1, runs/TASK-2, ...

        The folders made here are removed again if nothing was put in them.
        """
        parent = path or _RUNS
        made = [folder for folder in (parent, *parent.parents) if not folder.exists()]
        try:
            parent.mkdir(parents=True, exist_ok=True)
            numbered = (_RUNS / f"{task}-{number}" for number in itertools.count(1))
            while path is None:
                with contextlib.suppress(FileExistsError):
                    (candidate := next(numbered)).mkdir()
                    path, made = candidate, [candidate, *made]
            yield cls(path)
        finally:
            for folder in made:
                with contextlib.suppress(OSError):
                    folder.rmdir()

    @classmethod
    def find(cls, path: Path | None, task: str = "*") -> "RunFolder":
        """The run in `path`, or else the one under runs/ that was last started or resumed."""
        found = list(path.glob("config.toml") if path else _RUNS.glob(f"{task}-*/config.toml"))
        if not found:
            raise TrainError(
                f"There is no run to resume in {path or _RUNS}. Name its folder with --workdir, "
                "or leave out --resume to start one."
            )
        return cls(max(found, key=os.path.getmtime).parent)

    def check_unused(self) -> None:
        if self.config_file.exists():
            raise TrainError(
                f"{self.path} already holds a run. Add --resume, or choose another --workdir."
            )
        if set(os.listdir(self.path)) - {"config.toml.unfinished", _TRIAL, _LOCK}:
            raise TrainError(f"{self.path} is not empty. Choose a new or empty --workdir.")

    def check_usable(self) -> None:
        parent = self.checkpoints if self.checkpoints.is_dir() else self.path  # it may be a link
        checkpoints.check_usable(parent / _TRIAL)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second command out. The system frees the lock however this one ends."""
        # A soft lock is only a file, which would outlive a killed run and keep --resume out.
        lock = filelock.FileLock(self.path / _LOCK, blocking=False, fallback_to_soft=False)
        # Some network file systems cannot lock.
        with contextlib.suppress(OSError, NotImplementedError):
            try:
                lock.acquire()
            except filelock.Timeout as error:
                raise TrainError(f"Another command is training in {self.path}.") from error
        try:
            yield
        finally:
            lock.release()
            if not self.config_file.exists():  # A refused folder is left as it was found.
                (self.path / _LOCK).unlink(missing_ok=True)

    def resumed_config(self, requested: dict[str, Any]) -> Config:
        """The saved config with the changes asked for, if the saved state still fits them."""
        if (version := self._metadata().get("format_version")) not in (1, FORMAT_VERSION):
            raise TrainError(
                f"{self.config_file} has format_version {version!r}, and this jattn reads 1 to "
                f"{FORMAT_VERSION}. Resume it with the jattn that wrote it."
            )
        saved = Config(**config_files.read_settings(self.config_file))
        changes = {
            key: f"{key} from {getattr(saved, key)!r} to {value!r}"
            for key, value in requested.items()
            if value != getattr(saved, key)
        }
        if forbidden := [changes[key] for key in IMMUTABLE if key in changes]:
            raise TrainError(
                f"The run in {self.path} cannot change {', '.join(forbidden)}. Resume without "
                "--config and these settings, or start a new run."
            )
        if changes:
            display.say(f"Changing {', '.join(changes.values())}.")
        return dataclasses.replace(saved, **requested)

    def check_same_data(self, config: Config, checksum: int) -> None:
        if checksum != self._metadata().get("data_checksum"):
            raise TrainError(
                f"{config.text_file} is not the text that the run in {self.path} began with. "
                "Name that one with --set text_file=PATH, or start a new run."
            )

    def _metadata(self) -> dict[str, Any]:
        metadata = config_files.read_toml(self.config_file).get(config_files.RUN_TABLE)
        return metadata if isinstance(metadata, dict) else {}

    def begin(self, config: Config, data_checksum: int, step: int) -> None:
        """Record the config, and drop the rows after `step`, which are about to be redone."""
        rows = [row for row in metrics.read(self.metrics_file) if row.step <= step]
        metadata = {"format_version": FORMAT_VERSION, "data_checksum": data_checksum}
        _replace(self.config_file, config_files.to_toml(config, metadata))
        _replace(self.metrics_file, "".join(row.line + "\n" for row in rows))
        self.checkpoints.mkdir(exist_ok=True)

    def append_metrics(self, row: dict[str, float]) -> None:
        _write(self.metrics_file, "a", json.dumps(row) + "\n")


def _replace(path: Path, text: str) -> None:
    unfinished = path.with_name(path.name + ".unfinished")
    _write(unfinished, "w", text)
    unfinished.replace(path)


def _write(path: Path, mode: str, text: str) -> None:
    try:
        with path.open(mode, encoding="utf-8", errors="surrogateescape", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise TrainError(
            f"Could not write {path}: {error.strerror}. Any checkpoints are intact: put this "
            "right, then continue with --resume."
        ) from error
