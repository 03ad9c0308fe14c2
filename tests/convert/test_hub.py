"""Reading by name, from a stand-in for the hub on this machine."""

import functools
import hashlib
import http.server
import json
import threading
import time

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from jattn import convert
from tests.support.checkpoints import (
    LLAMA,
    WIDTH,
    llama_weights,
    write_shards,
)


def test_only_the_layers_shards_are_fetched(tmp_path, monkeypatch):
    tensors = llama_weights()
    shards = dict(zip(tensors, ["a.safetensors"] * 3 + ["b.safetensors"], strict=True))
    for shard in set(shards.values()):
        save_file({n: w for n, w in tensors.items() if shards[n] == shard}, tmp_path / shard)
    shards["model.layers.11.self_attn.q_proj.weight"] = "c.safetensors"
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    asked = []

    def download(name, file, revision):
        assert (name, revision) == ("owner/model", "v2")
        asked.append(file)
        if not (tmp_path / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    params = convert.from_pretrained("owner/model", 1, revision="v2").variables["params"]
    assert asked[-3:] == ["model.safetensors.index.json", "a.safetensors", "b.safetensors"]
    expected = tensors["model.layers.1.self_attn.o_proj.weight"]
    np.testing.assert_array_equal(np.reshape(params["out"]["kernel"], (40, WIDTH)).T, expected)


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.folder`, or for the weights `server.status` if that is set."""

    def do_HEAD(self):
        file = self.server.folder / self.path.rpartition("/")[2]
        self.server.asked.append(file.name)
        content = file.read_bytes() if file.exists() else b""
        fails = self.server.status == 401 or (self.server.status and file.name != "config.json")
        self.send_response(self.server.status if fails else 200 if content else 404)
        if not fails and not content and not self.server.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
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
    server.folder, server.status, server.is_mirror, server.asked = tmp_path, None, False, []
    write_shards(tmp_path, LLAMA, {"a.safetensors": llama_weights()})
    endpoint = f"http://127.0.0.1:{server.server_port}"
    download = functools.partial(huggingface_hub.hf_hub_download, endpoint=endpoint, token=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def load():
    return convert.from_pretrained("owner/model", 1)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_cached_model_opens_while_the_hub_is_down(hub, is_mirror):
    hub.is_mirror = is_mirror
    module = load().module
    hub.status, hub.asked = 503, []
    assert load().module == module
    assert set(hub.asked) == {"config.json", "model.safetensors.index.json", "a.safetensors"}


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
    with pytest.raises(FileNotFoundError, match="Pickled"):
        load()


def test_an_adapter_on_the_hub_is_refused(hub):
    (hub.folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="adapter"):
        load()
