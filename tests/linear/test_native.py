"""The C++ kernel on each instruction set, at the edges of its vectors, strips and runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jattn import linear_attention
from jattn._backends.native import library
from tests.support.linear import assert_close, check_with_gradients, problem


@pytest.fixture(params=library.instruction_sets() or ["none"], autouse=True)
def isa(request, native, monkeypatch):
    """JATTN_ISA is read when a call is lowered, so a test must compile anew."""
    monkeypatch.setenv("JATTN_ISA", request.param)


@pytest.mark.parametrize(
    "sizes",
    [
        {"seq": 1, "d_k": 19, "d_v": 64, "heads": (2, 2, 4), "decay": "feature"},
        {"seq": 1, "d_k": 128, "d_v": 128, "heads": (3, 3, 3), "beta": False, "batch": 7},
        {"seq": 1, "d_k": 3, "d_v": 33, "heads": (2, 1, 1)},
        {"seq": 128, "d_k": 1, "d_v": 1, "heads": (1, 1, 1), "decay": None},
        {"seq": 400, "d_k": 33, "d_v": 97, "heads": (1, 1, 3), "batch": 1, "decay": "feature"},
        {"seq": 90, "d_k": 16, "d_v": 31, "heads": (3, 1, 1), "beta": False},
        {"seq": 257, "d_k": 40, "d_v": 32, "heads": (3, 3, 3), "batch": 1},
        {"seq": 131, "d_k": 37, "d_v": 70, "heads": (2, 1, 1), "batch": 3},
    ],
    ids=lambda sizes: f"{sizes['seq']}x{sizes['d_k']}x{sizes['d_v']}",
)
@pytest.mark.parametrize("masked", [False, True])
def test_values_and_gradients(sizes, masked):
    rng = np.random.default_rng(1)
    arrays = problem(rng, **sizes)
    shape = arrays["q"].shape[::2]
    masking = {"valid": rng.random(shape) < 0.7, "ids": np.cumsum(rng.random(shape) < 0.01, -1)}
    check_with_gradients(arrays, "native", rng, **(masking if masked else {}))


@pytest.mark.parametrize("typical", [-0.001, -0.3, -5.0])
def test_a_decay_that_is_put_off_for_long_or_hardly_at_all(typical):
    rng = np.random.default_rng(0)
    arrays = problem(rng, heads=(1, 1, 2), batch=1, seq=300, d_k=19, d_v=37)
    odd = rng.choice([typical, 0.05, -30, -np.inf], (1, 2, 300), p=[0.95, 0.03, 0.01, 0.01])
    check_with_gradients(arrays | {"log_decay": odd.astype(np.float32)}, "native", rng)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_results_are_rounded_as_xla_rounds_them(dtype):
    bits = np.random.default_rng(0).integers(0, 2**32, 200_001, np.uint32)
    bits[::2] &= 0xFFFFF000  # many ties
    v = bits.view(np.float32)
    v = np.r_[v[~(abs(v) < 1e-37)], 65519.9, 65520, np.inf, -np.inf].astype(np.float32)
    one = np.ones((1, 1, 1), dtype)
    got = jax.jit(lambda v: linear_attention(one, one, v, backend="native"))(v[None, None])
    want = jnp.asarray(v).astype(dtype)
    np.testing.assert_array_equal(np.asarray(got, np.float32)[0, 0], np.asarray(want, np.float32))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_gradients_in_half_precision(dtype):
    arrays = problem(np.random.default_rng(0), heads=(1, 1, 4), seq=41, d_k=19, d_v=37)
    arrays = {name: x.astype(dtype) for name, x in arrays.items()}
    run = jax.jit(jax.grad(lambda x: linear_attention(**x, backend="native").astype("f4").sum()))
    got, want = run(arrays), run({name: x.astype("f4") for name, x in arrays.items()})
    for name in arrays:
        assert got[name].dtype == dtype
        assert_close(got[name], np.asarray(want[name]), float(jnp.finfo(dtype).eps) / 2)
