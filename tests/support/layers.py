"""The linen and NNX layers behind one interface, and the layer's float64 oracle."""

from functools import partial

import jax
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.flax_nnx import nnx
from tests.support.problems import normal


def random_like(tree):
    """Biases, norms and sinks start at values that would hide their absence."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        [0.4 * normal(i, *x.shape, dtype=x.dtype) for i, x in enumerate(leaves)]
    )


class Linen:
    def __init__(self, features, context_features=None, **settings):
        self.module = jattn.MultiHeadAttention(**settings)
        x, context = (np.zeros((1, n), "f4") for n in (features, context_features or features))
        init = partial(self.module.init, method="project_heads")  # it declares all the parameters
        if self.module.shared_kv:
            owner = self.module.clone(shared_kv=False)
            own = owner.init(jax.random.key(0), x, context, method="project_heads")
            context = owner.apply(own, context, method="project_context")
        self.params = random_like(jax.eval_shape(init, jax.random.key(0), x, context)["params"])

    def __call__(self, *args, method=None, seed=0, **options):
        variables, rngs = {"params": self.params}, {"dropout": jax.random.key(seed)}
        y, state = self.module.apply(
            variables, *args, method=method, rngs=rngs, mutable="intermediates", **options
        )
        self.intermediates = state.get("intermediates", {})
        return y

    @property
    def sown(self):
        return self.intermediates.get("attention_weights")


class Nnx(Linen):
    def __init__(self, features, context_features=None, **settings):
        super().__init__(features, context_features, **settings)
        settings = {
            "kernel_init": jax.nn.initializers.zeros
        } | settings  # quick, and replaced below
        self.module = jattn.nnx.MultiHeadAttention(
            in_features=features, in_kv_features=context_features, rngs=nnx.Rngs(0), **settings
        )
        nnx.update(self.module, self.params)

    def __call__(self, *args, method="__call__", seed=0, **options):
        if self.module.dropout_rate:
            options["rngs"] = nnx.Rngs(dropout=seed)
        call = nnx.capture(
            lambda module: getattr(module, method)(*args, **options), nnx.Intermediate
        )
        y, sown = call(self.module)
        self.intermediates = nnx.to_pure_dict(sown)
        return y


BOTH = [Linen, pytest.param(Nnx, marks=pytest.mark.nnx)]


def _heads(params, name, x, positions=None):
    def read(group, leaf):
        return np.asarray(params[group].get(leaf, 0), np.float64)

    y = np.einsum("bsf,fhd->bshd", x, read(name, "kernel")) + read(name, "bias")
    if f"{name}_norm" in params:
        scale = read(f"{name}_norm", "scale")
        y = scale * y / np.sqrt((y**2).mean(tuple(range(-scale.ndim, 0)), keepdims=True) + 1e-6)
    if positions is not None:
        half = y.shape[-1] // 2
        angles = positions[..., None, None] * 10_000.0 ** (-np.arange(half) / half)
        rotated = (y[..., :half] + 1j * y[..., half:]) * np.exp(1j * angles)
        y = np.concatenate([rotated.real, rotated.imag], -1)
    return y.swapaxes(1, 2)


def expected_heads(params, x, context=None, *, positions=None):
    """q, k and v. With `positions`, [batch, seq], queries and keys get half-paired RoPE."""
    context = x if context is None else context
    q, k = _heads(params, "query", x, positions), _heads(params, "key", context, positions)
    return q, k, _heads(params, "value", context)


def expected(params, x, context=None, *, positions=None, **options):
    params = jax.tree.map(lambda array: np.asarray(array, np.float64), params)
    qkv = expected_heads(params, x, context, positions=positions)
    output, _ = oracle.attention(*qkv, sinks=params.get("sinks"), **options)
    if "gate" in params:
        output = output / (1 + np.exp(-_heads(params, "gate", x)))
    out = params["out"]
    return np.einsum("bhsd,hdf->bsf", output, out["kernel"]) + out.get("bias", 0)
