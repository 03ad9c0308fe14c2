"""The adapter around splash attention, in Pallas's interpreter unless there is a TPU."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pallas_tpu

import jattn
from jattn import masks, scores
from jattn._backends.vendor.splash import adapter
from jattn._core.grid import ungroup_heads
from jattn._dispatch.options import Options
from jattn._engine.keys import Keys
from tests.backends import test_conformance as conformance
from tests.backends import test_edge_cases as edge_cases
from tests.support import layers, oracle
from tests.support.problems import Problem, normal
from tests.support.tpu import pretend

SEVERAL_BLOCKS = {"heads": 2, "kv_heads": 1, "q_len": 300, "k_len": 420}
CASES = {
    "an offset before the first key": {"mask": "causal", "q_offset": -4, "modifiers": ("cap",)},
    "no key in reach": {"mask": ("window", 2, 0), "q_offset": 1000},
    "causal, with no ids": {"mask": "causal", "q_len": 17, "q_offset": None, "sinks": True},
    "one query": {"mask": "causal", "q_len": 1, "q_offset": 16},
    "two kinds of segments": {"mask": ("&", ("&", "segments", "scattered_segments"), "padding")},
    "bfloat16": {"mask": ("&", "causal", "lengths"), "dtype": jnp.bfloat16, "sinks": True},
    "whole blocks of empty rows": {"mask": ("window", 40, 5), "q_offset": -150, **SEVERAL_BLOCKS},
    "packed": {"mask": ("&", ("&", "causal", "segments"), "lengths"), "seed": 1, **SEVERAL_BLOCKS},
    "no padding": {"mask": "causal", "q_offset": 128, "q_len": 128, "k_len": 256, "d_v": 70},
}
# Of the conformance suite, it takes these and refuses the others.
CONFORMING = ("plain", "window and lengths", "packed, with sinks")


@pytest.mark.parametrize("name", [*CASES, *CONFORMING])
@pytest.mark.slow
def test_matches_the_oracle(splash, name):
    problem = Problem(**(CASES | conformance.FOR_ALL)[name])
    precision = "default" if problem.dtype == jnp.bfloat16 else "highest"
    problem.check(problem.poisoned(), backend=splash, precision=precision)


@pytest.mark.parametrize("name", [x for x in conformance.FOR_ALL if x not in CONFORMING])
def test_refuses_the_rest_of_the_conformance_suite(splash, name):
    problem = Problem(**conformance.FOR_ALL[name])
    with pytest.raises(ValueError, match="backend='splash' cannot take this call"):
        problem.run(problem.arrays, backend=splash)


@pytest.mark.parametrize(
    "test",
    [
        conformance.test_batch_axes_may_be_none_or_many_and_share_keys,
        conformance.test_a_traced_scale_gets_its_gradient,
        edge_cases.test_a_nan_in_a_key_that_is_read_shows,
        edge_cases.test_offset_and_window_edges,
        edge_cases.test_bfloat16_scores_are_not_rounded,
        edge_cases.test_neighbouring_query_heads_share_a_key_head,
    ],
    ids=lambda test: test.__name__,
)
@pytest.mark.slow
def test_the_shared_cases_that_it_takes(splash, test):
    test(splash)


def test_an_empty_row_is_exactly_zero_whatever_other_rows_read(splash):
    q, k, v = normal(0, 3, 2, 3, 4)
    v[:, 0] = np.nan
    options = {"mask": masks.causal(), "q_offset": -2, "backend": splash}
    output, pullback = jax.vjp(lambda q: jattn.attention(q, k, v, **options), q)
    assert (output[:, :2] == 0).all()
    assert (pullback(np.ones_like(q))[0][:, :2] == 0).all()
    assert np.isnan(output[:, 2]).all()


def test_chunks_with_an_offset_and_a_flag_per_key(splash):
    problem = Problem(q_offset=-2)
    flags = problem.rng.random((2, 1, 1, 17)) < 0.8
    problem.jattn_mask = masks.chunked(4) & flags
    query, key = problem.query, problem.key
    problem.allowed = (key <= query) & (key // 4 == query // 4) & flags
    problem.check(problem.poisoned(), backend=splash)


def test_no_race_and_no_read_of_unwritten_memory(capfd):
    """In the interpreter that models a TPU's memory, which fills fresh memory with NaN."""
    problem = Problem(("&", "causal", "segments"), batch=1, q_offset=0, **SEVERAL_BLOCKS)
    checking = pallas_tpu.InterpretParams(detect_races=True, uninitialized_memory="nan")

    def attend(q, k, v, **options):
        call = Options.of((1, problem.q_len), **options).on_grid(q, Keys(k, v))
        return ungroup_heads(adapter.attend(call, checking))

    problem.check(problem.poisoned(), attention=attend)
    assert "RACE" not in capfd.readouterr().out


