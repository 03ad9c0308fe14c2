"""Reads a module's tensors and tracks which were read, so that unknown ones can be refused."""

import dataclasses
import re

import jax.numpy as jnp
import numpy as np

from jattn.convert._checkpoint import Checkpoint
from jattn.convert._config import shorten

DEQUANTIZE = "Use the model's BF16 release, or dequantize it and save it again."


@dataclasses.dataclass(frozen=True)
class Weights:
    """The tensors whose names start with `prefix`.

    `other_roots` is a pattern for submodels to skip, such as a vision tower whose layers have the
    same names as the text model's.
    """

    checkpoint: Checkpoint
    other_roots: str
    prefix: str = ""
    read: set[str] = dataclasses.field(default_factory=set)

    def module(self, spellings: str) -> "Weights":
        """Finds one module. A task head may have put a root such as "model." before its name."""
        prefixes = set()
        for module in spellings.split("|"):
            for name in self.checkpoint.files:
                root, found, _ = f".{name}".partition(f".{module}.")
                if found and not re.search(self.other_roots, root):
                    prefixes.add((root + found)[1:])
        if len(prefixes) != 1:
            raise ValueError(
                f"Expected the weights of one module named {spellings!r}, found "
                f"{shorten(sorted(prefixes)) if prefixes else 'none'}. "
                "Check that they belong to the model in config.json, and that it has this part."
            )
        self.checkpoint.fetch(prefix := prefixes.pop())
        return dataclasses.replace(self, prefix=prefix)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint.files

    def spelling(self, spellings: str, suffix: str = ".weight") -> str:
        """Which of the names in "a|b" this checkpoint uses."""
        names = spellings.split("|")
        return next((name for name in names if self.has(name + suffix)), names[0])

    def take(self, name: str, *shape: int | None) -> np.ndarray:
        """The tensor, which must have this shape. None allows any size."""
        name = self.prefix + name
        if scales := [each for each in self._names() if each.startswith(f"{name}_scale")]:
            raise ValueError(
                f"Weight {shorten(name)} is quantized, as FP8 weights are: it needs the scales in "
                f"{shorten(scales[0])}. {DEQUANTIZE}"
            )
        if name not in self.checkpoint.files:
            raise ValueError(
                f"The checkpoint has no weight {shorten(name)}, which its config.json calls for. "
                f"It has {shorten(self._names())}. Adapters must be merged first, and quantized "
                "weights unpacked."
            )
        self.read.add(name)
        return check_weight(name, self.checkpoint.read(name), shape)

    def refuse_unread(self, *unneeded: str) -> None:
        understood = self.read | {self.prefix + name for name in unneeded}
        if unknown := [name for name in self._names() if name not in understood]:
            raise ValueError(
                f"The layer has weights that from_pretrained does not understand: "
                f"{shorten(unknown)}. Merge adapters and undo quantization, then save it again."
            )

    def _names(self) -> list[str]:
        return sorted(name for name in self.checkpoint.files if name.startswith(self.prefix))


def check_weight(name: str, weight: np.ndarray, shape: tuple[int | None, ...]) -> np.ndarray:
    if not jnp.issubdtype(weight.dtype, jnp.floating):
        raise TypeError(f"Weight {name!r} must be floating, got {weight.dtype}. Dequantize it.")
    sizes = zip(shape, weight.shape, strict=False)
    if weight.ndim != len(shape) or any(wanted not in (None, size) for wanted, size in sizes):
        raise ValueError(
            f"Weight {name!r} has shape {weight.shape}, but the layer's sizes call for {shape}. "
            "Check that the weights and their configuration belong to the same model."
        )
    return weight
