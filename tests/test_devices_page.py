"""The manual's table of what `auto` does on a GPU, against `explain`."""

import itertools

import jax
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from jattn._backends.vendor import cudnn
from tests.support import gpus
from tests.support.pages import ROOT

LENGTH = 2048
CAUSAL, CAP = {"mask": masks.causal()}, {"score_mod": scores.soft_cap(30.0)}
STEP = {"q_len": 1, "q_offset": np.arange(4), "mask": masks.causal() & masks.lengths([1, 2, 3, 4])}
CALLS = {
    "no mask": [{}],
    "causal, or a window": [CAUSAL, {"mask": masks.window(255)}],
    "causal, at width 256": [CAUSAL | {"width": 256}],
    "causal, with packed documents or a mask of your own": [
        {"mask": masks.causal() & masks.segments(np.zeros((4, LENGTH), "i4"))},
        {"mask": masks.causal() & masks.from_fn(lambda h, i, j: (i - j) % 2 == 0)},
    ],
    "causal, with a bias of q's type": [CAUSAL | {"biased": True}],
    "causal, with a cap, ALiBi, sinks or dropout": [
        CAUSAL | CAP,
        CAUSAL | {"score_mod": scores.alibi(16)},
        CAUSAL | {"sinks": np.zeros(16, "f4")},
        CAUSAL | {"dropout_rate": 0.1, "rng": np.zeros(2, "u4")},
    ],
    "no mask, with a cap": [CAP],
    "one decoding step, with a cap or a window": [STEP | CAP, STEP | {"mask": masks.window(255)}],
}


def table():
    section = (ROOT / "docs" / "devices.md").read_text().split("## What `auto` does on a GPU")[1]
    lines = section[section.index("| call") :].split("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def cards_and_types(column):
    if column == "T4, or float32":
        return [("T4", "bfloat16"), ("T4", "float16"), ("A100", "float32"), ("H100", "float32")]
    cards, dtype = column.replace("RTX ", "").split(": ")
    return [(card, dtype) for card in cards.split(", ")]


def chosen(gpu, dtype, q_len=LENGTH, width=64, biased=False, **options):
    q, k = (jax.ShapeDtypeStruct((4, 16, n, width), dtype) for n in (q_len, LENGTH))
    bias = np.zeros((1, LENGTH), dtype) if biased else None
    with gpus.pretend(gpu):
        return jattn.explain(q, k, k, bias=bias, precision="default", **options).backend


@pytest.mark.parametrize("row", table())
@pytest.mark.slow
def test_auto_does_what_the_table_says(row, monkeypatch):
    monkeypatch.setattr(cudnn, "_jax_accepts", lambda width: True)
    calls = itertools.cycle(CALLS[row])  # paired with the cards, as each takes a trace
    for column, backend in table()[row].items():
        for gpu, dtype in cards_and_types(column):
            assert chosen(gpu, dtype, **next(calls)) == backend, (gpu, dtype)
