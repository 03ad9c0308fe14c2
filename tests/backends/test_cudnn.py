from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
import jattn.compat
from jattn import masks
from jattn._backends.vendor import cudnn
from jattn._engine.device import target
from tests.support import gpus, oracle
from tests.support.problems import Problem, normal

SUITABLE = {"dtype": jnp.bfloat16, "d_k": 16, "d_v": 16, "q_len": 17, "q_offset": None}
HALF = {"dtype": np.float16}  # in which it takes no mask array
Q, K, V = normal(0, 3, 2, 4, 10, 8, dtype=jnp.bfloat16)


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize(
    "options",
    [
        {"q_len": 11, "scale": 0.4},
        {"mask": "causal", "q_offset": 0, "dtype": np.float16},
        {"mask": ("&", ("window", 5, 2), ("window", 3, 0)), "kv_heads": 1},
        {"mask": "lengths", "q_len": 11, "batch": 40},
        {"mask": ("&", "lengths", ("&", "causal", "lengths")), "batch": 40},
        # As an array:
        {"mask": "causal", "q_len": 11, "q_offset": np.array([-4, 6])},
        {"mask": ("&", ("window", 3, 1), "lengths")},
        {"mask": ("&", ("&", "segments", ("window", 3, 0)), "padding")},
        {"mask": ("&", "array", "matrix"), "q_len": 11, "q_offset": 0},
        {"mask": ("|", ("~", ("window", None, 4)), ("&", "from_fn", "padding")), "kv_heads": 1},
    ],
    ids=str,
)
def test_matches_the_oracle(options):
    problem = Problem(**SUITABLE | options)
    if problem.batch == 40:
        assert not problem.allowed.any((1, 2, 3)).all(), "some example should be empty"
    problem.check(problem.poisoned(), backend="cudnn")


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": np.float32}, "bfloat16"),
        ({"d_k": 264, "d_v": 264}, "up to 256"),
        ({"d_v": 8}, "equal to d_v"),
        (HALF | {"mask": "causal", "q_len": 11, "q_offset": 6}, "as many queries"),
        (HALF | {"mask": "causal", "q_offset": 1}, "no q_offset"),
        (HALF | {"mask": ("window", 3, 1)}, "end at the query"),
        (HALF | {"mask": ("&", ("window", 3, 0), "lengths")}, "rows empty"),
        (HALF | {"mask": "padding"}, "only causal"),
        ({"scale": -1.0}, "positive scale"),
        (HALF | {"mask": "array"}, "only causal"),
        (HALF | {"bias": (0, 0, 1, 1)}, "outweigh"),
        ({"q_len": 1, "mask": "padding"}, "only causal and lengths"),
        ({"q_len": 1, "mask": ("window", 3, 0), "q_offset": 9}, "only causal and lengths"),
        ({"q_len": 1, "bias": (0, 0, 1, 1)}, "no bias"),
        ({"modifiers": ("cap",)}, "no score_mod"),
        ({"sinks": True}, "no sinks"),
    ],
    ids=str,
)
def test_refuses_what_it_might_get_wrong(options, reason):
    problem = Problem(**SUITABLE | options)
    assert reason in problem.run(problem.arrays, jattn.explain).reasons["cudnn"]
    with pytest.raises(ValueError, match=reason):
        problem.run(problem.arrays, backend="cudnn")


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize(
    ("q", "k_len", "mask", "reason"),
    [
        ((65_535, 1, 4), 4, None, None),
        ((65_536, 1, 4), 4, None, "at most 65,535 examples"),
        ((4, 3, 8192), 8192, masks.padding(np.ones((4, 8192), bool)), None),
        ((5, 3, 8192), 8192, masks.padding(np.ones((5, 8192), bool)), "640.0 MiB"),
        ((5, 3, 8192), 8192, masks.padding(np.ones((1, 8192), bool)), None),
        ((2, 3, 8), 128, masks.padding(np.ones((2, 128), bool)), None),
        ((2, 3, 8), 130, masks.padding(np.ones((2, 130), bool)), "part of a cache"),
    ],
)
def test_auto_takes_it_up_to_its_limits(q, k_len, mask, reason):
    q, k = (jax.ShapeDtypeStruct((*q[:2], n, 8), jnp.bfloat16) for n in (q[2], k_len))
    plan = jattn.explain(q, k, k, mask=mask)
    assert reason in plan.reasons["cudnn"] if reason else plan.backend == "cudnn"


