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


@pytest.mark.parametrize(("backend", "length"), [("auto", 40), ("tiled", 11)])
def test_each_call_in_a_loop_keeps_its_own_variables(backend, length):
    q, k, v = normal(0, 3, 2, length, 4)
    behind = np.arange(length)[:, None] - np.arange(length)

    def model(q):
        outputs = []
        for w in (4, 8):
            mask = masks.from_fn(lambda h, i, j: (j <= i) & (i - j < w))  # noqa: B023
            modifier = scores.from_fn(lambda s, h, i, j: s * (8 / w))  # noqa: B023
            outputs.append(jattn.attention(q, k, v, mask=mask, score_mod=modifier, backend=backend))
        return outputs

    @jax.jit
    def both(q):
        outputs, pull_back = jax.vjp(model, q)
        return outputs, pull_back([v, v])

    outputs, (dq,) = both(q)
    expected = [
        oracle.attention(q, k, v, allowed=(behind >= 0) & (behind < w), scale=4 / w) for w in (4, 8)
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
        output = jattn.attention(q, K, V, score_mod=modifier, backend="tiled")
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


def identity_with_a_changing_slope():
    state = {"slope": 2.0}

    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, dy: (state["slope"] * dy,))
    return state, same


@pytest.mark.parametrize("backend", ["auto", "small-tiles", "reference"])
def test_a_custom_vjp_works_and_is_traced_at_the_call(backend):
    state, same = identity_with_a_changing_slope()

    def attend(q):
        modifier = scores.from_fn(
            lambda s, h, i, j, n: same(s) * n[h].astype("f4"), np.ones(2, int)
        )
        output = jattn.attention(q, K, V, score_mod=modifier, backend=backend)
        state["slope"] += 1
        return output

    gradient = jax.jit(jax.grad(lambda q: (jax.vmap(attend)(q[None])[0] * V).sum()))(Q)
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


def test_a_custom_vjp_compiles_once_until_its_rule_changes(compilations):
    state, same = identity_with_a_changing_slope()
    for slope, compiles in (7.0, True), (7.0, False), (7.0, False), (8.0, True):
        state["slope"] = slope
        compilations.clear()
        jattn.attention(Q, K, V, score_mod=scores.from_fn(lambda s, h, i, j: same(s)))
        assert bool(compilations) == compiles


def test_a_function_that_never_reads_the_query_needs_no_offset():
    q, keys = Q[:, :2], np.arange(12)
    mask = masks.from_fn(jax.jit(lambda h, i, j: j % 3 > 0))
    options = {"mask": mask, "score_mod": scores.from_fn(lambda s, h, i, j: s + j.astype("f4"))}
    wanted = oracle.attention(q, K, V, allowed=keys % 3 > 0, bias=keys)[0]
    oracle.assert_close(jattn.attention(q, K, V, **options), wanted)
    swapped = jattn.compat.dot_product_attention(*(x.swapaxes(0, 1) for x in (q, K, V)), **options)
    oracle.assert_close(swapped.swapaxes(0, 1), wanted)
    for reads in (
        {"mask": masks.from_fn(lambda h, i, j: j <= i)},
        {"score_mod": scores.from_fn(lambda s, h, i, j: s * i.astype("f4"))},
    ):
        with pytest.raises(ValueError, match="depends on position"):
            jattn.attention(q, K, V, **options | reads)


TIMES = 1_700_000_000_000 + 86_400_000 * np.arange(12, dtype=np.int64)
EVENTS = {"times": TIMES}
BATCH = {"inputs": {"meta": [{"of": {"time": TIMES.copy(), "id": np.arange(12) << 32}}]}}


def deep(name):
    return BATCH["inputs"]["meta"][0]["of"][name]


