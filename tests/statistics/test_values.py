"""Every field against float64 dense weights, with NaN wherever it must not matter.

The random problems, and more cases for the loops, are in tests/slow/test_more_statistics.py.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks
from tests.backends.test_conformance import FOR_ALL, NOT_FOR_NATIVE
from tests.backends.test_selected import CASES as SELECTED
from tests.support import oracle
from tests.support.problems import Problem, normal
from tests.support.statistics_oracle import check, run


@pytest.mark.parametrize("name", FOR_ALL)
def test_the_conformance_cases_in_the_kernel(native, name):
    check(Problem(**FOR_ALL[name]), backend=native)


@pytest.mark.parametrize("backend", ["reference", "wide-tiles"])
def test_float64_with_a_modifier_and_sinks(backend):
    with jax.enable_x64():
        check(Problem(**NOT_FOR_NATIVE["float64"]), backend=backend)


def test_selected_keys_or_a_window(native):
    check(Problem(**SELECTED["blocks, or a window"]), backend=native)


def test_ties_among_selected_keys_go_to_the_earliest(native):
    q, k, mask = np.ones((1, 1, 2)), np.ones((1, 9, 2)), masks.selected([[[7, 2, 5, 2, 1, 6]]])
    assert jattn.statistics(q, k, mask=mask, top=3, backend=native).top_keys.tolist() == [
        [[1, 2, 5]]
    ]


@pytest.mark.parametrize("backend", ["reference", "small-tiles", "native"], indirect=True)
def test_ties_tiny_weights_and_nan(backend):
    q, k, bias = np.ones((3, 2, 1), "f4"), np.zeros((3, 70, 1), "f4"), np.zeros((3, 2, 70), "f4")
    bias[1] = -1000 * np.arange(69, -1, -1)  # all weights but the last round to 0
    q[2, 1] = np.nan
    mask = masks.window(66, 0)
    found = jattn.statistics(q, k, bias=bias, mask=mask, q_offset=68, top=3, backend=backend)
    assert found.top_keys[:2].tolist() == [[[2, 3, 4], [3, 4, 5]], [[68, 67, 66], [69, 68, 67]]]
    assert found.top_weights[1].tolist() == [[1, 0, 0]] * 2
    assert found.entropy[1].tolist() == [0, 0]
    # A NaN shows in its own row and in the keys that it reads, and nowhere else.
    for by_query in found.entropy, found.max_score, found.top_weights[..., 0]:
        assert np.argwhere(np.isnan(by_query)).tolist() == [[2, 1]]
    assert np.argwhere(np.isnan(found.key_mass)).tolist() == [[2, n] for n in range(3, 70)]


@pytest.mark.parametrize(("q_len", "k_len"), [(0, 17), (11, 0)])
def test_nothing_to_read(q_len, k_len):
    check(Problem(q_len=q_len, k_len=k_len, sinks=True))


def test_a_traced_offset_out_of_range_spoils_only_its_example():
    q = normal(0, 2, 1, 5, 4)
    summarize = jax.jit(lambda n: jattn.statistics(q, q, mask=masks.causal(), q_offset=n, top=1))
    found = summarize(jnp.array([0, 2**31 - 2]))
    assert (found.top_keys[0] >= 0).all() and (found.top_keys[1] == -1).all()
    for x in jax.tree.leaves(found.replace(top_keys=None)):
        assert np.isfinite(x[0]).all() and np.isnan(x[1]).all()


@pytest.mark.parametrize("backend", ["reference", "tiled"])
def test_no_gradient_flows(backend):
    problem = Problem("causal", ("t5",), bias=(1, 0, 1, 1), sinks=True)

    def loss(arrays):
        found = run(problem, arrays, backend=backend).replace(top_keys=None)
        return sum(x.sum() for x in jax.tree.leaves(found))

    for gradient in jax.tree.leaves(jax.jit(jax.grad(loss))(problem.arrays)):
        oracle.assert_close(gradient, np.zeros(gradient.shape))
