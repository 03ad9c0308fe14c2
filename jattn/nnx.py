"""The layer for Flax's NNX API. It owns the parameters; `jattn.layer` does the computing."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jattn import layer, settings
from jattn.cache import KVCache, count_new_tokens
from jattn.checks import check_count
from jattn.layer import Inputs, ProjectedContext
from jattn.settings import Parameter, Params, Settings
from jattn.tracing import Trace

__all__ = ["MultiHeadAttention"]


class MultiHeadAttention(nnx.Module):
    """`jattn.MultiHeadAttention` for NNX: the same keywords, methods, parameters and results.

    `in_features` is d_model, and `in_kv_features` that of a context if it differs. Dropout
    follows `.train()` and `.eval()`, and draws from `rngs.dropout` or from a call's own `rngs`.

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
        deterministic: bool | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.settings = Settings(num_heads, **options)
        settings.check(self.settings)
        self.in_features = in_features
        self.in_kv_features = in_features if in_kv_features is None else in_kv_features
        check_count("in_features", self.in_features)
        check_count("in_kv_features", self.in_kv_features)
        self.deterministic = deterministic
        self.rngs = rngs.dropout.fork() if self.settings.dropout_rate else nnx.data(None)
        _declare(self, self._wanted(), self.settings, rngs)

    def __call__(self, x: ArrayLike, context: Any = None, **options: Any) -> Array:
        inputs = self._inputs(x, context, **options)
        y, weights = layer.apply(self.settings, self._params(inputs), inputs)
        self._sow(weights)
        return y

    def decode(
        self,
        x: ArrayLike,
        cache: KVCache,
        lengths: ArrayLike | None = None,
        *,
        deterministic: bool | None = None,
        **options: Any,
    ) -> tuple[Array, KVCache]:
        if refused := sorted(options.keys() - {"mask", "score_mod", "positions", "rngs"}):
            raise TypeError(f"decode takes no {', '.join(refused)}.")
        if deterministic is None and self.deterministic is None:
            deterministic = True
        inputs = self._inputs(x, None, deterministic=deterministic, **options)
        counts = count_new_tokens(cache, inputs.x.shape, lengths)
        y, cache, weights = layer.decode(self.settings, self._params(inputs), inputs, cache, counts)
        self._sow(weights)
        return y, cache

    def trace(self, x: ArrayLike, context: Any = None, **options: Any) -> Trace:
        inputs = self._inputs(x, context, **options)
        return layer.trace_layer(self.settings, self._params(inputs), inputs)

    def project_context(self, context: ArrayLike) -> ProjectedContext:
        context = layer.as_sequence("context", context)
        no_queries = jnp.zeros((0, self.in_features), context.dtype)
        inputs = self._inputs(no_queries, context, deterministic=True)
        return layer.project_context(self.settings, self._params(inputs), inputs)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Called by `nnx.view`.

        Args:
            deterministic: whether to leave out dropout.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _inputs(
        self,
        x: ArrayLike,
        context: Any,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
        **options: Any,
    ) -> Inputs:
        return layer.gather_inputs(
            self.settings,
            x,
            context,
            self.deterministic if deterministic is None else deterministic,
            self.rngs if rngs is None else rngs.dropout,
            **options,
        )

    def _wanted(self) -> Params:
        return settings.parameters(self.settings, self.in_features, self.in_kv_features)

    def _params(self, inputs: Inputs) -> Params:
        built_for = self.in_features, self.in_kv_features
        if inputs.features != built_for:
            raise ValueError(
                f"x and its context have {inputs.features} features, but the layer was built for "
                f"(in_features, in_kv_features) = {built_for}."
            )
        params = nnx.to_pure_dict(nnx.state(self, nnx.Param))
        settings.check_parameters(params, self._wanted())
        return params

    def _sow(self, weights: Array | None) -> None:
        if weights is not None:
            self.sow(nnx.Intermediate, "attention_weights", weights)


class _Group(nnx.Module):
    """One level of the parameter tree, such as "query"."""


def _declare(module: nnx.Module, wanted: Params, options: Settings, rngs: nnx.Rngs) -> None:
    for name, item in wanted.items():
        child: Any
        if isinstance(item, Parameter):
            value = item.init(rngs.params(), item.shape, options.param_dtype)
            # Logical names are not a mesh's axes, so there is nothing to shard by yet.
            names: Any = {"out_sharding": item.axes, "eager_sharding": False}
            child = nnx.Param(value, **names) if options.logical_axes else nnx.Param(value)
        else:
            child = _Group()
            _declare(child, item, options, rngs)
        setattr(module, name, child)
