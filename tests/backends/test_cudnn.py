import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks
from tests.support import oracle
from tests.support.problems import Problem, normal

SUITABLE = {"dtype": jnp.bfloat16, "d_k": 16, "d_v": 16, "q_len": 17, "q_offset": None}
HALF = {"dtype": np.float16}  # in which it takes no mask array
Q, K, V = normal(0, 3, 2, 4, 10, 8, dtype=jnp.bfloat16)


@pytest.mark.usefixtures("cudnn_values")
@pytest.mark.parametrize(
    "options",
    [
        {"q_len": 11, "scale": 0.4},
        {"mask": "causal", "q_offset": 0},
        {"mask": "causal", "dtype": np.float16},
        {"mask": ("&", ("window", 5, 2), ("window", 3, 0))},
        {"mask": ("window", 0, 0), "kv_heads": 1},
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
        ({"d_k": 136, "d_v": 136}, "up to 128"),
        ({"d_v": 8}, "equal to d_v"),
        (HALF | {"mask": "causal", "q_len": 11, "q_offset": 6}, "as many queries"),
        (HALF | {"mask": "causal", "q_offset": 1}, "no q_offset"),
        (HALF | {"mask": ("window", 3, 1)}, "end at the query"),
        (HALF | {"mask": ("&", ("window", 3, 0), "lengths")}, "rows empty"),
        (HALF | {"mask": "padding"}, "only causal"),
        ({"scale": -1.0}, "positive scale"),
        (HALF | {"mask": "array"}, "only causal"),
        ({"bias": (0, 0, 1, 1)}, "no bias"),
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
def test_examples_that_vmap_adds_count_toward_the_limit():
    q = normal(0, 256, 256, 1, 2, 8, dtype=jnp.bfloat16)

    def gradient(backend):
        def loss(q):
            return jattn.attention(q, q, q, backend=backend).astype("f4").sum()

        return jax.jit(jax.vmap(jax.grad(loss)))(q)

    oracle.assert_close(gradient("auto"), gradient("reference"), jnp.bfloat16)
    with pytest.raises(ValueError, match="65,535"):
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
        lambda f: jax.jacfwd(f)(Q),
        lambda f: jax.jvp(jax.grad(f), (Q,), (Q,)),
        lambda f: jax.grad(lambda q: jax.grad(f)(q).sum())(Q),
    ],
    ids=["jvp", "jacfwd", "hessian-vector product", "gradient of gradient"],
)
def test_other_derivatives_point_to_tiled(derivative):
    with pytest.raises(ValueError, match="backend='tiled'"):
        derivative(lambda q: loss("cudnn")(q, K, 7))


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
