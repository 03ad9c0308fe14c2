"""One command from start to end: open or make the run, train it, show the results."""

import contextlib
import dataclasses
import os
import shlex
import time
from pathlib import Path
from typing import Any

import jax

from train import checkpoints, devices, display, loop, model, results, steps
from train.config import Config
from train.errors import TrainError
from train.run_folder import RunFolder
from train.tasks import Task, make_task


def run(asked: dict[str, Any], workdir: Path | None, resume: bool) -> int:
    """Return the exit status."""
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        if not devices.is_leader():
            nowhere = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
        with devices.failing_together():
            folder, task = (_reopen if resume else _create)(asked, workdir, stack)
            start, state = _starting_point(task.config, folder, resume)
        _check_processes_agree(task, start)
        with devices.failing_together():
            if devices.is_leader():
                folder.begin(task.config, task.checksum, start)
                checkpoints.clear_after(folder.checkpoints, start)

        _introduce(task.config, state, start, folder)
        try:
            if start < task.config.steps:
                state = loop.train(task, state, start, folder)
        except loop.Stopped as stopped:
            display.say(
                f"{stopped} Continue with --resume --workdir {shlex.quote(str(folder.path))}"
            )
            return 128 + stopped.signal_number
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise TrainError("A device ran out of memory. Lower batch_size or length.") from error

        if devices.is_leader():
            results.show_samples(state.params, task)
            results.draw_pictures(state.params, task, folder)
        display.say(f"Done in {time.monotonic() - began:.0f} s. The run is in {folder.path}")
    return 0


def _create(
    asked: dict[str, Any], workdir: Path | None, stack: contextlib.ExitStack
) -> tuple[RunFolder, Task]:
    task = _checked_task(Config(**asked))
    if not devices.is_leader():
        return RunFolder(workdir or Path()), task
    folder = RunFolder.create(workdir, task.config.task)
    stack.enter_context(folder.locked())
    folder.check_unused()
    return folder, task


def _reopen(
    asked: dict[str, Any], workdir: Path | None, stack: contextlib.ExitStack
) -> tuple[RunFolder, Task]:
    folder = RunFolder.find(workdir, asked.get("task", "*"))
    if devices.is_leader():
        stack.enter_context(folder.locked())
    task = _checked_task(folder.resumed_config(asked))
    folder.check_same_data(task.config, task.checksum)
    return folder, task


def _checked_task(config: Config) -> Task:
    devices.check_memory(config)
    model.attention_backend(config)
    return make_task(config)


def _starting_point(config: Config, folder: RunFolder, resume: bool) -> tuple[int, steps.State]:
    if resume and checkpoints.saved_steps(folder.checkpoints):
        shapes = steps.initial_state.eval_shape(config)
        step, state = checkpoints.restore_newest(folder.checkpoints, shapes)
        if step > config.steps:
            raise TrainError(f"steps = {config.steps}, but the run is at step {step}. Raise it.")
        return step, state
    return 0, jax.device_get(steps.initial_state(config))


def _check_processes_agree(task: Task, start: int) -> None:
    settings = dataclasses.asdict(task.config) | {"text_file": task.checksum, "checkpoint": start}
    gathered = [
        message.split() for message in devices.gather(" ".join(map(str, settings.values())))
    ]
    if differing := [
        key for key, *values in zip(settings, *gathered, strict=True) if len(set(values)) > 1
    ]:
        raise TrainError(
            f"The processes differ in {', '.join(differing)}. Give each the same settings and "
            "text, and to resume, the same run folder."
        )


def _introduce(config: Config, state: steps.State, start: int, folder: RunFolder) -> None:
    parameters = sum(array.size for array in jax.tree.leaves(state.params))
    display.say(f"Task {config.task} on {devices.describe()}, in {folder.path}")
    display.say(
        f"{parameters:,} parameters, {config.dtype}, context {config.context}, "
        f"{model.attention_backend(config)} attention."
    )
    if start:
        display.say(f"Resuming from step {start} of {config.steps}.")
