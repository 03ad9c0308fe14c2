"""`LatentAttention`'s own steps, for linen and NNX: through the latent, to keys and values."""

from typing import Any

import jax
from jax import Array
from jax.typing import DTypeLike

from jattn._layer import decoding, heads, indexer
from jattn._layer.common_steps import Prepared, Steps, cast
from jattn._layer.compressed import Compressed, join_rotary_key, split_normalized
from jattn._layer.heads import Intermediates, Projected
from jattn._layer.indexer import Indexer
from jattn._layer.inputs import Inputs
from jattn._layer.latent_decoding import UpProjections, decode_latent
from jattn._layer.latent_settings import LatentSettings
from jattn._layer.projection import matrix_of
from jattn._layer.rope_checks import rope_for
from jattn.cache import KVCache


@jax.tree_util.register_static  # as `Layer` is
class LatentLayer(Steps):
    settings: LatentSettings

    def decode(
        self, inputs: Inputs, cache: KVCache
    ) -> tuple[Array, KVCache, Intermediates, Array | None]:
        if (held := decoding.head_sizes(cache)) != self._head_sizes:
            raise ValueError(
                f"The cache has (heads, latent_rank + d_rope, index_d_k) = {held}, but this layer "
                f"needs {self._head_sizes}. Make it with this layer's init_cache."
            )
        step, options = inputs.step, inputs.options
        x, new = self._compress(inputs, cache)
        up = UpProjections(*(self._up_projection(name, x.dtype) for name in ("key", "value")))
        outputs, after, sown, chosen = decode_latent(
            new, up, options, cache, step, sow=inputs.sow, top=self.settings.index_top
        )
        return self._finish_step(outputs, inputs, cache, after), after, sown, chosen

    def _up_projection(self, name: str, dtype: DTypeLike) -> Array:
        matrix = matrix_of(name, self.projections[name], self.settings.latent_rank, dtype)
        if matrix.shape != (shape := self.expected[name]["kernel"].shape):
            raise ValueError(f"The {name} projection must give shape {shape}, got {matrix.shape}.")
        return matrix

    @property
    def _head_sizes(self) -> tuple[int, int, int]:
        """The latent serves as the values too, which leaves their place to the indexer's keys."""
        return 1, self.settings.latent_rank + self.settings.d_rope, self.settings.index_d_k or 0

    def _prepare(self, inputs: Inputs, with_gate: bool = True) -> Prepared:
        options, chosen = inputs.options, None
        x, tokens = self._compress(inputs)
        k, v = (self._run_projection(name, tokens.latent) for name in ("key", "value"))
        if tokens.indexer is not None:
            chosen = indexer.choose(tokens.indexer, options, top=self.settings.index_top)
            options = indexer.reading_only(chosen, x.shape[-2], options)
        qkv = tokens.q, join_rotary_key(k, tokens.rotary_key), v
        return Prepared(x, qkv, None, options, True, chosen)

    def _compress(self, inputs: Inputs, cache: KVCache | None = None) -> tuple[Array, Compressed]:
        """x in the type to compute in, and its projections."""
        settings, tokens, offset = self.settings, inputs.tokens, inputs.options.q_offset
        x = cast(tokens.x, self._dtype(tokens.x))
        source = query_source = heads.zero_nonfinite_tokens(x) if inputs.padded else (x, None)

        def with_rope(raw: Projected, rope: Any, **rest: Any) -> Projected:
            rope = rope_for(rope, tokens, offset, cache)
            return raw.replace(rope=rope, positions=tokens.positions, **rest)

        if settings.query_rank:
            down = self._with_norm(self._run_projection("query_down", source), True, "query_norm")
            query_source, _ = split_normalized(down, width=settings.query_rank)
        q = with_rope(self._run_projection("query", query_source), settings.rope, start=offset)
        q = q.replace(unrotated=settings.d_k, query_scale=settings.query_scale)
        both = self._with_norm(self._run_projection("latent", source), True, "latent_norm")
        latent, rotary_key = split_normalized(both, width=settings.latent_rank)
        index = None
        if settings.index_top:
            index_q = self._run_projection("index_query", query_source)
            index_k = self._run_projection("index_key", source)
            index_k = index_k.replace(values=index_k.values[..., None, :])
            index = Indexer(
                with_rope(index_q, settings.index_rope, start=offset),
                with_rope(self._with_norm(index_k, "layer", "index_key_norm"), settings.index_rope),
                self._run_projection("index_weights", source).values,
            )
        return x, Compressed(q, latent, with_rope(rotary_key, settings.rope), index)
