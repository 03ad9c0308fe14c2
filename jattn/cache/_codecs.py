"""How a vector is stored. A cache's `dtype` picks its codec from `CODECS`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jattn._core.checks import Shape
from jattn._core.grid import Grid, ungroup_heads
from jattn._dispatch.options import Options
from jattn._engine.sharding.shards import repeat_shared_kv_heads
from jattn.cache._calibration import as_float32, calibrate, quantize
from jattn.cache._state import State, sizes
from jattn.cache._storage import Rows
from jattn.cache._tokens import Tokens
from jattn.functional import widen
from jattn.scores._kinds import Alibi, Chain, RelativeBias, Shift


class Codec:
    """Floats, rounded to the cache's type. Another codec overrides what it does differently."""

    has_scales = False  # if so, attention reads `k * k_scale` and `v * v_scale`

    def empty_calibration(self, heads: Shape, d_k: int) -> dict[str, Array]:
        """The codec's own fields, each [*heads, ...], where `heads` is (*batch, kv_heads)."""
        return {}

    def calibrate(self, cache: State, q: Any, k: Array, tokens: Tokens, readable: Any) -> State:
        """Update those fields before new tokens are stored. q and `readable` may be None."""
        return cache

    def encode(self, cache: State, k: Array, v: Array, tokens: Tokens) -> Rows:
        return {"k": k.astype(cache.k.dtype), "v": v.astype(cache.k.dtype)}

    def decode(self, cache: State, rows: Rows) -> tuple[Array, Array]:
        def floats(name: str) -> Array:
            if name not in rows or not self.has_scales:
                return rows.get(name, rows["k"][..., :0])
            return rows[name].astype(jnp.float32) * rows[f"{name}_scale"][..., None]

        k = floats("k")
        return k, floats("v").astype(k.dtype)

    def adapt_query(self, cache: State, q: Array, options: Options) -> tuple[Array, Options]:
        """The query and options that give the true scores from the keys that attention reads."""
        return q, options

    def adapt_output(self, cache: State, output: Array) -> Array:
        return output


class Int8(Codec):
    """Each vector in 255 levels, with a scale.

    One scale cannot hold keys in which a few features are large, as in many models. So each feature
    of the keys is first centred and divided by its spread. Attention undoes that on the query:

        q . key = (q * k_spread) . (k * k_scale) + q . k_mean
    """

    has_scales = True

    def empty_calibration(self, heads: Shape, d_k: int) -> dict[str, Array]:
        neutral = {"k_mean": 0, "k_spread": 1, "q_squares": 0}
        return {name: jnp.full((*heads, 1, d_k), x, jnp.float32) for name, x in neutral.items()}

    def calibrate(self, cache: State, q: Any, k: Array, tokens: Tokens, readable: Any) -> State:
        return calibrate(cache, q, k, tokens, readable)

    def encode(self, cache: State, k: Array, v: Array, tokens: Tokens) -> Rows:
        mean, spread = tokens.spread_heads(cache.k_mean), tokens.spread_heads(cache.k_spread)
        return quantize("k", (as_float32(k) - mean) / spread) | quantize("v", as_float32(v))

    def decode(self, cache: State, rows: Rows) -> tuple[Array, Array]:
        k, v = super().decode(cache, rows)
        return k * cache.k_spread + cache.k_mean, v

    def adapt_query(self, cache: State, q: Array, options: Options) -> tuple[Array, Options]:
        wide = widen(q)
        mean, spread = (_for_query_heads(x, wide) for x in (cache.k_mean, cache.k_spread))
        scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
        if options.array_scale is not None and not options.array_scale.shape:
            scale = options.array_scale.astype(wide.dtype)
        # The softmax cancels a shift of a whole row, unless something else sees the scores' size.
        others = () if options.score_mod is None else options.score_mod.parts()
        only_add = all(type(each) in (Alibi, RelativeBias) for each in others)
        if options.return_lse or options.sinks is not None or not only_add:
            shift = Shift((wide * mean).sum(-1, keepdims=True) * scale)
            options = options.replace(score_mod=Chain((shift, *others)))
        return wide * spread, options

    def adapt_output(self, cache: State, output: Array) -> Array:
        """Keys that are the values too have a mean of zero, so only their spread is left."""
        return output if sizes(cache)[2] else output * _for_query_heads(cache.k_spread, output)


def _for_query_heads(x: Array, q: Array) -> Array:
    """From [*batch, kv_heads, 1, d] to [*batch, heads, 1, d], in q's type."""
    x = repeat_shared_kv_heads(q, x).astype(q.dtype)
    grid = Grid(q.shape[:-3], x.shape[-3], q.shape[-3] // x.shape[-3], 1, 1)
    zeros = grid.group_heads(jnp.zeros_like(q[..., :1, :]), q.ndim - 3)
    return ungroup_heads((zeros + x[..., None, :, :])[..., None, :])


CODECS: dict[str, Codec] = {
    **dict.fromkeys(("float16", "bfloat16", "float32", "float64"), Codec()),
    "int8": Int8(),
}


def codec_for(dtype: Any) -> Codec:
    if (name := np.dtype(jax.dtypes.canonicalize_dtype(dtype)).name) not in CODECS:
        *others, last = CODECS
        raise TypeError(f"dtype must be {', '.join(others)} or {last}, got {name}.")
    return CODECS[name]
