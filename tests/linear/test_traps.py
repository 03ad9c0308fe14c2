"""Small cases that other libraries got wrong, and what must never leak between tokens."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import linear_attention, masks
from jattn._linear.block import Block
from tests.support.linear import assert_close, problem


@pytest.fixture(params=["auto", "tiled"])
def backend(request):
    return request.param


@functools.partial(jax.jit, static_argnames="backend")
def run(values, backend, log_decay=0.0, beta=0.5, **options):
    """With widths of 1, and q = k = 1."""
    v = jnp.asarray(values, jnp.float32).reshape(1, -1, 1)
    options |= {"log_decay": log_decay, "beta": beta, "backend": backend, "return_state": True}
    output, state = linear_attention(jnp.ones_like(v), jnp.ones_like(v), v, **options)
    return output.ravel(), state


def test_the_decay_comes_before_the_correction(backend):
    assert_close(run([2, 4, 6], backend)[0], [1, 2.5, 4.25])
    assert_close(run([2, 4, 6], backend, float(np.log(0.5)))[0], [1, 2.25, 3.5625])


def test_equal_keys_do_not_blow_up(backend):
    v = np.random.default_rng(0).normal(size=64)
    assert_close(run(v, backend, beta=1.0)[0], v)


@pytest.mark.parametrize("by_feature", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_strong_decay_has_finite_gradients(backend, by_feature):
    k = np.full((1, 64, 4), 0.5, np.float32)
    v = np.random.default_rng(0).normal(size=(1, 64, 1)).astype(np.float32)

    def total(k, v, log_decay):
        output = linear_attention(k, k, v, log_decay=log_decay, beta=0.5, scale=1, backend=backend)
        return output.sum(), output

    differentiate = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))
    for value in -20, -1e30, -np.inf:
        log_decay = np.full(k.shape[: 2 + by_feature], value, np.float32)
        (d_k, d_v, d_decay), output = differentiate(k, v, log_decay)
        assert_close(output, v / 2)
        assert_close(d_v, np.full(v.shape, 0.5))
        assert np.isfinite(d_k).all() and (abs(d_decay) < 1e-8).all()


def test_weak_decays_after_a_strong_one_keep_their_precision(backend):
    log_decay = np.array([[-3e4] + [-1e-3] * 63], np.float32)
    output, _ = run([2] + [0] * 63, backend, log_decay, np.eye(1, 64, dtype=np.float32) / 2)
    assert_close(output, np.exp(-1e-3 * np.arange(64)), 5e-6)


def test_a_segment_starts_from_zeros(backend):
    assert_close(run([2, 4, 6], backend, mask=masks.segments([0, 0, 1]))[0], [1, 2.5, 3])


def test_a_call_goes_on_from_a_state(backend):
    assert_close(run([4, 6], backend, state=run([2], backend)[1])[0], [2.5, 4.25])


def test_padding_does_not_decay_the_state(backend):
    options = {"mask": masks.padding([0, 1, 0, 1, 1, 0]), "state": jnp.zeros((1, 1, 1))}
    output, state = run([np.nan, 2, np.inf, 4, 6, np.nan], backend, float(np.log(0.5)), **options)
    assert_close(output, [0, 1, 0, 2.25, 3.5625, 0])
    assert_close(state.ravel(), [3.5625])


def test_a_thousand_steps_in_bfloat16_decay_the_state(backend):
    one = jnp.ones((1, 1, 1), jnp.bfloat16)

    def step(state, _):
        gates = {"log_decay": -0.001 * one[0], "beta": 0 * one[0], "backend": backend}
        return linear_attention(one, one, one, state=state, **gates, return_state=True)[1], None

    state, _ = jax.lax.scan(step, jnp.ones((1, 1, 1)), length=1000)
    assert abs(state.item() - np.exp(-1)) < 1e-3


@functools.partial(jax.jit, static_argnames="backend")
def with_gradients(arrays, ids, backend):
    def loss(arrays):
        output = linear_attention(**arrays, mask=masks.segments(ids), backend=backend)
        return (output**2).sum(), output

    return jax.grad(loss, has_aux=True)(arrays)


@pytest.mark.slow
@pytest.mark.parametrize("decay", ["head", "feature"])
def test_a_bad_token_changes_no_earlier_output_and_no_other_segment(backend, decay):
    arrays = problem(np.random.default_rng(0), heads=(2, 2, 4), batch=1, seq=150, decay=decay)
    ids = np.digitize(np.arange(150), [20, 90])
    clean_gradients, clean = with_gradients(arrays, ids, backend)
    others, unreached = ids != 1, (ids != 1) | (np.arange(150) < 45)
    for name in arrays.keys() - {"state"}:
        for value in np.nan, np.inf, 3e38, 1e19, 0.3:
            changed = arrays[name].copy()
            changed[:, :, 45] = value
            gradients, output = with_gradients(arrays | {name: changed}, ids, backend)
            np.testing.assert_array_equal(output[:, :, unreached], clean[:, :, unreached])
            if np.isnan(value):
                assert np.isnan(output[:, :, 45 : 46 if name == "q" else 90]).all()
                assert np.isnan(gradients["k"][:, :, 45]).all()
                for key in arrays.keys() - {"state"}:
                    want = np.asarray(clean_gradients[key])[:, :, others]
                    assert_close(np.asarray(gradients[key])[:, :, others], want)
    gradients, output = with_gradients(arrays | {"state": arrays["state"] * np.nan}, ids, backend)
    assert np.isnan(output[:, :, :20]).all() and np.isfinite(gradients["k"][:, :, 20:]).all()
    np.testing.assert_array_equal(output[:, :, 20:], clean[:, :, 20:])


def test_the_convolution_follows_segments_padding_and_calls(monkeypatch):
    """With the steps after it taken out, the layer gives its values' sums over four taps of 1."""
    monkeypatch.setattr(jax.nn, "silu", lambda x: x)
    monkeypatch.setattr(Block, "recur", lambda self, tokens, state, *_: (tokens.v, state))
    monkeypatch.setattr(Block, "gated_norm", lambda self, output, gate: output)
    layer = jattn.LinearAttention(1, norm_epsilon=0.123)  # so that no other test gets this trace
    shapes = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((1, 1)))
    convolved = layer.bind(jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes))

    def column(*values):
        return np.array(values, np.float32)[:, None]

    assert_close(convolved(column(2, 4, 6), mask=masks.segments([0, 0, 1])), column(2, 6, 6))
    padded = convolved(column(np.nan, 2, np.nan, 4), mask=masks.padding([0, 1, 0, 1]))
    assert_close(padded[1::2], column(2, 6))
    cache, sums = convolved.init_cache(batch=()), []
    for chunk in [1], [2, 3], [4], [5]:
        output, cache = convolved.decode(column(*chunk), cache)
        sums += output.ravel().tolist()
    assert sums == [1, 3, 6, 10, 14]
