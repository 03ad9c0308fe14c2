"""A decoder-only Transformer on `jattn.MultiHeadAttention`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

import jattn
from train.config import Config
from train.errors import TrainError


def _norm(x: jax.Array, name: str) -> jax.Array:
    return nn.RMSNorm(name=name)(x.astype(jnp.float32))


class Block(nn.Module):
    config: Config
    sow_weights: bool

    @nn.compact
    def __call__(
        self, x: jax.Array, cache: jattn.KVCache | None
    ) -> tuple[jax.Array, jattn.KVCache | None]:
        config, dtype = self.config, jnp.dtype(self.config.dtype)
        rotary = config.positions == "rope"
        attention = jattn.MultiHeadAttention(
            num_heads=config.num_heads,
            rope=jattn.Rope("half") if rotary else None,
            # Rotated biases let a head look a fixed distance back, whichever tokens are there.
            use_bias=("query", "key") if rotary else False,
            sow_weights=self.sow_weights,
            backend=config.backend,
            dtype=dtype,
            name="attention",
        )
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
        self, tokens: jax.Array, caches: list[jattn.KVCache] | None = None
    ) -> tuple[jax.Array, list[jattn.KVCache | None]]:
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
            block = Block(config, self.sow_weights, name=f"block_{index}")
            x, cache = block(x, caches[index] if caches else None)
            new_caches.append(cache)

        x = _norm(x, "norm")
        return nn.Dense(config.vocabulary, use_bias=False, name="logits")(x), new_caches


def empty_caches(config: Config, batch: int, capacity: int) -> list[jattn.KVCache]:
    heads, d_k, dtype = config.num_heads, config.head_width, jnp.dtype(config.dtype)
    cache = jattn.KVCache.create(
        batch=batch, capacity=capacity, num_kv_heads=heads, d_k=d_k, dtype=dtype
    )
    return [cache] * config.num_layers


def attention_backend(config: Config) -> str:
    """The backend that jattn runs for one training sequence."""
    q = jnp.zeros((config.num_heads, config.context, config.head_width), config.dtype)
    try:
        return jattn.explain(q, q, q, mask=jattn.masks.causal(), backend=config.backend).backend
    except ValueError as error:
        raise TrainError(str(error)) from error
