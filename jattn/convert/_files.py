"""Reads a checkpoint's config and single tensors, from a folder or from the Hugging Face hub."""

import contextlib
import functools
import importlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOAT8 = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2}


class Checkpoint:
    """Fetches a file only when something in it is asked for."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        self._source = os.fspath(name_or_folder)
        self._folder = Path(self._source).expanduser()
        self._revision = revision
        self._paths: dict[str, Path] = {}
        self._is_local = self._folder.is_dir()
        if self._is_local and revision is not None:
            raise ValueError(
                f"revision={revision!r} is for hub names, but {self._source!r} is a folder. "
                "Leave it out."
            )
        looks_like_path = not isinstance(name_or_folder, str) or self._folder.exists()
        if not self._is_local and looks_like_path:
            raise FileNotFoundError(
                f"{self._source!r} is not a folder. Give the folder that holds config.json."
            )

    def config(self) -> dict[str, Any]:
        return _read_json(self._path("config.json"))

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The name of the file that holds each tensor."""
        with contextlib.suppress(FileNotFoundError), _open(self._path(_SINGLE)) as tensors:
            return dict.fromkeys(tensors.keys(), _SINGLE)
        try:
            index = self._path(_INDEX)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"Found neither {_SINGLE} nor {_INDEX} in {self._source!r}. Pickled weights (.bin, "
                ".pt) are never read: save the model again with save_pretrained."
            ) from error
        files = _read_json(index).get("weight_map")
        if not isinstance(files, dict) or any(
            not isinstance(file, str) or Path(file).name != file for file in files.values()
        ):
            raise ValueError(
                f"{index} needs a 'weight_map' from tensor names to files in its own folder. "
                "Download or save the model again."
            )
        return files

    def read(self, name: str) -> np.ndarray:
        path = self._path(self.files[name])
        with _open(path) as tensors:
            stored_as = tensors.get_slice(name).get_dtype()
            if stored_as in _FLOAT8:
                return _read_float8(path, name)
            if stored_as not in ("F64", "F32", "F16", "BF16"):
                raise TypeError(
                    f"Weight {name!r} is stored as {stored_as}, not as plain floats. "
                    "Use a checkpoint that is not quantized."
                )
            return tensors.get_tensor(name)

    def _path(self, file: str) -> Path:
        if file not in self._paths:
            path = self._folder / file if self._is_local else self._download(file)
            if not path.is_file():
                raise FileNotFoundError(f"The folder {self._source!r} has no {file!r}.")
            self._paths[file] = path
        return self._paths[file]

    def _download(self, file: str) -> Path:
        hub = _require("huggingface_hub")
        errors = _require("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self._source, file, revision=self._revision))
        except errors.GatedRepoError:
            raise  # its own message says how to get access
        except (
            errors.HFValidationError,
            errors.RepositoryNotFoundError,
            errors.EntryNotFoundError,
        ) as error:
            raise FileNotFoundError(
                f"{self._source!r} is not a folder, and the hub gave no {file!r} under that name. "
                "Check the name and the connection."
            ) from error


def _require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"from_pretrained needs {module}. Install jattn's extra: pip install 'jattn[convert]'"
        ) from error


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    safetensors = _require("safetensors")
    try:
        with safetensors.safe_open(path, framework="numpy") as tensors:
            yield tensors
    except safetensors.SafetensorError as error:
        raise ValueError(f"Cannot read {path}: {error}. Download or save it again.") from error


def _read_float8(path: Path, name: str) -> np.ndarray:
    """safetensors checks such a file, but cannot hand its tensors to NumPy."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, end = header[name]["data_offsets"]
        file.seek(start, os.SEEK_CUR)
        values = np.frombuffer(file.read(end - start), _FLOAT8[header[name]["dtype"]])
    return values.reshape(header[name]["shape"])


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and a BOM
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(content).__name__}.")
    return content
