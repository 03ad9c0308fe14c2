"""Finds a model's config and tensors, in a folder or on the Hugging Face hub."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from jattn.convert._config import Config, shorten
from jattn.convert._files import TensorFile, read_index, read_json, read_once
from jattn.convert._hub import TOKEN, Repository, could_be_name

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = (_ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
_VARIANT = "For a name such as model.fp16.safetensors, pass variant='fp16'."


class Checkpoint:
    """Reads config.json at once, and other files only when something in them is asked for."""

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        revision: str | None,
        subfolder: str | os.PathLike[str] | None,
        variant: str | None,
    ) -> None:
        self._source = os.fspath(name_or_folder)
        self._subfolder, self._variant = PurePath("" if subfolder is None else subfolder), variant
        if not _stays_inside(self._subfolder):
            raise ValueError(f"subfolder must be a path inside the model's, got {subfolder!r}.")
        if variant is not None and PurePath(str(variant)).name != variant:
            raise ValueError(f"variant must be a word such as 'fp16', got {variant!r}.")
        self._hub = _repository(name_or_folder, revision)
        self._folder = Path(self._source).expanduser() / self._subfolder
        self._where = repr(f"{self._source}/{subfolder}" if subfolder else self._source)
        if (config_file := self._find("config.json")) is None:
            self._refuse_adapter(Repository.find)
            raise FileNotFoundError(self._why_no_config())
        self._folder = config_file.parent  # for the hub, the commit's folder in the cache
        self.config = Config(read_json(config_file))
        self._weight_files = self._possible_weight_files()

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The name of the file that holds each tensor."""
        # A cached model must open without a network, so cached weights come before any others.
        hub, names = self._hub, self._weight_files
        cached = [file for file in names if hub and hub.is_cached(self._in_subfolder(file))]
        self._refuse_adapter(Repository.has if cached else Repository.find)
        for file in cached or names:
            if path := self._find(file):
                if file.endswith(".json"):
                    return dict(read_once(path, read_index))
                return dict.fromkeys(read_once(path, TensorFile).names, file)
        raise FileNotFoundError(self._why_no_weights())

    def fetch(self, prefix: str) -> None:
        """Downloads one module's shards, and adds to `files` any tensors that the index omits."""
        for file in sorted({file for name, file in self.files.items() if name.startswith(prefix)}):
            self._path(file)
        for file in set(self.files.values()):
            # Another layer's shard may be absent or incomplete.
            with contextlib.suppress(OSError, ValueError):
                for name in read_once(self._folder / file, TensorFile).names:
                    self.files.setdefault(name, file)

    def read(self, name: str) -> np.ndarray:
        return read_once(self._path(self.files[name]), TensorFile).read(name)

    def refuse_mixed_commits(self, *layer: Hashable) -> None:
        if self._hub:
            self._hub.refuse_mixed_commits((self._subfolder, self._variant, *layer))

    def _possible_weight_files(self) -> list[str]:
        """The names that transformers would try: one file of weights, or an index of shards."""
        named = self.config.get("transformers_weights", str, None)
        if named is None:
            variant = f".{self._variant}" if self._variant else ""
            return [f"model{variant}.safetensors", f"model.safetensors.index{variant}.json"]
        if self._variant:
            raise ValueError(
                f"config.json's transformers_weights already names the weights, {shorten(named)}. "
                f"Leave out variant={self._variant!r}."
            )
        is_safetensors = named.endswith((".safetensors", ".safetensors.index.json"))
        if not (is_safetensors and _stays_inside(PurePath(named)) and len(named) <= 255):
            raise self.config.refusal(
                "transformers_weights", "a safetensors file or index inside the model's folder"
            )
        return [named]

    def _refuse_adapter(self, on_hub: Callable[[Repository, str], Any]) -> None:
        found = [file for file in _ADAPTER_FILES if (self._folder / file).is_file()]
        if not found and self._hub and on_hub(self._hub, self._in_subfolder(_ADAPTER_CONFIG)):
            found = [_ADAPTER_CONFIG]
        if found:
            raise ValueError(
                f"{self._where} holds an adapter such as LoRA ({found[0]}), which from_pretrained "
                "does not apply. Merge it with PEFT's merge_and_unload() and save the result to a "
                "new folder, or give the base model alone."
            )

    def _in_subfolder(self, file: str) -> str:
        return (self._subfolder / file).as_posix()

    def _find(self, file: str) -> Path | None:
        if self._hub:
            return self._hub.find(self._in_subfolder(file))
        return self._folder / file if (self._folder / file).is_file() else None

    def _path(self, file: str) -> Path:
        if path := self._find(file):
            return path
        raise FileNotFoundError(f"{self._where} has no {file!r}, which its index names.")

    def _why_no_config(self) -> str:
        if self._hub:
            meant_a_folder = "/" in self._source and Path(self._source).parent.is_dir()
            return (
                f"There is no such folder as {self._source!r}, and the hub gave no "
                f"{self._in_subfolder('config.json')} under that name. Check the name."
            ) + ("" if meant_a_folder else f" For a model in a subfolder, pass subfolder=. {TOKEN}")
        problem = "has no config.json" if self._folder.is_dir() else "is not a folder"
        top = Path(self._source).expanduser()
        others = sorted(path.parent.name for path in top.glob("*/config.json"))
        hint = f" Pass subfolder= with one of {shorten(others)}." if others else ""
        return f"{self._where} {problem}.{hint}"

    def _why_no_weights(self) -> str:
        problem = f"Found no {' or '.join(self._weight_files)} in {self._where}."
        if others := sorted(path.name for path in self._folder.glob("model*.safetensors*")):
            return f"{problem} It has {shorten(others)}. {_VARIANT}"
        return (
            f"{problem} {_VARIANT} Pickled weights (.bin, .pt) are never read: save such a model "
            "again with save_pretrained."
        )


def _repository(name_or_folder: str | os.PathLike[str], revision: str | None) -> Repository | None:
    """The repository on the hub, or None for a local folder."""
    source = os.fspath(name_or_folder)
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(
                f"revision={revision!r} is for hub names, but {source!r} is a folder. Leave it out."
            )
        return None
    if path.exists():
        raise FileNotFoundError(
            f"{source!r} is not a folder. Give the folder that holds config.json."
        )
    if not (isinstance(name_or_folder, str) and could_be_name(source)):
        raise FileNotFoundError(
            f"{source!r} is not a folder or a hub name: there is no such folder as "
            f"{path.absolute()}. For a model in a subfolder on the hub, give 'owner/model' and "
            "subfolder=."
        )
    return Repository(source, revision)


def _stays_inside(path: PurePath) -> bool:
    return not path.anchor and ".." not in path.parts
