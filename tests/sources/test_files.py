import pytest

from tokenloom.core.errors import InputError
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.robot.formats import find_sources
from tokenloom.sources.text.files import find_files
from tokenloom.storage.records import write_record

READABLE = ["a, b.TXT", "诗/c.jsonl.gz"]
OTHER = [".git/d.txt", "~$a.csv", "e.py", "run/run.json", "run/.lock", "run/logs/metrics.jsonl"]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "data [v1]"
    for name in READABLE + OTHER:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    write_record(folder / "run/run.json", "run", 1, {})
    return folder


def test_folder_skips_what_is_not_data(folder):
    notes = Notes()
    (folder / "诗" / "loop").symlink_to(folder)
    assert find_files(str(folder), notes) == [folder / name for name in READABLE]
    assert [(note.count, note.warning) for note in notes.summary()] == [(1, False), (1, False), (1, False), (1, True)]
    for note, reason in zip(notes.summary(), ("hidden", "run folder", "Office lock", ".py"), strict=True):
        assert reason in note.text


@pytest.mark.parametrize(
    ("pattern", "names"),
    [("**", READABLE), ("*", READABLE), ("**/*.json*", READABLE[1:]), ("*.py", ["e.py"]), ("e.py", ["e.py"])],
)
def test_globs_and_home(folder, monkeypatch, pattern, names):
    monkeypatch.setenv("HOME", str(folder))
    assert find_files(f"~/{pattern}", Notes()) == [folder / name for name in names]


@pytest.mark.parametrize("pattern", ["", "**", "**/*.json*"])
def test_robot_data_is_found_by_the_same_walk(folder, pattern):
    (folder / "诗" / "stats.json").touch()
    (folder / "诗" / "link.jsonl.gz").symlink_to("c.jsonl.gz")
    assert find_sources(folder / pattern, Notes()) == [folder / "诗/c.jsonl.gz"]
    assert find_sources(folder / "诗/stats.json", Notes()) == [folder / "诗/stats.json"]


def test_nothing_to_read(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        find_files(str(tmp_path / "no" / "such.txt"), Notes())
    (tmp_path / "a.pdf").touch()
    with pytest.raises(InputError, match=r"no readable file \(skipped: .pdf\)"):
        find_files(str(tmp_path), Notes())
