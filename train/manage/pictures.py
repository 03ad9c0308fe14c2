"""The loss curve and the attention maps. Importing this needs matplotlib."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

import jattn.plot
from train.manage import display, metrics
from train.tasks import Task

# More would be hard to read, and slow to draw.
_MAX_TOKENS = 40
_MAX_HEADS = 4
_MAX_BLOCKS = 4


def draw_curves(rows: list[metrics.Row], task: Task, folder: Path) -> None:
    rows = sorted(rows, key=lambda row: row.step)
    steps = [float(row.step) for row in rows]

    def column(name: str) -> list[float]:
        return [row.values[name] for row in rows]

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss, accuracy = figure.subplots(1, 2, sharex=True)
    loss.plot(steps, column("loss"), ".-", label="training batch")
    loss.plot(steps, column("eval_loss"), ".-", label="held out")
    loss.set(xlabel="step", ylabel="nats per token", title="Loss", ylim=(0, None))
    loss.legend()
    loss.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    accuracy.plot(steps, column("eval_accuracy"), ".-", color="C1")
    unit = "bytes" if task.config.task == "text" else "whole sequences"
    accuracy.set(xlabel="step", title=f"Held-out {unit} right", ylim=(-0.02, 1.02))
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    figure.savefig(folder / "loss.png", dpi=120)


def draw_attention(tokens: list[str], weights: dict[int, np.ndarray], folder: Path) -> None:
    """The first blocks' first heads, over the first tokens."""
    labels = [display.printable(token) for token in tokens[:_MAX_TOKENS]]
    causal = np.tri(len(labels), dtype=bool)
    for index, block in list(weights.items())[:_MAX_BLOCKS]:
        shown = block[:_MAX_HEADS, :_MAX_TOKENS, :_MAX_TOKENS]
        figure = jattn.plot.heads(shown, queries=labels, keys=labels, mask=causal)
        figure.savefig(folder / f"attention-block-{index}.png")
