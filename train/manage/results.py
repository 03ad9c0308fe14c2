"""What a finished run shows: samples and pictures."""

import importlib.util
from typing import Any

import numpy as np

from train import steps
from train.manage import attention_page, display, metrics
from train.manage.run_folder import RunFolder
from train.tasks import Task

_SAMPLES = 3
_MAX_CHARACTERS = 100


def show_samples(params: Any, task: Task) -> None:
    batch = task.samples(_SAMPLES)
    scored = batch.scored[0]
    prompt_length = int(scored.argmax())
    generated = steps.generate(task.config, params, batch, prompt_length, task.temperature)
    for expected, predicted in zip(batch.tokens, np.asarray(generated), strict=True):
        display.say()
        for name, tokens in (
            ("input", expected[~scored]),
            ("predicted", predicted[scored]),
            ("expected", expected[scored]),
        ):
            text = task.to_text(tokens)
            more = "..." if len(text) > _MAX_CHARACTERS else ""
            display.say(f"{name:<10}{text[:_MAX_CHARACTERS]}{more}")
    display.say()


def draw_pictures(params: Any, task: Task, folder: RunFolder) -> None:
    tokens, weights = attention_page.sample_weights(params, task)
    attention_page.write_page(tokens, weights, folder.path)
    if importlib.util.find_spec("matplotlib") is None:
        display.say("For pictures of the loss and attention, install matplotlib and use --resume.")
        return
    from train.manage import pictures

    pictures.draw_curves(metrics.read(folder.metrics_file), task, folder.path)
    pictures.draw_attention(tokens, weights, folder.path)
