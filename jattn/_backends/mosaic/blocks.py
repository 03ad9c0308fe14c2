"""The sizes that tune the kernels, and what they cost in shared memory and registers."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

VARIABLE = "JATTN_MOSAIC_BLOCKS"
WARPGROUP_ROWS = 64  # of one tensor-core product
SHARED_BYTES = 226 * 2**10  # a block's limit, less 1 KiB for barriers
REGISTER_COLUMNS = 384  # of 64 rows of float32, which is 192 of a thread's 232 registers
WIDEST_SUMS = 256  # for one kernel to sum both dk and dv
H100_MULTIPROCESSORS = 132  # assumed when the device does not say, as in the interpreter


class Blocks(NamedTuple):
    held: int  # rows that a thread block keeps: queries, or keys in "dkv"
    step: int  # rows of the other side that it meets at a time
    stages: int  # steps in shared memory at once

    @property
    def warpgroups(self) -> int:
        return self.held // WARPGROUP_ROWS

    def __str__(self) -> str:
        return "x".join(map(str, self))

    def bytes(self, held: Iterable[int], streamed: Iterable[int]) -> int:
        """Of shared memory, for half-precision matrices of these widths."""
        return 2 * (self.held * sum(held) + self.stages * self.step * sum(streamed))


def padded_width(width: int) -> int:
    return max(1, -(-width // 64)) * 64


def choose(name: str, d_k: int, d_v: int, busy: bool) -> Blocks:
    """The user's setting, or the largest that fits. A `busy` score leaves fewer registers."""
    if given := _settings().get(name):
        return given
    roomy = name == "decode" or (name == "forward" and d_v <= 128)
    steps = (128, 64) if roomy and not busy else (64,)
    candidates = (
        Blocks(held, step, stages)
        for held in ((64,) if name == "decode" else (128, 64))
        for step in steps
        for stages in ((4, 3, 2) if step == 64 else (4, 3))
    )
    return next(each for each in candidates if fits(name, d_k, d_v, each))


def fits(name: str, d_k: int, d_v: int, blocks: Blocks) -> bool:
    """In shared memory, and with its sums and products in registers."""
    forward = name in ("forward", "decode")
    both = d_k + d_v if d_k + d_v <= WIDEST_SUMS else max(d_k, d_v)
    sums = d_v if forward else d_k if name == "dq" else both
    columns = sums + blocks.step * (1 if forward else 2)
    # A result leaves through the buffer of a held matrix, if one has its width.
    held = {d_k, d_v} if forward else (d_k, d_v)
    return columns <= REGISTER_COLUMNS and blocks.bytes(held, (d_k, d_v)) <= SHARED_BYTES


def key_splits(blocks: int, steps: int, multiprocessors: int | None) -> int:
    """Into how many parts to cut each block's steps, so that the last wave ends soonest."""
    wave = multiprocessors or H100_MULTIPROCESSORS
    start_and_end = 2  # what filling the pipeline and storing a result cost, in steps

    def duration(splits: int) -> int:
        return -(-blocks * splits // wave) * (-(-steps // splits) + start_and_end)

    return min(range(1, min(steps, wave) + 1), key=duration)


def _settings() -> dict[str, Blocks]:
    settings = {}
    for entry in os.environ.get(VARIABLE, "").replace(",", " ").split():
        # With one stage, the warpgroup that leads would wait for a buffer that the other holds.
        form = r"(forward|dq|dkv|decode)=(64|128)x(64|128|192|256)x([2-8])"
        if not (found := re.fullmatch(form, entry)):
            raise ValueError(
                f"{VARIABLE} has the entry {entry!r}. Write forward, dq, dkv or decode, then the "
                "rows held (64 or 128), the rows per step (64, 128, 192 or 256) and the stages "
                "(2 to 8), as in forward=128x128x3,dkv=128x64x4."
            )
        settings[found[1]] = Blocks(*map(int, found.groups()[1:]))
    return settings
