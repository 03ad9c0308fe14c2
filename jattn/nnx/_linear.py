"""`LinearAttention` for NNX."""

from typing import Any

from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jattn._core.checks import Shape, check_count, check_keywords
from jattn._layer.inputs import as_sequence, checks_keywords
from jattn._linear import settings
from jattn._linear.cache import LinearCache
from jattn._linear.layer import LinearLayer
from jattn._linear.settings import LinearSettings
from jattn.masks._kinds import Mask
from jattn.nnx._attributes import attribute_names, check_in_features, field_names, keep_settings
from jattn.nnx._submodules import bind, declare

_KEYWORDS = (*field_names(LinearSettings), "in_features", "rngs")
_ATTRIBUTES = attribute_names(LinearSettings)


class LinearAttention(nnx.Module):
    """`jattn.LinearAttention` for NNX: the same keywords, methods, parameters and results.

    `in_features` is d_model.

    >>> mix = LinearAttention(4, in_features=64, rngs=nnx.Rngs(0))
    >>> mix(jnp.ones((2, 16, 64))).shape
    (2, 16, 64)
    """

    def __init__(self, num_heads: int, in_features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        check_keywords("LinearAttention", options, _KEYWORDS)
        given = LinearSettings(num_heads, **options)
        settings.check(given)
        check_count("in_features", in_features)
        self.in_features, self._decay_by = in_features, given.decay
        expected = settings.parameters(given, in_features)
        keep_settings(self, given, expected)
        declare(self, expected, given, rngs)

    @checks_keywords
    def __call__(
        self, x: ArrayLike, *, mask: Mask | None = None, out_sharding: Any = None
    ) -> Array:
        """Mix the tokens of x. See `jattn.LinearAttention.__call__`."""
        return self._layer().call(self._as_input(x), mask, out_sharding)

    @checks_keywords
    def decode(
        self,
        x: ArrayLike,
        cache: LinearCache,
        lengths: ArrayLike | None = None,
        *,
        layer: ArrayLike | None = None,
        example_ids: ArrayLike | None = None,
        out_sharding: Any = None,
    ) -> tuple[Array, LinearCache]:
        """The output for the next tokens. See `jattn.LinearAttention.decode`."""
        x = self._as_input(x)
        return self._layer().decode(x, cache, lengths, layer, example_ids, out_sharding)

    @checks_keywords
    def init_cache(
        self, *, batch: int | Shape, dtype: DTypeLike | None = None, rewind: int = 0
    ) -> LinearCache:
        """An empty cache. See `jattn.LinearAttention.init_cache`."""
        return self._layer().init_cache(batch, dtype, rewind)

    def _as_input(self, x: ArrayLike) -> Array:
        x = as_sequence("x", x)
        check_in_features(self, x.shape[-1])
        return x

    def _layer(self) -> LinearLayer:
        attributes = {name: getattr(self, name) for name in _ATTRIBUTES}
        current = LinearSettings(**attributes, decay=self._decay_by)
        expected = settings.parameters(current, self.in_features)
        return LinearLayer(current, expected, *bind(self, expected, current.precision))


LinearAttention.__module__ = "jattn.nnx"  # where pickles and help() name it
