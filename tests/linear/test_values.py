"""All three backends against the float64 recurrence, with gradients."""

import itertools

import jax
import numpy as np
import pytest

from jattn import linear_attention
from jattn._linear import tiled
from tests.support.linear import assert_close, check_with_gradients, mask_of, problem, recurrence

HEADS = [(2, 2, 2), (6, 2, 2), (2, 2, 4), (1, 1, 3), (4, 1, 1)]
RULES = list(itertools.product([True, False], ["head", "feature", None]))


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))]
)
def test_random_calls(backend, seed):
    rng, (beta, decay) = np.random.default_rng(seed), RULES[seed % len(RULES)]
    seq = [75, 41, 300, 1, 131, 2, 64, 139, 7, 257, 33, 128][seed]
    sizes = {"seq": seq, "d_k": int(rng.integers(2, 20)), "d_v": int(rng.integers(20, 70))}
    arrays = problem(
        rng, heads=HEADS[(seed + 1) % 5], **sizes, decay=decay, beta=beta, state=seed % 4 < 3
    )
    masking = {}
    if seed % 7 not in (3, 6):
        masking["valid"] = rng.random((3, seq)) < [[0.3], [0.8], [1]]
    if seed < 8 and seed != 6:
        masking["ids"] = np.cumsum(rng.random((3, seq)) < [[0.3], [0.05], [0.005]], -1) % 3
    check_with_gradients(arrays, backend, rng, **masking)


@pytest.mark.slow
@pytest.mark.parametrize("decay", ["head", "feature"])
def test_spans_of_several_chunks(decay):
    rng, seq = np.random.default_rng(0), 2 * tiled.CHUNK * tiled.LEAST_SPANS + 37
    arrays = problem(rng, heads=(1, 1, 1), batch=1, seq=seq, decay=decay)
    check_with_gradients(arrays, "tiled", rng, ids=np.cumsum(rng.random((1, seq)) < 0.004, -1))


@pytest.mark.slow
@pytest.mark.parametrize("seq", [256, 601])
def test_states_that_outweigh_the_tokens_are_found_in_stages(seq):
    rng = np.random.default_rng(0)
    arrays = problem(rng, heads=(1, 1, 3), batch=2, seq=seq, d_k=170, d_v=45, decay="feature")
    ids = np.cumsum(rng.random((2, seq)) < 0.004, -1)
    check_with_gradients(arrays, "tiled", rng, ids=ids, valid=rng.random((2, seq)) < 0.9)


def test_gates_and_keys_broadcast(backend):
    rng = np.random.default_rng(0)
    arrays = problem(rng, heads=(2, 2, 4), decay="feature", seq=3)
    arrays |= {"log_decay": arrays["log_decay"][:1, :, :1], "beta": arrays["beta"][:, :1]}
    shared = {name: arrays[name][:1] for name in ("k", "state")}
    want, _ = recurrence(**arrays | {n: x.repeat(3, 0) for n, x in shared.items()}, scale=0.3)
    assert_close(linear_attention(**arrays | shared, scale=np.array(0.3), backend=backend), want)


@pytest.mark.parametrize(("batch", "seq", "d_v"), [(3, 0, 7), (0, 4, 7), (3, 4, 0)])
def test_empty_axes(backend, batch, seq, d_v):
    arrays = problem(np.random.default_rng(0), batch=batch, seq=seq, d_v=d_v)
    mask = mask_of(np.ones((batch, seq), bool), np.ones((batch, seq), int))
    output, state = linear_attention(**arrays, mask=mask, backend=backend, return_state=True)
    assert output.shape == arrays["v"].shape
    np.testing.assert_array_equal(state, arrays["state"])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_keeps_a_float32_state(backend, dtype):
    arrays = problem(np.random.default_rng(0), seq=4)
    arrays = {name: x.astype(dtype) for name, x in arrays.items()}
    output, state = linear_attention(**arrays, backend=backend, return_state=True)
    want = recurrence(**{name: x.astype(float) for name, x in arrays.items()})
    assert (output.dtype, state.dtype) == (dtype, "float32")
    assert_close(output, want[0], float(jax.numpy.finfo(dtype).eps) / 2)
    assert_close(state, want[1])


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_float64_stays_float64(backend):
    arrays = {name: x.astype(float) for name, x in problem(np.random.default_rng(0)).items()}
    with jax.enable_x64():
        assert_close(linear_attention(**arrays, backend=backend), recurrence(**arrays)[0], 1e-13)
