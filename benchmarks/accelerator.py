"""The suites for a GPU or TPU."""

from dataclasses import replace

from benchmarks.peers import Case
from benchmarks.suites import Bench, Races


def accelerator(bench: Bench) -> Races:
    """bfloat16, beside cuDNN, Flax and PyTorch"""
    for case in (
        Case((8, 16, 2048, 128)),
        Case((8, 16, 2048, 128), "causal"),
        Case((2, 32, 4096, 64), "causal", keys=(8, 4096)),
        Case((1, 16, 8192, 128), "window"),
    ):
        # Flax has no grouped heads.
        names = ["cudnn", "pytorch"] if case.keys else ["cudnn", "pytorch", "flax"]
        yield from bench.attention(replace(case, dtype="bfloat16"), names)


ACCELERATOR_SUITES = (accelerator,)
