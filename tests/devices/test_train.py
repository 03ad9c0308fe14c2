import math

import jax
import numpy as np
import pytest

from train import devices, loop, steps
from train.config import Config
from train.manage import checkpoints
from train.tasks import make_task


@pytest.mark.parametrize(("backend", "batch_size"), [("auto", 12), ("tiled", 7)])
def test_a_sharded_step_equals_one_device(backend, batch_size, tmp_path):
    """A batch of 7 does not divide over the devices."""
    config = Config(d_model=6, num_heads=2, num_layers=1, batch_size=batch_size, backend=backend)
    start, batch = jax.device_get(steps.initial_state(config)), make_task(config).training_batch(1)
    sharded = devices.shard(batch, batch_size)
    assert len({shard.index[0].start for shard in sharded.tokens.addressable_shards}) == 4

    step = steps.train_step.lower(config, devices.replicate(start), sharded).compile()
    assert "all-reduce" in step.as_text() and "all-gather" not in step.as_text()
    state, loss = step(devices.replicate(start), sharded)
    expected_state, expected_loss = steps.train_step(config, start, batch)
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-6)

    # What four devices saved, one reads. Adam's moments hold the gradients.
    checkpoints.save(tmp_path, 1, state)
    _, restored = checkpoints.restore_newest(tmp_path, start)
    moments = map(jax.tree.leaves, (restored.optimizer, expected_state.optimizer))
    for got, expected in zip(*moments, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


def test_queued_steps_and_evaluations_finish_on_four_devices(monkeypatch):
    """Each holds a collective, and many are in flight at once."""
    monkeypatch.setattr(loop, "CHUNK_SECONDS", math.inf)
    config = Config(d_model=6, num_layers=1, batch_size=4, steps=41, eval_size=400)
    start = jax.device_get(steps.initial_state(config))
    reports = list(loop.train(make_task(config), start, 0, lambda: 0))
    assert [progress.step for progress in reports] == [1, 21, 41]
    assert reports[-1].metrics["eval_loss"] < reports[0].metrics["loss"]
