"""What is decided about a call before a kernel runs: the sizes, and which keys to distrust."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jattn._backends.mosaic.blocks import WIDEST_SUMS, Blocks, choose, padded_width
from jattn._backends.mosaic.formula import Formula
from jattn._core.checks import Shape
from jattn._engine.call import FEW_QUERIES, Call
from jattn._engine.plan.search import BlockList, key_blocks, query_blocks

MANY_OPERATIONS = 32  # on each score; dropout alone takes about 20


def forward_name(call: Call) -> str:
    return "decode" if call.shape[-2] <= FEW_QUERIES else "forward"


def widths(call: Call) -> tuple[int, int]:
    return padded_width(call.k.shape[-1]), padded_width(call.v.shape[-1])


def blocks(name: str, call: Call, formula: Formula) -> Blocks:
    busy = len(formula.operations) > MANY_OPERATIONS or any(x.per_score for x in formula.inputs)
    return choose(name, *widths(call), busy)


def tile(name: str, call: Call, blocks: Blocks) -> Shape:
    """The part of the grid that one entry of the plan stands for."""
    *outer, group, q_len, _ = call.shape
    inner = {
        "decode": (group, q_len, blocks.step),
        "dkv": (group, blocks.step, blocks.held),
    }.get(name, (1, blocks.held, blocks.step))
    return (*[1] * len(outer), *inner)


def streamed_blocks(name: str, call: Call, blocks: Blocks) -> BlockList:
    """For each block that a kernel holds, those that it streams."""
    find = query_blocks if name == "dkv" else key_blocks
    return find(call, tile(name, call, blocks), "cuda")


def together(names: Sequence[str], call: Call) -> list[Sequence[str]]:
    """Which of dk and dv one kernel sums. Wide ones do not fit in the registers side by side."""
    return (
        [names]
        if len(names) == 2 and sum(widths(call)) <= WIDEST_SUMS
        else [[name] for name in names]
    )


def unread_keys(call: Call) -> Array | None:
    """With few queries, this is cheaper to find than `not_finite`, which reads every key."""
    if (mask := call.readable()) is None:
        return None
    return ~mask.allows(call.positions).any((-3, -2), keepdims=True)


def not_finite(call: Call, x: Array) -> Array | None:
    """The keys that hold NaN or infinity in x, unless all keys are known to be read."""
    if call.readable() is None or call.all_read:
        return None
    return ~jnp.isfinite(x).all(-1)
