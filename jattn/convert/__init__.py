"""Attention layers from PyTorch modules and Hugging Face checkpoints, without needing PyTorch."""

from jattn.convert._converted import Converted
from jattn.convert._pretrained import from_pretrained
from jattn.convert._pytorch import from_torch

__all__ = ["Converted", "from_pretrained", "from_torch"]
