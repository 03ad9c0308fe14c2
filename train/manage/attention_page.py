"""The trained model's attention weights, and the page on which to explore them."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import jattn.plot
from train.model import Transformer
from train.tasks import Task

_MAX_TOKENS = 256


def sample_weights(params: Any, task: Task) -> tuple[list[str], list[np.ndarray]]:
    """The start of one held-out sequence, and each block's weights on it."""
    tokens = task.samples(1).tokens[0, :-1][:_MAX_TOKENS]
    model = Transformer(task.config, sow_weights=True)
    _, sown = jax.jit(model.apply, static_argnames="mutable")(
        {"params": params}, tokens, mutable="intermediates"
    )
    blocks = [sown["intermediates"][f"block_{index}"] for index in range(task.config.num_layers)]
    weights = [np.asarray(each["attention"]["attention_weights"][0], np.float32) for each in blocks]
    return [task.to_text(token) for token in tokens[:, None]], weights


def write_page(tokens: list[str], weights: list[np.ndarray], folder: Path) -> None:
    blocks = {f"block {index}": each for index, each in enumerate(weights)}
    jattn.plot.explore(blocks, queries=tokens).save(folder / "attention.html")
