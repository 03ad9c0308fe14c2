"""Orbax checkpoints, one folder a step. They hold host arrays, so any devices can resume them."""

import contextlib
import logging
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from train import textfile
from train.errors import TrainError
from train.manage import display

KEPT = 3
_SYSTEM_ERRORS = (OSError, MemoryError, RuntimeError)  # these say nothing about a checkpoint


def saved_steps(folder: Path) -> list[int]:
    with _manager(folder) as manager:
        return sorted(manager.all_steps())


def check_usable(scratch: Path) -> None:
    """Save and restore a trial in `scratch`, since Orbax takes fewer paths than the system does."""
    trial, path = {"x" * 80: np.arange(2)}, str(scratch.resolve())  # longer than any array's name
    try:
        if (os.sep == "/" and "\\" in path) or not textfile.is_unicode(path):
            raise ValueError("a full path that has a backslash or is not UTF-8")
        shutil.rmtree(scratch, ignore_errors=True)
        _save(scratch, 0, trial)
        _restore(scratch, 0, trial)
    except Exception as error:
        raise TrainError(
            f"Could not keep a checkpoint in {scratch.resolve().parent}: a trial failed with "
            f"{_reason(error)}. If that lasts, choose another --workdir, and move any run there."
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def save(folder: Path, step: int, state: Any) -> None:
    state = jax.device_get(state)
    try:
        _save(folder, step, state)
    except Exception as error:  # Orbax reports a full disk as one of several types.
        raise TrainError(
            f"Could not save step {step} in {folder}: {_reason(error)}. Earlier checkpoints are "
            "intact: put this right, then continue with --resume."
        ) from error


def restore_newest(folder: Path, shapes: Any) -> tuple[int, Any]:
    """The step and state of the newest checkpoint that is not damaged."""
    for step in reversed(saved_steps(folder)):
        for _ in range(2):  # Orbax takes some passing errors for missing files. Damage repeats.
            try:
                return step, _restore(folder, step, shapes)
            except Exception as error:
                cause = _cause(error)
            if isinstance(cause, _SYSTEM_ERRORS) and not isinstance(cause, FileNotFoundError):
                raise TrainError(
                    f"Could not read {folder / str(step)}: {_reason(cause)}. Nothing was changed: "
                    "put this right, then try --resume again."
                ) from cause
        display.say(f"Checkpoint {folder / str(step)} is damaged: {_reason(cause)}.")
    raise TrainError(
        f"No checkpoint in {folder} can be read. Undo any edit to the run's config, put back a "
        "copy, or move that folder away to train again from step 0."
    )


def set_aside_after(folder: Path, step: int) -> None:
    """Rename the damaged checkpoints that `restore_newest` skipped to reach `step`."""
    for later in saved_steps(folder):
        if later > step:
            shutil.rmtree(folder / f"{later}.damaged", ignore_errors=True)
            (folder / str(later)).rename(folder / f"{later}.damaged")


def _save(folder: Path, step: int, state: Any) -> None:
    item = ocp.args.StandardSave({"state": state, "checksum": _checksum(state)})
    folder.mkdir(exist_ok=True)  # Orbax 0.12.0 cannot, when it runs in one process of several.
    with _manager(folder, writing=True) as manager:
        manager.save(step, args=item, force=True)


def _restore(folder: Path, step: int, shapes: Any) -> Any:
    template = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
    item = ocp.args.StandardRestore({"state": template, "checksum": 0})
    with _manager(folder) as manager:
        # The manager saves in STEP/default, and cannot restore format 1, which saved in STEP.
        path = manager.directory / str(step)
        path = path / "default" if "default" in os.listdir(path) else path
        saved = ocp.StandardCheckpointHandler().restore(path, args=item)
    if saved["checksum"] != _checksum(saved["state"]):
        raise ValueError("its arrays do not match their checksum")
    if jax.tree.map(np.shape, saved["state"]) != jax.tree.map(np.shape, template):
        raise ValueError("its arrays do not fit the run's config")
    return saved["state"]


@contextlib.contextmanager
def _manager(folder: Path, writing: bool = False) -> Iterator[ocp.CheckpointManager]:
    """Orbax in this process alone, and failing quietly: the caller words the error."""
    index = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    options = ocp.CheckpointManagerOptions(
        preservation_policy=ocp.checkpoint_managers.LatestN(KEPT),
        create=False,
        cleanup_tmp_directories=writing,
        enable_async_checkpointing=False,
        lightweight_initialize=True,  # lists by name alone, so damaged checkpoints are listed too
        multiprocessing_options=alone,
    )
    # With OCDBT, Orbax silently writes an unreadable checkpoint if the path has [brackets].
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone, use_ocdbt=False)
    handlers = ocp.handlers.create_default_handler_registry(default=handler)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # it logs tracebacks of what it raises
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        path = folder.resolve()
        with ocp.CheckpointManager(path, options=options, handler_registry=handlers) as manager:
            yield manager
    except Exception:
        time.sleep(0.5)  # Transfers in flight outlive a failure, and each ends in a traceback.
        raise
    finally:
        sys.unraisablehook = hook


def _checksum(state: Any) -> int:
    """Orbax does not notice a changed byte inside an array."""
    checksum = 0
    for array in jax.tree.leaves(state):
        checksum = zlib.crc32(np.asarray(array).tobytes(), checksum)
    return checksum


def _cause(error: BaseException) -> BaseException:
    """The first error of a chain. Orbax's storage library spells an OSError as a ValueError."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return OSError(int(code[1]), os.strerror(int(code[1])))
    return _cause(error.__cause__) if error.__cause__ else error


def _reason(error: BaseException) -> str:
    """One line of a message that can run to pages."""
    return (str(_cause(error)) or repr(error)).splitlines()[0][:120].rstrip(".")
