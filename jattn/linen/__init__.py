"""The layers for Flax's linen API. They own the parameters; `jattn._layer` does the computing."""

from jattn.linen._latent import LatentAttention
from jattn.linen._linear import LinearAttention
from jattn.linen._multi_head import MultiHeadAttention

__all__ = ["LatentAttention", "LinearAttention", "MultiHeadAttention"]
