"""Every backend against the oracle: outputs and gradients, with NaN wherever it must not matter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn._dispatch.attention import attend
from jattn._dispatch.options import Options
from jattn._engine.keys import Keys
from tests.support import oracle
from tests.support.problems import Problem

FOR_ALL = {
    "plain": {"q_offset": None, "scale": 0.7},
    "causal, offsets per example": {"mask": "causal", "q_offset": np.array([-4, 6])},
    "chunked and a traced window": {"mask": ("&", "chunked", "traced_window"), "q_offset": -1},
    "window and lengths": {"mask": ("&", ("window", 3, 2), "lengths")},
    "prefix and padding, one kv head": {"mask": ("&", "prefix", "padding"), "kv_heads": 1},
    "packed, with sinks": {"mask": ("&", "segments", "causal"), "sinks": True, "kv_heads": 6},
    "arrays and cap": {"mask": ("&", "array", "matrix"), "modifiers": ("cap",)},
    "bias and cap": {"bias": (0, 1, 1, 1), "modifiers": ("cap",), "mask": "scattered_segments"},
    "bfloat16, bias per key": {"dtype": jnp.bfloat16, "mask": "causal", "bias": (1, 0, 0, 1)},
    "float16, one query": {"dtype": np.float16, "mask": "lengths", "q_len": 1},
    "or, not, from_fn": {"mask": ("|", ("~", ("window", None, 4)), ("&", "from_fn", "padding"))},
    "chained modifiers": {"modifiers": ("alibi", "t5", "cap", "tilt"), "mask": "causal"},
}
NOT_FOR_NATIVE = {
    "float64": {"dtype": np.float64, "mask": "lengths", "modifiers": ("t5_causal",), "sinks": True},
}


# Every case runs on the kernel and on one kind of tile, and every third on `reference`.
PAIRS = [
    (backend, name)
    for i, name in enumerate(FOR_ALL | NOT_FOR_NATIVE)
    for backend in ["native", ("small-tiles", "wide-tiles")[i % 2], *["reference"] * (i % 3 == 0)]
]


@pytest.mark.parametrize(("backend", "name"), PAIRS, indirect=["backend"])
def test_matches_the_oracle(backend, name):
    with jax.enable_x64(name == "float64"):
        problem = Problem(**(FOR_ALL | NOT_FOR_NATIVE)[name])
        if backend == "native" and name in NOT_FOR_NATIVE:
            with pytest.raises(ValueError, match="backend='native' cannot take this call"):
                problem.run(problem.arrays, backend=backend)
        else:
            problem.check(problem.poisoned(), backend=backend)


@pytest.mark.parametrize("backend", ["tiled", "auto"])
def test_real_tiles_at_lengths_that_they_do_not_divide(backend):
    mask = ("&", ("&", "causal", "segments"), "lengths")
    problem = Problem(mask, q_len=531, k_len=1061, q_offset=500, heads=4, kv_heads=2, seed=1)
    problem.check(problem.poisoned(), backend=backend)


def test_batch_axes_may_be_none_or_many_and_share_keys(backend):
    problem = Problem(batch=6, seed=2)
    q = problem.arrays["q"].reshape(2, 3, 6, 11, 8)
    k, v = (problem.arrays[name][:2, None] for name in "kv")
    n = np.array([[17, 0, 4]])
    expected, gradients = oracle.attention(
        q, k, v, allowed=np.arange(17) < n[..., None, None, None]
    )

    def attend(q, k, v, n=n):
        return jattn.attention(q, k, v, mask=jattn.masks.lengths(n), backend=backend)

    output, pullback = jax.vjp(attend, q, k, v)
    oracle.assert_close(output, expected)
    for name, gradient in zip("qkv", pullback(output), strict=True):
        oracle.assert_close(gradient, gradients(output)[name])
    oracle.assert_close(attend(q[1, 2], k[1, 0], v[1, 0], 4), expected[1, 2])


def test_a_traced_scale_gets_its_gradient(backend):
    problem = Problem(scale=0.3)
    q, k, v = problem.arrays.values()

    def loss(scale):
        return (jattn.attention(q, k, v, scale=scale, backend=backend) * problem.cotangent).sum()

    expected = (problem.expected()[1]["q"] * q).sum() / 0.3
    oracle.assert_close(jax.jit(jax.grad(loss))(0.3), expected)


def kept(problem, **options):
    """What dropout multiplies each weight by, read off uniform weights and one-hot values."""
    batch, heads, q_len, k_len = problem.shape
    q, k = np.zeros((batch, heads, q_len, 1), "f4"), np.zeros((batch, heads, k_len, 1), "f4")
    return np.asarray(jattn.attention(q, k, k + np.eye(k_len, dtype="f4"), **options)) * k_len


def test_dropout_is_the_same_on_every_backend(backend):
    problem = Problem("causal", sinks=True, bias=(0, 0, 1, 1), modifiers=("cap",), scale=0.2)
    options = {"dropout_rate": 0.25, "rng": jax.random.key(1)}
    keep = (kept(problem, backend="reference", **options) > 0) / 0.75
    problem.check(problem.poisoned(), keep=keep, backend=backend, **options)


def test_dropout_is_independent_along_every_axis_and_between_keys():
    problem = Problem(batch=3, heads=4, kv_heads=4, q_len=120, k_len=150)
    first, second = (kept(problem, dropout_rate=0.3, rng=jax.random.PRNGKey(i)) for i in (0, 1))
    np.testing.assert_allclose(np.unique(first.round(4)), [0, 1 / 0.7], atol=1e-4)
    assert (first == 0).mean() == pytest.approx(0.3, abs=0.005)
    for other in (second, np.roll(first, 1, (2, 3)), *(np.roll(first, 1, i) for i in range(4))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01


@pytest.mark.parametrize("backend", ["reference", "small-tiles", "wide-tiles", "auto"])
def test_int8_keys_and_values_with_their_scales(backend):
    problem = Problem(("&", "causal", "padding"))
    q, rng = problem.arrays["q"], np.random.default_rng(0)
    k, v = (rng.integers(-127, 128, problem.arrays[x].shape).astype("i1") for x in "kv")
    scales = rng.uniform(0.005, 0.02, (2, *k.shape[:-1])).astype("f4")
    real = k * scales[0, ..., None], v * scales[1, ..., None]
    k_scale, v_scale = np.where(problem.allowed.any(-2), scales, np.nan)
    options = Options.of((2, 11), backend=backend, **problem.options({}))
    output = attend(q, Keys(k, v, k_scale, v_scale), options)
    oracle.assert_close(output, oracle.attention(q, *real, allowed=problem.allowed)[0])
