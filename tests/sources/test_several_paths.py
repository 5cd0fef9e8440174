"""Several paths as one source, and the token files among them."""

import glob
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import flags, outcome, sentences, tiny, write_jsonl

from tokenloom import InputError, TrainConfig, train
from tokenloom.cli.commands import train as train_command
from tokenloom.cli.parsing import parse
from tokenloom.cli.train_config import given_settings, read_config
from tokenloom.data.config import DataConfig, SourceConfig
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.robot.episodes import is_robot_data, read_joined_episodes
from tokenloom.sources.text.files import find_files, select_files
from tokenloom.storage.records import write_record


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Makes files in the working folder."""
    monkeypatch.chdir(tmp_path)

    def make(*names, content="some text\n"):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return make


def selected(path, notes=None):
    files = select_files(path, None, True, False, notes or Notes())
    return [file.name for file in files.train], [file.name for file in files.validation]


def parsed(*words):
    arguments = parse(train_command.Arguments, "tokenloom train", train_command.preprocess(words))
    return read_config(arguments.file, given_settings(arguments))


def test_one_path_stays_a_string_and_several_are_a_tuple(tmp_path):
    assert DataConfig(path=["a"]).path == TrainConfig().override({"data.path": ["a", "a"]}).data.path == "a"
    assert DataConfig(path=["a", tmp_path]).path == ("a", str(tmp_path))
    assert (SourceConfig("a").paths, SourceConfig(["a", "b"]).paths) == (("a",), ("a", "b"))
    (tmp_path / "c.toml").write_text('[[data.mix]]\npath = ["web/a", "web/b"]\nvalidation_path = ["c", "d"]')
    data = TrainConfig.from_toml(tmp_path / "c.toml").data
    assert (data.mix[0].validation_path, data.source_names) == (("c", "d"), ["web"])
    with pytest.raises(InputError, match="empty list"):
        SourceConfig([])


@pytest.mark.parametrize("settings", ["c.toml", "settings.conf"])
def test_a_settings_file_may_follow_the_paths(tree, settings):
    tree(settings, content="[train]\nsteps = 7")
    tree("a.txt")
    assert parsed("--data.path", "a.txt", settings).train.steps == 7
    tree("b.py", "other.txt")
    for words, path in [
        (["--data.path", "a.txt", settings], "a.txt"),
        (["--data.path=a.txt", settings], "a.txt"),
        (["--data.states", "q", "--data.path", "a.txt", "b.py", settings, "--out", "x"], ("a.txt", "b.py")),
        ([settings, "--data.path", "a.txt", "b.py"], ("a.txt", "b.py")),
    ]:
        config = parsed(*words)
        assert (config.data.path, config.train.steps) == (path, 7)


@pytest.mark.parametrize("pattern", ["d/*.jsonl", "d/*", "d/*/part.txt", "d/**/*.json*"])
def test_a_glob_means_the_same_when_the_shell_expands_it(tree, pattern):
    tree(*(f"d/{name}" for name in ("train.jsonl", "val.jsonl", "test.jsonl", "make.py", "README.md")))
    tree("d/train/part.txt", "d/dev/part.txt", "d/~$lock.jsonl")
    tree("d/z.toml", content="[project]")
    words = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    expanded = selected(parsed("--data.path", *words).data.path)
    assert expanded == selected(pattern) and expanded[1]


def test_a_file_that_is_named_twice_is_read_once(tree, tmp_path):
    tree("d/a.txt", "d/b.txt", "d/c.py", ".hidden/e.txt")
    (tmp_path / "link.txt").symlink_to("d/a.txt")
    notes = Notes()
    paths = ["link.txt", "d", "d/../d/b.txt", tmp_path / "d/a.txt", "d/*.py", ".hidden"]
    assert sorted(file.resolve().name for file in find_files(paths, notes)) == ["a.txt", "b.txt", "c.py", "e.txt"]
    assert not notes.summary()
    with pytest.raises(InputError, match=r"typo\.txt does not exist"):
        find_files(["d", "typo.txt"], notes)


def test_the_folders_that_lead_to_a_path_tell_no_split(tree):
    tree("home/dev/books/a.jsonl", "disk/web/b.jsonl", "disk/val/c.jsonl")
    assert selected(["home/dev/books", "disk/web", "disk/val"]) == (["b.jsonl", "a.jsonl"], ["c.jsonl"])


def test_a_run_on_several_paths_equals_one_on_their_folder(tmp_path, command):
    (folder := tmp_path / "data").mkdir()
    names = ("b.jsonl", "a.jsonl", "v1.jsonl", "v2.jsonl")
    b, a, *held = (write_jsonl(folder / name, sentences(60, seed)) for seed, name in enumerate(names))
    train(tiny(tmp_path / "whole", folder, {"data.validation_path": folder / "v?.jsonl"}))
    words = [*flags(tmp_path / "run", None, {"stop_at": 3}), "--data.path", b, a, "--data.validation-path", *held]
    assert command(*words)[0] == command("train", "--out", tmp_path / "run", "--workers", 1)[0] == 0
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")
    assert TrainConfig.from_toml(tmp_path / "run/config.toml").data.path == (str(b), str(a))
    assert TrainConfig.from_toml(tmp_path / "whole/config.toml").data.path == str(folder)


def test_chats_of_several_paths(tmp_path, command):
    for name in "ab":
        record = {"messages": [{"role": "user", "content": name}, {"role": "assistant", "content": name}]}
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps(record)}\n" * 3)
    words = ["--data.path", tmp_path / "a.jsonl", tmp_path / "b.jsonl", "--tokenizer.kind", "char", "--json"]
    shown = json.loads(command("data", "show", *words)[1])
    assert (shown["kind"], sum(count["examples"] for count in shown["counts"])) == ("chat", 6)


def test_episodes_of_several_paths(tmp_path):
    for number, name in enumerate(["ep10", "ep2", "val", "held"]):
        np.savez(tmp_path / f"{name}.npz", actions=np.full((5, 2), float(number)))
    paths = [tmp_path / f"{name}.npz" for name in ("val", "ep10", "ep2", "ep10")]
    assert is_robot_data(paths)
    episodes = read_joined_episodes([paths], (), (), None, Notes(), by_content=False, split_files=True)
    assert [(each.actions[0, 0], each.split) for each in episodes] == [(1, None), (0, None), (2, "validation")]


@pytest.mark.parametrize("pattern", ["d", "d/**/*.json*"])
def test_a_token_store_is_not_data(tree, tmp_path, pattern):
    tree("d/a.jsonl", "d/store/tokenizer.json")
    write_record(tmp_path / "d/store/store.json", "store", 1, {})
    notes = Notes()
    assert selected(pattern, notes) == (["a.jsonl"], [])
    assert list(map(str, notes.summary())) == ["1 item(s) are skipped: token store."]


@pytest.mark.parametrize(
    ("training", "validation"),
    [
        (["train.bin"], "val.bin"),
        (["fineweb_train_000001.bin", "fineweb_train_000002.bin"], "fineweb_val_000000.bin"),
        (["tiny_shakespeare.bin"], "tiny_shakespeare_val.bin"),
    ],
)
def test_token_files_are_split_by_name(tree, training, validation):
    tree(*(f"d/{name}" for name in (*training, validation)), content="\1\0\2\0")
    tree("d/readme.md", "d/prepare.py", "d/meta.pkl", "d/tokenizer.json")
    assert selected("d") == selected("d/*.bin") == (training, [validation])
    assert parsed("--data.path", *map(str, Path("d").iterdir())).data.path == "d/*"
    tree("d/input.txt")
    notes = Notes()
    assert "input.txt" in selected("d", notes)[0] and not set(training) & set(selected("d")[0])
    assert any("--data.path 'd/*.bin'" in note.text and note.count == len(training) + 1 for note in notes.summary())
