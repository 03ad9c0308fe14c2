"""`LatentAttention` in linen and NNX behind one interface, and its float64 oracle."""

import jax
import numpy as np
import pytest

import jattn
from tests.support import layers, oracle
from tests.support.flax_nnx import nnx

FEATURES = 11
SIZES = {"num_heads": 3, "latent_rank": 7, "d_k": 5, "d_rope": 4, "d_v": 6}
PLAIN = SIZES | {"rope": jattn.Rope("interleaved")}
FULL = PLAIN | {"query_rank": 9, "use_bias": True}
INDEXED = FULL | {"index_top": 4, "index_heads": 2, "index_d_k": 8}
INDEXED |= {"index_rope": jattn.Rope("half", dims=4)}


class Linen(layers.Linen):
    def __init__(self, **settings):
        self.module, self.settings = jattn.linen.LatentAttention(**settings), settings
        shapes = jax.eval_shape(self.module.init, jax.random.key(0), np.zeros((1, FEATURES), "f4"))
        self.params = layers.random_like(shapes["params"])


class Nnx(layers.Nnx):
    def __init__(self, **settings):
        Linen.__init__(self, **settings)
        self.module = jattn.nnx.LatentAttention(
            in_features=FEATURES,
            rngs=nnx.Rngs(0),
            kernel_init=jax.nn.initializers.zeros,
            **settings,
        )
        nnx.update(self.module, self.params)


BOTH = [Linen, pytest.param(Nnx, marks=pytest.mark.nnx)]


def _linear(group, x):
    return np.tensordot(x, group["kernel"], 1) + group.get("bias", 0)


def _norm(group, x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * group["scale"] + group.get(
        "bias", 0
    )


def _rotated(x, first, second):
    """Turn two pairs of features of x, [batch, seq, heads, d], by the tokens' index."""
    angles = np.arange(x.shape[1])[:, None, None] * np.array([1, 0.01])
    z, x = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles), x.copy()
    x[..., first], x[..., second] = z.real, z.imag
    return x


def _chosen(params, x, seeks, allowed):
    k = _linear(params["index_key"], x)[:, :, None]
    k = _norm(params["index_key_norm"], k - k.mean(-1, keepdims=True))
    q, k = (_rotated(each, [0, 1], [2, 3]) for each in (_linear(params["index_query"], seeks), k))
    products = np.maximum(np.einsum("bihd,bjd->bihj", q, k[:, :, 0]), 0)
    scores = np.einsum("bih,bihj->bij", _linear(params["index_weights"], x), products)[:, None]
    ranks = np.argsort(np.argsort(np.where(allowed, -scores, np.inf), stable=True))
    return allowed & (ranks < INDEXED["index_top"])


def expected_heads(layer, x, allowed=True):
    """q, k and v for the settings above, and the keys that each query reads."""
    params = jax.tree.map(lambda array: np.asarray(array, np.float64), layer.params)
    seeks = (
        _norm(params["query_norm"], _linear(params["query_down"], x))
        if "query_down" in params
        else x
    )
    latent, rotary = np.split(_linear(params["latent"], x), [SIZES["latent_rank"]], -1)
    latent, q = _norm(params["latent_norm"], latent), _linear(params["query"], seeks)
    k = np.concatenate([_linear(params["key"], latent), rotary[:, :, None].repeat(3, 2)], -1)
    if layer.settings["rope"]:
        q, k = (_rotated(each, [5, 7], [6, 8]) for each in (q, k))
    if "index_key" in params:
        allowed = _chosen(params, x, seeks, allowed)
    return *(each.swapaxes(1, 2) for each in (q, k, _linear(params["value"], latent))), allowed


def expected(layer, x, allowed=True, **options):
    *qkv, allowed = expected_heads(layer, x, allowed)
    heads, out = oracle.attention(*qkv, allowed=allowed, **options)[0], layer.params["out"]
    return np.einsum("bhsd,hdf->bsf", heads, out["kernel"]) + np.asarray(out.get("bias", 0))
