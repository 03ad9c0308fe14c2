import itertools
import math
import signal
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.support.training import after_step
from train import devices, loop, steps
from train.config import Config
from train.tasks import make_task

SELDOM = ["eval_every=8", "checkpoint_every=8"]


@pytest.fixture
def long_chunks(monkeypatch):
    """However busy this machine is."""
    monkeypatch.setattr(loop, "CHUNK_SECONDS", math.inf)


def events_of(monkeypatch, seconds_per_step, **settings):
    """Run the loop with a false clock, noting each step queued and each result read."""
    events = []

    class Result:
        def __init__(self, value):
            self.value = value

        def __array__(self, *_, **__):
            events.append("read")
            return np.asarray(self.value)

        def __float__(self):
            return float(self.__array__())

        def block_until_ready(self):
            return self.__array__()

    def noting(name, result):
        return lambda *_: events.append(name) or result

    state = steps.State(Result(0.0), ())
    monkeypatch.setattr(steps, "train_step", noting("step", (state, Result(1.0))))
    monkeypatch.setattr(steps, "evaluation_sums", noting("evaluate", Result([1.0] * 4)))
    monkeypatch.setattr(devices, "replicate", lambda state: state)
    monkeypatch.setattr(devices, "gather", lambda text: events.append("read") or [text])
    clock = SimpleNamespace(monotonic=lambda: events.count("step") * seconds_per_step)
    monkeypatch.setattr(loop, "time", clock)
    list(loop.train(make_task(Config(batch_size=2, eval_size=6, **settings)), state, 0, lambda: 0))
    return [(name, len(list(same))) for name, same in itertools.groupby(events)]


@pytest.mark.parametrize(
    ("seconds_per_step", "chunks"),
    [(0.001, [1, 20, 9, 15, 5]), (1 / 8, [1, 8, 8, 8, 5, 8, 7, 5]), (3, [1] * 50)],
)
def test_steps_are_queued_in_chunks_with_no_read_between(monkeypatch, seconds_per_step, chunks):
    events = events_of(monkeypatch, seconds_per_step, steps=50, eval_every=30, checkpoint_every=45)
    assert [count for name, count in events if name == "step"] == chunks
    assert [count for name, count in events if name == "evaluate"] == [3, 3, 3]


@pytest.mark.usefixtures("long_chunks")
def test_chunks_leave_the_losses_as_they_are(command, tiny, unbroken, metrics, tmp_path):
    assert command(*tiny, *SELDOM, "--workdir", "run").status == 0
    assert metrics(tmp_path / "run") == metrics(unbroken)[-1:]


@pytest.mark.usefixtures("long_chunks")
def test_a_signal_cuts_a_chunk_short(command, tiny, unbroken, metrics, monkeypatch, tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    after_step(monkeypatch, 3, lambda *result: signal.raise_signal(signal.SIGINT) or result)
    stopped = command(*tiny, *SELDOM, "--workdir", "run")
    assert stopped.status == 130 and "saved at step 3" in stopped.out
    assert signal.getsignal(signal.SIGINT) == handler
    assert metrics(tmp_path / "run") == []
    assert "Resuming from step 3" in command("--resume", "--workdir", "run").out
    assert metrics(tmp_path / "run") == metrics(unbroken)[-1:]


@pytest.mark.usefixtures("long_chunks")
def test_one_bad_loss_inside_a_chunk_is_found(refusal, tiny, monkeypatch, tmp_path):
    after_step(monkeypatch, 4, lambda state, loss: (state, loss * np.nan))
    line = refusal(*tiny, *SELDOM, "--workdir", "run")
    assert "The loss is nan at step 4" in line and "Nothing was saved" in line
    assert not list((tmp_path / "run/checkpoints").iterdir())


@pytest.mark.parametrize("kind", [jax.errors.JaxRuntimeError, ValueError])
def test_a_device_out_of_memory_gets_one_line(refusal, tiny, monkeypatch, kind):
    def exhaust(*_):
        raise kind("RESOURCE_EXHAUSTED: Out of memory")

    after_step(monkeypatch, 2, exhaust)
    assert "ran out of memory" in refusal(*tiny)
