"""The tiles of a mask that holds no data, found while tracing.

A GPU waits for the host at every turn of a loop whose trip count is not known.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jattn._core.checks import Shape
from jattn._core.grid import Grid
from jattn._engine.call import Call
from jattn._engine.keys import Keys
from jattn._engine.plan.runs import EMPTY, Plan
from jattn._engine.plan.search import searched_plan
from jattn.masks._kinds import Mask


def known_tiles(mask: Mask | None, call: Call, tile: Shape) -> np.ndarray | None:
    """[n, 2]: the row and column of each tile that `mask` leaves, if that can be known now."""
    if jax.tree.leaves(mask) or call.known_offset is None:
        return None
    return _planned(mask, call.shape[-2:], call.known_offset, tile[-2:], jax.enable_x64.value)


@functools.lru_cache(maxsize=64)
def _planned(
    mask: Mask | None, lengths: Shape, offset: int, tile: Shape, x64: bool
) -> np.ndarray | None:
    def plan() -> Plan:
        zero = jnp.zeros((1, 1, 1, 1, 1))
        # Two heads show whether the mask looks at the head.
        positions = Grid((), 2, 1, *lengths).positions(jnp.int32(offset))
        unused: Any = dict.fromkeys(["bias", "score_mod", "sinks", "dropout", "precision"])
        call = Call(
            zero, Keys(zero, zero), positions, mask, scale=1.0, in_order_at=lengths, **unused
        )
        return searched_plan(call, (1, 1, *tile))

    def run() -> Plan:
        with jax.enable_x64(x64):
            return jax.device_get(jax.jit(plan)())

    with ThreadPoolExecutor(1) as thread:  # which is outside the caller's trace and mesh
        ends, cover = thread.submit(run).result()
    if len(ends) > 1:
        return None
    ends, starts = ends[0, 0], np.pad(ends[0, 0, :, :-1], [(0, 0), (1, 0)])
    runs = np.argwhere(cover[0, 0] != EMPTY)
    tiles = [(row, x) for row, run in runs for x in range(starts[row, run], ends[row, run])]
    return np.array(tiles, np.int32).reshape(-1, 2)
