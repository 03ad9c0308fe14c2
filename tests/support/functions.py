"""A user's mask and modifier that between them use every operation that mosaic can compile."""

import jax
import jax.numpy as jnp
from jax import lax


def intricate_mask(head, query, key, documents):
    ahead = key - query
    bits = ahead.astype(jnp.uint32)
    shifted = (bits << (bits & 63)) ^ (bits >> 3) ^ (ahead >> (ahead & 63)).astype(jnp.uint32)
    near = ~(abs(ahead) > 40) | ((~shifted & 6).astype(bool) ^ (ahead // 7 % 3 == head))
    curved = jnp.clip(-ahead, -9, 50) ** 2 >= jnp.square(jnp.sign(ahead) + 1)
    small = documents.astype(jnp.int8)
    return near & curved & (small[query] <= small[key]) & (ahead != 5)


def intricate_modifier(score, head, query, key, slopes):
    x, distance = score / 2, (query - key).astype(score.dtype) / 8
    positive = 1 + x * x
    smooth = (
        jax.nn.softplus(x)
        + jax.nn.sigmoid(x)
        + jnp.log(positive) * lax.rsqrt(positive)
        + jnp.sqrt(positive) * positive**-2
        + jnp.expm1(-positive) * jnp.exp2(-positive)
        + jnp.tanh(x) / positive
        + lax.erf(x)
    )
    steps = jnp.floor(distance) - jnp.ceil(distance) + jnp.round(distance) - distance
    steps += lax.bitcast_convert_type(lax.bitcast_convert_type(distance, "i4") & -(2**22), "f4") / 8
    steps += lax.stop_gradient(lax.clamp(-1.0, distance, 1.0)).astype(int).astype(x.dtype)
    return jnp.where(jnp.isfinite(x), smooth, 0) + slopes[head] * jax.nn.relu(steps)
