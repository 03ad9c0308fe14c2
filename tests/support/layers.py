"""The linen and NNX layers behind one interface, and the layer's float64 oracle."""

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
        shapes = jax.eval_shape(
            lambda: self.module.init(jax.random.key(0), x, context, deterministic=True)
        )
        self.params = random_like(shapes["params"])

    def __call__(self, *args, method=None, seed=0, **options):
        variables, rngs = {"params": self.params}, {"dropout": jax.random.key(seed)}
        y, state = self.module.apply(
            variables, *args, method=method, rngs=rngs, mutable="intermediates", **options
        )
        self.sown = state.get("intermediates", {}).get("attention_weights")
        return y


class Nnx(Linen):
    def __init__(self, features, context_features=None, **settings):
        super().__init__(features, context_features, **settings)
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
        self.sown = nnx.to_pure_dict(sown).get("attention_weights")
        return y


BOTH = [Linen, pytest.param(Nnx, marks=pytest.mark.nnx)]


def expected(params, x, context=None, *, positions=None, **options):
    """With `positions`, [batch, seq], queries and keys get half-paired RoPE."""
    params = jax.tree.map(lambda array: np.asarray(array, np.float64), params)
    context = x if context is None else context

    def heads(name, x):
        y = np.einsum("bsf,fhd->bshd", x, params[name]["kernel"]) + params[name].get("bias", 0)
        if f"{name}_norm" in params:
            scale = params[f"{name}_norm"]["scale"]
            y = scale * y / np.sqrt((y**2).mean(tuple(range(-scale.ndim, 0)), keepdims=True) + 1e-6)
        if positions is not None and name in ("query", "key"):
            half = y.shape[-1] // 2
            angles = positions[..., None, None] * 10_000.0 ** (-np.arange(half) / half)
            turned = (y[..., :half] + 1j * y[..., half:]) * np.exp(1j * angles)
            y = np.concatenate([turned.real, turned.imag], -1)
        return y.swapaxes(1, 2)

    qkv = heads("query", x), heads("key", context), heads("value", context)
    output, _ = oracle.attention(*qkv, sinks=params.get("sinks"), **options)
    if "gate" in params:
        output = output / (1 + np.exp(-heads("gate", x)))
    return np.einsum("bhsd,hdf->bsf", output, params["out"]["kernel"]) + params["out"].get(
        "bias", 0
    )