def test_auto_does_without_it_in_64_bit_mode():
    q = jax.ShapeDtypeStruct((1, 1024, 64), jnp.float32)
    with jax.enable_x64(), pretend("TPU v5 lite", "tpu"):
        assert "64-bit" in jattn.explain(q, q, q).reasons["splash"]


def test_each_cap_and_offset_is_its_own(splash):
    q, k, v = normal(0, 3, 1, 5, 4)
    for cap, offset in ((0.5, 1), (2, 1), (2, 2), (1e38, 2)):
        options = {"mask": masks.causal(), "score_mod": scores.soft_cap(cap), "q_offset": offset}
        got, wanted = (jattn.attention(q, k, v, backend=x, **options) for x in (splash, "tiled"))
        oracle.assert_close(got, wanted)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mask": masks.causal(), "q_offset": jnp.int32(1)}, "Python int"),
        ({"score_mod": scores.soft_cap(jnp.float32(2))}, "Python number"),
        ({"score_mod": scores.chain(scores.soft_cap(2.0), scores.soft_cap(3.0))}, "one soft_cap"),
        ({"score_mod": scores.alibi(2)}, "not alibi"),
        ({"mask": np.ones((2, 1, 5), bool)}, "per example and key"),
        ({"return_lse": True}, "no return_lse"),
        ({"dropout_rate": 0.1, "rng": jax.random.key(0)}, "no dropout"),
        ({"precision": "high"}, "precision"),
    ],
)
def test_refusals_name_the_cause(splash, options, reason):
    with pytest.raises(ValueError, match=reason):
        jattn.attention(*normal(0, 3, 2, 5, 4), backend=splash, **options)


def test_the_interpreter_is_asked_for_at_each_call(monkeypatch):
    q = normal(0, 1, 5, 4)
    monkeypatch.setenv("JATTN_INTERPRET", "1")
    with pretend("cpu", "cpu"):
        jax.make_jaxpr(lambda: jattn.attention(q, q, q, backend="splash"))()
        monkeypatch.delenv("JATTN_INTERPRET")
        with pytest.raises(ValueError, match="needs a TPU"):
            jax.make_jaxpr(lambda: jattn.attention(q, q, q, backend="splash"))()


@pytest.mark.parametrize(("length", "backend"), [(1023, "reference"), (1024, "splash")])
def test_auto_takes_it_on_a_tpu_from_a_length(length, backend):
    q = jax.ShapeDtypeStruct((2, 3, length, 64), jnp.bfloat16)
    options = {"mask": masks.causal(), "q_offset": 5, "score_mod": scores.soft_cap(30.0)}
    with pretend("TPU v5 lite", "tpu"):
        assert jattn.explain(q, q, q, **options).backend == backend


def test_the_layer_lowers_for_a_tpu_with_splash_in_it():
    layer = layers.Linen(12, num_heads=4, num_kv_heads=2, d_k=64, rope=jattn.Rope("half"))
    mask = masks.causal() & masks.segments(np.arange(2200).reshape(2, 1100) // 300)

    def loss(x):
        return layer(x, mask=mask, score_mod=scores.soft_cap(30.0)).var()

    with pretend("TPU v5 lite", "tpu"):
        traced = jax.jit(jax.value_and_grad(loss)).trace(np.zeros((2, 1100, 12), "f4"))
        on_tpu, on_cpu = (traced.lower(lowering_platforms=(x,)).as_text() for x in ("tpu", "cpu"))
    assert on_tpu.count("@tpu_custom_call") == 3  # forward, dq, and dk with dv
    assert "1100x1100" not in on_tpu
    assert "tpu_custom_call" not in on_cpu


def test_importing_jattn_does_not_import_pallas():
    code = "import sys, jattn; sys.exit('jax.experimental.pallas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
