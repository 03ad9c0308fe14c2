"""mosaic against the oracle. In the interpreter, each new kernel takes seconds to set up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from jattn._backends.mosaic import blocks, plan
from jattn._dispatch import choice
from jattn._engine.plan.runs import EMPTY, FULL, PARTIAL
from jattn._engine.plan.search import BlockList
from tests.backends import test_conformance as conformance
from tests.backends import test_edge_cases as edge_cases
from tests.support import functions, oracle
from tests.support.mosaic import as_mosaic_takes_it, check, has_hopper, mosaic  # noqa: F401
from tests.support.problems import Problem, normal

pytestmark = [pytest.mark.new_jax, pytest.mark.usefixtures("mosaic")]

ONE_GROUP = {"batch": 1, "heads": 2, "kv_heads": 1}
MANY_TILES = {
    "packed": {"mask": ("&", "segments", "causal"), "modifiers": ("alibi", "cap")},
    "rows without tiles": {"mask": ("window", 200, 0), "q_offset": -140, "dtype": np.float16},
    "wide": {
        "mask": ("&", "padding", "matrix"),
        "bias": (0, 1, 1, 1),
        "d_k": 200,
        "d_v": 130,
        "q_len": 70,
        "k_len": 150,
    },
}


@pytest.mark.parametrize("q_len", [11, 150])  # for its decoding kernel, and its forward one
@pytest.mark.parametrize("name", conformance.FOR_ALL)
def test_the_conformance_cases(name, q_len):
    """The interpreter's time goes by the number of thread blocks, so it gets two heads."""
    case = {"q_len": q_len, "k_len": q_len + 6} | as_mosaic_takes_it(conformance.FOR_ALL[name])
    if not has_hopper():
        case |= {"heads": 2, "kv_heads": 2 if case.get("kv_heads") == 6 else 1}
    check(Problem(**case))


@pytest.mark.parametrize(
    "case",
    [
        {"mask": ("&", "chunked", "traced_window"), "q_offset": np.array([-4, 6]), "sinks": True},
        conformance.FOR_ALL["or, not, from_fn"] | {"modifiers": ("cap",), "bias": (1, 0, 0, 1)},
    ],
    ids=["intervals and sinks", "functions and a bias"],
)
def test_few_queries(case):
    """With two heads, as the interpreter's time goes by the number of thread blocks."""
    check(Problem(**as_mosaic_takes_it(case | {"heads": 2, "kv_heads": 1})))


@pytest.mark.parametrize("name", MANY_TILES)
def test_many_tiles_at_lengths_that_they_do_not_divide(name):
    sizes = {"dtype": jnp.bfloat16, "q_len": 291, "k_len": 395, "q_offset": 100}
    check(Problem(**ONE_GROUP | sizes | MANY_TILES[name]))


def test_dropout_with_buffers_that_are_reused(monkeypatch):
    monkeypatch.setenv(blocks.VARIABLE, "forward=128x64x2,dq=64x64x2,dkv=128x64x2")
    problem = Problem("causal", q_len=200, k_len=200, q_offset=None, dtype=np.float16, **ONE_GROUP)
    options = {"dropout_rate": 0.25, "rng": jax.random.key(1)}
    keep = (conformance.kept(problem, backend="reference", **options) > 0) / 0.75
    check(problem, keep=keep, **options)


@pytest.mark.parametrize(("heads", "q_len"), [(6, 1), (6, 25)])
def test_decoding_splits_the_keys(heads, q_len):
    """Three heads of 25 queries are more rows than one block holds."""
    problem = Problem(
        ("&", "causal", "padding"),
        ("alibi",),
        q_offset=np.array([600, 20]),
        dtype=jnp.bfloat16,
        heads=heads,
        kv_heads=2,
        q_len=q_len,
        k_len=700,
    )
    output = problem.run(problem.poisoned(), backend="mosaic")
    oracle.assert_close(output, problem.expected()[0], problem.dtype)


def test_a_prompt_and_a_step_through_a_cache():
    q, k, v = (normal(seed, 2, heads, 10, 8, dtype="f2") for seed, heads in enumerate((3, 1, 1)))
    cache = jattn.KVCache.create(batch=2, capacity=13, num_kv_heads=1, d_k=8, dtype="float16")
    expected, _ = oracle.attention(q, k, v, allowed=np.tri(10, dtype=bool))
    for tokens in slice(0, 9), slice(9, 10):
        output, cache = jattn.decode(*(x[:, :, tokens] for x in (q, k, v)), cache, backend="mosaic")
        oracle.assert_close(output, expected[:, :, tokens], np.float16)


def test_the_gradient_of_a_bias_comes_from_the_loops():
    problem = Problem("causal", bias=(0, 1, 1, 1), dtype=jnp.bfloat16, q_len=40, **ONE_GROUP)
    problem.check(problem.poisoned(), backend="mosaic")


