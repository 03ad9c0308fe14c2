"""The training loop.

JAX queues a step and returns at once, so the host draws the next batch while the device works.
Reading a loss would wait for the device. So the loop queues a chunk of steps, and only then
reads their losses.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from train import devices, steps
from train.config import Config
from train.tasks import Batch, Task

# A queued step cannot be taken back, so these bound the wait after Ctrl-C or a loss of NaN.
CHUNK_SECONDS = 1.0
CHUNK_STEPS = 20


class Progress(NamedTuple):
    """Where training stands after a chunk."""

    step: int
    state: steps.State  # donated to the next step, so use it before the loop continues
    metrics: dict[str, float]
    log: bool  # whether a row of metrics is due
    save: bool  # whether a checkpoint is due
    signal: int  # the one that ends training here, or 0


class Diverged(Exception):
    """A loss is not finite."""


def train(
    task: Task, state: steps.State, step: int, signal: Callable[[], int]
) -> Iterator[Progress]:
    """Take the steps after `step`, until the last or until `signal()` is not 0 in some process."""
    config, held_out = task.config, task.evaluation_set()
    state, chunk, stop = devices.replicate(state), 1, 0

    while step < config.steps and not stop:
        log_at = min(_next_multiple(step, config.eval_every), config.steps)
        save_at = min(_next_multiple(step, config.checkpoint_every), config.steps)
        began, losses = time.monotonic(), {}
        for step in range(step + 1, min(step + chunk, log_at, save_at) + 1):  # noqa: B020
            batch = devices.shard(task.training_batch(step), config.batch_size)
            state, losses[step] = steps.train_step(config, state, batch)
            if signal() and jax.process_count() == 1:  # Several processes must agree first.
                break

        losses = jax.device_get(losses)
        for at, loss in losses.items():
            _check_finite(at, {"loss": float(loss)})
        stop, chunk = _agree_across_processes(signal(), (time.monotonic() - began) / len(losses))

        metrics = {"loss": float(losses[step])}
        log, save = step == log_at, step == save_at or bool(stop)
        if log or save:
            # Also before saving: this step's loss says nothing of the weights that it led to.
            metrics |= evaluate(config, state.params, held_out)
            _check_finite(step, metrics)
        yield Progress(step, state, metrics, log, save, stop)


def evaluate(config: Config, params: Any, held_out: Batch) -> dict[str, float]:
    size, sums = config.batch_size, []
    for first in range(0, len(held_out.tokens), size):
        part = Batch(*(array[first : first + size] for array in held_out))
        sums.append(steps.evaluation_sums(config, params, devices.shard(part, size)))
    loss, tokens, right, answers = np.sum(jax.device_get(sums), axis=0, dtype=float).tolist()
    return {"eval_loss": loss / tokens, "eval_accuracy": right / answers}


def _next_multiple(step: int, period: int) -> int:
    return (step // period + 1) * period


def _agree_across_processes(signal: int, seconds_per_step: float) -> tuple[int, int]:
    """The signal to stop for and the next chunk's length, the same in every process."""
    chunk = int(np.clip(CHUNK_SECONDS / max(seconds_per_step, 1e-9), 1, CHUNK_STEPS))
    votes = np.array([vote.split() for vote in devices.gather(f"{signal} {chunk}")], int)
    return int(votes[:, 0].max()), int(votes[:, 1].min())


def _check_finite(step: int, metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise Diverged(f"The {name} is {value} at step {step}")
