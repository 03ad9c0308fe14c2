"""Every field against float64 dense weights, with NaN wherever it must not matter."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jattn
from jattn import masks
from jattn._dispatch.options import Options
from jattn._dispatch.statistics import statistics_of
from tests.backends.test_conformance import FOR_ALL, NOT_FOR_NATIVE
from tests.backends.test_properties import FLOATS, expressions, problems
from tests.backends.test_selected import CASES as SELECTED
from tests.backends.test_selected import SMALL
from tests.support import oracle
from tests.support.problems import Problem, normal
from tests.support.statistics_oracle import assert_matches, check, run

PURE_JAX = ["small-tiles", "wide-tiles", "reference"]
MODIFIERS = ["cap", "alibi", "t5", "t5_causal", "tilt"]
FEWER = settings(max_examples=settings.default.max_examples // 2)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *zip(FOR_ALL | NOT_FOR_NATIVE, itertools.cycle(PURE_JAX)),
        *zip(FOR_ALL, itertools.repeat("native")),
    ],
    indirect=["backend"],
)
def test_the_conformance_cases(name, backend):
    with jax.enable_x64(name == "float64"):
        check(Problem(**(FOR_ALL | NOT_FOR_NATIVE)[name]), backend=backend)


@FEWER
@given(
    problems([11, 13, 9, 10, 8, 6, 5, 4, 1, 0], expressions, MODIFIERS, [*FLOATS, np.float64]),
    st.sampled_from(PURE_JAX),
    st.sampled_from([3, 1, 7, 20]),
    st.sampled_from([4, 1, 2, 7, 256]),
)
def test_random_problems_in_pure_jax(drawn, backend, top, map_size):
    with jax.enable_x64(drawn["dtype"] == np.float64):
        check(Problem(**drawn), top, map_size, backend=backend)


@pytest.mark.usefixtures("native")
@FEWER
@given(
    problems([65, 129, 63, 64, 128, 200, 17, 3, 1, 0], expressions, MODIFIERS, FLOATS),
    st.sampled_from([8, 1, 3, 70]),
    st.sampled_from([10, 1, 2, 33, 256]),
)
def test_random_problems_in_the_kernel(drawn, top, map_size):
    check(Problem(**drawn), top, map_size, backend="native")


def test_real_tiles_at_lengths_that_they_do_not_divide():
    sizes = {"q_len": 531, "k_len": 1061, "heads": 2, "kv_heads": 1}
    check(Problem(("&", "causal", "segments"), q_offset=500, **sizes), 8, 37, backend="tiled")


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *zip(SMALL, itertools.cycle(["small-tiles", "wide-tiles"])),
        *zip(SELECTED, itertools.repeat("native")),
    ],
    indirect=["backend"],
)
def test_selected_keys(name, backend):
    check(Problem(**SELECTED[name]), backend=backend)


@pytest.mark.parametrize("backend", ["small-tiles", "native"], indirect=True)
def test_ties_among_selected_keys_go_to_the_earliest(backend):
    q, k, mask = np.ones((1, 1, 2)), np.ones((1, 9, 2)), masks.selected([[[7, 2, 5, 2, 1, 6]]])
    assert jattn.statistics(q, k, mask=mask, top=3, backend=backend).top_keys.tolist() == [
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


@pytest.mark.parametrize("backend", ["small-tiles", "native"], indirect=True)
def test_int8_keys_in_pages(backend):
    problem, rng = Problem("causal", k_len=72, q_offset=50), np.random.default_rng(0)
    pool = rng.integers(-127, 128, (3, 20, 8, 8)).astype("i1")  # [kv_heads, pages, slots, d_k]
    scales = rng.uniform(0.005, 0.02, pool.shape[:-1]).astype("f4")
    table = rng.permutation(20)[:18].reshape(2, 9).astype("i4")
    keys = (pool * scales[..., None])[:, table].swapaxes(0, 1)
    problem.arrays["k"] = keys.reshape(2, 3, 72, 8)
    options = Options.of((2, 11), backend=backend, **problem.options({}))
    options = options.replace(k_scale=scales, page_table=table)
    assert_matches(statistics_of(problem.arrays["q"], pool, options, 3, 5), problem, 3, 5)


@pytest.mark.parametrize(("q_len", "k_len"), [(0, 17), (11, 0)])
def test_nothing_to_read(q_len, k_len):
    check(Problem(q_len=q_len, k_len=k_len, sinks=True))


@pytest.mark.parametrize("backend", ["wide-tiles", "native"], indirect=True)
def test_vmap_with_shared_keys_and_a_mapped_mask(backend):
    problem = Problem(batch=4, sinks=True)
    q, k, n = problem.arrays["q"], problem.arrays["k"][0], np.array([17, 0, 4, 9])
    problem.arrays["k"], problem.allowed = k[None], np.arange(17) < n[:, None, None, None]

    def one(q, n):
        options = {"mask": masks.lengths(n), "sinks": problem.arrays["sinks"], "backend": backend}
        return jattn.statistics(q, k, top=3, map_size=5, **options)

    assert_matches(jax.jit(jax.vmap(one))(q, n), problem, 3, 5)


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
