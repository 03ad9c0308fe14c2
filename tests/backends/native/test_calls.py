"""Whole calls on the kernel: what it skips, what it copies, and the sums that its threads share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from jattn._backends.native import backend as native
from jattn._dispatch.attention import attend
from jattn._dispatch.options import Options
from jattn._engine.keys import Keys
from tests.support import oracle
from tests.support.problems import Problem, normal

I, J = np.ogrid[:320, :448]  # noqa: E741
IDS = np.array([5, 1, 8, 3, 0])[np.arange(448) // 100]
HOLE = (I // 64 + J // 64) % 3 != 0
# The options, the same as an array, and whether the engine's table knows every empty tile.
SPARSE = {
    "window": ({"mask": masks.window(70, 10)}, (J >= I - 70) & (J <= I + 10), True),
    "segments": ({"mask": masks.segments(IDS[:320], IDS)}, IDS[I] == IDS[J], True),
    "or": ({"mask": masks.window(9) | masks.lengths(4)}, (abs(I - J - 4.5) < 5) | (J < 4), True),
    "from_fn": (
        {"mask": masks.from_fn(lambda h, i, j: i // 90 == j // 90)},
        I // 90 == J // 90,
        False,
    ),
    "array": ({"mask": HOLE}, HOLE, False),
    "bias": ({"bias": np.where(HOLE, 0, -np.inf).astype("f4")}, HOLE, False),
}


@pytest.mark.parametrize("name", SPARSE)
def test_both_passes_compute_only_the_tiles_that_explain_counts(name):
    options, allowed, bounded = SPARSE[name]
    needed = sum(allowed[i : i + 64, j : j + 64].any() for i in I.flat[::64] for j in J.flat[::64])
    q, k = normal(0, 3, 320, 4), normal(1, 3, 448, 4)

    @jax.jit
    def count(q, k, options):
        call = options.on_grid(q, Keys(k, k))
        return native.visits(call), native.visits(call, native.forward(call))

    for entered, computed in count(q, k, Options.of((320,), **options, q_offset=0)):
        assert computed == 3 * needed
        assert entered == computed if bounded else computed < entered <= 3 * 35
    plan = jattn.explain(q, k, k, **options, q_offset=0, backend="native")
    assert plan.skipped == pytest.approx(1 - needed / 35)


def temporaries(function, *shapes, dtype=jnp.float32):
    arrays = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    return jax.jit(function).lower(*arrays).compile().memory_analysis().temp_size_in_bytes / 2**20


def test_the_gradient_of_shared_keys_is_summed_in_the_kernel():
    def loss(q, k, v):
        return jattn.attention(q, k, v, backend="native").sum()

    keys = (1, 4, 2048, 64)
    assert temporaries(jax.grad(loss, (1, 2)), (64, 4, 16, 64), keys, keys) < 8


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_decoding_does_not_copy_keys_in_half_precision(dtype):
    keys = (4, 8, 8192, 128)
    assert temporaries(jattn.attention, (4, 32, 1, 128), keys, keys, dtype=dtype) < 1


@pytest.mark.parametrize("kv_heads", [12, 4])
def test_the_drop_ins_layout_is_read_where_it_lies(kv_heads):
    q, k = (8, 512, 12, 64), (8, 512, kv_heads, 64)
    assert temporaries(jattn.compat.dot_product_attention, q, k, k) < 1


@pytest.mark.parametrize("bias", [(0, 0, 1, 1), (0, 1, 1, 1), (1, 0, 0, 1), (0, 1, 1, 0)])
def test_gradients_that_threads_share_are_right_and_repeat_bit_for_bit(isa, bias):
    batch, kv_heads = (1, 1) if bias[1] else (5, 2)
    sizes = {"batch": batch, "heads": 2, "kv_heads": kv_heads, "q_len": 200, "k_len": 270}
    problem = Problem("causal", () if bias[3] else ("t5_causal",), bias, **sizes, d_k=24, d_v=17)

    @jax.jit
    def gradients(arrays):
        run = jax.vjp(lambda arrays: problem.run(arrays, backend="native"), arrays)[1]
        return run(problem.cotangent)[0]

    first = gradients(problem.arrays)
    jax.tree.map(oracle.assert_close, first, problem.expected()[1])
    for _ in range(3):
        jax.tree.map(np.testing.assert_array_equal, gradients(problem.arrays), first)


def test_each_example_gets_its_own_gradient_of_what_all_share():
    q, k, table = normal(0, 3, 2, 4, 70, 8), normal(1, 1, 2, 90, 8), normal(2, 8, 4)

    def gradients(backend):
        def loss(k, table, cap, q):
            modifier = scores.chain(scores.relative_bias(table), scores.soft_cap(cap))
            options = {"score_mod": modifier, "q_offset": 0, "backend": backend}
            return jnp.sin(jattn.attention(q, k, k, **options)).sum()

        return jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2)), (None, None, None, 0)))(k, table, 2.0, q)

    jax.tree.map(oracle.assert_close, gradients("native"), gradients("reference"))


@pytest.mark.parametrize(
    ("heads", "q_len", "d", "seq_major"),
    [
        (2, 1, 32, False),
        (6, 1, 48, True),
        (6, 1, 37, False),
        (8, 1, 13, False),
        (14, 1, 16, False),
        (4, 70, 19, True),
    ],
)
def test_int8_keys_and_values_with_their_scales(isa, heads, q_len, d, seq_major):
    rng, q = np.random.default_rng(d), normal(0, 3, heads, q_len, d)
    k, v = rng.integers(-128, 128, (2, 3, 2, 150, d), np.int8)
    k_scale, v_scale = rng.uniform(0.002, 0.02, (2, 3, 2, 150)).astype("f4")
    valid = rng.random((3, 150)) < 0.8
    floats = k * k_scale[..., None], v * v_scale[..., None]
    expected, gradients = oracle.attention(q, *floats, allowed=valid[:, None, None])
    k_scale, v_scale = (np.where(valid[:, None], x, np.nan) for x in (k_scale, v_scale))
    options = Options.of((3, q_len), mask=masks.padding(valid), backend="native")
    options = options.replace(seq_major=seq_major)

    @jax.jit
    def both(q):
        output, pull_back = jax.vjp(lambda q: attend(q, Keys(k, v, k_scale, v_scale), options), q)
        return output, *pull_back(output)

    output, dq = both(q)
    oracle.assert_close(output, expected)
    oracle.assert_close(dq, gradients(expected)["q"])


def test_a_huge_cap_is_no_cap(isa):
    q = normal(0, 2, 70, 8)
    capped = jax.jit(lambda q: jattn.attention(q, q, q, score_mod=scores.soft_cap(1e38)))
    oracle.assert_close(capped(q), oracle.attention(q, q, q)[0])


def test_float32_calls_stay_in_the_kernel_with_64_bit_types_enabled():
    with jax.enable_x64():
        problem = Problem(("&", "causal", "lengths"), ("alibi", "t5", "cap"), (0, 1, 1, 1))
        problem.check(problem.poisoned(), backend="native")


def test_dropout_has_the_references_pattern_across_tiles(isa):
    q, k = normal(0, 2, 4, 70, 8), normal(1, 2, 2, 150, 8)

    def solve(backend):
        options = {"dropout_rate": 0.4, "rng": jax.random.key(3), "backend": backend}
        output, pull_back = jax.vjp(lambda *x: jattn.attention(*x, **options), q, k, k)
        return output, pull_back(output)

    got, expected = (jax.jit(solve, static_argnums=0)(x) for x in ("native", "reference"))
    jax.tree.map(oracle.assert_close, got, expected)


def additive_causal(fill, length=320):
    """As transformers builds it, for a text with 70 tokens of padding on the left."""
    readable = np.tri(length, dtype=bool) & (np.arange(length) >= 70)
    return np.where(readable, np.float32(0), np.float32(fill))


@pytest.mark.parametrize("fill", [np.finfo("f4").min, np.finfo("f2").min])
def test_a_very_low_bias_is_skipped_where_its_weights_are_zero(isa, fill):
    q, k, v, d_output = normal(0, 4, 3, 320, 9)

    @jax.jit
    def run(q, k, v, bias):
        call = Options.of((320,), bias=bias).on_grid(q, Keys(k, v))
        output, pullback = jax.vjp(lambda *x: jattn.attention(*x, bias=bias), q, k, v)
        counts = native.visits(call), native.visits(call, native.forward(call))
        return output, pullback(d_output), [each[1] for each in counts]

    bias = additive_causal(fill)
    output, gradients, computed = run(q, k, v, bias)
    # The first two rows of tiles hold padding, which reads every key. Only the backward pass knows
    # beforehand that the other rows have no use for the first column.
    assert np.array(computed).tolist() == [3 * (10 + 3 + 4 + 5), 3 * (10 + 2 + 3 + 4)]
    if float(fill) < -1e30:  # the padding's scores round to one number, so it averages V
        expected, wanted = oracle.attention(q, k, v, bias=bias)
        oracle.assert_close(output, expected)
        oracle.assert_close(gradients[2], wanted(d_output)["v"])
    oracle.assert_close(output[:, 70:], oracle.attention(q, k, v, bias=bias)[0][:, 70:])

    v[0, 300] = np.nan
    assert np.isnan(run(q, k, v, bias)[0][0]).all()
    q[1, 130], k[1, 310] = 2.0**64, 2.0**62
    oracle.assert_close(run(q, k, v, np.maximum(bias, -1e30))[0][1, 130], v[1, 310])
