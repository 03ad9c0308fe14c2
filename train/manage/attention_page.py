"""The trained model's attention weights, and the page on which to explore them."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import jattn.plot
from train.model import Transformer
from train.tasks import Task

_MAX_TOKENS = 256


def sample_weights(params: Any, task: Task) -> tuple[list[str], dict[int, np.ndarray]]:
    """The start of one held-out sequence, and each softmax block's weights on it."""
    tokens = task.samples(1).tokens[0, :-1][:_MAX_TOKENS]
    model = Transformer(task.config, sow_weights=True)
    _, sown = jax.jit(model.apply, static_argnames="mutable")(
        {"params": params}, tokens, mutable="intermediates"
    )
    weights = {}
    for index in task.config.softmax_blocks:
        layer = sown["intermediates"][f"block_{index}"]["attention"]
        weights[index] = np.asarray(layer["attention_weights"][0], np.float32)
    return [task.to_text(token) for token in tokens[:, None]], weights


def write_page(tokens: list[str], weights: dict[int, np.ndarray], folder: Path) -> None:
    blocks = {f"block {index}": each for index, each in weights.items()}
    jattn.plot.explore(blocks, queries=tokens).save(folder / "attention.html")
