"""What a call costs and refuses, and the statistics that come with a layer's own attention."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from jattn._dispatch.attention import attend
from jattn._dispatch.options import Options
from jattn._dispatch.statistics import attend_with_statistics
from jattn._engine.keys import Keys
from tests.support.problems import Problem, normal
from tests.support.statistics_oracle import assert_matches

CAUSAL = masks.causal()


def kernel_results(function, *args):
    """For each call of the C++ kernel in the program, how many arrays it computes."""
    calls = re.findall(r"@jattn_attend\(.*-> (.*)", jax.jit(function).lower(*args).as_text())
    return sorted(each.count("tensor<") for each in calls)


@pytest.mark.parametrize("backend", ["tiled", "auto"])
def test_memory_is_linear(backend):
    q = jax.ShapeDtypeStruct((2, 100_000, 64), jnp.float32)
    program = jax.jit(lambda q, k: jattn.statistics(q, k, mask=CAUSAL, backend=backend))
    assert program.lower(q, q).compile().memory_analysis().temp_size_in_bytes < 64 * 2**20


def test_the_loops_skip_what_attention_skips():
    q, visits = normal(0, 1, 20, 2), []

    def count(score, head, query, key):
        jax.debug.callback(visits.append, key)
        return score

    def visited(function, *arrays):
        visits.clear()
        options = {"mask": masks.window(3), "score_mod": scores.from_fn(count)}
        jax.block_until_ready(function(*arrays, **options, backend="small-tiles"))
        jax.effects_barrier()
        return [int(key) for key in visits]

    once = visited(jattn.attention, q, q, q)
    assert len(once) <= 20 * 5 // 2
    assert sorted(visited(jattn.statistics, q, q)) == sorted(2 * once)


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize(
    ("field", "results"),
    [("max_score", [3]), ("entropy", [1, 3]), ("top_keys", [1, 3])],
)
def test_the_kernel_computes_only_what_is_used(field, results):
    q = normal(0, 2, 9, 4)
    assert kernel_results(lambda q: getattr(jattn.statistics(q, q), field), q) == results


@pytest.mark.usefixtures("native")
def test_max_score_adds_no_pass_to_a_training_step_under_scan_and_remat():
    options, x = Options.of((9,), mask=CAUSAL), normal(0, 2, 9, 4)

    def step(layer, x):
        def loss(x):
            y, sown = jax.lax.scan(jax.checkpoint(lambda x, _: layer(x)), x, length=3)
            return y.sum(), sown

        return jax.grad(loss, has_aux=True)(x)

    def watched(x):
        gradient, found = step(lambda x: attend_with_statistics(x, Keys(x, x), options, 8, 256), x)
        return gradient, found.max_score

    plain = kernel_results(lambda x: step(lambda x: (attend(x, Keys(x, x), options), None), x), x)
    assert kernel_results(watched, x) == plain != []


@pytest.mark.parametrize("backend", ["reference", "native"], indirect=True)
def test_attending_with_statistics_changes_no_output_and_ignores_dropout(backend):
    problem = Problem("causal", sinks=True)
    dropout = {"dropout_rate": 0.5, "rng": jax.random.key(0)}
    options = Options.of((2, 11), backend=backend, **dropout, **problem.options(problem.arrays))
    qkv = [problem.poisoned()[name] for name in "qkv"]
    output, found = attend_with_statistics(qkv[0], Keys(*qkv[1:]), options, 3, 5)
    np.testing.assert_array_equal(output, attend(qkv[0], Keys(*qkv[1:]), options))
    assert_matches(found, problem, 3, 5)


Q = np.ones((4, 5, 8), "f4")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"top": 0}, ValueError, "top must be at least 1, got 0"),
        ({"top": 2.0}, TypeError, "top must be a Python int, got float"),
        ({"map_size": -1}, ValueError, "map_size must be at least 1, got -1"),
        ({"map_size": [4, 4]}, TypeError, "map_size must be a Python int, got list"),
        ({"k": Q[0]}, ValueError, r"q and k need the same rank.* Got q \(4, 5, 8\) and k \(5, 8\)"),
        ({"k": Q[:3]}, ValueError, "4 query heads must be a multiple of the 3"),
        ({"k": Q.astype("i1")}, TypeError, "k must be float16, .* got int8"),
        ({"k": Q[:, :3], "mask": CAUSAL}, ValueError, "say where the queries stand"),
        ({"backend": "mosaic"}, ValueError, "'mosaic' cannot take this call: it has no pass for"),
        ({"backend": ("cudnn", "splash")}, ValueError, "not cudnn, as it has no pass.* not splash"),
        ({"backend": "native", "precision": "F32_F32_F32"}, ValueError, "'native' cannot take"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        jattn.statistics(**{"q": Q, "k": Q} | arguments)
