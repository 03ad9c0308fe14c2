"""Memory, skipped work and retracing, all counted and none timed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from tests.support.problems import Problem, normal


def temporaries(fn, length, heads=8, kv_heads=8):
    q, k = (jax.ShapeDtypeStruct((1, n, length, 64), jnp.float32) for n in (heads, kv_heads))
    return jax.jit(fn).lower(q, k, k).compile().memory_analysis().temp_size_in_bytes


def causal(backend):
    return lambda q, k, v: jattn.attention(q, k, v, mask=masks.causal(), backend=backend)


def backward(attend):
    return jax.grad(lambda *qkv: jnp.square(attend(*qkv)).sum(), (0, 1, 2))


@pytest.mark.parametrize("backend", ["tiled", "auto"])
@pytest.mark.slow
def test_forward_and_backward_memory_is_linear(backend):
    short, long = (temporaries(backward(causal(backend)), n) for n in (16384, 32768))
    assert short <= 256 * 2**20
    assert long <= 2.2 * short


def with_table_and_dropout(q, k, v):
    def loss(table):
        options = {"score_mod": scores.relative_bias(table), "rng": jax.random.key(0)}
        return jattn.attention(q, k, v, dropout_rate=0.1, **options).var()

    return jax.grad(loss)(jnp.zeros((32, 8)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda *qkv: jax.jvp(causal("auto"), qkv, qkv),
        lambda *qkv: jax.jvp(backward(causal("auto")), qkv, qkv),
        with_table_and_dropout,
    ],
    ids=["jvp", "hessian-vector product", "table and dropout"],
)
@pytest.mark.slow
def test_nothing_else_builds_even_one_head_of_scores(fn):
    assert temporaries(fn, 32768) < 32768**2 * 4 / 4


def test_grouped_keys_are_not_repeated():
    q, k = (jax.ShapeDtypeStruct((1, *n, 64), jnp.float32) for n in ((32, 1), (2, 16384)))
    for backend in ("reference", "tiled", "auto"):
        compiled = (
            jax.jit(jattn.attention, static_argnames="backend")
            .lower(q, k, k, backend=backend)
            .compile()
        )
        assert compiled.memory_analysis().temp_size_in_bytes < 2 * k.size * 4


@pytest.mark.parametrize("mapped", [False, True], ids=["batched", "vmapped"])
def test_each_example_visits_only_its_own_tiles(mapped):
    visits = []

    def count(score, head, query, key):
        jax.debug.callback(visits.append, key)
        return score

    def attend(q, n):
        options = {"mask": masks.lengths(n), "score_mod": scores.from_fn(count)}
        return jattn.attention(q[..., :4, :], q, q, q_offset=0, backend="small-tiles", **options)

    q, n = normal(0, 3, 1, 20, 2), jnp.array([20, 0, 7])
    jax.block_until_ready(jax.jit(jax.vmap(attend) if mapped else attend)(q, n))
    jax.effects_barrier()
    assert sorted(map(int, visits)) == sorted([*range(20), *range(10)])


@pytest.mark.parametrize(
    ("mask", "share"),
    [
        (None, 0),
        (masks.causal(), 6 / 16),
        (masks.lengths([2048, 500]), 3 / 8),
        (masks.segments(np.arange(2048) // 512), 3 / 4),
        (masks.from_fn(lambda head, query, key: key <= query), 6 / 16),
        (np.tri(2048, dtype=bool), 6 / 16),
    ],
)
def test_explain_counts_the_skipped_tiles(mask, share):
    if jax.default_backend() != "cpu":
        pytest.skip("the shares are those of a CPU's tiles")
    q = np.zeros((2, 1, 2048, 8), "f4")
    assert jattn.explain(q, q, q, mask=mask, backend="tiled").skipped == share


def test_explain_gives_a_reason_for_every_other_backend():
    small, large = np.zeros((2, 16, 8), "f4"), jax.ShapeDtypeStruct((2, 32768, 8), "f4")
    not_native = {"score_mod": scores.alibi(2), "precision": "F32_F32_F32"}
    assert jattn.explain(small, small, small, **not_native).backend == "reference"
    plan = jattn.explain(large, large, large, **not_native)
    assert plan.backend == "tiled"
    assert "MiB" in plan.reasons["reference"]
    assert all(f"not {name}: " in str(plan) for name in ("reference", "native", "cudnn"))


def test_explain_works_on_traced_arguments():
    plans, q = [], np.zeros((2, 2048, 8), "f4")
    jax.jit(
        lambda q, n: plans.append(jattn.explain(q, q, q, mask=masks.lengths(n), backend="tiled"))
    )(q, 3)
    assert (plans[0].backend, plans[0].skipped) == ("tiled", None)


def test_new_data_compiles_nothing(compilations):
    x = normal(0, 2, 5, 12)
    variables = jattn.MultiHeadAttention(3).init(jax.random.key(0), x)

    def call(n):
        mask = masks.causal() & masks.lengths(np.array([n, 2]))
        jattn.attention(x[:, None], x[:, None], x[:, None], mask=mask, q_offset=n)
        layer = jattn.MultiHeadAttention(3, kernel_init=jax.nn.initializers.normal())
        layer.apply(variables, x + n, mask=mask, score_mod=scores.soft_cap(float(n)))

    call(1)
    assert compilations
    compilations.clear()
    call(3)
    assert not compilations


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_vmap_does_not_hide_the_size_from_auto(dtype):
    def attend(q, rng):
        return jattn.attention(q, q, q, dropout_rate=0.1, rng=rng)

    with jax.enable_x64(dtype == np.float64):
        q, keys = (
            jax.ShapeDtypeStruct((256, 2, 512, 4), dtype),
            jax.random.split(jax.random.key(0), 256),
        )
        step = jax.jit(jax.grad(lambda q, keys: jax.vmap(attend)(q, keys).var()))
        assert step.lower(q, keys).compile().memory_analysis().temp_size_in_bytes < 2**27


@pytest.mark.parametrize(
    ("heads", "keys", "backend"), [(2, 512, "reference"), (3, 512, "tiled"), (1, 513, "tiled")]
)
def test_auto_is_right_on_both_sides_of_building_all_scores(heads, keys, backend):
    with jax.enable_x64():
        problem = Problem(
            "causal", dtype=np.float64, batch=1, heads=heads, kv_heads=1, q_len=512, k_len=keys
        )
        assert problem.run(problem.arrays, jattn.explain).backend == backend
        problem.check(problem.poisoned())


@pytest.mark.parametrize(
    ("backend", "work", "extra"),
    [
        ("native", "custom_call @jattn", 1),
        ("tiled", "dot_general", 2),
        ("reference", "dot_general", 1),
    ],
    indirect=["backend"],
)
def test_saving_the_checkpoint_name_spares_the_second_forward_pass(backend, work, extra):
    def count(policy):
        block = jax.checkpoint(lambda q: jnp.sin(causal(backend)(q, q, q)), policy=policy)
        step = jax.jit(jax.value_and_grad(lambda q: block(q).sum()))
        return step.lower(normal(0, 2, 9, 4)).as_text().count(work)

    assert count(jax.checkpoint_policies.save_only_these_names("jattn")) <= count(None) - extra