@pytest.mark.usefixtures("cudnn_values")
def test_examples_that_vmap_adds_count_toward_the_limit(monkeypatch):
    monkeypatch.setattr(cudnn, "MAX_EXAMPLES", 5)

    def gradient(backend):
        def loss(q):
            return jattn.attention(q, q, q, backend=backend).astype("f4").sum()

        return jax.jit(jax.vmap(jax.grad(loss)))(np.stack([Q, K, V]))

    oracle.assert_close(gradient("auto"), gradient("reference"), jnp.bfloat16)
    with pytest.raises(ValueError, match="at most 5 examples, and this call counts as 6"):
        gradient("cudnn")


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize("mask", [None, "matrix"])
def test_very_low_scores_beside_a_half_full_tile(mask):
    problem = Problem(mask, **SUITABLE | {"k_len": 64, "scale": 1.0, "q_offset": 0})
    problem.arrays["q"][..., 0], problem.arrays["k"][..., 0] = 1, -128
    gradients = problem.solve(backend="cudnn")[1]
    wanted = problem.expected()[1]["q"]
    # In the first feature, 128 times the rounding error stands in place of 0.
    oracle.assert_close(gradients["q"][..., 1:], wanted[..., 1:], jnp.bfloat16)


def loss(backend):
    def run(q, k, n):
        mask = masks.causal() & masks.lengths(n)
        return jnp.sin(jattn.attention(q, k, V, mask=mask, backend=backend).astype("f4")).sum()

    return run


@pytest.mark.usefixtures("cudnn_values")
def test_vmap_on_any_axis_inside_and_outside_grad():
    qs, ns = np.stack([Q, V, K], 2), np.array([10, 0, 4])

    def results(backend):
        inside = jax.grad(lambda k: jax.vmap(loss(backend), (2, None, 0))(qs, k, ns).sum())(K)
        return inside, jax.vmap(jax.grad(jax.checkpoint(loss(backend))), (2, None, 0))(qs, K, ns)

    for got, wanted in zip(
        *(jax.jit(results, static_argnums=0)(name) for name in ("cudnn", "reference")), strict=True
    ):
        oracle.assert_close(got, wanted, jnp.bfloat16)


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize(
    "derivative",
    [
        lambda f: jax.jvp(f, (Q,), (Q,)),
        lambda f: jax.grad(lambda q: jax.grad(f)(q).sum())(Q),
    ],
    ids=["jvp", "gradient of gradient"],
)
def test_other_derivatives_point_to_tiled(derivative):
    with pytest.raises(ValueError, match="backend='tiled'"):
        jax.jit(lambda: derivative(lambda q: loss("cudnn")(q, K, 7)))()


@pytest.mark.usefixtures("cudnn_lowering")
@pytest.mark.parametrize(
    ("mask", "mask_type", "keys", "dense"),
    [
        (None, "NO_MASK", 0, False),
        (masks.causal(), "CAUSAL", 0, False),
        (masks.window(3), "CAUSAL", 4, False),
        (masks.lengths([3, 5]), "PADDING", 0, False),
        (masks.causal() & masks.lengths([3, 5]), "PADDING_CAUSAL", 0, False),
        (masks.padding(np.ones((2, 10), bool)), "NO_MASK", 0, True),
        (masks.window(3) & masks.segments(np.ones((2, 10), int)), "CAUSAL", 0, True),
    ],
)
def test_auto_lowers_to_the_right_call(mask, mask_type, keys, dense):
    attend = jax.jit(jax.value_and_grad(lambda q: jattn.attention(q, K, V, mask=mask).sum()))
    text = attend.trace(Q).lower(lowering_platforms=("cuda",)).as_text().replace("\\22", "")
    calls = [line for line in text.splitlines() if "@__cudnn$fmha" in line]
    assert len(calls) == 2
    assert all(f"mask_type: {mask_type}," in line for line in calls)
    assert all(f"sliding_window_length: {keys}," in line for line in calls)
    assert ("10x10x" in text) == dense
    assert "__cudnn" not in attend.trace(Q).lower(lowering_platforms=("cpu",)).as_text()


