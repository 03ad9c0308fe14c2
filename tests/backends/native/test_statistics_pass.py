"""The C++ pass for statistics, in each build, at the shapes that take its different paths."""

import jax
import numpy as np
import pytest

from tests.support.problems import Problem
from tests.support.statistics_oracle import assert_matches, run

SHAPES = {
    "one head between threads": {"heads": 1, "kv_heads": 1, "q_len": 601, "k_len": 723},
    "heads that share a tile": {"heads": 14, "kv_heads": 2, "q_len": 13, "k_len": 150},
    "one query": {"heads": 3, "kv_heads": 1, "q_len": 1, "k_len": 333},
}


@pytest.mark.parametrize("name", SHAPES)
def test_matches_the_oracle_and_repeats_bit_for_bit(isa, name):
    problem = Problem(("&", "causal", "padding"), batch=1, d_k=19, q_offset=120, **SHAPES[name])
    summarize = jax.jit(lambda arrays: run(problem, arrays, top=5, map_size=29, backend="native"))
    first, *others = (summarize(problem.poisoned()) for _ in range(4))
    assert_matches(first, problem, 5, 29)
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, other, first)
