"""Data sets by name, from a mock of the Hugging Face Hub on the loopback interface."""

import hashlib
import json
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from footage import write_lerobot
from helpers import contents, flags, outcome, sentences, tiny
from huggingface_hub import constants

from tokenloom import InputError, TrainConfig, evaluate, train
from tokenloom.data.store import Store
from tokenloom.sources.io.file_choice import FileChoice
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.files import select_files

NAME, OLD, NEW, TOKEN = "some/set", "a" * 40, "b" * 40, "hf_verysecret"
PAGE = 3
CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: "en/train-*"}
  - {split: validation, path: ["en/held.jsonl"]}
  - {split: test, path: "en/**/t[e3]st.jsonl"}
- config_name: 2024
  data_dir: dumps
- config_name: chat
  data_files:
  - {split: train_sft, path: chat/a.jsonl}
  - {split: test_sft, path: chat/b.jsonl}
- config_name: flat
  data_files: "*.jsonl"
---
# Some set
"""
CHAT = {"messages": [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi there."}]}


def lines(seed):
    return "".join(json.dumps({"text": text}) + "\n" for text in sentences(40, seed)).encode()


def repository(*names, seed=0):
    return {name: lines(seed + number) for number, name in enumerate(names)}


def with_card(seed=0):
    names = ["en/train-0.jsonl", "en/train-1.jsonl", "en/held.jsonl", "en/test.jsonl", "en/more/test.jsonl"]
    files = repository(*names, "dumps/train.jsonl", "dumps/dev.jsonl", "top.jsonl", seed=seed)
    chats = {f"chat/{name}.jsonl": f"{json.dumps(CHAT)}\n".encode() * count for name, count in (("a", 9), ("b", 2))}
    return files | chats | {"README.md": CARD.encode()}


class Hub(BaseHTTPRequestHandler):
    """Answers the three routes of a data set that huggingface_hub asks: its revision, its tree, and its files."""

    def do_HEAD(self):
        state, url = self.server.state, urlsplit(self.path)
        state.requests += 1
        route, revision, *file = url.path.partition(f"datasets/{NAME}/")[2].split("/") + [""] * (NAME not in url.path)
        commit = state.revisions.get(unquote(revision), revision)
        if state.status:
            self.answer(state.status)
        elif not route:
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif (files := state.commits.get(commit)) is None:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif route == "revision":
            self.answer(200, {}, json.dumps({"id": NAME, "sha": commit}).encode())
        elif route == "tree":
            self.list_page(files, url)
        elif state.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        else:
            name = unquote("/".join(file))
            state.fetched.add(name)
            self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}, files[name])

    do_GET = do_HEAD

    def list_page(self, files, url):
        entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
        entries.append({"type": "directory", "path": "en", "size": 0, "oid": "0"})
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        link = f'<{constants.ENDPOINT}{url.path}?cursor={start + PAGE}>; rel="next"'
        self.answer(200, {"Link": link} if entries[start + PAGE :] else {}, json.dumps(entries[start:][:PAGE]).encode())

    def answer(self, status, headers=None, content=b""):
        if status != "drop":
            self.send_response(status)
            for name, value in {**(headers or {}), "Content-Length": len(content)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    state = SimpleNamespace(revisions={"main": OLD}, commits={OLD: with_card()}, status=None, gated=False)
    state.fetched, state.requests = set(), 0
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.state = state
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint, home = f"http://127.0.0.1:{server.server_port}", tmp_path / "hf"
        settings = {"ENDPOINT": endpoint, "HF_HUB_OFFLINE": False, "HF_HOME": str(home)}
        settings |= {name: str(home / name) for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_TOKEN_PATH")}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.chdir(tmp_path)
        sleep = time.sleep
        monkeypatch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.001)))  # It waits before each retry.
        yield state
        server.shutdown()


def select(path, notes=None, **choice):
    files = select_files(path, None, True, False, notes or Notes(), FileChoice(**choice))
    return [[file.as_posix().rpartition(f"{OLD}/")[2] for file in own] for own in (files.train, files.validation)]


@pytest.mark.parametrize(
    ("name", "training", "validation"),
    [
        (":en", ["en/train-0.jsonl", "en/train-1.jsonl"], ["en/held.jsonl"]),
        (":en:test@main", ["en/more/test.jsonl", "en/test.jsonl"], []),
        (f":2024@{OLD}", ["dumps/train.jsonl"], ["dumps/dev.jsonl"]),
        (":chat:train_sft", ["chat/a.jsonl"], []),
        (":flat", ["top.jsonl"], []),
    ],
)
def test_the_card_says_which_files_to_fetch(hub, name, training, validation):
    assert select(NAME + name) == [training, validation]
    assert hub.fetched == {"README.md", *training, *validation}


@pytest.mark.parametrize(
    ("training", "validation", "others"),
    [
        (["data/train-00000-of-00001-ab.jsonl"], ["data/valid-00000-of-00001.jsonl"], ["train.jsonl"]),
        (["training/a.jsonl", "x/train_2/test.jsonl"], ["dev/b.jsonl"], ["eval/c.jsonl", "stray.jsonl"]),
        (["my_train.jsonl.gz"], ["val0.jsonl"], ["test.jsonl", "contest.jsonl"]),
        (["a.jsonl", "b/c.jsonl"], [], ["LICENSE.txt", "make.py"]),
        (["web_train_000001.bin"], ["web_val_000000.bin"], ["tokenizer.json"]),
    ],
)
def test_the_usual_layouts_need_no_card(hub, training, validation, others):
    hub.commits[OLD] = repository(*training, *validation, *others, ".gitattributes", "dataset_infos.json")
    notes = Notes()
    assert select(NAME, notes) == [training, validation]
    assert hub.fetched == {*training, *validation}
    assert sum(note.count for note in notes.summary()) == len(others) + len(validation)


def test_excluded_files_are_not_fetched(hub):
    assert select(f"{NAME}:en", exclude=("*-1.jsonl",))[0] == ["en/train-0.jsonl"]
    assert "en/train-1.jsonl" not in hub.fetched


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        (NAME, None, "several subsets. Name one of en, 2024, chat, flat, as in some/set:en."),
        (f"{NAME}:fr", None, "no subset 'fr'. Name one of en, "),
        (f"{NAME}:chat", None, "no split 'train'. Name one of train_sft, test_sft, as in some/set:chat:train_sft."),
        (f"{NAME}@v9", None, "it has no revision v9"),
        ("other/set", None, "does not exist here.*no such repository, or it is private"),
        (NAME, {"set.py": b"", "README.md": b"# Set"}, "built by the script set.py"),
        (NAME, {"a.tar": b""}, "has no files that end in"),
        (NAME, {"README.md": b"---\nconfigs: [\n---\n"}, "The card of some/set is not valid"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_choices(hub, name, files, message):
    hub.commits[OLD] = files or with_card()
    with pytest.raises(InputError, match=message):
        select(name)


def test_a_local_path_wins_and_a_mistyped_one_is_not_sent(hub, tmp_path):
    (tmp_path / NAME).mkdir(parents=True)
    (tmp_path / NAME / "a.txt").write_text("Local.")
    assert select(NAME) == [[f"{NAME}/a.txt"], []]
    for typo in ("some/sett", "dta/a.jsonl", "dta/*", "./dta/books"):
        with pytest.raises(InputError, match="does not exist and matches no file"):
            select(typo)
    assert not hub.requests
    assert select([f"{NAME}:flat", NAME])[0] == [f"{NAME}/a.txt", "top.jsonl"]


@pytest.mark.parametrize("failure", [503, "drop", "offline"])
def test_the_cache_serves_when_the_hub_does_not(hub, monkeypatch, failure):
    expected = select(f"{NAME}:en")
    hub.status = "drop" if failure == "offline" else failure
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline")
    assert select(f"{NAME}:en") == expected
    for name in (f"{NAME}:flat", f"{NAME}:en@v1"):
        with pytest.raises(InputError, match=r"(answered 503|cannot be reached).* is not in the cache"):
            select(name)


@pytest.mark.parametrize("name", [f"{NAME}:en", f"{NAME}:en@refs/pr/1"])
def test_a_run_keeps_the_commit_that_it_began_with(hub, tmp_path, name):
    hub.revisions["refs/pr/1"] = OLD
    for file in ("train-0", "train-1", "held"):
        (tmp_path / f"{file}.jsonl").write_bytes(hub.commits[OLD][f"en/{file}.jsonl"])
    train(tiny(tmp_path / "whole", "train-*.jsonl", {"data.validation_path": "held.jsonl"}))
    train(tiny(tmp_path / "run", name, {"stop_at": 3}))
    hub.revisions, hub.commits[NEW], hub.requests = dict.fromkeys(hub.revisions, NEW), with_card(seed=50), 0
    train(tiny(tmp_path / "run", name))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole") and not hub.requests
    assert TrainConfig.from_toml(tmp_path / "run/config.toml").data.path == f"{name}@{OLD}"
    with pytest.raises(InputError, match="the data has changed"):
        train(tiny(tmp_path / "run", f"{NAME}:en@{NEW}"))
    assert evaluate(tmp_path / "run", f"{NAME}:en:validation@{OLD}").loss == evaluate(tmp_path / "run").loss


def test_a_gated_set_takes_a_token_that_is_never_written(hub, tmp_path, monkeypatch, command, caplog):
    hub.gated = True
    words = flags(tmp_path / "run", f"{NAME}:en")
    status, _, error = command(*words)
    assert status == 2 and "it is gated" in error and "hf auth login" in error
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with caplog.at_level(logging.DEBUG, "tokenloom"):
        status, *printed = command(*words)
    assert status == 0 and TOKEN not in "".join([*printed, caplog.text])
    assert not any(TOKEN.encode() in content for content in contents(tmp_path).values())


def test_chats_in_a_mixture_and_in_data_show(hub, tmp_path, command):
    chats = {"path": f"{NAME}:chat:train_sft", "validation_path": f"{NAME}:chat:test_sft"}
    changes = {"data.mix": [chats, {"path": f"{NAME}:en"}], "model.context": 64, "train.steps": 3}
    context = train(tiny(tmp_path / "run", None, changes))
    store = Store.open(tmp_path / "run/data")
    assert (store.kind, context.config.data.source_names) == ("chat", ["chat", "en"])
    assert [(each.train.documents, each.validation.documents) for each in store.sources] == [(9, 2), (80, 40)]
    shown = json.loads(command("data", "show", "--data.path", f"{NAME}:en", "--tokenizer.kind", "char", "--json")[1])
    assert [count["examples"] for count in shown["counts"]] == [80, 40]


def test_a_lerobot_set_brings_its_videos_only_for_cameras(hub, tmp_path, command):
    write_lerobot(root := tmp_path / "local")
    hub.commits[OLD] = {path.relative_to(root).as_posix(): content for path, content in contents(root).items()}
    videos = {name for name in hub.commits[OLD] if name.endswith(".mp4")}
    for more, fetched in (([], set()), (["--data.cameras", "all"], videos)):
        shown = json.loads(command("data", "show", "--data.path", NAME, "--json", *more)[1])
        assert sorted(episode["frames"] for episode in shown["episodes"]) == [9, 14, 20]
        assert videos and hub.fetched & videos == fetched
