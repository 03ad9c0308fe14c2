"""Downloads single files from one commit of a repository on the Hugging Face hub."""

import importlib
import re
from pathlib import Path, PurePosixPath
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


def could_be_name(text: str) -> bool:
    """Whether `text` is spelled like "gpt2" or "owner/model", and not like "./out" or "a/b/c"."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text))


class Repository:
    """The first file found fixes the commit, so a branch that moves cannot mix two models."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self._hub = require("huggingface_hub")
        self._paths: dict[str, Path | None] = {}

    def find(self, file: str) -> Path | None:
        """The file's place in the cache, or None if the hub has no such file or model."""
        if file not in self._paths:
            self._paths[file] = path = self._download(file)
            if path is not None:  # The cache keeps it as snapshots/COMMIT/file.
                commit = path.parents[len(PurePosixPath(file).parts) - 1].name
                if re.fullmatch("[0-9a-f]{40}", commit):
                    self._revision = commit
        return self._paths[file]

    def is_cached(self, file: str) -> bool:
        return isinstance(self._cache_entry(file), str)

    def is_known_to_have(self, file: str) -> bool:
        """Asks the cache, then the hub. A download would retry for many seconds if that is down."""
        if self._cache_entry(file) is not None:  # The cache also records which files are absent.
            return self.is_cached(file)
        url = self._hub.hf_hub_url(self._name, file, revision=self._revision)
        try:
            self._hub.get_hf_file_metadata(url)
        except Exception:  # The types depend on which HTTP client this huggingface_hub uses.
            return False
        return True

    def _cache_entry(self, file: str) -> object:
        return self._hub.try_to_load_from_cache(self._name, file, revision=self._revision)

    def _download(self, file: str) -> Path | None:
        errors = require("huggingface_hub.errors")
        try:
            return Path(self._hub.hf_hub_download(self._name, file, revision=self._revision))
        except (errors.GatedRepoError, errors.RevisionNotFoundError):
            raise  # their own messages say what to do
        except (errors.HFValidationError, errors.RepositoryNotFoundError):
            return None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status == 404:  # A mirror does not say whether the file or the model is missing.
                return None
            reason = f"HTTP status {status}" if status else f"{type(cause).__name__}: {cause}"
            remedy = TOKEN if status in (401, 403) else "Check the connection, or try later."
            raise HubUnreachableError(
                f"There is no such folder as {self._name!r}, the cache lacks its {file}, and the "
                f"hub could not be reached or would not answer ({reason[:300]}). {remedy}"
            ) from error
        except errors.EntryNotFoundError:
            return None
