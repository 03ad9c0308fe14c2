"""Reads metrics.jsonl, which its owner may have edited. No row is dropped without a word."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from train import textfile
from train.errors import TrainError

_FIELDS = ("loss", "eval_loss", "eval_accuracy")


class Row(NamedTuple):
    step: int
    values: dict[str, float]  # NaN for a field that the row lacks
    line: str  # as written, with whatever its owner added


def read(path: Path) -> list[Row]:
    if not path.exists():
        return []
    *lines, last = "".join(textfile.read_chunks(path, zero_padded=True)).split("\n")
    last = last.rstrip("\0")
    # A kill or a full disk can cut the last row short. Its step was not saved, and is redone.
    if not (last.startswith("{") and "}" not in last):
        lines.append(last)
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                rows.append(_parse(line))
        except ValueError as error:
            raise TrainError(
                f"Line {number} of {path} {error}: {line[:80]!r}. Each line is one row, such as "
                '{"step": 20, "loss": 1.5}. Mend or delete it, then continue with --resume.'
            ) from error
    return rows


def _parse(line: str) -> Row:
    try:
        fields = json.loads(line, parse_int=float)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError("is not a JSON object")
    step = fields.get("step")
    if not (isinstance(step, float) and step.is_integer()):
        raise ValueError('has no whole number as its "step"')
    values = {name: math.nan if fields.get(name) is None else fields[name] for name in _FIELDS}
    for name, value in values.items():
        if not isinstance(value, float):
            raise ValueError(f'has no number as its "{name}"')
    return Row(int(step), values, line)
