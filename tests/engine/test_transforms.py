"""JAX's transformations give the reference's values on the backends that have their own rules."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from tests.support import oracle
from tests.support.problems import normal

Q, K, V = normal(0, 4, 7, 6), normal(1, 2, 9, 6), normal(2, 2, 9, 3)
EXTRAS = normal(3, 7, 9), normal(4, 4), np.float32(2)


@pytest.fixture(params=["small-tiles", "one-tile", "native"])
def backend(request):
    if request.param == "native":
        request.getfixturevalue("native")
    return request.param


def attention(backend):
    def attend(q, k, v, bias=None, sinks=None, cap=None, n=8, q_offset=-1):
        return jattn.attention(
            q,
            k,
            v,
            mask=masks.causal() & masks.lengths(n),
            bias=bias,
            sinks=sinks,
            score_mod=None if cap is None else scores.soft_cap(cap),
            q_offset=q_offset,
            backend=backend,
        )

    return attend


def gradient(f):
    return jax.grad(lambda args: jnp.sin(f(*args)).sum())


def assert_as_reference(backend, transform, *args):
    got, wanted = (jax.jit(transform(attention(name)))(*args) for name in (backend, "reference"))
    jax.tree.map(oracle.assert_close, got, wanted)


def reverse(args):
    return tuple(jnp.flip(x) for x in args)


TRANSFORMS = {
    "jvp": lambda f: lambda args: jax.jvp(f, args, reverse(args)),
    "hessian-vector product": lambda f: (
        lambda args: jax.jvp(gradient(f), (args,), (reverse(args),))
    ),
    "gradient of gradient": lambda f: gradient(lambda *args: gradient(f)(args)[1]),
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
}


def paired(names):
    """Each on the kernel, whose other derivatives are the loops', or on one kind of tile."""
    return list(zip(itertools.cycle(["small-tiles", "native", "one-tile", "native"]), names))


@pytest.mark.parametrize(("backend", "name"), paired(TRANSFORMS), indirect=["backend"])
def test_derivatives(backend, name):
    assert_as_reference(backend, TRANSFORMS[name], (Q, K, V, *EXTRAS))


@pytest.mark.parametrize(
    ("backend", "transform"),
    paired(
        [
            lambda f: jax.hessian(lambda k: jnp.sin(f(Q, k, V)).sum()),
            lambda f: jax.jacrev(lambda k: f(Q, k, V)),
            lambda f: jax.grad(lambda k: jax.jvp(lambda q: f(q, k, V), (Q,), (Q,))[1].var()),
            lambda f: jax.grad(
                lambda k: jax.lax.scan(lambda q, _: (q + f(q, k, k), None), Q, length=2)[0].var()
            ),
        ]
    ),
    indirect=["backend"],
    ids=["hessian", "jacrev", "gradient of jvp", "gradient of scan"],
)
def test_compositions(backend, transform):
    assert_as_reference(backend, transform, K)


def test_the_reference_jvp_is_the_oracles_slope():
    def exact(step):
        allowed = (np.arange(9) < np.arange(7)[:, None]) & (np.arange(9) < 8)
        moved = (x.astype(float) + step * np.flip(x).astype(float) for x in (Q, K, V))
        return oracle.attention(*moved, allowed=allowed)[0]

    _, tangent = TRANSFORMS["jvp"](attention("reference"))((Q, K, V))
    oracle.assert_close(tangent, (exact(1e-6) - exact(-1e-6)) / 2e-6)


@pytest.mark.parametrize(
    ("backend", "mapped"),
    paired(["n q_offset", "q", "sinks cap", "v bias", "k", "q k v n", "q", "k"]),
    indirect=["backend"],
)
def test_vmap_over_some_arguments_inside_and_outside_grad(backend, mapped):
    floats = dict(zip(("q", "k", "v", "bias", "sinks", "cap"), (Q, K, V, *EXTRAS), strict=True))
    if not {"bias", "cap"} & set(mapped.split()):  # so that a kernel runs backward too
        del floats["bias"], floats["cap"]
    integers = {"n": np.int32(8), "q_offset": np.int32(1)}
    axes = [
        {name: -1 if name in mapped.split() else None for name in d} for d in (floats, integers)
    ]
    for group, name in itertools.product((floats, integers), mapped.split()):
        if name in group:
            group[name] = np.stack([group[name], group[name] // 2, 2 * group[name]], -1)

    def transform(f):
        def loss(floats, integers):
            return jnp.sin(f(**floats, **integers)).sum()

        inside = jax.grad(lambda *args: jax.vmap(loss, axes)(*args).sum())
        return lambda *args: (inside(*args), jax.vmap(jax.value_and_grad(loss), axes)(*args))

    assert_as_reference(backend, transform, floats, integers)


def test_vmap_nests_and_takes_an_empty_axis(backend):
    qs, ks = np.stack([Q, -Q, 2 * Q]), np.stack([K, -K])

    def nested(f):
        return jax.vmap(jax.vmap(lambda q, k: f(q, k, V), (0, None)), (None, 0))

    assert_as_reference(backend, nested, qs, ks)
    assert nested(attention(backend))(qs[:0], ks).shape == (2, 0, 4, 7, 3)


def test_runs_with_jit_disabled(backend):
    with jax.disable_jit():
        output = attention(backend)(Q, K, V)
    oracle.assert_close(output, attention("reference")(Q, K, V))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda q, keys: jax.vmap(f, (None, 0))(q, keys),
        lambda f: lambda q, keys: jax.jvp(lambda q: f(q, keys[1]), (q,), (q[::-1],)),
        lambda f: (
            lambda q, keys: jax.vmap(jax.grad(lambda q, key: f(q, key).var()), (None, 0))(q, keys)
        ),
    ],
    ids=["vmap", "jvp", "vmap of grad"],
)
@pytest.mark.parametrize("backend", ["small-tiles", "auto"])
def test_dropout(backend, transform):
    def dropped(backend):
        return lambda q, rng: jattn.attention(q, K, V, dropout_rate=0.4, rng=rng, backend=backend)

    keys = jax.random.split(jax.random.key(0), 3)
    got, wanted = (jax.jit(transform(dropped(name)))(Q, keys) for name in (backend, "reference"))
    jax.tree.map(oracle.assert_close, got, wanted)
    assert not np.allclose(got[0], got[1])