def check_with_a_constant_bias(problem, differentiated="qkv"):
    arrays = problem.poisoned()

    @jax.jit
    def both(qkv, bias):
        output, pullback = jax.vjp(lambda x: problem.run(x | bias, backend="cudnn"), qkv)
        return output, *pullback(problem.cotangent)

    output, gradients = both({name: arrays[name] for name in "qkv"}, {"bias": arrays["bias"]})
    expected, wanted = problem.expected()
    oracle.assert_close(output, expected, jnp.bfloat16)
    for name in differentiated:
        oracle.assert_close(gradients[name], wanted[name], jnp.bfloat16, name)


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize(
    "options",
    [
        {"bias": (0, 1, 1, 1), "mask": ("&", "causal", "lengths")},
        {"bias": (1, 0, 0, 1), "q_len": 11},
    ],
    ids=str,
)
def test_a_bias_with_empty_rows_and_poisoned_keys(options):
    problem = Problem(**SUITABLE | options)
    problem.arrays["bias"][..., 4] = problem.arrays["bias"][-1, -1, -1] = -np.inf
    check_with_a_constant_bias(problem)


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize(("low", "differentiated"), [(-5000, "qkv"), (-3e38, "v")])
def test_rows_of_a_very_low_bias_read_no_masked_key(low, differentiated):
    problem = Problem(("window", 3, 1), **SUITABLE, bias=(0, 0, 0, 1))
    problem.arrays["bias"][..., :9] = low
    check_with_a_constant_bias(problem, differentiated)


@pytest.mark.usefixtures("cudnn_values")
def test_a_float32_bias_is_not_rounded():
    assert (
        "only in bfloat16" in jattn.explain(Q, K, V, bias=np.eye(10, dtype="f4")).reasons["cudnn"]
    )


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize(
    ("options", "field", "reason"),
    [
        ({"bias": (0, 1, 1, 1)}, "bias", "no gradient for a bias"),
        ({"q_len": 1, "mask": "lengths"}, "q", "no backward pass for a single query"),
    ],
)
def test_a_gradient_that_it_lacks_comes_from_tiled_or_is_refused(options, field, reason):
    problem = Problem(**SUITABLE | options)
    plan = problem.run(problem.arrays, jattn.explain)
    assert (plan.backend, plan.backward[field]) == ("cudnn", "tiled")
    problem.check(problem.poisoned())
    assert field not in problem.run(problem.arrays, jattn.explain, backend="cudnn").backward
    with pytest.raises(ValueError, match=reason):
        problem.solve(backend="cudnn")


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize(
    ("gpu", "forward", "backward"),
    [("A100", False, False), ("H100", True, True), ("B200", True, False), ("5090", True, False)],
)
def test_heads_of_width_256(gpu, forward, backward):
    if target().platform == "cuda" and target().capability != 9:
        pytest.skip("JAX's wrapper goes by the real card")
    problem = Problem("causal", **SUITABLE | {"d_k": 256, "d_v": 256})
    with gpus.pretend(gpu):
        plan = problem.run(problem.arrays, jattn.explain)
        assert (plan.backend == "cudnn", plan.backward["q"] == "cudnn") == (forward, backward)
        if backward:
            problem.check(backend="cudnn")


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize(
    "options",
    [
        {"mask": ("&", "causal", "lengths"), "q_offset": np.array([-1, 0, 9, 40]), "batch": 4},
        {"kv_heads": 1, "dtype": np.float16},
    ],
    ids=str,
)
def test_one_query_with_and_without_nan_past_the_end(options):
    problem = Problem(**SUITABLE | {"q_len": 1} | options)
    run = jax.jit(lambda arrays: problem.run(arrays, backend="cudnn"))
    for arrays in problem.arrays, problem.poisoned():
        oracle.assert_close(run(arrays), problem.expected()[0], problem.dtype)


