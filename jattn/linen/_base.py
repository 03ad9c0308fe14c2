"""What linen's `MultiHeadAttention` and `LatentAttention` have in common."""

from functools import partial
from typing import Any

import flax.linen as nn
from jax.typing import DTypeLike

from jattn._core.checks import Shape
from jattn._layer.heads import Intermediates
from jattn._layer.inputs import Inputs, checks_keywords
from jattn._layer.steps import Steps
from jattn.cache import KVCache


class SoftmaxAttention(nn.Module):
    def __post_init__(self) -> None:
        for name in ("backend", "use_bias"):  # a list would make the layer unhashable
            if isinstance(value := getattr(self, name), list):
                object.__setattr__(self, name, tuple(value))
        super().__post_init__()

    @checks_keywords
    def init_cache(
        self,
        *,
        batch: int | Shape,
        capacity: int,
        dtype: DTypeLike | None = None,
        window: int | None = None,
        keep: int = 0,
        pages: int | None = None,
        page_size: int = 64,
    ) -> KVCache:
        """`KVCache.create` with this layer's sizes. `dtype` is the layer's, or else float32."""
        sizes = {"batch": batch, "capacity": capacity, "window": window, "keep": keep}
        sizes |= {"pages": pages, "page_size": page_size}
        return self._initialized("init_cache").init_cache(dtype, **sizes)

    @nn.nowrap
    def _initialized(self, method: str) -> Steps:
        """The layer's parts, for a method that has no input to take the sizes from."""
        raise NotImplementedError

    @nn.nowrap
    def _inputs(self, x: Any, context: Any, step: Any = None, **options: Any) -> Inputs:
        if not self.is_mutable_collection("intermediates"):
            options |= {"sow_weights": False, "sow_statistics": False}
        return Inputs.of(self, partial(self.make_rng, "dropout"), x, context, step, **options)

    @nn.nowrap
    def _sow(self, sown: Intermediates) -> None:
        for name, value in sown.items():
            self.sow("intermediates", name, value)
