"""`LatentAttention` for NNX."""

from typing import Any

from flax import nnx
from jax.typing import ArrayLike

from jattn._core.checks import check_count, check_keywords
from jattn._core.statistics import Statistics
from jattn._layer import inputs, latent_settings
from jattn._layer.heads import MAP_SIZE, TOP
from jattn._layer.inputs import Inputs
from jattn._layer.latent_settings import LatentSettings
from jattn._layer.latent_steps import LatentLayer
from jattn._layer.trace import Trace
from jattn.cache import KVCache
from jattn.cache._step import StepArguments
from jattn.nnx._attributes import attribute_names, check_in_features, field_names
from jattn.nnx._base import SoftmaxAttention
from jattn.nnx._submodules import bind

_KEYWORDS = (*field_names(LatentSettings), "in_features", "rngs", "keep_rngs")
_CALL_KEYWORDS = (*inputs.SELF_KEYWORDS, "rngs")
_ATTRIBUTES = attribute_names(LatentSettings)


class LatentAttention(SoftmaxAttention):
    """`jattn.LatentAttention` for NNX: the same keywords, methods, parameters and results.

    `in_features` is d_model. `rngs` and `keep_rngs` are as in `jattn.nnx.MultiHeadAttention`.

    >>> sizes = {"latent_rank": 64, "d_k": 32, "d_rope": 16, "d_v": 32}
    >>> attend = LatentAttention(8, 256, **sizes, rope=jattn.Rope("half"), rngs=nnx.Rngs(0))
    >>> attend(jnp.ones((2, 5, 256)), mask=jattn.masks.causal()).shape
    (2, 5, 256)
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *,
        rngs: nnx.Rngs,
        keep_rngs: bool = True,
        **options: Any,
    ) -> None:
        check_keywords("LatentAttention", options, _KEYWORDS)
        given = LatentSettings(num_heads, **options)
        latent_settings.check(given)
        check_count("in_features", in_features)
        self.in_features = in_features
        self._build(given, latent_settings.parameters(given, in_features), rngs, keep_rngs)

    def __call__(self, x: ArrayLike, *, return_selected: bool = False, **options: Any) -> Any:
        """Self-attention over x. It takes the linen layer's keywords, and `rngs`."""
        check_keywords("LatentAttention", options, (*_CALL_KEYWORDS, "return_selected"))
        parts, given = self._prepare(x, **options)
        y, sown, chosen = parts.call(given)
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
        """Attention for the next tokens. See `jattn.LatentAttention.decode`."""
        step = StepArguments(cache, lengths, causal, layer, example_ids)
        parts, given = self._prepare(x, step, **inputs.for_decoding(self, options, "rngs"))
        y, cache, sown, chosen = parts.decode(given, cache)
        self._sow(sown)
        return inputs.with_selected(return_selected, chosen, y, cache)

    def trace(self, x: ArrayLike, **options: Any) -> Trace:
        """Like a plain call, but returning every step. Its keys and values are each head's."""
        check_keywords("LatentAttention.trace", options, _CALL_KEYWORDS)
        parts, given = self._prepare(x, **options)
        return parts.trace(given)

    def statistics(
        self, x: ArrayLike, *, top: int = TOP, map_size: int = MAP_SIZE, **options: Any
    ) -> Statistics:
        """`jattn.statistics` of a plain call's weights, before dropout, at any length."""
        parts, given = self._prepare(x, **inputs.for_statistics(self, options, *_CALL_KEYWORDS))
        return parts.statistics(given, top, map_size)

    def _prepare(self, x: Any, step: Any = None, **options: Any) -> tuple[LatentLayer, Inputs]:
        parts = self._layer()
        given = self._inputs(parts, x, None, step, **options)
        check_in_features(self, given.tokens.x.shape[-1])
        return parts, given

    def _layer(self) -> LatentLayer:
        current = LatentSettings(**{name: getattr(self, name) for name in _ATTRIBUTES})
        expected = latent_settings.parameters(current, self.in_features)
        return LatentLayer(current, expected, *bind(self, expected, current.precision))


LatentAttention.__module__ = "jattn.nnx"  # where pickles and help() name it
