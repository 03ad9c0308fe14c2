"""Runs the training loop, and shows and saves what it yields."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from train import loop, steps
from train.errors import TrainError
from train.manage import checkpoints, cluster, display
from train.manage.run_folder import RunFolder
from train.tasks import Task


def train_and_record(
    task: Task, state: steps.State, start: int, folder: RunFolder
) -> loop.Progress:
    """Train from step `start`, which must not be the last, and return the final progress."""
    total = task.config.steps
    with _catching_signals() as received, display.progress_bar(start, total) as advance:
        try:
            for progress in loop.train(task, state, start, received):
                advance(progress.step, progress.metrics["loss"])
                if progress.log or progress.save:
                    _record(progress, total, folder)
        except loop.Diverged as error:
            saved = checkpoints.saved_steps(folder.checkpoints)
            kept = f"The checkpoint of step {saved[-1]} is kept" if saved else "Nothing was saved"
            raise TrainError(
                f"{error}, so training stopped. {kept}. Try --resume with a lower learning_rate."
            ) from error
    return progress


def _record(progress: loop.Progress, total: int, folder: RunFolder) -> None:
    row = {"step": progress.step, **progress.metrics}
    # The row goes first, so a checkpoint never lacks the rows before it.
    with cluster.failing_together():
        if progress.log and cluster.is_leader():
            folder.append_metrics(row)
        if progress.save and cluster.is_leader():
            checkpoints.save(folder.checkpoints, progress.step, progress.state)
    if progress.log:
        display.say_metrics(row, total)


@contextlib.contextmanager
def _catching_signals() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the first Ctrl-C or SIGTERM, or 0, so that the run can save."""
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield lambda: received[0] if received else 0
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
