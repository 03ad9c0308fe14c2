"""`MultiHeadAttention` for linen."""

from typing import Any

import flax.linen as nn
from jax import Array
from jax.typing import ArrayLike

from jattn._core.checks import check_keywords
from jattn._core.statistics import Statistics
from jattn._layer import inputs, settings
from jattn._layer.heads import MAP_SIZE, TOP
from jattn._layer.inputs import ProjectedContext, Tokens, checks_keywords
from jattn._layer.settings import Settings
from jattn._layer.steps import Layer
from jattn._layer.trace import Trace
from jattn.cache import KVCache
from jattn.cache._step import StepArguments
from jattn.linen._base import SoftmaxAttention
from jattn.linen._submodules import bind, input_features
from jattn.masks._kinds import Mask
from jattn.scores import ScoreMod

Context = ArrayLike | ProjectedContext | None


class MultiHeadAttention(Settings, SoftmaxAttention):
    """Multi-head attention with Flax's parameter tree.

    >>> attend, x = MultiHeadAttention(num_heads=4), jnp.ones((4, 16, 512))
    >>> variables = attend.init(jax.random.key(0), x)
    >>> attend.apply(variables, x, mask=jattn.masks.causal()).shape
    (4, 16, 512)

    Attributes:
        num_heads: the number of query heads.
        d_k: the width of a head's queries and keys; by default d_model / num_heads.
        d_v: the width of a head's values; by default d_k.
        num_kv_heads: the number of key/value heads, a divisor of num_heads and by default equal.
        out_features: the output's width; by default d_model.
        use_bias: True for all, or some of ("query", "key", "value", "out", "gate").
        scale: multiplies the scores; by default 1 / sqrt(d_k).
        rope: a `jattn.Rope` that rotates queries and keys.
        qk_norm: normalize each head's queries and keys before RoPE: True for an RMS norm,
            "layer" for the layer norm of Flax's `normalize_qk`, "full" for one RMS norm over
            all heads, and "unscaled" for an RMS norm with no learned scale.
        dropout_rate: the share of weights dropped, drawn from the "dropout" random stream.
        sow_weights: put the weights in the "intermediates" collection as "attention_weights".
        dtype: the type to compute in; by default that of the inputs and parameters together.
        param_dtype: the type of new parameters.
        precision: that of all matrix products.
        backend: as in `jattn.attention`: a name, or a tuple of names to try in turn.
        kernel_init, out_kernel_init, bias_init: initializers; the second defaults to the first.
        sinks: learn one logit per head that joins the softmax's denominator.
        gate: multiply the heads by sigmoid(x W_G) before the output's projection. With "head",
            each head has one gate, and not each feature.
        norm_epsilon: added to the mean square in `qk_norm` and `value_norm`.
        deterministic: whether to leave out dropout, if a call does not say.
        logical_axes: name the parameters' axes "embed", "heads", "kv_heads" and "kv".
        max_weight_bytes: the largest weights that `trace` and `sow_weights` may build.
        sow_statistics: put a `jattn.Statistics` in "intermediates" as "attention_statistics". Under
            `jax.jit`, only the fields that are used are computed.
        value_norm: an RMS norm of each head's values: True, or "unscaled" for no learned scale.
        values_from_keys: the values are the keys' projection, before its norm and RoPE.
        query_scale: a `jattn.positions.LogScale`, by which the queries grow with their position.
        shared_kv: have no keys and values, and read another layer's: call this one with
            `owner.project_context(owner_x)`, and decode on the cache that the owner has returned.
    """

    def __post_init__(self) -> None:
        settings.check(self)
        super().__post_init__()

    @checks_keywords
    def __call__(
        self,
        x: ArrayLike,
        context: Context = None,
        *,
        mask: Mask | ArrayLike | None = None,
        bias: ArrayLike | None = None,
        score_mod: ScoreMod | None = None,
        positions: ArrayLike | None = None,
        q_offset: ArrayLike | None = None,
        deterministic: bool | None = None,
        sow_weights: bool | None = None,
        sow_statistics: bool | None = None,
        out_sharding: Any = None,
    ) -> Array:
        """Attend from x, [..., seq, d_model], to `context`, by default x itself.

        `mask`, `bias`, `score_mod` and `q_offset` are those of `jattn.attention`. `positions`,
        [..., seq], are x's positions for RoPE and `query_scale`; a context's count from 0.
        `deterministic`, `sow_weights` and `sow_statistics` default to the layer's. `out_sharding`
        splits the output over an explicit mesh; by default its tokens are split as x's are.
        """
        given = self._inputs(
            x,
            context,
            mask=mask,
            bias=bias,
            score_mod=score_mod,
            positions=positions,
            q_offset=q_offset,
            deterministic=deterministic,
            sow_weights=sow_weights,
            sow_statistics=sow_statistics,
            out_sharding=out_sharding,
        )
        y, sown, _ = self._layer(*given.tokens.features).call(given)
        self._sow(sown)
        return y

    def decode(
        self,
        x: ArrayLike,
        cache: KVCache,
        lengths: ArrayLike | None = None,
        *,
        causal: bool = True,
        layer: ArrayLike | None = None,
        example_ids: ArrayLike | None = None,
        **options: Any,
    ) -> tuple[Array, KVCache]:
        """Attention for the next tokens: a prompt, a chunk or a single one.

        `lengths`, `causal`, `layer` and `example_ids` are those of `jattn.decode`. With the last,
        x is [tokens, d_model]. The other keywords are a plain call's, less `q_offset`. Dropout is
        off unless `deterministic` is False, here or on the layer. Returns the output and the cache
        with the tokens added.
        """
        step = StepArguments(cache, lengths, causal, layer, example_ids)
        given = self._inputs(x, None, step, **inputs.for_decoding(self, options))
        parts = self._layer(*given.tokens.features)
        y, cache, sown = parts.decode(given, cache)
        self._sow(sown)
        return y, cache

    def trace(self, x: ArrayLike, context: Context = None, **options: Any) -> Trace:
        """Like a plain call, but through the step functions, and returning every step."""
        check_keywords("MultiHeadAttention.trace", options, inputs.CALL_KEYWORDS)
        given = self._inputs(x, context, **options)
        return self._layer(*given.tokens.features).trace(given)

    def statistics(
        self,
        x: ArrayLike,
        context: Context = None,
        *,
        top: int = TOP,
        map_size: int = MAP_SIZE,
        **options: Any,
    ) -> Statistics:
        """`jattn.statistics` of a plain call's weights, before dropout, at any length."""
        given = self._inputs(
            x, context, **inputs.for_statistics(self, options, *inputs.CALL_KEYWORDS)
        )
        return self._layer(*given.tokens.features).statistics(given, top, map_size)

    @checks_keywords
    def project_context(
        self, context: ArrayLike, *, positions: ArrayLike | None = None
    ) -> ProjectedContext:
        """Compute a context's keys and values once, to pass as `context` to many calls."""
        context = inputs.as_sequence("context", context)
        features, _ = self._features("project_context")
        return self._layer(features, context.shape[-1]).project_context(context, positions)

    @checks_keywords
    def project_heads(
        self, x: ArrayLike, context: Context = None, *, positions: ArrayLike | None = None
    ) -> tuple[Array, Array, Array]:
        """q, k and v for `jattn.attention`: split into heads, normalized and rotated."""
        tokens = Tokens.of(self, x, context, positions)
        return self._layer(*tokens.features).project_heads(tokens)

    @checks_keywords
    def project_output(
        self, heads: ArrayLike, x: ArrayLike | None = None, *, out_sharding: Any = None
    ) -> Array:
        """The layer's output from attention's, [..., heads, seq, d_v]. Only the gate reads x."""
        return self._initialized("project_output").project_output(heads, x, out_sharding)

    @nn.nowrap
    def _initialized(self, method: str) -> Layer:
        return self._layer(*self._features(method))

    @nn.nowrap
    def _features(self, method: str) -> tuple[int, int]:
        """The number of features of x and of the context, from the parameters' shapes."""
        features = input_features(self, "query", method)
        return features, features if self.shared_kv else input_features(self, "key", method)

    @nn.compact
    def _layer(self, features: int, context_features: int) -> Layer:
        expected = settings.parameters(self, features, context_features)
        return Layer(self, expected, *bind(self, expected))


MultiHeadAttention.__init__ = checks_keywords(MultiHeadAttention.__init__)  # type: ignore
MultiHeadAttention.__module__ = "jattn.linen"  # where pickles and help() name it
