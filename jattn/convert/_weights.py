"""A view of the tensors that remembers what was read, so that the rest can be refused."""

import numpy as np

from jattn.convert._files import Checkpoint
from jattn.convert._layer import Linear, check_weight


class Weights:
    """The tensors whose names start with `prefix`."""

    def __init__(self, checkpoint: Checkpoint, prefix: str = "") -> None:
        self._checkpoint, self._prefix = checkpoint, prefix
        self._read: set[str] = set()

    def under(self, scope: str) -> "Weights":
        """Finds one module. A task head may have put a root such as "model." before its name."""
        roots = {
            f".{name}".partition(f".{scope}")[0]
            for name in self._checkpoint.files
            if f".{scope}" in f".{name}"
        }
        prefixes = sorted(f"{root}.{scope}"[1:] for root in roots)
        if len(prefixes) != 1:
            raise ValueError(
                f"Expected the weights of one module named {scope[:-1]!r}, found "
                f"{prefixes or 'none'}. Check that they belong to the model in config.json."
            )
        return Weights(self._checkpoint, prefixes[0])

    def take(self, name: str, *shape: int) -> np.ndarray:
        name = self._prefix + name
        if name not in self._checkpoint.files:
            raise ValueError(
                f"The checkpoint has no weight {name!r}, which its config.json calls for. "
                f"It has {self._names()}. Fused or quantized weights must be unpacked first."
            )
        self._read.add(name)
        return check_weight(name, self._checkpoint.read(name), shape)

    def linear(self, name: str, outputs: int, inputs: int, has_bias: bool) -> Linear:
        weight = self.take(f"{name}.weight", outputs, inputs)
        return Linear(weight, self.take(f"{name}.bias", outputs) if has_bias else None)

    def refuse_unread(self, *unneeded: str) -> None:
        understood = self._read | {self._prefix + name for name in unneeded}
        if unknown := [name for name in self._names() if name not in understood]:
            raise ValueError(
                f"The layer has weights that from_pretrained does not understand: {unknown}. "
                "Merge adapters and undo quantization, then save the model again."
            )

    def _names(self) -> list[str]:
        return sorted(name for name in self._checkpoint.files if name.startswith(self._prefix))
