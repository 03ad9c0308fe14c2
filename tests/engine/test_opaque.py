"""Under `auto`, a kernel with a hidden backward pass takes every transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks
from jattn._backends.vendor.splash import backend as splash_backend
from tests.support import oracle
from tests.support.problems import normal
from tests.support.tpu import pretend

Q, K, V = normal(0, 3, 2, 4, 10, 8, dtype=jnp.bfloat16)
MASK = masks.causal() & masks.lengths(np.array([7, 0]))


@pytest.fixture
def kernel(request, monkeypatch):
    """Makes `auto` take it."""
    if request.param == "cudnn":
        request.getfixturevalue("cudnn_values")
        yield request.param
        return
    request.getfixturevalue("splash")
    monkeypatch.setattr(splash_backend, "SPLASH_LENGTH", 1)
    with pretend("TPU v5 lite", "tpu"):
        yield request.param


def attend(backend, q):
    return jattn.attention(q, (K + q / 4)[:, :2], V[:, :2], mask=MASK, backend=backend)


def summed(f):
    return lambda q: jnp.sin(f(q).astype("f4")).sum()


def saving_names(f):
    return jax.checkpoint(f, policy=jax.checkpoint_policies.save_only_these_names("jattn"))


def scanned(f):
    return lambda q: jax.lax.scan(lambda x, _: (f(x), None), q, length=2)[0]


TRANSFORMS = {
    "jvp": lambda f: jax.jvp(f, (Q,), (V,))[1],
    "several tangents": lambda f: jax.vmap(jax.linearize(f, Q)[1])(jnp.stack([K, V, Q])),
    "several cotangents": lambda f: jax.vmap(jax.vjp(f, Q)[1])(jnp.stack([K, V, Q]))[0],
    "hessian-vector product": lambda f: jax.jvp(jax.grad(summed(f)), (Q,), (V,))[1],
    "gradient of gradient": lambda f: jax.grad(summed(jax.grad(summed(f))))(Q),
    "gradient of jvp": lambda f: jax.grad(summed(lambda q: jax.jvp(f, (q,), (V,))[1]))(Q),
    "transposed pullback": lambda f: jax.linear_transpose(jax.vjp(f, Q)[1], Q)((V,))[0],
    "scan and checkpoint": lambda f: jax.grad(summed(scanned(saving_names(f))))(Q),
    "no examples": lambda f: jax.vmap(jax.grad(summed(f)))(jnp.zeros((0, *Q.shape), Q.dtype)),
}


@pytest.mark.parametrize(
    ("kernel", "name"),
    [("cudnn", name) for name in TRANSFORMS] + [("splash", "several cotangents")],
    indirect=["kernel"],
)
@pytest.mark.slow
def test_transformations(kernel, name):
    assert jattn.explain(Q, K, V, mask=MASK).backend == kernel
    got, wanted = (
        jax.jit(lambda x=x: TRANSFORMS[name](lambda q: attend(x, q)))()
        for x in ("auto", "reference")
    )
    oracle.assert_close(got, wanted, jnp.bfloat16)


@pytest.mark.usefixtures("cudnn_lowering")
@pytest.mark.parametrize("wrap", [lambda f: f, scanned], ids=["plain", "scan"])
def test_a_gradient_runs_each_pass_of_the_kernel_once_and_nothing_else(wrap):
    step = jax.jit(jax.value_and_grad(summed(wrap(lambda q: attend("auto", q)))))
    text = step.trace(Q).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@__cudnn$fmhaSoftmax(") == text.count("@__cudnn$fmhaSoftmaxBackward(") == 1
    assert "dot_general" not in text


def passes(jaxpr):
    """Of the kernel, in the order in which they run."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "jattn_opaque":
            yield equation.params["step"].role
        elif inner := equation.params.get("jaxpr"):
            yield from passes(inner)


@pytest.mark.parametrize("kernel", ["cudnn", "splash"], indirect=True)
def test_saving_the_name_jattn_spares_a_second_forward_pass(kernel):
    def under(checkpoint):
        step = jax.value_and_grad(summed(checkpoint(lambda q: attend("auto", q))))
        return list(passes(jax.make_jaxpr(step)(Q)))

    assert under(saving_names) == ["forward", "backward"]
    assert under(jax.checkpoint)[1:] == ["forward", "backward"]


@pytest.mark.usefixtures("cudnn_values")
def test_a_mask_array_is_not_kept_for_the_backward_pass():
    q, ids = jnp.zeros((1, 1, 512, 8), jnp.bfloat16), np.zeros((1, 512), np.int32)
    mask = masks.segments(ids)
    pullback = jax.eval_shape(
        lambda q: jax.vjp(lambda q: jattn.attention(q, q, q, mask=mask, backend="cudnn"), q)[1], q
    )
    assert max(x.size for x in jax.tree.leaves(pullback)) == q.size


@pytest.mark.usefixtures("cudnn_lowering")
def test_on_another_platform_auto_runs_the_loops_and_a_named_kernel_refuses():
    if jax.default_backend() != "cpu":
        pytest.skip("it needs a device without cuDNN")
    steps = (jax.jit(jax.grad(summed(lambda q, x=x: attend(x, q)))) for x in ("auto", "reference"))
    got, wanted = (step(Q) for step in steps)
    oracle.assert_close(got, wanted, jnp.bfloat16)
    with pytest.raises(ValueError, match="it is for cuda, and this program is for another device"):
        attend("cudnn", Q)


def test_a_machine_without_cudnn_compiles_for_a_gpu_without_it():
    if jax.default_backend() == "gpu":
        pytest.skip("this machine has it")
    with pretend("NVIDIA H100 80GB HBM3", "cuda"):
        assert "on this machine" in jattn.explain(Q, K, V, precision="default").reasons["cudnn"]
