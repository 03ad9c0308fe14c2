"""Orbax checkpoints, one folder a step. They hold host arrays, so any devices can resume them."""

import contextlib
import errno
import logging
import os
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
_LONGEST_NAME = 80  # of an array, with room to spare: each becomes a folder
_UNFINISHED = "*.orbax-checkpoint-tmp*"


def saved_steps(folder: Path) -> list[int]:
    """Orbax gives a checkpoint its plain number only once all of it is written."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def check_usable(run: Path, scratch: Path) -> None:
    """Save and restore a trial in `scratch`, since Orbax takes fewer paths than the system does."""
    path = str(scratch.resolve())
    if os.sep == "/" and "\\" in path:  # A trial would scatter files outside the run.
        cause = "Orbax reads the backslash in its full path as a /"
    elif not textfile.is_unicode(path):
        cause = "its full path is not UTF-8"
    else:
        trial = {"x" * _LONGEST_NAME: np.arange(2)}
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            _save(scratch / "0", trial)
            _restore(scratch / "0", trial)
            return
        except Exception as error:
            cause = f"a trial failed with {_cause(error)}"
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    raise TrainError(
        f"Checkpoints cannot be kept in {run.resolve()}: {cause}. Choose another --workdir, and "
        "move the run there if there is one."
    )


def save(folder: Path, step: int, state: Any) -> None:
    state = jax.device_get(state)
    try:
        _save(folder / str(step), state)
    except Exception as error:  # Orbax reports a full disk as one of several types.
        _remove_unfinished(folder)
        raise TrainError(
            f"Could not save step {step} in {folder}: {_cause(error)}. Earlier checkpoints are "
            "intact: put this right, then continue with --resume."
        ) from error
    for old in saved_steps(folder)[:-KEPT]:
        shutil.rmtree(folder / str(old))


def restore_newest(folder: Path, shapes: Any) -> tuple[int, Any]:
    """The step and state of the newest checkpoint that is sound."""
    for step in reversed(saved_steps(folder)):
        try:
            return step, _restore(folder / str(step), shapes)
        except Exception as error:  # Damage can surface as any type.
            display.say(f"Checkpoint {folder / str(step)} is damaged: {_cause(error)}.")
    raise TrainError(
        f"No checkpoint in {folder} can be read. Undo any edit to the run's config, put back a "
        "copy, or move that folder away to train again from step 0."
    )


def clear_after(folder: Path, step: int) -> None:
    """Make room for the steps after `step`, setting damaged checkpoints aside."""
    _remove_unfinished(folder)
    for later in saved_steps(folder):
        if later > step:
            shutil.rmtree(folder / f"{later}.damaged", ignore_errors=True)
            (folder / str(later)).rename(folder / f"{later}.damaged")


def _save(path: Path, state: Any) -> None:
    with _checkpointer() as orbax:
        orbax.save(path.resolve(), {"state": state, "checksum": _checksum(state)})


def _restore(path: Path, shapes: Any) -> Any:
    template = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
    with _checkpointer() as orbax:
        saved = orbax.restore(path.resolve(), {"state": template, "checksum": 0})
    if saved["checksum"] != _checksum(saved["state"]):
        raise ValueError("its arrays do not match their checksum")
    if jax.tree.map(np.shape, saved["state"]) != jax.tree.map(np.shape, template):
        raise ValueError("its arrays do not fit the run's config")
    return saved["state"]


@contextlib.contextmanager
def _checkpointer() -> Iterator[ocp.Checkpointer]:
    """Orbax in this process alone, and failing quietly: the caller words the error."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # it logs tracebacks of what it raises
    index = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    # With OCDBT, Orbax silently writes an unreadable checkpoint if the path has [brackets].
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone, use_ocdbt=False)
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        yield ocp.Checkpointer(handler, multiprocessing_options=alone)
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


def _remove_unfinished(folder: Path) -> None:
    for path in folder.glob(_UNFINISHED):
        shutil.rmtree(path, ignore_errors=True)


def _cause(error: Exception) -> str:
    """The readable part of Orbax's message, which can run to pages."""
    known = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS))
    first_line = (str(error) or repr(error)).splitlines()[0][:120].rstrip(".")
    return next((reason for reason in known if reason in str(error)), first_line)
