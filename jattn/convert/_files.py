"""Reads a checkpoint's config and single tensors, from a folder or from the Hugging Face hub."""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jattn.convert import _hub as hub

_CONFIG, _SINGLE, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_FLOAT8 = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2}
_AGAIN = "Download or save the model again."
_LARGEST_JSON = 100 * 2**20


class Checkpoint:
    """Fetches a file only when something in it is asked for."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        self._source = os.fspath(name_or_folder)
        self._folder = Path(self._source).expanduser()
        self._revision = revision
        self._paths: dict[str, Path | None] = {}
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
        if self._find(_CONFIG) is None:
            self._refuse_adapter(ask_hub=True)
        self._folder = self._path(_CONFIG).parent
        return _read_json(self._path(_CONFIG))

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The name of the file that holds each tensor."""
        # A cached model must open without a network, so the hub is not asked for what it lacks.
        names = () if self._is_local else (_SINGLE, _INDEX)
        at_hand = [file for file in names if hub.cached(self._source, file, self._revision)]
        self._refuse_adapter(ask_hub=not at_hand)
        if at_hand != [_INDEX] and (single := self._find(_SINGLE)):
            return dict.fromkeys(_once(single, _Tensors).names, _SINGLE)
        if index := self._find(_INDEX):
            return dict(_once(index, _read_index))
        raise FileNotFoundError(
            f"Found neither {_SINGLE} nor {_INDEX} in {self._source!r}. Pickled weights (.bin, "
            ".pt) are never read: save the model again with save_pretrained."
        )

    def fetch(self, prefix: str) -> None:
        """Gets the files of one module, and adds to `files` whatever an index left out."""
        for file in sorted({file for name, file in self.files.items() if name.startswith(prefix)}):
            self._path(file)
        for file in set(self.files.values()):
            # Another layer's shard may be absent or incomplete.
            with contextlib.suppress(OSError, ValueError):
                for name in _once(self._paths.get(file) or self._folder / file, _Tensors).names:
                    self.files.setdefault(name, file)

    def read(self, name: str) -> np.ndarray:
        return _once(self._path(self.files[name]), _Tensors).read(name)

    def _refuse_adapter(self, ask_hub: bool) -> None:
        found = [file for file in _ADAPTER if (self._folder / file).is_file()]
        if found or (ask_hub and self._find(_ADAPTER[0])):
            raise ValueError(
                f"{self._source!r} holds an adapter such as LoRA ({(found or _ADAPTER)[0]}), which "
                "from_pretrained does not apply. Merge it with PEFT's merge_and_unload() and save "
                "the result to a new folder, or give the base model alone."
            )

    def _find(self, file: str) -> Path | None:
        if self._is_local:
            return self._folder / file if (self._folder / file).is_file() else None
        if file not in self._paths:
            self._paths[file] = hub.download(self._source, file, self._revision)
        return self._paths[file]

    def _path(self, file: str) -> Path:
        if path := self._find(file):
            return path
        if self._is_local:
            raise FileNotFoundError(f"The folder {self._source!r} has no {file!r}.")
        raise FileNotFoundError(
            f"{self._source!r} is not a folder, and the hub gave no {file!r} under that name. "
            f"Check the name. {hub.TOKEN}"
        )


@functools.lru_cache(maxsize=2)
def _opened_in(folder: Path) -> dict[str, tuple[Any, Any]]:
    return {}


def _once(path: Path, read: Callable[[Path], Any]) -> Any:
    """`read(path)`, kept while the file is unchanged and its folder is one of the last two."""
    opened, stat = _opened_in(path.parent.absolute()), path.stat()
    version = read, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    if path.name not in opened or opened[path.name][0] != version:
        opened[path.name] = version, read(path)
    return opened[path.name][1]


class _Tensors:
    """One safetensors file, mapped into memory."""

    def __init__(self, path: Path) -> None:
        self._path, safetensors = path, hub.require("safetensors")
        try:
            self._file = safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"Cannot read {path}: {error!s:.300}. {_AGAIN}") from error
        self.names = frozenset(self._file.keys())

    def read(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise ValueError(f"The index puts {name!r} in {self._path}, which lacks it. {_AGAIN}")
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


def _read_index(path: Path) -> dict[str, str]:
    files = _read_json(path).get("weight_map")
    if not isinstance(files, dict) or any(
        not isinstance(file, str) or len(file) > 255 or os.path.basename(file) != file
        for file in files.values()
    ):
        raise ValueError(f"{path} needs a 'weight_map' from names to files beside it. {_AGAIN}")
    return files


def _read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _LARGEST_JSON:
        raise ValueError(f"{path} is larger than {_LARGEST_JSON >> 20} MiB, which no model's is.")
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and a BOM
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a model's JSON.") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(content).__name__}.")
    return content
