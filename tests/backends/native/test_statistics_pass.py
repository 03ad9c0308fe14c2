"""The C++ pass for statistics, in each build, at the shapes that take its different paths."""

import jax
import numpy as np
import pytest

from jattn import masks
from jattn._backends.native import backend
from jattn._core.statistics import Request
from jattn._dispatch.options import Options
from jattn._engine.keys import Keys
from tests.support.problems import Problem, normal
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


def test_it_computes_only_the_tiles_that_the_forward_pass_does():
    @jax.jit
    def count(q, options):
        call = options.on_grid(q, Keys(q, q))
        _, peak, total = backend.forward(call)
        results = {"entropy": peak, "visits": jax.ShapeDtypeStruct((1, 1, 1, 1, 2), "int32")}
        found = backend.statistics(call, peak, total, Request.of(call.shape, 1, 1), results)
        return found["visits"].ravel(), backend.visits(call)

    ours, forward = count(normal(0, 3, 320, 4), Options.of((320,), mask=masks.window(10)))
    assert ours.tolist() == forward.tolist() == [3 * 9, 3 * 9]
