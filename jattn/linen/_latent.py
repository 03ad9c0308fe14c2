"""`LatentAttention` for linen."""

from typing import Any

import flax.linen as nn
from jax.typing import ArrayLike

from jattn._core.checks import check_keywords
from jattn._core.statistics import Statistics
from jattn._layer import inputs, latent_settings
from jattn._layer.heads import MAP_SIZE, TOP
from jattn._layer.inputs import SELF_KEYWORDS, checks_keywords
from jattn._layer.latent_settings import LatentSettings
from jattn._layer.latent_steps import LatentLayer
from jattn._layer.trace import Trace
from jattn.cache import KVCache
from jattn.cache._step import StepArguments
from jattn.linen._base import SoftmaxAttention
from jattn.linen._submodules import bind, input_features


class LatentAttention(LatentSettings, SoftmaxAttention):
    """DeepSeek's multi-head latent attention: every head's keys and values from one small vector.

    The cache holds only that latent, and one rotary key that the heads share.

    >>> sizes = {"latent_rank": 64, "d_k": 32, "d_rope": 16, "d_v": 32}
    >>> attend, x = LatentAttention(8, **sizes, rope=jattn.Rope("half")), jnp.ones((2, 5, 256))
    >>> variables = attend.init(jax.random.key(0), x)
    >>> attend.apply(variables, x, mask=jattn.masks.causal()).shape
    (2, 5, 256)

    Attributes:
        num_heads: the number of heads.
        latent_rank: the latent's width.
        d_k, d_rope: a head's queries and keys have `d_k` features without RoPE, then `d_rope` with.
        d_v: the width of a head's values.
        rope: a `jattn.Rope` for the `d_rope` features, or None to leave them as they are.
        query_rank: if given, the queries too pass through a latent, of this width.
        index_top: add an indexer, which chooses this many keys for each query to read.
        index_heads, index_d_k: the number and width of the indexer's heads.
        index_rope: the indexer's own `jattn.Rope`.
        use_bias: True for all, or some of ("query_down", "latent", "out").
        scale: multiplies the scores; by default 1 / sqrt(d_k + d_rope).
        norm_epsilon: added to the mean square in each norm.

    The other fields are as in `MultiHeadAttention`.
    """

    def __post_init__(self) -> None:
        latent_settings.check(self)
        super().__post_init__()

    def __call__(self, x: ArrayLike, *, return_selected: bool = False, **options: Any) -> Any:
        """Self-attention over x, [..., seq, d_model], with `MultiHeadAttention`'s keywords.

        With `return_selected`, it also returns the indexer's choice, for `masks.selected`.
        """
        check_keywords("LatentAttention", options, (*SELF_KEYWORDS, "return_selected"))
        given = self._inputs(x, None, **options)
        y, sown, chosen = self._layer(given.tokens.x.shape[-1]).call(given)
        self._sow(sown)
        return inputs.with_selected(return_selected, chosen, y)

    def decode(
        self,
        x: ArrayLike,
        cache: KVCache,
        lengths: ArrayLike | None = None,
        *,
        causal: bool = True,
        layer: ArrayLike | None = None,
        example_ids: ArrayLike | None = None,
        return_selected: bool = False,
        **options: Any,
    ) -> Any:
        """`MultiHeadAttention.decode`. `return_selected` adds the slots that the indexer chose."""
        step = StepArguments(cache, lengths, causal, layer, example_ids)
        given = self._inputs(x, None, step, **inputs.for_decoding(self, options))
        parts = self._layer(given.tokens.x.shape[-1])
        y, cache, sown, chosen = parts.decode(given, cache)
        self._sow(sown)
        return inputs.with_selected(return_selected, chosen, y, cache)

    def trace(self, x: ArrayLike, **options: Any) -> Trace:
        """Like a plain call, but returning every step. Its keys and values are each head's."""
        check_keywords("LatentAttention.trace", options, SELF_KEYWORDS)
        given = self._inputs(x, None, **options)
        return self._layer(given.tokens.x.shape[-1]).trace(given)

    def statistics(
        self, x: ArrayLike, *, top: int = TOP, map_size: int = MAP_SIZE, **options: Any
    ) -> Statistics:
        """`jattn.statistics` of a plain call's weights, before dropout, at any length."""
        given = self._inputs(x, None, **inputs.for_statistics(self, options, *SELF_KEYWORDS))
        return self._layer(given.tokens.x.shape[-1]).statistics(given, top, map_size)

    @nn.nowrap
    def _initialized(self, method: str) -> LatentLayer:
        return self._layer(input_features(self, "latent", method))

    @nn.compact
    def _layer(self, features: int) -> LatentLayer:
        expected = latent_settings.parameters(self, features)
        return LatentLayer(self, expected, *bind(self, expected))


LatentAttention.__init__ = checks_keywords(LatentAttention.__init__)  # type: ignore
LatentAttention.__module__ = "jattn.linen"  # where pickles and help() name it
