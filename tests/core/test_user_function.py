"""A user's function is traced when attention is called, and that trace runs in every pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from tests.support import oracle
from tests.support.problems import normal

Q, K, V = normal(0, 3, 2, 12, 4)
BEHIND = np.arange(12)[:, None] - np.arange(12)


def band(width):
    return (BEHIND >= 0) & (width > BEHIND)


@pytest.mark.parametrize(("backend", "length"), [("auto", 513), ("tiled", 600)])
def test_each_call_in_a_loop_keeps_its_own_variables(backend, length):
    q, k, v = normal(0, 3, 2, length, 4)
    behind = np.arange(length)[:, None] - np.arange(length)

    def model(q):
        outputs = []
        for w in (4, 64):
            mask = masks.from_fn(lambda h, i, j: (j <= i) & (i - j < w))  # noqa: B023
            modifier = scores.from_fn(lambda s, h, i, j: s * (8 / w))  # noqa: B023
            outputs.append(jattn.attention(q, k, v, mask=mask, score_mod=modifier, backend=backend))
        return outputs

    outputs, (dq,) = jax.jit(lambda q: (model(q), jax.vjp(model, q)[1]([v, v])))(q)
    expected = [
        oracle.attention(q, k, v, allowed=(behind >= 0) & (behind < w), scale=4 / w)
        for w in (4, 64)
    ]
    for output, (wanted, _) in zip(outputs, expected, strict=True):
        oracle.assert_close(output, wanted)
    oracle.assert_close(dq, sum(gradients(v)["q"] for _, gradients in expected))


class Band:
    def __init__(self, width):
        self.width, self.widths = width, np.array([width, width], "i4")

    def by_number(self, head, query, key):
        return (key <= query) & (query - key < self.width)

    def by_array(self, head, query, key):
        return (key <= query) & (query - key < jnp.asarray(self.widths)[head])

    def by_inner_jit(self, head, query, key):
        widths = self.widths.copy()
        return (key <= query) & jax.jit(lambda n: n < jnp.asarray(widths)[0])(query - key)


@pytest.mark.parametrize("method", ["by_number", "by_array", "by_inner_jit"])
def test_state_is_read_wherever_it_hides(method):
    state = Band(2)
    mask = masks.from_fn(getattr(state, method))
    for width in (2, 5):
        state.width = state.widths[:] = width
        wanted = oracle.attention(Q, K, V, allowed=band(width))[0]
        oracle.assert_close(jattn.attention(Q, K, V, mask=mask), wanted)


def test_a_custom_derivative_is_traced_at_the_call_too():
    state = {"slope": 2.0}

    @jax.custom_jvp
    def same(x):
        return x

    same.defjvp(lambda xs, tangents: (xs[0], state["slope"] * tangents[0]))

    def loss(q):
        modifier = scores.from_fn(lambda s, h, i, j: same(s))
        output = jattn.attention(q, K, V, score_mod=modifier, backend="small-tiles")
        state["slope"] += 1
        return (output * V).sum()

    plain = oracle.attention(Q, K, V)[1](V)["q"]
    oracle.assert_close(jax.jit(jax.grad(loss))(Q), 2 * plain)
    oracle.assert_close(jax.grad(loss)(Q), 3 * plain)


def test_a_fresh_function_with_an_equal_trace_compiles_nothing(compilations):
    def call(table):
        mask = masks.from_fn(lambda h, i, j: jnp.abs(i - j) % 3 != 1)
        modifier = scores.from_fn(lambda s, h, i, j: jax.nn.relu(s) + jnp.asarray(table)[h])
        return jattn.attention(Q, K, V, mask=mask, score_mod=modifier)

    call(np.zeros(2, "f4"))
    assert compilations
    compilations.clear()
    call(np.ones(2, "f4"))
    assert not compilations


def test_a_modifier_may_ignore_the_score_and_take_pytrees():
    modifier = scores.from_fn(lambda s, h, i, j, p: p["a"][j] * p["b"], {"a": K[0, :, 0], "b": 2.0})
    wanted = oracle.attention(Q, K, V, scale=0, bias=2 * K[0, :, 0])[0]
    for backend in ("reference", "small-tiles", "auto"):
        oracle.assert_close(jattn.attention(Q, K, V, score_mod=modifier, backend=backend), wanted)


def test_with_x64_a_float32_call_gets_a_float32_score():
    table = np.array([0.5, 2.0])
    modifier = scores.from_fn(
        lambda s, h, i, j: s * jnp.asarray(table).astype(s.dtype)[h] / s.dtype.itemsize
    )
    with jax.enable_x64():
        for dtype in (np.float32, np.float64):
            factor = table[:, None, None] / np.dtype(dtype).itemsize
            output = jattn.attention(*(x.astype(dtype) for x in (Q, K, V)), score_mod=modifier)
            wanted = oracle.attention(Q, K, V, modify=lambda s, factor=factor: s * factor)[0]
            oracle.assert_close(output, wanted, dtype)


@pytest.mark.parametrize("backend", ["auto", "small-tiles", "reference"])
def test_a_custom_vjp_works_and_is_traced_at_the_call(backend):
    state = {"slope": 2.0}

    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, dy: (state["slope"] * dy,))

    def attend(q):
        modifier = scores.from_fn(
            lambda s, h, i, j, n: same(s) * n[h].astype("f4"), np.ones(2, int)
        )
        output = jattn.attention(q, K, V, score_mod=modifier, backend=backend)
        state["slope"] += 1
        return output

    gradient = jax.grad(lambda q: (jax.vmap(attend)(q[None])[0] * V).sum())(Q)
    oracle.assert_close(gradient, 2 * oracle.attention(Q, K, V)[1](V)["q"])


def test_a_variable_may_be_assigned_after_the_mask_is_made():
    mask = masks.from_fn(lambda h, i, j: (j <= i) & (i - j < width))
    for width in (2, 5):
        wanted = oracle.attention(Q, K, V, allowed=band(width))[0]
        oracle.assert_close(jattn.attention(Q, K, V, mask=mask), wanted)


def test_other_arguments_are_named():
    with pytest.raises(TypeError, match=r"must take \(head, query, key\)"):
        jattn.attention(Q, K, V, mask=masks.from_fn(lambda b, h, i, j: j <= i))


def test_functions_may_return_a_constant(backend):
    options = {"mask": masks.from_fn(lambda *_: True), "score_mod": scores.from_fn(lambda *_: 1.0)}
    output = jattn.attention(Q, K, V, backend=backend, **options)
    oracle.assert_close(output, oracle.attention(Q, K, V, scale=0)[0])
