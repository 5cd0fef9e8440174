"""The command `tokenloom data show`."""

import json
import shutil
from html.parser import HTMLParser

import pytest
from helpers import contents, tiny
from robots import reaching, tiny_policy
from shown import END, save

from tokenloom import train
from tokenloom.data.store import Store

CHATS = [{"prompt": f"Count to {n}", "output": "I" * n, "hint": "x"} for n in range(1, 21)]


def test_files_a_run_and_its_store_show_the_same(tmp_path, command):
    data, flags = save(tmp_path / "sums.jsonl", CHATS), ("--json", "--count", 100)
    from_files = json.loads(command("data", "show", "--data.path", data, "--tokenizer.kind", "byte", *flags)[1])
    assert [path.name for path in tmp_path.iterdir()] == ["sums.jsonl"]
    train(tiny(tmp_path / "run", data, {"tokenizer.kind": "byte", "model.context": None, "train.steps": 4}))
    data.unlink()
    before = contents(tmp_path)
    assert json.loads(command("data", "show", tmp_path / "run", *flags)[1]) == from_files
    from_store = json.loads(command("data", "show", tmp_path / "run/data", *flags)[1])
    assert [each["pieces"] for each in from_store["examples"]] == [each["pieces"] for each in from_files["examples"]]
    assert contents(tmp_path) == before

    stored = Store.open(tmp_path / "run/data").tokens(0, "train").tolist()
    assert [token for each in from_store["examples"] for token in each["ids"]] == stored
    assert [(row["split"], row["source"], row["examples"]) for row in from_files["counts"]] == [
        ("train", "sums", 18),
        ("validation", "sums", 2),
    ]
    lengths = sorted(len(each["ids"]) for each in from_store["examples"])
    assert (from_files["lengths"]["min"], from_files["lengths"]["max"]) == (lengths[0], lengths[-1])
    assert sum(each["count"] for each in from_files["lengths"]["histogram"]) == 18


def test_a_settings_file_its_context_and_the_split(tmp_path, command):
    save(tmp_path / "a.jsonl", CHATS)
    (tmp_path / "a.toml").write_text(f"data.path = '{tmp_path}/a.jsonl'\ntokenizer.kind = 'byte'\nmodel.context = 32")
    shown = json.loads(command("data", "show", tmp_path / "a.toml", "--json", "--count", 99)[1])
    texts = ["".join(piece["text"] for piece in each["pieces"]) for each in shown["examples"]]
    assert {len(each["ids"]) for each, text in zip(shown["examples"], texts, strict=True) if END not in text} == {33}
    assert any("cut to the context of 32" in note["text"] for note in shown["notes"])
    shown = json.loads(command("data", "show", tmp_path / "a.toml", "--json", "--split", "validation")[1])
    assert len(shown["examples"]) == 2


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.marked = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        if self.tags[-1:] == ["mark"]:
            self.marked.append(data)


def test_a_users_text_stays_text_in_the_terminal_and_on_the_page(tmp_path, command, monkeypatch):
    answer = "</pre><script>x</script>[bold]\x1b[2J"
    data = save(tmp_path / "a.jsonl", [{"prompt": "q", "output": answer, "<img>\x1b": 1}])
    status, out, _ = command("data", "show", "--data.path", data, "--html", tmp_path / "a.html")
    shown = answer.replace("\x1b", "\N{REPLACEMENT CHARACTER}") + END
    assert status == 0 and f"Assistant:\n[[{shown}]]" in out and "\x1b" not in out and "1 record(s) have the key" in out
    page = Page((tmp_path / "a.html").read_text())
    assert shown in page.marked and not {"script", "img"} & set(page.tags)

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert f"\x1b[30;42m{shown}\x1b[0m" in command("data", "show", "--data.path", data)[1]


def test_robot_data_has_its_counts(tmp_path, command):
    train(tiny_policy(tmp_path / "run", reaching(tmp_path / "a.jsonl", 5), {"train.steps": 2}))
    counts = json.loads(command("data", "show", tmp_path / "run", "--json")[1])["counts"]
    assert [row["examples"] for row in counts] == [4, 1]


def test_mistakes_name_their_cause(tmp_path, command, finished_run):
    run = shutil.copytree(finished_run, tmp_path / "run")
    assert "holds no token store" in command("data", "show", tmp_path)[2]
    assert "takes no settings" in command("data", "show", run, "--model.context", 8)[2]
    assert "Give data as --data.path" in command("data", "show", "a.jsonl")[2]
    assert "a.txt does not exist" in command("data", "show", "--data.path", "a.txt", "b.txt")[2]
    (run / "data/0.train.tokens").write_bytes(b"")
    assert "damaged" in command("data", "show", run)[2]


@pytest.mark.parametrize("name", ["inputrc.arrows", "notes.parquet", "old.txt.gz"])
def test_a_file_that_is_not_what_its_name_says_can_be_left_out_as_advised(tmp_path, command, name):
    (tmp_path / "a.txt").write_text("A text. " * 100)
    (tmp_path / name).write_bytes(b"\x1f\x8b Neither Arrow, nor Parquet, nor gzip.")
    status, _, error = command("data", "show", "--data.path", tmp_path)
    assert status == 2 and f"add {name} to --data.exclude" in error
    assert command("data", "show", "--data.path", tmp_path, "--data.exclude", name)[0] == 0
