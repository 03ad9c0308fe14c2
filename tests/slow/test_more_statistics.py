"""More statistics against float64 dense weights: the cases that take long to compile."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jattn
from jattn import masks
from jattn._dispatch.options import Options
from jattn._dispatch.statistics import attend_with_statistics, statistics_of
from jattn._engine.keys import Keys
from tests.backends.test_conformance import FOR_ALL
from tests.backends.test_properties import FLOATS, expressions, problems
from tests.backends.test_selected import CASES as SELECTED
from tests.backends.test_selected import SMALL
from tests.support import oracle
from tests.support.problems import Problem
from tests.support.statistics_oracle import assert_matches, check, run

PURE_JAX = ["small-tiles", "wide-tiles", "reference"]
MODIFIERS = ["cap", "alibi", "t5", "t5_causal", "tilt"]
CAUSAL = masks.causal()


@pytest.mark.parametrize(("name", "backend"), list(zip(FOR_ALL, itertools.cycle(PURE_JAX))))
def test_the_conformance_cases_in_pure_jax(name, backend):
    check(Problem(**FOR_ALL[name]), backend=backend)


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
def test_int8_keys_in_pages(backend):
    problem, rng = Problem("causal", k_len=72, q_offset=50), np.random.default_rng(0)
    pool = rng.integers(-127, 128, (3, 20, 8, 8)).astype("i1")  # [kv_heads, pages, slots, d_k]
    scales = rng.uniform(0.005, 0.02, pool.shape[:-1]).astype("f4")
    table = rng.permutation(20)[:18].reshape(2, 9).astype("i4")
    keys = (pool * scales[..., None])[:, table].swapaxes(0, 1)
    problem.arrays["k"] = keys.reshape(2, 3, 72, 8)
    options = Options.of((2, 11), backend=backend, **problem.options({}))
    keys = Keys(pool, pool, scales, scales, table)
    assert_matches(statistics_of(problem.arrays["q"], keys, options, 3, 5), problem, 3, 5)


@pytest.mark.parametrize("backend", ["wide-tiles", "native"], indirect=True)
def test_vmap_with_shared_keys_and_a_mapped_mask(backend):
    problem = Problem(batch=4, sinks=True)
    q, k, n = problem.arrays["q"], problem.arrays["k"][0], np.array([17, 0, 4, 9])
    problem.arrays["k"], problem.allowed = k[None], np.arange(17) < n[:, None, None, None]

    def one(q, n):
        options = {"mask": masks.lengths(n), "sinks": problem.arrays["sinks"], "backend": backend}
        return jattn.statistics(q, k, top=3, map_size=5, **options)

    assert_matches(jax.jit(jax.vmap(one))(q, n), problem, 3, 5)


@pytest.mark.parametrize("backend", ["small-tiles", "native"], indirect=True)
def test_a_few_fields_alone_are_the_same(backend):
    problem = Problem("causal")
    whole = run(problem, problem.arrays, top=3, backend=backend)
    for fields in ("key_mass", "top_keys"), ("entropy",), ("top_weights", "weight_map"):

        def some(arrays, fields=fields):
            found = run(problem, arrays, top=3, backend=backend)
            return [getattr(found, field) for field in fields]

        program = jax.jit(some).lower(problem.arrays)
        ranks = backend != "native" and fields != ("entropy",)
        assert ("top_k" in program.as_text().replace("top_keys", "")) == ranks
        for field, found in zip(fields, program.compile()(problem.arrays), strict=True):
            oracle.assert_close(found, getattr(whole, field))


@pytest.mark.usefixtures("cudnn_values")
def test_the_loops_stand_in_for_a_kernel_without_the_pass():
    problem = Problem(d_v=8, dtype=jnp.bfloat16)
    qkv = [problem.arrays[name] for name in "qkv"]
    _, found = attend_with_statistics(
        qkv[0], Keys(*qkv[1:]), Options.of((2, 11), backend="cudnn"), 3, 5
    )
    assert_matches(found, problem, 3, 5)
    check(problem, backend=("cudnn", "auto"))


def test_symbolic_sizes_export():
    shape = jax.export.symbolic_shape("batch, 6, length, 8")
    summarize = jax.jit(lambda q: jattn.statistics(q, q, mask=CAUSAL, top=3, map_size=5))
    exported = jax.export.export(summarize)(jax.ShapeDtypeStruct(shape, jnp.float32))
    problem = Problem("causal", kv_heads=6, k_len=11, q_offset=0)
    problem.arrays["k"] = problem.arrays["q"]
    assert_matches(exported.call(problem.arrays["q"]), problem, 3, 5)
