"""Reads config.json and tracks which options were read, so that unknown ones can be refused."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from jattn.convert._unknown_options import NEUTRAL, may_concern_attention

_REQUIRED: Any = object()
_MAX_KEYS = 1000

_REPR = reprlib.Repr()
_REPR.maxlevel, _REPR.maxlist, _REPR.maxstring = 1, 6, 100
shorten = _REPR.repr  # for error messages, since a value in a file may be huge


class Config:
    """A config's options, by Llama's names. `keys` maps those to the names in this file."""

    def __init__(
        self,
        values: Mapping[str, Any],
        where: str = "config.json",
        keys: Mapping[str, str] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        if len(values) > _MAX_KEYS:
            raise ValueError(f"{where} has {len(values)} options. No model has over {_MAX_KEYS}.")
        self.values, self.where = values, where
        self._keys, self.defaults = keys or {}, defaults or {}
        self.derived: dict[str, Any] = {}  # what the family has worked out for one layer
        self.understood = {key for name in self.defaults for key in self._spellings(name)}

    def get(self, name: str, kind: type, unset: Any = _REQUIRED) -> Any:
        """The option's value or its default. If that is null, `unset`, or else an error."""
        self.understood.update(self._spellings(name))
        key = self._key(name)
        value = self.derived.get(name, self.values.get(key, self.defaults.get(name)))
        if value is None:
            if unset is _REQUIRED:
                raise ValueError(f"{self.where} has no {key!r}, which this layer needs. Add it.")
            return unset
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise self.refusal(name, f"a value of type {kind.__name__}")
        if kind in (int, float) and not abs(value) < 2**63:
            raise self.refusal(name, "a finite number below 2**63")
        return value

    def size(self, name: str, unset: Any = _REQUIRED, kind: type = int) -> Any:
        value = self.get(name, kind, unset)
        if value is not None and value <= 0:
            raise self.refusal(name, f"a positive {kind.__name__}")
        return value

    def flag(self, name: str) -> bool:
        return self.get(name, bool, False)

    def entry(self, name: str, layer: int, allowed: tuple[Any, ...]) -> Any:
        """The layer's entry in a list of one per layer, or None if there is no such list."""
        if not (entries := self.get(name, list, None)):
            return None
        if layer >= len(entries) or entries[layer] not in allowed:
            raise self.refusal(name, f"one of {allowed} for layer {layer}")
        return entries[layer]

    def require(self, name: str, value: Any) -> None:
        """Accepts an option only where it is unset or has this value."""
        if self.get(name, type(value), value) != value:
            raise self.refusal(name, repr(value))

    def refusal(self, name: str, supported: str) -> ValueError:
        key = self._key(name)
        return ValueError(
            f"{self.where} has {key}={shorten(self.values.get(key))}, but from_pretrained "
            f"supports only {supported}. Correct it if it is a mistake, or else build the "
            "layer yourself."
        )

    def refuse_unread(self, ignore: Collection[str], strict: bool = False) -> None:
        unread = sorted(key for key in self.values.keys() - self.understood if self._is_set(key))
        for key in unread:
            if key in NEUTRAL:
                raise ValueError(
                    f"{self.where} has {key}={shorten(self.values[key])}, which changes attention "
                    "and is not supported for this model_type. It cannot be ignored: if the model "
                    "was trained without it, remove it from the file."
                )
        doubtful = unread if strict else filter(may_concern_attention, unread)
        if unknown := [key for key in doubtful if key not in ignore]:
            raise ValueError(
                f"{self.where} has options that from_pretrained does not understand: "
                f"{shorten(unknown)}. If you know that they leave attention as it is, pass "
                f"ignore={shorten(unknown)}."
            )

    def _is_set(self, key: str) -> bool:
        return self.values[key] not in (None, NEUTRAL.get(key)) and not key.startswith("_")

    def _spellings(self, name: str) -> list[str]:
        return self._keys.get(name, name).split("|")

    def _key(self, name: str) -> str:
        spellings = self._spellings(name)
        return next((key for key in spellings if self.values.get(key) is not None), spellings[0])
