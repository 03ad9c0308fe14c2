"""`from_torch`, on state dicts written here."""

import numpy as np
import pytest

from jattn import convert, masks
from tests.support.checkpoints import (
    CAUSAL,
    HEADS,
    X,
    assert_computes,
    attend,
    linear,
    normal,
    random_weights,
)


def test_torch_joined_projections():
    state = random_weights(
        in_proj_weight=(72, 24), in_proj_bias=72, out_proj__weight=(24, 24), out_proj__bias=24
    )
    q, k, v = np.split(X @ state["in_proj_weight"].T + state["in_proj_bias"], 3, axis=-1)
    expected = linear(state, "out_proj", attend(q, k, v, CAUSAL))
    assert_computes(convert.from_torch(state, HEADS), expected, mask=masks.causal())


def test_torch_narrower_context_without_biases():
    shapes = {"q_proj_weight": (24, 24), "k_proj_weight": (24, 9), "v_proj_weight": (24, 9)}
    state, context = random_weights(**shapes, out_proj__weight=(24, 24)), normal(5, 9)
    q, k, v = (x @ state[name].T for x, name in zip((X, context, context), shapes, strict=True))
    expected = linear(state, "out_proj", attend(q, k, v))
    assert_computes(convert.from_torch(state, HEADS), expected, context)


@pytest.mark.parametrize(
    ("shapes", "heads", "message"),
    [
        ({"in_proj_weight": (72, 24), "bias_k": (1, 1, 24)}, 4, "add_bias_kv"),
        ({"in_proj_weight": (72, 24), "gate": 24}, 4, "unknown weights .'gate'"),
        ({}, 4, "missing weights .'in_proj_weight'"),
        ({"in_proj_weight": (48, 24)}, 4, r"in_proj_weight.*\(48, 24\)"),
        ({"in_proj_weight": (72, 24)}, 5, "num_heads.*24, got 5"),
        ({f"{n}_proj_weight": (24, d) for n, d in zip("qkv", (24, 9, 8), strict=True)}, 4, "vdim"),
    ],
)
def test_torch_refusals(shapes, heads, message):
    with pytest.raises(ValueError, match=message):
        convert.from_torch(random_weights(**shapes, out_proj__weight=(24, 24)), heads)
