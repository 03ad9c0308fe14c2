"""What the terminal shows."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


def printable(text: str) -> str:
    """Spell out line ends and control codes, so that a user's text cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(line: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def say_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr, flush=True)


def say_metrics(row: dict[str, float], steps: int) -> None:
    say(
        f"step {row['step']:>{len(str(steps))}}/{steps}  loss {row['loss']:.4f}  "
        f"held out: loss {row['eval_loss']:.4f}, accuracy {row['eval_accuracy']:.1%}"
    )


@contextlib.contextmanager
def progress_bar(start: int, steps: int) -> Iterator[Callable[[int, float], None]]:
    """Yield `advance(step, loss)`. The bar shows only on a terminal, below what is printed."""
    console = Console()
    if not (sys.stdout.isatty() and console.is_interactive):
        yield lambda step, loss: None
        return
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("compiling", total=steps, completed=start)
        yield lambda step, loss: bar.update(task, completed=step, description=f"loss {loss:.4f}")
