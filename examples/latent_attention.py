"""DeepSeek's multi-head latent attention, with its compressed cache, from jattn's public parts.

Every head's keys and values are linear in one small latent vector per token. Training expands it.
Decoding moves the expansion over to the queries and the output instead, so that all heads read the
latent itself, and the cache holds nothing else but one rotary key.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jattn


class LatentAttention(nnx.Module):
    """Each head's queries and keys have `d_plain` features without RoPE and `d_rope` with it."""

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        *,
        query_rank: int,
        latent_rank: int,
        d_plain: int,
        d_rope: int,
        d_v: int,
        rope: jattn.Rope,
        rngs: nnx.Rngs,
    ) -> None:
        linear = partial(nnx.Linear, use_bias=False, rngs=rngs)
        self.query_down = linear(d_model, query_rank)
        self.query_norm = nnx.RMSNorm(query_rank, rngs=rngs)
        self.query_up = linear(query_rank, num_heads * (d_plain + d_rope))
        self.latent_down = linear(d_model, latent_rank + d_rope)
        self.latent_norm = nnx.RMSNorm(latent_rank, rngs=rngs)
        self.latent_up = linear(latent_rank, num_heads * (d_plain + d_v))
        self.out = linear(num_heads * d_v, d_model)
        self.num_heads, self.rank, self.d_plain, self.rope = num_heads, latent_rank, d_plain, rope
        self.scale = (d_plain + d_rope) ** -0.5

    def __call__(self, x: Array) -> Array:
        """Causal attention over x, [batch, seq, d_model]."""
        q_plain, q_turned, latent, k_turned = self._compress(x, jnp.arange(x.shape[1]))
        expanded = jattn.split_heads(self.latent_up(latent[:, 0]), self.num_heads)
        k_plain, v = jnp.split(expanded, [self.d_plain], -1)
        q = jnp.concatenate([q_plain, q_turned], -1)
        k = jnp.concatenate([k_plain, jnp.broadcast_to(k_turned, q_turned.shape)], -1)
        heads = jattn.attention(q, k, v, mask=jattn.masks.causal(), scale=self.scale)
        return self.out(jattn.merge_heads(heads))

    def init_cache(self, batch: int, capacity: int) -> jattn.KVCache:
        width = self.latent_down.out_features
        return jattn.KVCache.create(
            batch=batch, capacity=capacity, num_kv_heads=1, d_k=width, d_v=0
        )

    def decode(
        self, x: Array, cache: jattn.KVCache, lengths: Array | None = None
    ) -> tuple[Array, jattn.KVCache]:
        """The same rows as a plain call, for the next tokens."""
        positions = cache.lengths[:, None] + jnp.arange(x.shape[1])[None]
        q_plain, q_turned, latent, k_turned = self._compress(x, positions)
        up = self.latent_up.kernel[...].reshape(self.rank, self.num_heads, -1)
        to_keys, to_values = jnp.split(up, [self.d_plain], -1)
        q = jnp.concatenate([jnp.einsum("bhsd,rhd->bhsr", q_plain, to_keys), q_turned], -1)
        k = jnp.concatenate([latent, k_turned], -1)
        mixed, cache = jattn.decode(q, k, None, cache, lengths, scale=self.scale)
        heads = jnp.einsum("bhsr,rhd->bhsd", mixed[..., : self.rank], to_values)
        return self.out(jattn.merge_heads(heads)), cache

    def _compress(self, x: Array, positions: Array) -> tuple[Array, Array, Array, Array]:
        """The queries' two parts for each head; the latent and the rotary key as one head."""
        q = jattn.split_heads(self.query_up(self.query_norm(self.query_down(x))), self.num_heads)
        q_plain, q_rope = jnp.split(q, [self.d_plain], -1)
        latent, k_rope = jnp.split(self.latent_down(x)[:, None], [self.rank], -1)
        turn = partial(self.rope, positions=positions)
        return q_plain, turn(q_rope), self.latent_norm(latent), turn(k_rope)


def main() -> None:
    sizes = {"query_rank": 96, "latent_rank": 64, "d_plain": 32, "d_rope": 16, "d_v": 32}
    layer = LatentAttention(256, 8, **sizes, rope=jattn.Rope("interleaved"), rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (2, 20, 256))
    _, cache = layer.decode(x[:, :-1], layer.init_cache(batch=2, capacity=20))
    last, cache = layer.decode(x[:, -1:], cache)
    expanded = layer.num_heads * (sizes["d_plain"] + sizes["d_rope"] + sizes["d_v"])
    print(f"The cache holds {cache.k.shape[-1]} numbers a token, in place of {expanded}.")
    print(f"A step differs from the full pass by {jnp.abs(last - layer(x)[:, -1:]).max():.1e}.")


if __name__ == "__main__":
    main()
