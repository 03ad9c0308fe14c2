"""Multi-head attention for JAX and Flax."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jattn import masks, parallel, positions, rope, scores
from jattn.cache import KVCache
from jattn.dispatch import Explanation, attention, explain
from jattn.functional import (
    attention_scores,
    masked_softmax,
    merge_heads,
    project_output,
    project_qkv,
    scaled_dot_product_attention,
    split_heads,
)
from jattn.inputs import ProjectedContext
from jattn.layer import trace
from jattn.linen import MultiHeadAttention
from jattn.rope import Rope
from jattn.tracing import Trace

if TYPE_CHECKING:
    from jattn import compat as compat
    from jattn import convert as convert
    from jattn import nnx as nnx
    from jattn import plot as plot

__all__ = [
    "Explanation",
    "KVCache",
    "MultiHeadAttention",
    "ProjectedContext",
    "Rope",
    "Trace",
    "attention",
    "attention_scores",
    "explain",
    "masked_softmax",
    "masks",
    "merge_heads",
    "parallel",
    "positions",
    "project_output",
    "project_qkv",
    "rope",
    "scaled_dot_product_attention",
    "scores",
    "split_heads",
    "trace",
]


def __getattr__(name: str) -> ModuleType:
    # Imported on first use: few programs need them, and plot needs matplotlib.
    if name in ("compat", "convert", "nnx", "plot"):
        return importlib.import_module(f"jattn.{name}")
    raise AttributeError(f"module 'jattn' has no attribute {name!r}")
