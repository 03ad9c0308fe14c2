"""The layers for Flax's NNX API. They own the parameters; `jattn._layer` does the computing."""

import flax
import jax

try:
    import flax.nnx
except Exception as error:  # it uses private parts of JAX, so a new JAX can break it
    raise ImportError(
        f"jattn.nnx needs flax.nnx, which Flax {flax.__version__} cannot import on JAX "
        f'{jax.__version__}. Install an earlier JAX, with pip install "jax<{jax.__version__}", '
        "or a later Flax if there is one. The rest of jattn works without it."
    ) from error

from jattn.nnx._latent import LatentAttention
from jattn.nnx._linear import LinearAttention
from jattn.nnx._multi_head import MultiHeadAttention
from jattn.nnx._submodules import Projection as Projection  # pickles name these two here
from jattn.nnx._submodules import _Group as _Group

__all__ = ["LatentAttention", "LinearAttention", "MultiHeadAttention"]