def test_every_operation_and_the_gradient_of_the_log_sum_exp():
    q, k, v = normal(0, 3, 2, 70, 8, dtype="f2")
    mask = masks.from_fn(functions.intricate_mask, np.arange(70) // 30)
    score_mod = scores.from_fn(functions.intricate_modifier, np.array([0.5, -0.25], "f4"))

    def results(backend, q):
        outputs, pullback = jax.vjp(
            lambda q: jattn.attention(
                q, k, v, mask=mask, score_mod=score_mod, return_lse=True, backend=backend
            ),
            q,
        )
        return *outputs, *pullback((outputs[0], jnp.ones_like(outputs[1])))

    run = jax.jit(results, static_argnums=0)
    for got, expected in zip(run("mosaic", q), run("reference", q.astype("f4")), strict=True):
        oracle.assert_close(got, expected, np.float16)


def test_log1p_and_expm1_keep_a_tiny_argument():
    q, k, v = normal(0, 3, 1, 40, 8, dtype="f2")
    same = scores.from_fn(lambda s, *_: (jnp.log1p(1e-8 * s) + jnp.expm1(1e-8 * s)) * 5e7)
    output = jattn.attention(q, k, v, score_mod=same, backend="mosaic")
    oracle.assert_close(output, oracle.attention(q, k, v)[0], np.float16)


class InHalf:
    """Lets tests that are written in float32 reach mosaic."""

    def refusal(self, call, device):
        return None

    drawback = refusal

    def run(self, call):
        if call.q.dtype == jnp.float32:
            call = call.with_arrays(**{x: getattr(call, x).astype(jnp.float16) for x in "qkv"})
        return choice.run("mosaic", call)


@pytest.mark.parametrize(
    "test",
    [
        conformance.test_batch_axes_may_be_none_or_many_and_share_keys,
        edge_cases.test_an_empty_row_is_exactly_zero_whatever_other_rows_read,
        edge_cases.test_a_nan_in_a_key_that_is_read_shows,
        edge_cases.test_offset_and_window_edges,
        edge_cases.test_a_finite_minus_infinity_leaks_no_future_and_has_right_gradients,
        edge_cases.test_a_cap_does_not_unmask,
        edge_cases.test_float16_scores_do_not_overflow,
        edge_cases.test_bfloat16_scores_are_not_rounded,
        edge_cases.test_neighbouring_query_heads_share_a_key_head,
    ],
)
def test_edge_case(test, monkeypatch):
    assert_close = oracle.assert_close
    monkeypatch.setattr(oracle, "assert_close", lambda a, b, *_: assert_close(a, b, np.float16))
    monkeypatch.setitem(choice.BACKENDS, "mosaic in half", InHalf)
    test("mosaic in half")


@pytest.mark.parametrize("sizes", [(2, 3, 0), (2, 0, 3), (0, 3, 3)])
def test_nothing_there(sizes, monkeypatch):
    monkeypatch.setitem(choice.BACKENDS, "mosaic in half", InHalf)
    edge_cases.test_nothing_there("mosaic in half", *sizes)


def test_a_nan_that_is_read_in_a_partial_tile_shows_only_there():
    q, k, v = normal(0, 3, 1, 100, 8, dtype="f2")
    v[0, 70, 3] = np.nan
    mask = masks.segments(np.arange(100) // 60)
    output = jattn.attention(q, k, v, mask=mask, backend="mosaic")
    assert np.isfinite(output[0, :60]).all() and np.isnan(output[0, 60:, 3]).all()


def test_it_skips_empty_tiles_and_masks_only_partial_ones(monkeypatch):
    """A table that contradicts the mask shows which of the two each tile goes by."""
    table = np.array([[FULL, EMPTY], [PARTIAL, FULL]], np.int8)

    def listed(name, *_):
        arrays = np.int32([[0, 1], [0, 1]]), table.T if name == "dkv" else table
        return BlockList(*(jnp.asarray(x[None, None, None]) for x in arrays))

    monkeypatch.setattr(plan, "streamed_blocks", listed)
    monkeypatch.setenv(blocks.VARIABLE, "forward=64x64x2,dq=64x64x2,dkv=64x64x2")
    problem = Problem("matrix", q_len=128, k_len=128, dtype=jnp.bfloat16, **ONE_GROUP)
    cells = table.repeat(64, 0).repeat(64, 1)
    problem.allowed = np.where(cells == PARTIAL, problem.allowed, cells == FULL)
    check(problem)


def test_causal_keys_beyond_the_last_query_are_not_read():
    problem = Problem("causal", q_offset=0, q_len=40, k_len=50, dtype=jnp.bfloat16, **ONE_GROUP)
    check(problem, by_kernel="q")


def test_vmap_over_the_cotangent_alone():
    q, k, v, *cotangents = normal(0, 5, 1, 7, 4, dtype="f2")
    _, pullback = jax.vjp(lambda v: jattn.attention(q, k, v, backend="mosaic"), v)
    expected = [oracle.attention(q, k, v)[1](each)["v"] for each in cotangents]
    oracle.assert_close(jax.vmap(pullback)(np.stack(cotangents))[0], expected, np.float16)


def test_a_huge_score_meets_its_own_peak():
    """q . k is exact here in any order of adding, so only the scaling rounds."""
    q, k, v = normal(0, 3, 1, 64, 128, dtype=jnp.bfloat16)
    q, k = (((x.astype("f4") * 8).round() * 2**14).astype(x.dtype) for x in (q, k))
    output, pullback = jax.vjp(lambda v: jattn.attention(q, k, v, backend="mosaic"), v)
    expected, gradients = oracle.attention(q, k, v)
    oracle.assert_close(output, expected, jnp.bfloat16)
    oracle.assert_close(pullback(v)[0], gradients(v)["v"], jnp.bfloat16)
