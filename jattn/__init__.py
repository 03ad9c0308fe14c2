"""Multi-head attention for JAX and Flax."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from jattn import masks, parallel, positions, rope, scores
from jattn._core.statistics import Statistics
from jattn._dispatch.attention import attention
from jattn._dispatch.explain import Explanation, explain
from jattn._dispatch.merge import merge_attention
from jattn._dispatch.select_keys import select_keys
from jattn._dispatch.statistics import statistics
from jattn._layer.inputs import ProjectedContext
from jattn._layer.matrices import trace
from jattn._layer.trace import Trace
from jattn._linear.attention import linear_attention
from jattn._linear.cache import LinearCache
from jattn.cache import KVCache
from jattn.cache._decode import decode
from jattn.functional import (
    attention_scores,
    masked_softmax,
    merge_heads,
    project_output,
    project_qkv,
    scaled_dot_product_attention,
    split_heads,
)
from jattn.linen import LatentAttention, LinearAttention, MultiHeadAttention
from jattn.rope import Rope

if TYPE_CHECKING:
    from jattn import compat as compat
    from jattn import convert as convert
    from jattn import nnx as nnx
    from jattn import plot as plot

__all__ = [
    "Explanation",
    "KVCache",
    "LatentAttention",
    "LinearAttention",
    "LinearCache",
    "MultiHeadAttention",
    "ProjectedContext",
    "Rope",
    "Statistics",
    "Trace",
    "attention",
    "attention_scores",
    "decode",
    "explain",
    "linear_attention",
    "masked_softmax",
    "masks",
    "merge_attention",
    "merge_heads",
    "parallel",
    "positions",
    "project_output",
    "project_qkv",
    "rope",
    "scaled_dot_product_attention",
    "scores",
    "select_keys",
    "split_heads",
    "statistics",
    "trace",
]


_ON_FIRST_USE = ("compat", "convert", "nnx", "plot")  # few need them, and plot needs matplotlib


def __getattr__(name: str) -> ModuleType:
    if name in _ON_FIRST_USE or f"jattn.{name}" in sys.modules:
        return importlib.import_module(f"jattn.{name}")
    raise AttributeError(f"module 'jattn' has no attribute {name!r}")


def __dir__() -> list[str]:
    # `help` loads all that is listed, and nnx and plot can fail to import.
    return sorted({*__all__, "compat", "convert", *(globals().keys() & _ON_FIRST_USE)})
