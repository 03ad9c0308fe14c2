"""What splash needs to know while it is traced. For the other backends these numbers are data."""

import os
from typing import NamedTuple

from jattn._core.checks import Shape


class Constants(NamedTuple):
    """Each new value compiles anew, so they are filled in only where splash may run."""

    offset: int | None = None  # q_offset
    cap: float | None = None  # of a soft cap that is the only modifier
    lengths: Shape | None = None  # the whole call's (q_len, k_len), if its keys are in order
    interpret: bool = False  # so that jit does not reuse a trace made under the other setting


def interprets() -> bool:
    """Are Pallas kernels to run in their interpreters?"""
    return os.environ.get("JATTN_INTERPRET") == "1"
