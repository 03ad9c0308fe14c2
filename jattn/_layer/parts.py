"""What every kind of layer holds, whether linen or NNX made it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array
from jax.typing import DTypeLike

from jattn._core.checks import Shape
from jattn._layer.parameters import Params, compute_dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """A Flax layer's settings, parameters and submodules, for the length of one call."""

    settings: Any
    expected: Params  # the shapes that the settings call for
    params: Params  # without those of a projection that the user has replaced
    projections: Mapping[str, Callable[..., Array]]

    def _dtype(self, *inputs: Any) -> DTypeLike:
        return compute_dtype(self.settings, self.params, *inputs)

    def _heads_of(self, projection: str) -> Shape:
        return self.expected[projection]["kernel"].shape[1:]

    def _apply(self, projection: str, x: Array) -> Array:
        y = self.projections[projection](x)
        if y.shape != (shape := (*x.shape[:-1], *self._heads_of(projection))):
            raise ValueError(f"The {projection} projection must give shape {shape}, got {y.shape}.")
        return y

    def _out(self, heads: Array, out_sharding: Any) -> Array:
        if out_sharding is None:  # a user's own module need not know the keyword
            return self.projections["out"](heads)
        return self.projections["out"](heads, out_sharding=out_sharding)
