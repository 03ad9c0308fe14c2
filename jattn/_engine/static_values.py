"""What splash needs to know while it is traced. For the other backends these numbers are data."""

import os
from numbers import Integral
from typing import Any, NamedTuple

from jax.export import is_symbolic_dim

from jattn._engine.device import target
from jattn.scores._kinds import CAPS, SoftCap

# Shorter sequences fill too few blocks to keep splash busy, so `auto` leaves them to XLA.
SPLASH_LENGTH = 1024


class StaticValues(NamedTuple):
    """Each new value compiles anew, so they are filled in only where splash may run."""

    offset: int | None = None  # q_offset; 0 is filled in for every backend
    cap: float | None = None  # of a soft cap that is the only modifier
    interpret: bool = False  # so that jit does not reuse a trace made under the other setting

    @classmethod
    def of(cls, backend: Any, q_len: int, q_offset: Any, score_mod: Any) -> "StaticValues":
        """From a caller's own values."""
        names = backend if isinstance(backend, tuple) else (backend,)
        long = "auto" in names and not is_symbolic_dim(q_len) and q_len >= SPLASH_LENGTH
        if "splash" not in names and not (long and target().platform == "tpu"):
            return cls(interpret=interprets())
        offset = int(q_offset) if isinstance(q_offset, Integral) and q_offset else None
        parts, cap = [] if score_mod is None else list(score_mod.parts()), None
        if [type(each) for each in parts] == [SoftCap] and isinstance(parts[0].cap, float):
            cap = min(max(abs(parts[0].cap), CAPS[0]), CAPS[1])
        return cls(offset, cap, interprets())


def interprets() -> bool:
    """Are Pallas kernels to run in their interpreters?"""
    return os.environ.get("JATTN_INTERPRET") == "1"
