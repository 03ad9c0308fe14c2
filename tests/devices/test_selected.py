"""Selected keys on a mesh: each device gathers for its own queries."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import P

import jattn
from jattn import masks, parallel
from tests.devices.test_data_parallel import compile_locally, mesh_of, put
from tests.support import indexer, oracle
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


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_select_keys_sums_over_heads_that_lie_on_several_devices(kind):
    q, k, weights = indexer.whole_numbers((2,), 4, 12, 20, 6)
    mesh = mesh_of(kind, a=2, b=2)
    arrays = put(mesh, P("a", "b"), q), put(mesh, P("a"), k), put(mesh, P("a", "b"), weights)
    found = jax.jit(partial(jattn.select_keys, top=5, mask=masks.causal(), q_offset=8))(*arrays)
    allowed = np.tri(12, 20, 8, bool)
    np.testing.assert_array_equal(found, indexer.expected(q, k, weights, 5, allowed))


@pytest.mark.parametrize("n", [2, 60])  # gathered, and as a mask
def test_the_compiler_splits_queries_with_a_short_last_block(n):
    problem = Problem(("selected", 6, 1, n, "kv_head"), **SHAPE | {"q_len": 22, "k_len": 90})
    mesh = mesh_of("auto", a=2)
    arrays = put(mesh, P(), problem.arrays) | {
        "q": put(mesh, P(None, None, "a"), problem.arrays["q"])
    }
    problem.check(arrays)


LONG = ("selected", 1, 1, 300, "all")


@pytest.mark.parametrize("mask", [LONG, ("~", LONG), ("|", LONG, ("selected", 2, 1, 301, "all"))])
def test_lists_too_long_for_the_kernel_to_compare_on_a_split_sequence(mask):
    problem, mesh = Problem(mask, **SHAPE | {"q_len": 24, "k_len": 604}), mesh_of("explicit", a=4)
    backend = "native", "tiled"
    attention = partial(parallel.attention, mesh=mesh, seq_axis="a")
    problem.check(problem.poisoned(), attention=attention, backend=backend)
    for each in mesh, mesh_of("auto", a=4):
        problem.check(put(each, P(None, None, "a"), problem.arrays), backend=backend)
