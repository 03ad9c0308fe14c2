import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks
from tests.support import oracle
from tests.support.problems import Problem, normal

SUITABLE = {"dtype": jnp.bfloat16, "d_k": 16, "d_v": 16, "q_len": 17, "q_offset": None}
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
        ({"mask": "causal", "q_len": 11, "q_offset": 6}, "as many queries"),
        ({"mask": "causal", "q_offset": 1}, "no q_offset"),
        ({"mask": ("window", 3, 1)}, "end at the query"),
        ({"mask": ("&", ("window", 3, 0), "lengths")}, "rows empty"),
        ({"mask": "padding"}, "only causal"),
        ({"mask": "array"}, "only causal"),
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
    ("mask", "mask_type", "keys"),
    [
        (None, "NO_MASK", 0),
        (masks.causal(), "CAUSAL", 0),
        (masks.window(3), "CAUSAL", 4),
        (masks.lengths([3, 5]), "PADDING", 0),
        (masks.causal() & masks.lengths([3, 5]), "PADDING_CAUSAL", 0),
    ],
)
def test_auto_lowers_to_the_right_call(mask, mask_type, keys):
    attend = jax.jit(jax.value_and_grad(lambda q: jattn.attention(q, K, V, mask=mask).sum()))
    text = attend.trace(Q).lower(lowering_platforms=("cuda",)).as_text().replace("\\22", "")
    calls = [line for line in text.splitlines() if "@__cudnn$fmha" in line]
    assert len(calls) == 2
    assert all(f"mask_type: {mask_type}," in line for line in calls)
    assert all(f"sliding_window_length: {keys}," in line for line in calls)
    assert "10x10x" not in text, "nothing dense is built"
    assert "__cudnn" not in attend.trace(Q).lower(lowering_platforms=("cpu",)).as_text()