def earlier(head, query, key, times):
    return times[key] <= times[query]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"mask": masks.from_fn(earlier, TIMES)},
        lambda: {"mask": masks.from_fn(lambda *place: earlier(*place, jnp.asarray(TIMES)))},
        lambda: {
            "mask": masks.from_fn(jax.jit(lambda *x: earlier(*x, jnp.array(EVENTS["times"]))))
        },
        lambda: {"mask": masks.from_fn(lambda h, i, j: j < TIMES[3])},
        lambda: {"mask": masks.from_fn(lambda *x: earlier(*x, jnp.asarray(deep("time"))))},
        lambda: {"mask": masks.from_fn(lambda *x: earlier(*x, jnp.asarray(deep("id"))))},
        lambda: {"mask": masks.from_fn(lambda *x: earlier(*x, jnp.asarray(np.arange(12) * 10**9)))},
        lambda: {"mask": masks.from_fn(lambda h, i, j: j < np.int64(2**40))},
        lambda: {"score_mod": scores.from_fn(lambda s, *_: s, {"times": TIMES.astype("u8")})},
        lambda: {"mask": masks.segments([TIMES])},
        lambda: {"mask": masks.segments([np.full(12, 2**31, "u4"), np.zeros(12, "i4")])},
        lambda: {"q_offset": np.int64(2**32)},
    ],
)
@pytest.mark.usefixtures("promotion")
def test_integers_that_32_bits_would_wrap_are_refused(options):
    with pytest.raises(ValueError, match=r"must fit in u?int32"):
        jattn.attention(Q, K, V, **options())


def test_large_integers_are_fine_once_made_small_or_with_x64():
    wanted = oracle.attention(Q, K, V, allowed=BEHIND >= 0)[0]
    mask = masks.from_fn(lambda *x: earlier(*x, jnp.asarray((TIMES - TIMES[0]) // 1000)))
    oracle.assert_close(jattn.attention(Q, K, V, mask=mask), wanted)
    with jax.enable_x64():
        mask = masks.from_fn(earlier, TIMES.copy())  # JAX may remember the array with 32 bits
        oracle.assert_close(jattn.attention(Q, K, V, mask=mask), wanted)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_large_integers_that_fit_are_taken_call_after_call(dtype):
    seconds, slopes = (TIMES // 1000).astype(dtype), np.array([1.0, 1.0])

    def modify(score, head, query, key):
        noise = 0 * jax.random.uniform(jax.random.key(key), dtype=score.dtype)
        slope = jax.nn.relu(jnp.asarray(slopes)[head]).astype(score.dtype)
        return jnp.where(
            earlier(head, query, key, jnp.asarray(seconds)), slope * score + noise, -99
        )

    wanted = oracle.attention(Q, K, V, allowed=BEHIND >= 0)[0]
    for _ in range(2):
        output = jattn.attention(Q, K, V, score_mod=scores.from_fn(modify), backend="reference")
        oracle.assert_close(output, wanted)
    assert jax.make_jaxpr(lambda: jnp.asarray(seconds))().out_avals[0].dtype == np.int32


def test_the_kernel_takes_custom_derivatives_in_the_form_that_jax_is_moving_to(
    native, compilations
):
    def modify(score, head, query, key):
        return jax.checkpoint(jax.nn.softplus)(score) + jax.nn.relu(score)

    def attend(q):
        return jattn.attention(q, K, V, score_mod=scores.from_fn(modify), backend="native")

    flags = {x: jax.config.values.get(x) for x in ("jax_custom_jvp3", "jax_remat3")}
    flags = {name: value for name, value in flags.items() if value is not None}
    wanted = oracle.attention(Q, K, V, modify=lambda s: np.log(1 + np.exp(s)) + s * (s.real > 0))
    try:
        for name in flags:
            jax.config.update(name, True)
        assert jattn.explain(Q, K, V, score_mod=scores.from_fn(modify)).backward["q"] == "native"
        output, pull_back = jax.vjp(attend, Q)
        oracle.assert_close(output, wanted[0])
        oracle.assert_close(pull_back(V)[0], wanted[1](V)["q"])
        attend(Q)
        compilations.clear()
        attend(Q)
        assert not compilations
    finally:
        for name, value in flags.items():
            jax.config.update(name, value)
