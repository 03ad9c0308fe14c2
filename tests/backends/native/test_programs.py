"""Users' functions in the kernel, against the same functions on dense scores in float64."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jattn
from jattn import masks, scores
from jattn._backends.native import library
from tests.support import oracle
from tests.support.oracle import assert_close
from tests.support.problems import normal

HEADS, KV_HEADS = 6, 2


def dense(q, k, v, params, modifier, allows):
    def on_grid(fn, *score):
        for axis in (2, 1, 0):  # the key, the query, the head
            fn = jax.vmap(fn, (*[0] * len(score), *(0 if i == axis else None for i in range(3))))
        places = (jnp.arange(n, dtype="i4") for n in (HEADS, q.shape[-2], k.shape[-2]))
        return jax.vmap(fn, (0, None, None, None))(*score, *places) if score else fn(*places)

    k, v = (x.repeat(HEADS // KV_HEADS, -3) for x in (k, v))
    modified = on_grid(lambda *cell: modifier(*cell, params), q @ k.mT / q.shape[-1] ** 0.5)
    return jax.nn.softmax(modified, where=on_grid(allows)) @ v


def check(modifier, allows, q_len=37, k_len=70, seed=0, kernel_passes=2):
    """The output, and the gradients of q, k, v and the parameters."""
    shapes = {"one": (), "head": (HEADS,), "table": (HEADS, 9), "token": (max(q_len, k_len), 2)}
    params = {name: normal(seed + i, *shape) for i, (name, shape) in enumerate(shapes.items())}
    q, k = normal(seed + 4, 2, HEADS, q_len, 8), normal(seed + 5, 2, KV_HEADS, k_len, 8)
    v, d_out = normal(seed + 6, 2, KV_HEADS, k_len, 5), normal(seed + 7, 2, HEADS, q_len, 5)

    def ours(q, k, v, params):
        options = {"mask": masks.from_fn(allows), "score_mod": scores.from_fn(modifier, params)}
        return jattn.attention(q, k, v, **options, q_offset=0, backend="native")

    def solve(attend, dtype):
        def both(d_out, *arrays):
            out, pull_back = jax.vjp(attend, *arrays)
            return out, pull_back(d_out)

        arrays = jax.tree.map(lambda x: x.astype(dtype), (d_out, q, k, v, params))
        lowered = jax.jit(both).lower(*arrays)
        return lowered.compile()(*arrays), lowered.as_text().count("@jattn_attend")

    got, passes = solve(ours, np.float32)
    assert passes == kernel_passes
    with jax.enable_x64():
        expected, _ = solve(lambda *arrays: dense(*arrays, modifier, allows), np.float64)
    jax.tree.map(assert_close, got, expected)


def random_functions(seed):
    """A modifier and a mask: trees of operations that are smooth wherever a score goes in."""

    def pick(rng, *choices):
        return choices[rng.integers(len(choices))]()

    def whole(rng, depth, h, i, j):
        def x():
            return whole(rng, depth - 1, h, i, j)

        n = int(rng.integers(2, 9))
        if depth <= 0:
            return pick(rng, lambda: i - j, lambda: i, lambda: j, lambda: h + j, lambda: n * i)
        return pick(
            rng,
            *(lambda: x() + x(), lambda: abs(x() - x()), lambda: x() // n, lambda: x() % n),
            *(lambda: jnp.minimum(x(), x()), lambda: x() ^ x(), lambda: x() >> 1),
            lambda: lax.switch(x() % 3, [jnp.add, jnp.maximum, lambda a, b: a], x(), x()),
            lambda: abs(jnp.stack([x(), x(), x()]) - n).max(),
            lambda: x() - lax.fori_loop(0, n, lambda _, a: (a * 3 + 1) % 11, j),
        )

    def flag(rng, depth, *place):
        def x():
            return flag(rng, depth - 1, *place)

        a, b = (whole(rng, 1, *place) for _ in range(2))
        if depth <= 0:
            return pick(rng, lambda: a <= b, lambda: a % 3 != b % 3, lambda: a > 5)
        return pick(rng, lambda: x() & x(), lambda: x() | x(), lambda: ~x(), lambda: x() ^ x())

    def real(rng, depth, s, h, i, j, p):
        def x():
            return real(rng, depth - 1, s, h, i, j, p)

        if depth <= 0:
            return pick(
                rng,
                *(lambda: s, lambda: p["one"], lambda: p["head"][h], lambda: p["token"][j, 0]),
                lambda: p["table"][h, whole(rng, 1, h, i, j) % 9],
                lambda: p["token"][i] @ p["token"][j],
                lambda: whole(rng, 1, h, i, j).astype(s.dtype) / 128,
                lambda: p["table"][h, jnp.clip(j - i, -4, 4) + 4],
                lambda: lax.cond(flag(rng, 0, h, i, j), jnp.sin, lambda s: s * s / 4, s),
            )
        return pick(
            rng,
            *(lambda: x() + x(), lambda: x() - x(), lambda: jnp.tanh(x()) * x()),
            *(lambda: x() / (2 + jnp.sin(x())), lambda: jnp.log1p(x() ** 2)),
            *(lambda: jax.nn.sigmoid(x()), lambda: jnp.sqrt(1 + jnp.exp(jnp.cos(x())))),
            lambda: jnp.where(flag(rng, 0, h, i, j), x(), x()),
            lambda: jnp.tanh(jnp.stack([x(), x()])) @ p["token"][j],
            lambda: lax.erf(x()) + jnp.expm1(-(x() ** 2)),
        )

    return (
        lambda s, *rest: s + real(np.random.default_rng(seed), 3, s, *rest),
        lambda *place: flag(np.random.default_rng(seed), 2, *place),
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("JATTN_KERNEL_CASES", "24")) // 4))
def test_random_functions_and_their_gradients(seed, monkeypatch):
    builds = library.instruction_sets()
    monkeypatch.setenv("JATTN_ISA", builds[seed % len(builds)])
    q_len, k_len = [(70, 131), (1, 150), (9, 40), (130, 61), (2, 3)][seed % 5]
    check(*random_functions(seed), q_len, k_len, seed)


@jax.custom_jvp
def steeper(x):
    return x


steeper.defjvp(lambda primals, tangents: (primals[0], 3 * tangents[0]))

MODIFIERS = {
    "own derivatives": lambda s, h, i, j, p: steeper(s * p["one"]) + lax.stop_gradient(s) ** 2 / 9,
    "no score": lambda s, h, i, j, p: jnp.abs(p["token"][i] - p["token"][j]).max() * p["head"][h],
    "take": lambda s, h, i, j, p: (
        s
        + jnp.take(p["table"][h], i - j, fill_value=0.5)
        + p["token"][jnp.stack([i + j, j]) % 7, jnp.array([1, 0])].prod()
        + lax.dynamic_slice_in_dim(p["table"], (i * j) % 8, 2, 1)[1:3, ::-1].sum()
    ),
    "cond, and rare operations on one position": lambda s, h, i, j, p: jnp.where(
        lax.cond(i > j, lambda: (i + j) % 5 > 0, lambda: i == j),
        s * lax.lgamma(2 + p["head"][h] ** 2),
        s + p["table"][0, jnp.searchsorted(jnp.int32([3, 20, 50]), j)],
    ),
    "hides scores itself": lambda s, h, i, j, p: jnp.where((i + j) % 3 == 1, -jnp.inf, s),
}


@pytest.mark.parametrize("name", MODIFIERS)
def test_what_users_write(name):
    document = np.arange(70, dtype=np.int8) // 25
    check(MODIFIERS[name], lambda h, i, j: jnp.asarray(document)[i] == jnp.asarray(document)[j])


@jax.custom_vjp
def flatter(x):
    return x


flatter.defvjp(lambda x: (x, None), lambda _, dy: (dy / 2,))


@pytest.mark.parametrize(
    ("modifier", "named"),
    [
        (lambda s, h, i, j, p: flatter(s * p["head"][h]), "through custom_vjp"),
        (lambda s, h, i, j, p: lax.cond(i > j, lambda: s * p["one"], lambda: s), "cond on"),
    ],
)
def test_a_backward_pass_that_the_kernel_cannot_take_goes_to_tiled(modifier, named):
    check(modifier, lambda h, i, j: j <= i, q_len=9, k_len=20, kernel_passes=1)
    q = jax.ShapeDtypeStruct((HEADS, 9, 4), jnp.float32)
    params = {"one": 1.0, "head": np.ones(HEADS, "f4")}
    plan = jattn.explain(q, q, q, score_mod=scores.from_fn(modifier, params))
    assert plan.backend == plan.backward["q"] == "native" and plan.backward["score_mod"] == "tiled"
    assert named in plan.reasons["native backward"]


@pytest.mark.parametrize(
    ("width", "forward", "backward"),
    [(4, "native", "native"), (16, "native", "tiled"), (64, "tiled", "tiled")],
)
def test_a_product_of_wide_vectors_goes_to_tiled(width, forward, backward):
    q = jax.ShapeDtypeStruct((2, 600, 4), jnp.float32)
    modifier = scores.from_fn(lambda s, h, i, j, t: s + t[i] @ t[j], np.ones((600, width), "f4"))
    plan = jattn.explain(q, q, q, score_mod=modifier)
    assert (plan.backend, plan.backward["score_mod"]) == (forward, backward)
    assert ("it is slow with" in repr(plan)) == (backward == "tiled")


def test_a_long_chain_and_a_cond_without_results():
    def special(h, i, j):
        found = lax.cond(i > j, lambda: j, lambda: j) == 1
        for n in range(0, 1500, 3):
            found = found | (j == n)
        return found

    q, k, v = normal(0, 3, 2, 70, 8)
    allowed = (np.arange(70) % 3 == 0) | (np.arange(70) == 1)
    got = jattn.attention(q, k, v, mask=masks.from_fn(special), backend="native")
    assert_close(got, oracle.attention(q, k, v, allowed=allowed)[0])


@pytest.mark.parametrize(
    ("modifier", "named"),
    [
        (lambda s, h, i, j: lax.lgamma(1 + s * s), "lgamma"),
        (lambda s, h, i, j: lax.fori_loop(0, 3, lambda _, x: jnp.sin(x), s), "scan"),
        (lambda s, h, i, j: s.astype(jnp.bfloat16), "convert_element_type in bfloat16"),
        (
            lambda s, h, i, j: s + (jnp.arange(1000) < i).any().astype(s.dtype),
            "1000 numbers for each position",
        ),
    ],
)
def test_a_trace_that_the_kernel_cannot_take_goes_to_tiled_and_is_named(modifier, named):
    q = jax.ShapeDtypeStruct((2, 600, 4), jnp.float32)
    plan = jattn.explain(q, q, q, score_mod=scores.from_fn(modifier))
    assert plan.backend == "tiled" and named in plan.reasons["native"]
    with pytest.raises(ValueError, match=named):
        jattn.explain(q, q, q, score_mod=scores.from_fn(modifier), backend="native")


def test_a_function_without_a_derivative_still_runs_forward():
    def modifier(s, h, i, j, x):
        return s + jnp.nextafter(x, 1.0)

    q = normal(0, 2, 5, 4)
    got = jattn.attention(q, q, q, score_mod=scores.from_fn(modifier, 0.5))
    assert_close(got, jattn.attention(q, q, q, backend="reference"))


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        (
            {"mask": masks.from_fn(lambda h, i, j: jnp.floor((i - j).astype("f4") / 41) == 1)},
            "native",
        ),
        (
            {
                "score_mod": scores.from_fn(
                    lambda s, h, i, j: jax.lax.cond(
                        i > j, lambda: s / (i - j).astype("f4"), lambda: s
                    )
                )
            },
            "native",
        ),
        (
            {
                "mask": masks.from_fn(
                    lambda h, i, j, g: (i >= j) | (g == i - j).any(), np.zeros(0, "i4")
                )
            },
            "reference",
        ),
    ],
    ids=["a constant divisor", "cond keeps a gradient from a branch", "an empty array"],
)
def test_auto_agrees_where_a_plain_translation_would_not(options, backend):
    q = np.random.default_rng(0).normal(size=(2, 90, 4)).astype("f4")

    def gradient(backend):
        def loss(q):
            return jnp.sin(jattn.attention(q, q, q, backend=backend, **options)).sum()

        return jax.jit(jax.grad(loss))(q)

    assert jattn.explain(q, q, q, **options).backend == backend
    assert_close(gradient("auto"), gradient("reference"))
