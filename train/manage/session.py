"""One command from start to end: open or make the run, train it, show the results."""

import contextlib
import dataclasses
import os
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from train import devices, model, steps
from train.config import Config
from train.errors import TrainError
from train.manage import checkpoints, cluster, display, recording, results
from train.manage.run_folder import RunFolder
from train.tasks import Task, frequency_loss, make_task


def run(requested: dict[str, Any], workdir: Path | None, resume: bool) -> int:
    """Return the exit status."""
    began = time.monotonic()
    with _explaining_device_errors(), contextlib.ExitStack() as stack:
        if not cluster.is_leader():
            nowhere = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
        with cluster.failing_together():
            folder, task = (_reopen if resume else _create)(requested, workdir, stack)
            start, state = _starting_point(task.config, folder, resume)
        _check_processes_agree(task, start)
        with cluster.failing_together():
            if cluster.is_leader():
                folder.begin(task.config, task.checksum, start)
                checkpoints.set_aside_after(folder.checkpoints, start)

        _print_summary(task, state, start, folder)
        if start < task.config.steps:
            last = recording.train_and_record(task, state, start, folder)
            if last.signal:
                display.say(
                    f"Stopped and saved at step {last.step}. Continue with --resume --workdir "
                    f"{shlex.quote(str(folder.path))}"
                )
                return 128 + last.signal
            state = jax.device_get(last.state)

        if cluster.is_leader():
            results.show_samples(state.params, task)
            results.draw_pictures(state.params, task, folder)
        display.say(f"Done in {time.monotonic() - began:.0f} s. The run is in {folder.path}")
    return 0


@contextlib.contextmanager
def _explaining_device_errors() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # XLA's errors start with a status, and a cached jit raises them as ValueError.
        if "RESOURCE_EXHAUSTED" in str(error):
            message = "A device ran out of memory. Lower batch_size or length."
        elif jax.process_count() > 1 and re.match("[A-Z_]+: ", str(error)):
            message = (
                f"A step failed, most likely because another process died ({error!s:.200}). "
                "Start them all again with --resume."
            )
        else:
            raise
        if jax.process_count() > 1:
            cluster.exit_now(message)
        raise TrainError(message) from error


def _create(
    requested: dict[str, Any], workdir: Path | None, stack: contextlib.ExitStack
) -> tuple[RunFolder, Task]:
    task = _checked_task(Config(**requested))
    if not cluster.is_leader():
        return RunFolder(workdir or Path()), task
    folder = stack.enter_context(RunFolder.created(workdir, task.config.task))
    stack.enter_context(folder.locked())
    folder.check_unused()
    folder.check_usable()
    return folder, task


def _reopen(
    requested: dict[str, Any], workdir: Path | None, stack: contextlib.ExitStack
) -> tuple[RunFolder, Task]:
    folder = RunFolder.find(workdir, requested.get("task", "*"))
    if cluster.is_leader():
        stack.enter_context(folder.locked())
        folder.check_usable()
    task = _checked_task(folder.resumed_config(requested))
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
    mine = " ".join(str(value).replace(" ", "") for value in settings.values())
    columns = zip(settings, *map(str.split, devices.gather(mine)), strict=True)
    if differing := [key for key, *values in columns if len(set(values)) > 1]:
        raise TrainError(
            f"The processes differ in {', '.join(differing)}. Give each the same settings and "
            "text, and to resume, the same run folder."
        )


def _print_summary(task: Task, state: steps.State, start: int, folder: RunFolder) -> None:
    config = task.config
    parameters = sum(array.size for array in jax.tree.leaves(state.params))
    display.say(f"Task {config.task} on {devices.describe()}, in {folder.path}")
    display.say(
        f"{parameters:,} parameters, {config.dtype}, context {config.context}, "
        f"{model.attention_backend(config)} attention."
    )
    if task.note:
        display.say(f"Note: {task.note}")
    if config.task == "text":
        loss = frequency_loss(task.evaluation_set())
        display.say(f"Byte frequencies alone give a loss of {loss:.4f}.")
    if start:
        display.say(f"Resuming from step {start} of {config.steps}.")
