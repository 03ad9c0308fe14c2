"""From the timings of `python -m jattn`, the `backend=` that is worth writing, if there is one."""

import itertools
import math
from collections.abc import Mapping, Sequence

from jattn._check.supervisor import Row

WIN = 0.9  # some call must take at most this share of auto's time,
NOISE = 1.05  # and no call more than this


def faster_than_auto(
    speed: Sequence[Row], auto: Mapping[str, str], passed: Sequence[str]
) -> tuple[str, ...] | None:
    """One or two backends to try before "auto". `auto` says what that takes for each case."""
    timed = {(row["backend"], row["case"]): row for row in speed if row["result"] == "ok"}
    if any(("auto", case) not in timed for case in auto):
        return None

    def time_ratios(backends: tuple[str, ...]) -> list[float]:
        ratios = []
        for case, usual in auto.items():
            taker = next((name for name in backends if (name, case) in timed), usual)
            if taker != usual:
                new, old = timed[taker, case], timed["auto", case]
                ratios += [new[key] / old[key] for key in ("forward_ms", "both_ms") if old[key]]
        return ratios

    wins = {}
    for backends in (*itertools.permutations(passed, 1), *itertools.permutations(passed, 2)):
        ratios = time_ratios(backends)
        if ratios and min(ratios) <= WIN and max(ratios) <= NOISE:
            wins[backends] = math.prod(ratios)
    return (*min(wins, key=wins.__getitem__), "auto") if wins else None
