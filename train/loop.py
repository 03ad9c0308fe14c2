"""The training loop."""

import contextlib
import math
import signal
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from train import checkpoints, devices, display, steps
from train.config import Config
from train.errors import TrainError
from train.run_folder import RunFolder
from train.tasks import Batch, Task, frequency_loss


class Stopped(Exception):
    """A signal ended the run, after its state was saved."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"Stopped and saved at step {step}.")
        self.signal_number = signal_number


def train(task: Task, state: steps.State, start: int, folder: RunFolder) -> steps.State:
    """Take the steps after `start`. The state comes and goes as host arrays."""
    config, held_out = task.config, task.evaluation_set()
    if config.task == "text":
        display.say(f"Byte frequencies alone give a loss of {frequency_loss(held_out):.4f}.")
    state = devices.replicate(state)

    with _noting_signals() as signals, display.progress_bar(start, config.steps) as advance:
        for step in range(start + 1, config.steps + 1):
            batch = devices.shard(task.training_batch(step), config.batch_size)
            state, loss = steps.train_step(config, state, batch)
            row = {"step": step, "loss": float(loss)}
            _check_finite(row, folder)
            advance(step, row["loss"])

            stop = max(devices.gather(str(signals[0]) if signals else ""))
            log = step % config.eval_every == 0 or step == config.steps
            save = step % config.checkpoint_every == 0 or step == config.steps or bool(stop)
            if log or save:
                # Also before saving: this step's loss says nothing of the weights that it led to.
                row |= evaluate(config, state.params, held_out)
                _check_finite(row, folder)
                # The row goes first, so a checkpoint never lacks the rows before it.
                with devices.failing_together():
                    if log and devices.is_leader():
                        folder.append_metrics(row)
                    if save and devices.is_leader():
                        checkpoints.save(folder.checkpoints, step, state)
            if log:
                display.say_metrics(row, config.steps)
            if stop:
                raise Stopped(int(stop), step)
    return jax.device_get(state)


def evaluate(config: Config, params: Any, held_out: Batch) -> dict[str, float]:
    size, sums = config.batch_size, np.zeros(4)
    for first in range(0, len(held_out.tokens), size):
        part = Batch(*(array[first : first + size] for array in held_out))
        sums += np.asarray(steps.evaluation_sums(config, params, devices.shard(part, size)))
    loss, tokens, right, answers = sums.tolist()
    return {"eval_loss": loss / tokens, "eval_accuracy": right / answers}


def _check_finite(row: dict[str, float], folder: RunFolder) -> None:
    for name, value in row.items():
        if not math.isfinite(value):
            saved = checkpoints.saved_steps(folder.checkpoints)
            kept = f"The checkpoint of step {saved[-1]} is kept" if saved else "Nothing was saved"
            raise TrainError(
                f"The {name} is {value} at step {row['step']}, so training stopped. {kept}. "
                "Try --resume with a lower learning_rate."
            )


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Turn Ctrl-C and SIGTERM into entries of a list, so that the step can end and be saved."""
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
