"""Downloads from a hub on this machine that answers well, badly or never."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

from kronos_rt.errors import ModelError
from kronos_rt.model import hub
from kronos_rt.model.checkpoint import load_checkpoint
from kronos_rt.model.predictor import Kronos
from kronos_rt.model.storage import FILES

REPO, COMMIT = "someone/tuned", "c" * 40


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.files` as one repository, or has the fault `server.fault`. It also stands in for a proxy."""

    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        if server.fault == "silence":
            server.stopping.wait()
        elif server.fault in ("502", "proxy"):
            self.answer(502, b"Bad Gateway")
        elif server.fault == "portal":
            self.answer(200, b"<html>Log in to use this network</html>")
        elif self.path.startswith(f"/api/models/{REPO}"):
            listing = {"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": name} for name in server.files]}
            self.answer(200, json.dumps(listing).encode())
        elif name in server.files and name != server.fault:
            self.answer(200, server.files[name], stall=server.fault == "stall" and name.endswith("safetensors"))
        else:
            self.answer(403, b"Forbidden")

    do_HEAD = do_GET

    def answer(self, status, body, stall=False):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET" and stall:
            self.server.stopping.wait()
        elif self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tiny_folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {name: (tiny_folder / name).read_bytes() for name in FILES}
        server.fault, server.requests, server.stopping = None, [], threading.Event()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.chdir(tmp_path)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.stopping.set()
        server.shutdown()
        huggingface_hub.close_session()


def break_the_network(server, fault, monkeypatch):
    server.fault = fault
    server.requests.clear()
    if fault in ("proxy", "socks"):
        scheme = "http" if fault == "proxy" else "socks5"
        monkeypatch.setenv("all_proxy", f"{scheme}://127.0.0.1:{server.server_port}")
    if fault in ("silence", "socks"):
        monkeypatch.setattr(hub, "LISTING_SECONDS", 0.2)
    huggingface_hub.close_session()  # A client reads the proxy settings when it is made.


FAULTS = {"silence": "Timeout", "502": "502", "proxy": "502", "portal": "login page", "socks": "SOCKS|Timeout"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_complete_cached_copy_is_used_without_asking_the_hub(fault, server, tiny, monkeypatch):
    load_checkpoint(REPO)
    break_the_network(server, fault, monkeypatch)
    for revision in (None, COMMIT):
        np.testing.assert_equal(dict(load_checkpoint(REPO, revision=revision).predictor), dict(tiny.predictor))
    assert server.requests == []


@pytest.mark.parametrize("fault, cause", FAULTS.items())
def test_a_failed_download_gives_its_cause_and_the_remedy_in_one_line(fault, cause, server, monkeypatch):
    break_the_network(server, fault, monkeypatch)
    with pytest.raises(ModelError, match=f"^Can't download {REPO}.*({cause}).*HF_ENDPOINT.*$"):
        load_checkpoint(REPO)


def test_a_download_that_stalls_ends(server, monkeypatch):
    server.fault = "stall"
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The hub's client pauses between its attempts.
    with pytest.raises(ModelError, match=r"Timeout.*HF_ENDPOINT"):
        load_checkpoint(REPO)


@pytest.mark.parametrize("missing", FILES)
def test_an_interrupted_download_is_finished_by_the_next_load(missing, server):
    server.fault = missing
    with pytest.raises(ModelError, match="Can't download"):
        load_checkpoint(REPO)
    server.fault = None
    assert load_checkpoint(REPO).context == 32


def test_a_predictor_that_another_program_cached_gets_its_tokenizer(server):
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(REPO, name)
    assert load_checkpoint(REPO).context == 32


def test_a_forced_download_asks_the_hub_and_does_not_deny_the_cached_copy(server):
    load_checkpoint(REPO)
    server.fault = "502"
    with pytest.raises(ModelError, match=rf"Can't download {REPO} \(.*502"):
        Kronos.from_pretrained(REPO, force_download=True)


def test_a_repository_with_no_model_is_named(server):
    server.files = {"README.md": b"soon"}
    with pytest.raises(ModelError, match=r"lists no config\.json"):
        load_checkpoint(REPO)
