"""Fetches single files from the Hugging Face hub, and tells a missing one from a failure."""

import importlib
from pathlib import Path
from types import ModuleType

TOKEN = "A private repository needs a token: set HF_TOKEN, or run `hf auth login`."


class HubUnreachableError(ConnectionError, FileNotFoundError):
    """The file is not in the cache, and the hub did not say whether it exists."""


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"from_pretrained needs {module}. Install jattn's extra: pip install 'jattn[convert]'"
        ) from error


def cached(name: str, file: str, revision: str | None) -> bool:
    found = require("huggingface_hub").try_to_load_from_cache(name, file, revision=revision)
    return isinstance(found, str)


def download(name: str, file: str, revision: str | None) -> Path | None:
    """The file's place in the cache, or None if the hub has no such file or model."""
    hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except (errors.GatedRepoError, errors.RevisionNotFoundError):
        raise  # their own messages say what to do
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        return None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status == 404:  # a mirror's answer does not say what it is that is missing
            return None
        reason = f"HTTP status {status}" if status else f"{type(cause).__name__}: {cause}"
        remedy = TOKEN if status in (401, 403) else "Check the connection, or try later."
        raise HubUnreachableError(
            f"Not all files of {name!r} are in the cache, and the hub could not be reached or "
            f"would not answer ({reason[:300]}). {remedy}"
        ) from error
    except errors.EntryNotFoundError:
        return None
