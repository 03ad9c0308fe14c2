"""`LatentAttention`'s own steps, for linen and NNX: through the latent, to keys and values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jattn._layer import heads, indexer
from jattn._layer.common_steps import Prepared, Source, Steps, cast
from jattn._layer.heads import Projected, compiled
from jattn._layer.indexer import Indexer
from jattn._layer.inputs import Inputs
from jattn._layer.latent_settings import LatentSettings
from jattn._layer.rope_checks import rope_for
from jattn.cache import KVCache


class Compressed(NamedTuple):
    """The new tokens, before any keys and values are made from their latents."""

    x: Array
    q: Projected
    latent: Source  # normalized
    rotary_key: Projected  # with one head
    indexer: Indexer | None


@jax.tree_util.register_static  # as `Layer` is
class LatentLayer(Steps):
    settings: LatentSettings

    @property
    def _head_sizes(self) -> tuple[int, int, int]:
        """The latent serves as the values too, which leaves their place to the indexer's keys."""
        return 1, self.settings.latent_rank + self.settings.d_rope, self.settings.index_d_k or 0

    def _prepare(self, inputs: Inputs, with_gate: bool = True) -> Prepared:
        options, chosen = inputs.options, None
        tokens = self._compress(inputs, inputs.padded)
        k, v = (self._run_projection(name, tokens.latent) for name in ("key", "value"))
        if tokens.indexer is not None:
            chosen = indexer.choose(tokens.indexer, options, top=self.settings.index_top)
            options = indexer.reading_only(chosen, tokens.x.shape[-2], options)
        qkv = tokens.q, join_rotary_key(k, tokens.rotary_key), v
        return Prepared(tokens.x, qkv, None, options, True, chosen)

    def _compress(self, inputs: Inputs, padded: bool, cache: KVCache | None = None) -> Compressed:
        settings, tokens, offset = self.settings, inputs.tokens, inputs.options.q_offset
        x = cast(tokens.x, self._dtype(tokens.x))
        source = seeks = heads.zero_nonfinite_tokens(x) if padded else (x, None)

        def placed(raw: Projected, rope: Any, **rest: Any) -> Projected:
            rope = rope_for(rope, tokens, offset, cache)
            return raw.replace(rope=rope, positions=tokens.positions, **rest)

        if settings.query_rank:
            down = self._with_norm(self._run_projection("query_down", source), True, "query_norm")
            seeks, _ = _split_normalized(down, width=settings.query_rank)
        q = placed(self._run_projection("query", seeks), settings.rope, start=offset)
        q = q.replace(unrotated=settings.d_k, query_scale=settings.query_scale)
        both = self._with_norm(self._run_projection("latent", source), True, "latent_norm")
        latent, rotary_key = _split_normalized(both, width=settings.latent_rank)
        index = None
        if settings.index_top:
            index_q = self._run_projection("index_query", seeks)
            index_k = self._run_projection("index_key", source)
            index_k = index_k.replace(values=index_k.values[..., None, :])
            index = Indexer(
                placed(index_q, settings.index_rope, start=offset),
                placed(self._with_norm(index_k, "layer", "index_key_norm"), settings.index_rope),
                self._run_projection("index_weights", source).values,
            )
        return Compressed(x, q, latent, placed(rotary_key, settings.rope), index)


@compiled
def _split_normalized(raw: Projected, *, width: int) -> tuple[Source, Projected]:
    """From [..., seq, features]: the norm of the first `width`, and the rest as one head."""
    first, rest = jnp.split(raw.values[..., None, :], [width], -1)
    normalized, finite = raw.replace(values=first).normalized()
    finite = None if finite is None else finite[..., 0]
    return (normalized[..., 0, :], finite), Projected(rest, finite)


@compiled
def join_rotary_key(k: Projected, rotary_key: Projected) -> Projected:
    """Give each head's keys the features that all heads share."""
    shared = rotary_key.values + jnp.zeros_like(k.values[..., :1])
    joined = jnp.concatenate([k.values, shared], -1)
    return rotary_key.replace(values=joined, unrotated=k.values.shape[-1])
