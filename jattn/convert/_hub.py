"""Downloads single files from one commit of a repository on the Hugging Face hub."""

import contextlib
import importlib
import re
from collections.abc import Hashable
from pathlib import Path, PurePosixPath
from types import ModuleType

TOKEN = "A private repository needs a token: set HF_TOKEN, or run `hf auth login`."

# For each name and revision: the commit that it led to, and the layers read from there.
_layers_read: dict[tuple[str, str | None], tuple[str | None, set[Hashable]]] = {}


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
        self._name, self._revision = self._asked_for = name, revision
        self._snapshot: Path | None = None
        self._hub = require("huggingface_hub")
        self._paths: dict[str, Path | None] = {}

    def find(self, file: str) -> Path | None:
        """The file's place in the cache, or None if the hub has no such file or model."""
        if file not in self._paths:
            self._paths[file] = path = self._download(file)
            if path is not None:  # The cache keeps it as snapshots/COMMIT/file.
                snapshot = path.parents[len(PurePosixPath(file).parts) - 1]
                if re.fullmatch("[0-9a-f]{40}", snapshot.name):
                    self._snapshot, self._revision = snapshot, snapshot.name
        return self._paths[file]

    def is_cached(self, file: str) -> bool:
        return isinstance(self._cache_entry(file), str)

    def has(self, file: str) -> bool:
        """Asks the cache, then the hub, once. A download would retry for long if that is down.

        In offline mode, the user has said that the cache is all there is.
        """
        if self._cache_entry(file) is not None:  # The cache also records which files are absent.
            return self.is_cached(file)
        # Newer releases of huggingface_hub keep the list of files after a snapshot_download.
        unlisted = getattr(require("huggingface_hub.errors"), "CachedRepoTreeNotFoundError", ())
        with contextlib.suppress(AttributeError, unlisted):  # type: ignore[arg-type]
            listed = self._hub.get_cached_repo_tree(self._name, revision=self._revision)
            return any(each.path == file for each in listed)
        if self._hub.is_offline_mode():
            return False
        url = self._hub.hf_hub_url(self._name, file, revision=self._revision)
        try:
            self._hub.get_hf_file_metadata(url)
        except Exception as error:  # The types depend on huggingface_hub's HTTP client.
            if _status(error) == 404:
                self._record_absent(file)
                return False
            raise HubUnreachableError(
                f"The cache does not say whether {self._name!r} has an adapter ({file}), and the "
                f"hub could not be reached or would not answer ({_reason(error)}). Try later. If "
                "the cached files are the whole model, set HF_HUB_OFFLINE=1."
            ) from error
        return self.find(file) is not None  # so that the cache knows it from now on

    def refuse_mixed_commits(self, layer: Hashable) -> None:
        """Refuses a further layer from a branch that has moved. A layer read again starts anew."""
        commit, layers = _layers_read.pop(self._asked_for, (self._revision, set()))
        if commit != self._revision:
            if layer not in layers:
                raise ValueError(
                    f"{self._name!r} has changed on the hub since its other layers were read from "
                    f"commit {commit}. Pass that as revision=, or read all the layers again."
                )
            layers = set()
        _layers_read[self._asked_for] = self._revision, layers | {layer}

    def _record_absent(self, file: str) -> None:
        """Marks it in the cache. The client does so only for the hub itself, not for a mirror."""
        if self._snapshot:
            mark = self._snapshot.parents[1] / ".no_exist" / self._snapshot.name / file
            with contextlib.suppress(OSError):  # the cache may be read-only
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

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
            status = _status(cause)
            if status == 404:  # A mirror does not say whether the file or the model is missing.
                self._record_absent(file)
                return None
            remedy = TOKEN if status in (401, 403) else "Check the connection, or try later."
            raise HubUnreachableError(
                f"There is no such folder as {self._name!r}, the cache lacks its {file}, and the "
                f"hub could not be reached or would not answer ({_reason(cause)}). {remedy}"
            ) from error
        except errors.EntryNotFoundError:
            return None


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _reason(error: BaseException) -> str:
    status = _status(error)
    return f"HTTP status {status}" if status else f"{type(error).__name__}: {error}"[:300]
