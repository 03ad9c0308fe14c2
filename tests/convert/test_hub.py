"""Reading by name, from a stand-in for the hub on this machine."""

import hashlib
import http.server
import json
import shutil
import threading
import time

import huggingface_hub.constants
import numpy as np
import pytest

from jattn import convert
from tests.support.checkpoints import LLAMA, WIDTH, llama_weights, write, write_shards

FIRST, SECOND = "a" * 40, "b" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves each commit from a folder, or fails for the weights if `server.status` is set."""

    def do_HEAD(self):
        server = self.server
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        server.asked.append(name)
        commit = revision if revision in (FIRST, SECOND) else server.tip(name)
        file = server.root / commit / name
        content = file.read_bytes() if file.exists() else b""
        fails = server.status == 401 or (server.status and name != "config.json")
        self.send_response(server.status if fails else 200 if content else 404)
        if not fails and not content and not server.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.folder, server.tip = tmp_path, tmp_path / FIRST, lambda name: FIRST
    server.status, server.is_mirror, server.asked = None, False, []
    server.folder.mkdir()
    write_shards(server.folder, LLAMA, {"a.safetensors": llama_weights()})
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    assert huggingface_hub.hf_hub_url("owner/model", "config.json").startswith(endpoint)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
    monkeypatch.setattr(convert._hub, "_layers_read", {})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def load(**options):
    return convert.from_pretrained("owner/model", 1, **options)


def two_shards(factor=1):
    """The layer's q and k in one shard, and its v and output in another."""
    tensors = [(name, factor * weight) for name, weight in llama_weights().items()]
    return {"a.safetensors": dict(tensors[:2]), "b.safetensors": dict(tensors[2:])}


def assert_has_weights(converted, factor=1):
    params = converted.variables["params"]
    for name, weight in zip(("query", "key", "value"), llama_weights().values(), strict=False):
        np.testing.assert_array_equal(params[name]["kernel"].reshape(WIDTH, -1).T, factor * weight)


def test_only_the_layers_shards_are_fetched(hub):
    other = {"model.layers.11.self_attn.q_proj.weight": np.zeros(1)}
    write_shards(hub.folder, LLAMA, two_shards() | {"c.safetensors": other})
    (hub.folder / "config.json").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    assert_has_weights(load())
    assert "c.safetensors" not in hub.asked


@pytest.mark.parametrize("subfolder", ["", "models/text"])
@pytest.mark.parametrize("last", ["config.json", "model.safetensors.index.json", "a.safetensors"])
def test_a_branch_that_moves_during_a_load_gives_one_commit(hub, last, subfolder):
    for commit, factor in (FIRST, 1), (SECOND, 2):
        (folder := hub.root / commit / subfolder).mkdir(parents=True, exist_ok=True)
        write_shards(folder, LLAMA, two_shards(factor))

    def tip(name):
        moved = any(each.endswith(last) and each != name for each in hub.asked)
        return SECOND if moved else FIRST

    hub.tip = tip
    assert_has_weights(load(subfolder=subfolder), 1)
    hub.tip = lambda name: SECOND
    assert_has_weights(load(subfolder=subfolder), 2)
    assert_has_weights(load(subfolder=subfolder, revision=FIRST), 1)


def test_a_cached_model_costs_one_request(hub):
    load()
    hub.asked.clear()
    assert_has_weights(load())
    assert hub.asked == ["config.json"]


def test_a_variant_and_named_weights(hub):
    write(hub.folder, LLAMA, {name: 2 * weight for name, weight in llama_weights().items()})
    (hub.folder / "model.safetensors").rename(hub.folder / "model.fp16.safetensors")
    assert_has_weights(load(), 1)
    assert_has_weights(load(variant="fp16"), 2)
    named = shutil.copytree(hub.folder, hub.root / SECOND) / "config.json"
    named.write_text(json.dumps(LLAMA | {"transformers_weights": "model.fp16.safetensors"}))
    assert_has_weights(load(revision=SECOND), 2)


