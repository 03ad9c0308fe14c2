"""Selected keys on a mesh: each device gathers for its own queries."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import P

import jattn
from jattn import masks, parallel
from tests.devices.test_data_parallel import compile_locally, mesh_of, put
from tests.support import oracle
from tests.support.problems import Problem

SHAPE = {"batch": 2, "heads": 8, "kv_heads": 2, "q_len": 12, "k_len": 20}


@pytest.mark.parametrize(("kind", "backend"), [("auto", "auto"), ("explicit", "tiled")])
def test_a_sharded_batch_and_heads_gather_nothing(kind, backend):
    problem, mesh = Problem(("selected", 5, 3, 2, "kv_head"), **SHAPE), mesh_of(kind, a=2, b=2)

    def both(q, k, v, cotangent, indices):
        mask = masks.selected(indices, q_block=5, k_block=3)
        output, pullback = jax.vjp(partial(jattn.attention, mask=mask, backend=backend), q, k, v)
        return output, *pullback(cotangent)

    arrays = *problem.arrays.values(), problem.cotangent, np.asarray(problem.jattn_mask.indices)
    arrays = put(mesh, P("a", "b"), arrays)
    output, gradients = problem.expected()
    results = compile_locally(both, *arrays)(*arrays)
    for got, wanted in zip(results, (output, *gradients.values()), strict=True):
        oracle.assert_close(got, wanted)


@pytest.mark.parametrize("axis", ["seq_axis", "head_axis"])
def test_shares_that_cut_through_a_block_of_queries_or_a_group_of_heads(axis):
    problem = Problem(("|", ("selected", 5, 3, 2, "kv_head"), ("window", 1, 0)), **SHAPE)
    attention = partial(parallel.attention, mesh=mesh_of("explicit", a=4), **{axis: "a"})
    problem.check(problem.poisoned(), attention=attention)
