"""Reads the files that a checkpoint is made of: safetensors, their index, and JSON."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jattn.convert._hub import require

_FLOAT8 = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2}
_DOWNLOAD_AGAIN = "Download or save the model again."
_MAX_JSON_BYTES = 100 * 2**20


@functools.lru_cache(maxsize=2)
def _opened_in(folder: Path) -> dict[str, tuple[Any, Any]]:
    return {}


def read_once(path: Path, read: Callable[[Path], Any]) -> Any:
    """`read(path)`, cached until the file changes or two other folders have been read."""
    opened, stat = _opened_in(path.parent.absolute()), path.stat()
    version = read, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    if path.name not in opened or opened[path.name][0] != version:
        opened[path.name] = version, read(path)
    return opened[path.name][1]


class TensorFile:
    """One safetensors file, mapped into memory."""

    def __init__(self, path: Path) -> None:
        self._path, safetensors = path, require("safetensors")
        try:
            self._file = safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"Cannot read {path}: {error!s:.300}. {_DOWNLOAD_AGAIN}") from error
        self.names = frozenset(self._file.keys())

    def read(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise ValueError(
                f"The index puts {name!r} in {self._path}, which lacks it. {_DOWNLOAD_AGAIN}"
            )
        stored_as = self._file.get_slice(name).get_dtype()
        if stored_as in _FLOAT8:  # safetensors checks these, but cannot hand them to NumPy
            header, data = self._raw
            start, end = header[name]["data_offsets"]
            return np.array(data[start:end]).view(_FLOAT8[stored_as]).reshape(header[name]["shape"])
        if stored_as not in ("F64", "F32", "F16", "BF16"):
            raise TypeError(
                f"Weight {name!r} is stored as {stored_as}, not as plain floats. "
                "Use a checkpoint that is not quantized."
            )
        return self._file.get_tensor(name)

    @functools.cached_property
    def _raw(self) -> tuple[dict[str, Any], np.ndarray]:
        content = np.memmap(self._path, mode="r")
        end = 8 + int.from_bytes(content[:8].tobytes(), "little")
        return json.loads(content[8:end].tobytes()), content[end:]


def read_index(path: Path) -> dict[str, str]:
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or any(
        not isinstance(file, str) or len(file) > 255 or os.path.basename(file) != file
        for file in files.values()
    ):
        raise ValueError(
            f"{path} needs a 'weight_map' from names to files beside it. {_DOWNLOAD_AGAIN}"
        )
    return files


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError(f"{path} is larger than {_MAX_JSON_BYTES >> 20} MiB, which no model's is.")
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and a BOM
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a model's JSON.") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(content).__name__}.")
    return content
