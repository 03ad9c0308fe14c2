"""A decoder-only Transformer on `jattn.MultiHeadAttention` and `jattn.LinearAttention`."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jattn
from train.config import Config
from train.errors import TrainError

Cache = jattn.KVCache | jattn.LinearCache


def _norm(x: jax.Array, name: str) -> jax.Array:
    return nn.RMSNorm(name=name)(x.astype(jnp.float32))


def _attention(config: Config, index: int, sow_weights: bool = False) -> Any:
    """The layer that mixes the tokens in the block with this index."""
    dtype = jnp.dtype(config.dtype)
    common: Any = {"num_heads": config.num_heads, "dtype": dtype, "name": "attention"}
    if index not in config.softmax_blocks:
        # The other backends are softmax kernels, and leave the choice to auto here.
        backend = config.backend if config.backend in ("reference", "tiled", "native") else "auto"
        return jattn.LinearAttention(**common, backend=backend)
    rotary = config.positions == "rope"
    return jattn.MultiHeadAttention(
        **common,
        rope=jattn.Rope("half") if rotary else None,
        # Rotated biases let a head look a fixed distance back, whichever tokens are there.
        use_bias=("query", "key") if rotary else False,
        sow_weights=sow_weights,
        backend=config.backend,
    )


class Block(nn.Module):
    config: Config
    index: int
    sow_weights: bool

    @nn.compact
    def __call__(self, x: jax.Array, cache: Cache | None) -> tuple[jax.Array, Cache | None]:
        config, dtype = self.config, jnp.dtype(self.config.dtype)
        attention = _attention(config, self.index, self.sow_weights)
        y = _norm(x, "attention_norm").astype(dtype)
        if cache is None:
            y = attention(y, mask=jattn.masks.causal())
        else:
            y, cache = attention.decode(y, cache)
        x = x + y

        y = _norm(x, "mlp_norm").astype(dtype)
        y = nn.Dense(4 * config.d_model, use_bias=False, dtype=dtype, name="up")(y)
        y = nn.Dense(config.d_model, use_bias=False, dtype=dtype, name="down")(nn.relu(y))
        return x + y, cache


class Transformer(nn.Module):
    config: Config
    sow_weights: bool = False

    @nn.compact
    def __call__(
        self, tokens: jax.Array, caches: list[Cache] | None = None
    ) -> tuple[jax.Array, list[Cache | None]]:
        """Logits of the token after each of `tokens`, and each block's cache.

        `tokens` is one sequence; or, with caches, [batch, seq] that follow what they hold.
        """
        config = self.config
        # Unit variance, or the first block's random output drowns the token.
        embed = functools.partial(nn.Embed, embedding_init=nn.initializers.normal(1.0))
        x = embed(config.vocabulary, config.d_model, name="tokens")(tokens)
        if config.positions == "learned":
            positions = jnp.arange(tokens.shape[-1], dtype=jnp.int32)
            if caches:
                positions = caches[0].lengths[:, None] + positions[None]
            x += embed(config.context, config.d_model, name="positions")(positions)
        x = x.astype(config.dtype)

        new_caches = []
        for index in range(config.num_layers):
            block = Block(config, index, self.sow_weights, name=f"block_{index}")
            x, cache = block(x, caches[index] if caches else None)
            new_caches.append(cache)

        x = _norm(x, "norm")
        return nn.Dense(config.vocabulary, use_bias=False, name="logits")(x), new_caches


def empty_caches(config: Config, params: Any, batch: int, capacity: int) -> list[Cache]:
    def one(index: int) -> Any:
        own = {"params": params[f"block_{index}"]["attention"]}
        sizes = {"capacity": capacity} if index in config.softmax_blocks else {}
        return _attention(config, index).apply(own, batch=batch, **sizes, method="init_cache")

    return [one(index) for index in range(config.num_layers)]


def attention_backend(config: Config) -> str:
    """The backend that jattn runs for one training sequence."""
    q = jnp.zeros((config.num_heads, config.context, config.head_width), config.dtype)
    try:
        return jattn.explain(q, q, q, mask=jattn.masks.causal(), backend=config.backend).backend
    except ValueError as error:
        raise TrainError(str(error)) from error
