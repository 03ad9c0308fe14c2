"""Settings to and from TOML files and `--set key=value`."""

import dataclasses
import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from train import textfile
from train.config import Config, clean_setting
from train.errors import TrainError

MAX_CHARACTERS = 2**16
RUN_TABLE = "run"  # holds no settings, so that a saved config can start another run


def shipped() -> dict[str, Path]:
    """The configs lie inside the train package when installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find(name_or_path: str) -> Path:
    path, configs = Path(os.path.expanduser(name_or_path)), shipped()
    if name_or_path not in configs and path.exists() and not path.is_dir():
        return path
    if (name := name_or_path.lower().removesuffix(".toml")) in configs:
        return configs[name]
    raise TrainError(
        f"No config {name_or_path!r}. Give a TOML file or one of {', '.join(configs)}."
    )


def read_toml(path: Path) -> dict[str, Any]:
    text = ""
    for chunk in textfile.read_chunks(path):
        text += chunk
        if len(text) > MAX_CHARACTERS:
            raise TrainError(
                f"{path} is beyond a config's limit of {MAX_CHARACTERS:,} characters. To train "
                "on a text, use --config text --set text_file=PATH."
            )
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        at = re.search(r"at line (\d+)", str(error))
        line = repr(text.split("\n")[int(at[1]) - 1][:80]) if at else "it"
        raise TrainError(
            f"{path} is not valid TOML: {error} in {line}. Write lines such as steps = 100 and "
            "task = 'sort', with straight single quotes around a path."
        ) from error


def read_settings(path: Path) -> dict[str, Any]:
    """The file's checked settings. A relative text_file starts from the file's own folder."""
    table = read_toml(path)
    if isinstance(metadata := table.get(RUN_TABLE), dict) and "format_version" in metadata:
        del table[RUN_TABLE]
    if not table:
        raise TrainError(f"{path} has no settings. Write lines such as steps = 100.")
    settings: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            raise TrainError(f"{path}: a config has no sections. Put the keys of [{key}] on top.")
        try:
            name, value = clean_setting(key, value)
        except TrainError as error:
            raise TrainError(f"{path}: {error}") from error
        if name in settings:
            raise TrainError(f"{path} sets {name} twice. Keep one.")
        settings[name] = value
    return _with_absolute_text_file(settings, path.parent)


def parse_overrides(assignments: list[str]) -> dict[str, Any]:
    settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise TrainError(f"--set takes key=value, such as steps=100, but got {assignment!r}.")
        text = text.strip()
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            text = text[1:-1]
        name, value = clean_setting(key, text)
        settings[name] = value
    return _with_absolute_text_file(settings, Path.cwd())


def _with_absolute_text_file(settings: dict[str, Any], start: Path) -> dict[str, Any]:
    if not settings.get("text_file"):
        return settings
    path = str((start / os.path.expanduser(settings["text_file"])).absolute())
    if not textfile.is_unicode(path):
        raise TrainError(f"The path {path} is not UTF-8. Save the config as UTF-8, or rename it.")
    return settings | {"text_file": path}


def to_toml(config: Config, metadata: dict[str, Any]) -> str:
    def lines(table: dict[str, Any]) -> str:
        # JSON spells strings, finite numbers and lists as TOML does.
        return "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in table.items())

    return f"{lines(dataclasses.asdict(config))}\n[{RUN_TABLE}]\n{lines(metadata)}"
