"""An NNX layer keeps its settings as attributes, which users may read and set."""

import dataclasses
from typing import Any

from flax import nnx

from jattn._layer.parameters import Params

_NAMES_OF_PARAMETERS = "sinks", "gate", "decay"


def field_names(settings: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(settings)]


def attribute_names(settings: Any) -> list[str]:
    """Not the initializers, which would make equal layers differ for `nnx.jit`."""
    names = field_names(settings)
    return [name for name in names if name not in _NAMES_OF_PARAMETERS and "_init" not in name]


def keep_settings(layer: nnx.Module, settings: Any, expected: Params) -> None:
    for name in attribute_names(settings):
        if name not in expected:  # a learned `value_norm` is a group of parameters
            value = getattr(settings, name)
            setattr(layer, name, tuple(value) if isinstance(value, list) else value)


def check_in_features(layer: Any, features: int) -> None:
    if features != layer.in_features:
        raise ValueError(
            f"x has {features} features, but the layer was built for "
            f"in_features={layer.in_features}."
        )
