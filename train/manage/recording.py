"""Runs the training loop, and shows and saves what it yields."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from train import loop, steps
from train.errors import TrainError
from train.manage import checkpoints, cluster, display
from train.manage.run_folder import RunFolder
from train.tasks import Task


def train_and_record(task: Task, state: steps.State, start: int, folder: RunFolder) -> loop.Pause:
    """Take the steps after `start`, of which there is one at least, and return the last pause."""
    total = task.config.steps
    with _noting_signals() as received, display.progress_bar(start, total) as advance:
        try:
            for pause in loop.train(task, state, start, received):
                advance(pause.step, pause.metrics["loss"])
                if pause.log or pause.save:
                    _record(pause, total, folder)
        except loop.Diverged as error:
            saved = checkpoints.saved_steps(folder.checkpoints)
            kept = f"The checkpoint of step {saved[-1]} is kept" if saved else "Nothing was saved"
            raise TrainError(
                f"{error}, so training stopped. {kept}. Try --resume with a lower learning_rate."
            ) from error
    return pause


def _record(pause: loop.Pause, total: int, folder: RunFolder) -> None:
    row = {"step": pause.step, **pause.metrics}
    # The row goes first, so a checkpoint never lacks the rows before it.
    with cluster.failing_together():
        if pause.log and cluster.is_leader():
            folder.append_metrics(row)
        if pause.save and cluster.is_leader():
            checkpoints.save(folder.checkpoints, pause.step, pause.state)
    if pause.log:
        display.say_metrics(row, total)


@contextlib.contextmanager
def _noting_signals() -> Iterator[Callable[[], int]]:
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