@pytest.mark.usefixtures("cudnn_values")
def test_one_query_in_the_layout_of_jax_nn():
    q, k, v = (x.swapaxes(1, 2) for x in (Q[:, :, :1], K[:, :2], V[:, :2]))
    n = np.array([3, 9], "i4")
    output = jattn.compat.dot_product_attention(q, k, v, mask=masks.lengths(n), backend="cudnn")
    allowed = np.arange(10) < n[:, None, None, None]
    expected = oracle.attention(Q[:, :, :1], K[:, :2], V[:, :2], allowed=allowed)[0]
    oracle.assert_close(output.swapaxes(1, 2), expected, jnp.bfloat16)


@pytest.mark.usefixtures("cudnn_values")
def test_a_clean_cache_is_decoded_by_the_kernel_alone(monkeypatch):
    class NotToBeUsed:
        def run(self, call):
            return jnp.full_like(call.q, jnp.nan)

    monkeypatch.setattr(cudnn, "tiled", SimpleNamespace(BACKEND=NotToBeUsed()))
    cache = jattn.KVCache.create(batch=2, capacity=13, num_kv_heads=2, d_k=8, dtype=jnp.bfloat16)

    @jax.jit
    def last_step(q, k, v):
        filled = jattn.decode(q, k, v, cache, np.array([9, 2]), backend="reference")[1]
        return jattn.decode(q[:, :, 9:], k[:, :, 9:], v[:, :, 9:], filled, backend="cudnn")[0]

    allowed = (np.arange(10) < np.array([9, 2])[:, None, None, None]) | (np.arange(10) == 9)
    expected = oracle.attention(Q[:, :, 9:], K[:, :2], V[:, :2], allowed=allowed)[0]
    oracle.assert_close(last_step(Q, K[:, :2], V[:, :2]), expected, jnp.bfloat16)


@pytest.mark.usefixtures("cudnn_lowering")
def test_it_refuses_a_step_on_a_rolling_cache():
    def step(q):
        sizes = {"capacity": 12, "num_kv_heads": 4, "d_k": 8, "dtype": q.dtype}
        cache = jattn.KVCache.create(batch=2, window=5, **sizes)
        return jattn.decode(q, q, q, cache, backend="cudnn")

    with pytest.raises(ValueError, match="only causal"):
        jax.eval_shape(step, Q[:, :, :1])


@pytest.mark.usefixtures("cudnn_lowering")
@pytest.mark.parametrize(
    ("gpu", "width", "taken"),
    [
        *(("L4", 128, False), ("5090", 128, False), ("A100", 128, True)),
        *(("B200", 128, True), ("B200", 256, False), ("H100", 256, True)),
    ],
)
def test_auto_decodes_only_where_nvidia_does(gpu, width, taken):
    q, k = (jax.ShapeDtypeStruct((2, 4, n, width), jnp.bfloat16) for n in (1, 900))
    with gpus.pretend(gpu):
        assert (jattn.explain(q, k, k, mask=masks.lengths(5)).backend == "cudnn") == taken


@pytest.mark.usefixtures("cudnn_lowering")
def test_wide_heads_with_a_mask_array_get_their_gradients_from_the_loops():
    q = jax.ShapeDtypeStruct((2, 4, 10, 256), jnp.bfloat16)
    with gpus.pretend("H100"):
        plan = jattn.explain(q, q, q, mask=np.tri(10, dtype=bool))
    assert (plan.backend, plan.backward["q"]) == ("cudnn", "tiled")


@pytest.mark.usefixtures("cudnn_lowering")
def test_single_queries_that_share_their_keys_do_not_copy_them():
    assert "would copy" in jattn.explain(Q[:, :, :1], K[:1], V[:1]).reasons["cudnn"]
    mapped = jax.jit(jax.vmap(lambda q: jattn.attention(q, K, V)))
    traced = mapped.trace(np.stack([Q[:, :, :1]] * 3))
    assert "__cudnn" not in traced.lower(lowering_platforms=("cuda",)).as_text()