@pytest.mark.parametrize("name", ["./out/ckpt-5", "../ckpt-5", "~/ckpt-5", "out/a/b", "my run"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, name):
    with pytest.raises(FileNotFoundError, match="no such folder") as failure:
        convert.from_pretrained(name, 1)
    assert "token" not in str(failure.value) and not hub.asked


def test_a_name_that_is_neither_a_folder_nor_on_the_hub(hub, monkeypatch):
    (hub.folder / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"no such folder.*subfolder=.*token"):
        load()
    (hub.root / "owner").mkdir()
    monkeypatch.chdir(hub.root)
    with pytest.raises(FileNotFoundError, match=r"no such folder.*Check the name.$"):
        load()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_cached_model_opens_while_the_hub_is_down(hub, is_mirror):
    hub.is_mirror = is_mirror
    module = load().module
    hub.status, hub.asked = 503, []
    assert load().module == module
    assert hub.asked == ["config.json"]


@pytest.mark.parametrize(("status", "message"), [(503, "503"), (429, "429"), (401, "token")])
def test_a_failure_of_the_hub_is_named(hub, status, message):
    hub.status = status
    with pytest.raises(FileNotFoundError, match=message) as failure:
        load()
    assert "Pickled" not in str(failure.value)


def test_offline_with_only_the_config_cached(hub, monkeypatch):
    huggingface_hub.hf_hub_download("owner/model", "config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConnectionError, match=r"(?i)cache.*offline"):
        load()


def test_only_pickled_weights_on_the_hub(hub):
    (hub.folder / "model.safetensors.index.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"variant=.*Pickled"):
        load()


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("cached", [[], ["model.safetensors.index.json", "a.safetensors"]])
def test_an_adapter_on_the_hub_is_refused(hub, monkeypatch, cached, is_mirror):
    hub.is_mirror = is_mirror
    (hub.folder / "adapter_config.json").write_text("{}")
    for file in cached:
        huggingface_hub.hf_hub_download("owner/model", file)
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        with pytest.raises(ValueError, match="adapter"):
            load()


@pytest.mark.parametrize("status", [503, 429])
def test_an_adapter_is_not_overlooked_while_the_hub_is_down(hub, status):
    for path in hub.folder.iterdir():
        huggingface_hub.hf_hub_download("owner/model", path.name)
    (hub.folder / "adapter_config.json").write_text("{}")
    hub.status, hub.asked = status, []
    with pytest.raises(ConnectionError, match=f"adapter.*{status}.*HF_HUB_OFFLINE"):
        load()
    assert hub.asked == ["config.json", "adapter_config.json"]  # with no retries


def test_offline_the_caches_list_of_files_shows_an_adapter(hub, monkeypatch):
    for path in hub.folder.iterdir():
        huggingface_hub.hf_hub_download("owner/model", path.name)
    files = {"adapter_config.json": {"size": 2, "blob_id": SECOND}}
    (trees := hub.root / "cache" / "models--owner--model" / "trees").mkdir()
    (trees / f"{FIRST}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="adapter"):
        load()


def test_a_branch_that_moves_between_two_layers_is_refused(hub):
    for commit, factor in (FIRST, 1), (SECOND, 2):
        (hub.root / commit).mkdir(exist_ok=True)
        second = {name: factor * weight for name, weight in llama_weights().items()}
        first = {name.replace(".1.", ".0."): weight for name, weight in second.items()}
        write(hub.root / commit, LLAMA, first | second)
    convert.from_pretrained("owner/model", 0)
    hub.tip = lambda name: SECOND
    with pytest.raises(ValueError, match=f"changed on the hub.*{FIRST}"):
        load()
    assert_has_weights(load(revision=FIRST), 1)
    assert_has_weights(convert.from_pretrained("owner/model", 0), 2)
    assert_has_weights(load(), 2)


def test_a_model_cached_by_another_program_opens_offline(hub, monkeypatch):
    for path in hub.folder.iterdir():
        huggingface_hub.hf_hub_download("owner/model", path.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    assert_has_weights(load())
    assert not hub.asked
