"""`MultiHeadAttention` for NNX."""

from typing import Any

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jattn._core.checks import check_count, check_keywords
from jattn._core.statistics import Statistics
from jattn._layer import inputs, settings
from jattn._layer.heads import MAP_SIZE, TOP
from jattn._layer.inputs import Inputs, ProjectedContext, Tokens, checks_keywords
from jattn._layer.settings import Settings
from jattn._layer.steps import Layer
from jattn._layer.trace import Trace
from jattn.cache import KVCache
from jattn.cache._step import StepArguments
from jattn.nnx._attributes import attribute_names, field_names
from jattn.nnx._base import SoftmaxAttention
from jattn.nnx._submodules import bind

_KEYWORDS = (*field_names(Settings), "in_features", "in_kv_features", "rngs", "keep_rngs")
_CALL_KEYWORDS = (*inputs.CALL_KEYWORDS, "rngs")
_ATTRIBUTES = attribute_names(Settings)


class MultiHeadAttention(SoftmaxAttention):
    """`jattn.MultiHeadAttention` for NNX: the same keywords, methods, parameters and results.

    `in_features` is d_model, and `in_kv_features` that of a context if it differs. Dropout
    follows `.train()` and `.eval()`. It draws from a call's own `rngs`, or else from
    `rngs.dropout`, which the layer holds on to unless `keep_rngs` is False.

    >>> attend = MultiHeadAttention(4, in_features=512, rngs=nnx.Rngs(0))
    >>> attend(jnp.ones((4, 16, 512)), mask=jattn.masks.causal()).shape
    (4, 16, 512)
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *,
        in_kv_features: int | None = None,
        rngs: nnx.Rngs,
        keep_rngs: bool = True,
        **options: Any,
    ) -> None:
        check_keywords("MultiHeadAttention", options, _KEYWORDS)
        given = Settings(num_heads, **options)
        settings.check(given)
        self.in_features, self._gate_per_head = in_features, given.gate == "head"
        self.in_kv_features = in_features if in_kv_features is None else in_kv_features
        check_count("in_features", self.in_features)
        check_count("in_kv_features", self.in_kv_features)
        expected = settings.parameters(given, in_features, self.in_kv_features)
        self._build(given, expected, rngs, keep_rngs)

    def __call__(self, x: ArrayLike, context: Any = None, **options: Any) -> Array:
        """Attend from x to `context`, by default x itself.

        Takes `mask`, `bias`, `score_mod`, `positions`, `q_offset`, `deterministic`, `sow_weights`,
        `sow_statistics` and `out_sharding` as the linen layer does, and `rngs`.
        """
        check_keywords("MultiHeadAttention.__call__", options, _CALL_KEYWORDS)
        parts, given = self._prepare(x, context, **options)
        y, sown, _ = parts.call(given)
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
        """Attention for the next tokens. See `jattn.MultiHeadAttention.decode`."""
        options = inputs.for_decoding(self, options, "rngs")
        step = StepArguments(cache, lengths, causal, layer, example_ids)
        parts, given = self._prepare(x, None, step, **options)
        y, cache, sown = parts.decode(given, cache)
        self._sow(sown)
        return y, cache

    def trace(self, x: ArrayLike, context: Any = None, **options: Any) -> Trace:
        """Like a plain call, but through the step functions, and returning every step."""
        check_keywords("MultiHeadAttention.trace", options, _CALL_KEYWORDS)
        parts, given = self._prepare(x, context, **options)
        return parts.trace(given)

    def statistics(
        self,
        x: ArrayLike,
        context: Any = None,
        *,
        top: int = TOP,
        map_size: int = MAP_SIZE,
        **options: Any,
    ) -> Statistics:
        """`jattn.statistics` of a plain call's weights, before dropout, at any length."""
        parts, given = self._prepare(
            x, context, **inputs.for_statistics(self, options, *_CALL_KEYWORDS)
        )
        return parts.statistics(given, top, map_size)

    @checks_keywords
    def project_context(
        self, context: ArrayLike, *, positions: ArrayLike | None = None
    ) -> ProjectedContext:
        """Compute a context's keys and values once, to pass as `context` to many calls."""
        context = inputs.as_sequence("context", context)
        self._check_features(self.in_features, context.shape[-1])
        return self._layer().project_context(context, positions)

    @checks_keywords
    def project_heads(
        self, x: ArrayLike, context: Any = None, *, positions: ArrayLike | None = None
    ) -> tuple[Array, Array, Array]:
        """q, k and v for `jattn.attention`: split into heads, normalized and rotated."""
        parts = self._layer()
        tokens = Tokens.of(parts.settings, x, context, positions)
        self._check_features(*tokens.features)
        return parts.project_heads(tokens)

    @checks_keywords
    def project_output(
        self, heads: ArrayLike, x: ArrayLike | None = None, *, out_sharding: Any = None
    ) -> Array:
        """The layer's output from attention's, [..., heads, seq, d_v]. Only the gate reads x."""
        return self._layer().project_output(heads, x, out_sharding)

    def _prepare(
        self, x: ArrayLike, context: Any, step: Any = None, **options: Any
    ) -> tuple[Layer, Inputs]:
        parts = self._layer()
        given = self._inputs(parts, x, context, step, **options)
        self._check_features(*given.tokens.features)
        return parts, given

    def _check_features(self, *features: int) -> None:
        built_for = self.in_features, self.in_kv_features
        if "key" not in vars(self):  # the keys that it reads come projected
            features = features[0], self.in_kv_features
        if features != built_for:
            raise ValueError(
                f"x and its context have {features} features, but the layer was built for "
                f"(in_features, in_kv_features) = {built_for}."
            )

    def _layer(self) -> Layer:
        held = vars(self)
        parts: Any = {name: held.get(name) is not None for name in ("sinks", "gate")}
        if parts["gate"] and held.get("_gate_per_head"):
            parts["gate"] = "head"
        if isinstance(held.get("value_norm"), nnx.Module):
            parts["value_norm"] = True
        # A layer that was pickled before a setting existed gets its default.
        current = Settings(**{name: held[name] for name in _ATTRIBUTES if name in held} | parts)
        expected = settings.parameters(current, self.in_features, self.in_kv_features)
        return Layer(current, expected, *bind(self, expected, current.precision))


MultiHeadAttention.__module__ = "jattn.nnx"  # where pickles and help() name it
