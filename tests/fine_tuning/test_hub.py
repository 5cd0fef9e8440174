"""Fetching a model from a mock of the Hugging Face Hub on the loopback interface, over a link that fails."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from helpers import outcome, tiny
from huggingface_hub import constants
from pretrained import CHATML, from_base, save_tiny

from tokenloom import InputError, TrainConfig, export, load, train

NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """Answers /OWNER/NAME/resolve/REVISION/FILE with the headers that huggingface_hub reads."""

    def do_HEAD(self):
        state = self.server.state
        *_, revision, file = self.path.split("/", 5)
        commit = state.revisions.get(revision, revision)
        if status := state.fault(file):
            self.answer(status, {})
        elif commit not in state.folders:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif not (path := state.folders[commit] / file).is_file():
            self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            content = path.read_bytes()
            self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, len(content))
            self.wfile.write(b"" if self.command == "HEAD" or state.cuts(file) else content)

    do_GET = do_HEAD

    def answer(self, status, headers, length=0):
        if status != "drop":
            self.send_response(status)
            for name, value in (headers | {"Content-Length": length}).items():
                self.send_header(name, value)
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(base, tmp_path, monkeypatch):
    state = SimpleNamespace(revisions={"main": OLD}, folders={OLD: base}, fault=lambda _: None, cuts=lambda _: False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.state = state
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        sleep = time.sleep
        monkeypatch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.001)))  # It waits before each retry.
        yield state
        server.shutdown()


@pytest.mark.parametrize("file", ["generation_config.json", "chat_template.jinja", "tokenizer_config.json"])
def test_a_link_that_drops_is_an_error_and_the_next_try_is_whole(hub, file):
    hub.fault = lambda name: "drop" if name == file else None
    with pytest.raises(InputError, match=f"cannot be reached, and {file} is not in the cache"):
        load(NAME)
    hub.fault = lambda _: "drop"
    with pytest.raises(InputError, match="cannot be reached"):
        load(NAME)
    hub.fault = lambda _: None
    tokenizer = load(NAME).tokenizer
    assert (tokenizer.conventions.template, tokenizer.decode([tokenizer.eot_id])) == (CHATML, "<|im_end|>")


@pytest.mark.parametrize("status", [429, 503, "drop"])
def test_a_cached_model_needs_no_hub(hub, status):
    conventions = load(NAME).tokenizer.conventions
    hub.fault = lambda _: status
    assert load(NAME).tokenizer.conventions == conventions


def test_a_cut_download_is_one_line(hub, command):
    hub.cuts = lambda name: name.endswith(".safetensors")
    status, _, error = command("generate", NAME)
    assert status == 2 and "the download of model-0" in error.splitlines()[-1] and "Traceback" not in error


def test_a_run_keeps_the_commit_that_it_began_from(hub, pairs, tmp_path):
    changes = from_base(NAME) | {"lora.rank": 2}
    train(tiny(tmp_path / "whole", pairs, changes))
    train(tiny(tmp_path / "run", pairs, changes | {"stop_at": 3}))
    hub.revisions = {"main": NEW, "v1": OLD}
    hub.folders[NEW] = save_tiny(tmp_path / "new", num_hidden_layers=1)
    train(tiny(tmp_path / "run", pairs, changes))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")
    assert TrainConfig.from_toml(tmp_path / "run/config.toml").init == f"{NAME}@{OLD}"
    assert [len(load(name).model.layers) for name in (NAME, f"{NAME}@v1", f"{NAME}@{OLD}")] == [1, 2, 2]
    with pytest.raises(InputError, match="no revision v9"):
        load(f"{NAME}@v9")
    export(tmp_path / "run", tmp_path / "out", adapter=True)
    adapter = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == (NAME, OLD)
