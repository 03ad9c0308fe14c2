"""Reads text the same way whichever editor or system saved it."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from train.errors import TrainError

_CHUNK = 1 << 20


def read_chunks(path: Path, zero_padded: bool = False) -> Iterator[str]:
    """Yield the text with no byte-order mark, and with a line feed for every kind of line end.

    Bytes that are not UTF-8 come through as surrogate escapes, for the caller to judge.
    `zero_padded` allows NUL bytes at the end, which a power cut can leave after an append.
    """
    with path.open("rb") as file:
        start = file.peek(4).rstrip(b"\0") if zero_padded else file.peek(4)
        encoding = json.detect_encoding(start)  # it names these two only after a byte-order mark
        if encoding not in ("utf-16", "utf-32") and b"\0" in start:
            raise TrainError(
                f"{path} has NUL bytes, so it is binary, compressed, or UTF-16 with no "
                "byte-order mark. Save it as UTF-8 text."
            )
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            try:
                while chunk := text.read(_CHUNK):
                    yield chunk
            except UnicodeError as error:
                raise TrainError(
                    f"{path} starts as {encoding.upper()} but is damaged. Save it as UTF-8 text."
                ) from error


def is_unicode(text: str) -> bool:
    """Whether `text` is free of the surrogate escapes that stand for undecodable bytes."""
    return not re.search("[\ud800-\udfff]", text)
