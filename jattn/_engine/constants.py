"""What splash needs to know while it is traced. For the other backends these numbers are data."""

import os
from typing import NamedTuple


class Constants(NamedTuple):
    """Each new value compiles anew, so they are filled in only where splash may run."""

    offset: int | None = None  # q_offset; 0 is filled in for every backend
    cap: float | None = None  # of a soft cap that is the only modifier
    interpret: bool = False  # so that jit does not reuse a trace made under the other setting


def interprets() -> bool:
    """Are Pallas kernels to run in their interpreters?"""
    return os.environ.get("JATTN_INTERPRET") == "1"
