"""`LinearAttention` for linen."""

from typing import Any

import flax.linen as nn
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jattn._core.checks import Shape
from jattn._layer.inputs import as_sequence, checks_keywords
from jattn._linear import settings
from jattn._linear.cache import LinearCache
from jattn._linear.layer import LinearLayer
from jattn._linear.settings import LinearSettings
from jattn.linen._submodules import bind, input_features, stored
from jattn.masks._kinds import Mask


class LinearAttention(LinearSettings, nn.Module):
    """The gated delta block of Qwen3.5 and Kimi Linear. It is always causal.

    Queries, keys and values each pass a short causal convolution and SiLU, and the first two an L2
    norm. `jattn.linear_attention` mixes them, with gates that the input sets for each token:

        log_decay = -exp(A_log) * softplus(decay(x) + dt_bias)
        beta = max_beta * sigmoid(beta(x))

    Each head's output gets an RMS norm, is multiplied by the activation of `gate(x)`, and is
    projected back.

    >>> mix, x = LinearAttention(num_heads=4), jnp.ones((2, 16, 64))
    >>> variables = mix.init(jax.random.key(0), x)
    >>> mix.apply(variables, x).shape
    (2, 16, 64)

    Attributes:
        num_heads: the number of value heads, each of which has a state.
        d_k: the width of a head's queries and keys; by default d_model / num_heads.
        d_v: the width of a head's values; by default d_k.
        num_key_heads: the number of query and key heads, a divisor of num_heads and by default
            equal.
        out_features: the output's width; by default d_model.
        conv_size: how many tokens the convolution reads, the token itself included.
        decay: "head" for one decay for each head, or "feature" for one for each of its d_k.
        max_beta: 1, or 2 to let a state flip its sign along a key, as in OLMo Hybrid.
        gate_activation: "silu" or "sigmoid".
        gate_rank: if given, `decay` and `gate` each read a projection of x to this width.
        norm_epsilon: added to the mean square in the output's norm.
        dtype: the type to compute in; by default that of the inputs and parameters together. The
            gates and the state are in float32 at least.
        param_dtype: the type of new parameters.
        precision: that of all matrix products.
        backend: as in `jattn.linear_attention`.
        kernel_init, out_kernel_init: initializers; the second defaults to the first.
        logical_axes: name the parameters' axes "embed", "heads", "kv_heads" and "kv". The others
            are "taps", "rank" and, where of size 1, "one".
    """

    def __post_init__(self) -> None:
        settings.check(self)
        if isinstance(self.backend, list):  # it would make the layer unhashable
            object.__setattr__(self, "backend", tuple(self.backend))
        super().__post_init__()

    @checks_keywords
    def __call__(
        self, x: ArrayLike, *, mask: Mask | None = None, out_sharding: Any = None
    ) -> Array:
        """Mix the tokens of x, [..., seq, d_model].

        `mask` is that of `jattn.linear_attention`. The convolution follows it too: it skips padding
        and stays within a segment. `out_sharding` splits the output over an explicit mesh.
        """
        x = as_sequence("x", x)
        return self._layer(x.shape[-1]).call(x, mask, out_sharding)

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
        """The output for the next tokens, and the cache with them added.

        `lengths`, `layer` and `example_ids` are those of `jattn.decode`.
        """
        x = as_sequence("x", x)
        return self._layer(x.shape[-1]).decode(x, cache, lengths, layer, example_ids, out_sharding)

    @checks_keywords
    def init_cache(
        self, *, batch: int | Shape, dtype: DTypeLike | None = None, rewind: int = 0
    ) -> LinearCache:
        """An empty cache, for any length. `batch` is a size, or a tuple of leading axes.

        Its `rewind` can take back up to this many tokens. It is in float32 whatever the `dtype`,
        unless that is float64. The default is the layer's `dtype`, or else JAX's widest float.
        With `d_k` set, it needs no parameters.
        """
        if self.d_k is not None and not stored(self):
            layer = LinearLayer(self, settings.parameters(self, features=1), {}, {})
        else:
            layer = self._layer(input_features(self, "query", "init_cache"))
        return layer.init_cache(batch, dtype, rewind)

    @nn.compact
    def _layer(self, features: int) -> LinearLayer:
        expected = settings.parameters(self, features)
        return LinearLayer(self, expected, *bind(self, expected))


LinearAttention.__init__ = checks_keywords(LinearAttention.__init__)  # type: ignore
LinearAttention.__module__ = "jattn.linen"  # where pickles and help() name it
