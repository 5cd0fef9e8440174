"""Folders of source code."""

import json

import pytest
from helpers import tiny

from tokenloom import InputError, train
from tokenloom.data.config import DataConfig, SourceConfig
from tokenloom.data.store import Store
from tokenloom.sources.io.file_choice import FileChoice
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.files import select_files

CODE = {"src/a.py": b"x = 1\n" * 100, "src/train/b.PY": b"# caf\xe9 cr\xe8me\n", "test/test_a.py": b"assert x\n"}
OTHER_TEXT = {"docs/c.rst": b"Title\n" * 20, "Makefile": b"all:\n", "eval/d.js": b"let d\n"}
USUAL = {"README.md": b"# A\n", "examples.jsonl": b'{"text": "An example."}\n'}
BINARY = {"logo.png": b"\x89PNG\r\n", "a.so": bytes(50), "test/model.bin": b"ids?"}
FIXTURES = {"test/broken.json": b"{", "test/numbers.csv": b"a,b\n1,2\n", "test/bad.txt": b"a\0\0\0\0b"}
INSTALLED = {"package.json": b'{"name": "a"}', "node_modules/e/README.md": b"E\n", "node_modules/e/e.js": b"e\n"}
GENERATED = {"vendor/f.py": b"f\n", "dist/g.js": b"g\n", "h.min.js": b"h\n"}


@pytest.fixture
def select(tmp_path):
    """Gives the files that are trained on, and the warnings."""
    root = tmp_path / "build" / "repository"

    def call(files, **choice):
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
        notes = Notes()
        chosen = select_files(root, None, True, False, notes, FileChoice(**choice))
        warnings = [str(note) for note in notes.summary() if note.warning]
        return {file.relative_to(root).as_posix() for file in chosen.train}, warnings

    return call


def test_one_warning_gives_the_share_and_a_flag_that_works(select):
    files = {"a.md": b"a" * 100, "b.py": b"b" * 500, "c.py": b"c" * 100, "d.rst": b"d" * 100, "e.png": bytes(200)}
    assert select(files) == (
        {"a.md"},
        [
            "4 file(s), 90% of the bytes, are skipped for their type: '.py' (60%), '.png' (20%), '.rst' (10%). "
            "--data.include .py .rst reads those that are text. --data.include all reads every text file."
        ],
    )
    assert select(files, include=(".py", ".rst"))[0] == set(files) - {"e.png"}


def test_all_takes_a_repository_and_counts_the_rest(select):
    files = CODE | OTHER_TEXT | USUAL | BINARY | FIXTURES | INSTALLED | GENERATED
    taken, warnings = select(files, include=("all",))
    assert taken == {*CODE, *OTHER_TEXT, *USUAL}
    assert [int(warning.split()[0]) for warning in warnings] == [6, 4, 2]
    assert select(files, include=("all",), exclude=("none",))[0] == {*taken, *GENERATED, *INSTALLED} - {"package.json"}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"include": ("py",)}, CODE),
        ({"include": ("*.py", "Makefile")}, [*CODE, "Makefile"]),
        ({"include": ("src/**/*.py",)}, ["src/a.py", "src/train/b.PY"]),
        ({"include": ("docs/",)}, ["docs/c.rst"]),
        ({"include": (".py",), "exclude": ("test", "src/train")}, ["src/a.py"]),
        ({"include": ("build/*.py",)}, []),  # That folder only leads to the data.
        ({"include": (".py",), "exclude": ("build/*.py",)}, CODE),
        ({"include": (".py",), "exclude": ("build/repository/test", "repository/*/b.py")}, ["src/a.py"]),
        ({"include": ("build/repository",)}, CODE | OTHER_TEXT),
    ],
)
def test_patterns(select, choice, expected):
    assert select(CODE | OTHER_TEXT | USUAL, **choice)[0] == {*expected, *USUAL}


def test_patterns_that_match_nothing_or_everything(select):
    assert "matches no file: '.rs'" in select(USUAL, include=(".rs",))[1][0]
    with pytest.raises(InputError, match=r"all 2 file.*--data\.exclude none"):
        select(USUAL, exclude=(".md", ".jsonl"))


def test_a_folder_of_only_code_needs_no_flag(select):
    assert select(CODE | INSTALLED | GENERATED | {"a.so": bytes(50)})[0] == set(CODE)


def test_code_may_still_be_split_by_its_folders(select):
    assert select({"train/a.py": b"a", "val/b.py": b"b"}, include=(".py",))[0] == {"train/a.py"}


def test_held_out_records_among_code_are_pointed_out(select):
    records = dict.fromkeys(["train.jsonl", "test.jsonl"], b'{"text": "An example."}\n')
    assert "'test.jsonl', have names like those of held-out data" in select(CODE | records, include=(".py",))[1][0]


def test_a_manifest_does_not_stop_a_run_on_the_prose(select):
    taken, warnings = select(USUAL | INSTALLED)
    assert taken == set(USUAL) and "node_modules, package.json" in warnings[0]


def test_a_source_of_a_mixture_has_its_own_patterns(tmp_path):
    for name in ("code/a.py", "code/b.md", "code/package.json", "prose/c.py", "prose/d.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(name) * 20)
    mix = [{"path": tmp_path / "code", "include": ".py"}, {"path": tmp_path / "prose"}]
    train(tiny(tmp_path / "run", None, {"data.mix": mix, "data.validation": 0, "train.steps": 3}))
    assert [source.train.documents for source in Store.open(tmp_path / "run/data").sources] == [2, 1]


def test_a_source_takes_the_exclusions_of_the_run_unless_it_has_its_own():
    mix = [SourceConfig("a"), SourceConfig("b", exclude=()), SourceConfig("c", exclude=("old",))]
    sources = DataConfig(mix=tuple(mix), exclude=("drafts",)).sources
    assert [source.file_choice.exclude for source in sources] == [("drafts",), (), ("old",)]
