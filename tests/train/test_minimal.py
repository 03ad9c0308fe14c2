import re
from pathlib import Path

import jax
import optax

from train import minimal


def test_it_is_short_and_stands_alone():
    source = Path(minimal.__file__).read_text()
    assert len(source.splitlines()) <= 80
    assert not re.search(r"^(from|import) train", source, re.MULTILINE)


def test_its_step_traces_in_the_strict_modes(monkeypatch):
    monkeypatch.setattr(minimal, "optimizer", optax.sgd(0.1))  # Adam itself mixes types.
    key = jax.random.key(0)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        params = jax.eval_shape(minimal.model.init, key, minimal.examples(key, 1)[0][0])
        # Without the jit, whose cache would keep the other optimizer.
        step = minimal.train_step.__wrapped__
        *_, loss = jax.eval_shape(lambda p: step(p, minimal.optimizer.init(p), key), params)
    assert loss.shape == ()
