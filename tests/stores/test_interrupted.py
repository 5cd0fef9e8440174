"""Writing a store goes on after an interruption, and neither that nor the number of cores changes a byte."""

import itertools
import signal
import time
from pathlib import Path

import pytest
from helpers import flags, flip_byte, sentences, tiny, write_jsonl
from processes import alive, family, running, stall, wait_until

from tokenloom import InputError, prepare_data, train
from tokenloom.data.store import Store
from tokenloom.data.text import spool
from tokenloom.data.writing.journal import JOURNAL, Journal
from tokenloom.storage.records import read_record, write_record


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(Journal, "is_due", True)
    monkeypatch.setattr(spool, "CHUNK_BYTES", 64)
    monkeypatch.setattr("tokenloom.data.text.writer._BATCH_CHUNKS", 16)
    monkeypatch.setattr("tokenloom.data.chat.writer._BATCH_RECORDS", 8)


@pytest.fixture
def texts(tmp_path):
    """Several files, with a column to remember, keys to count, and a long document that spells a special token."""
    (folder := tmp_path / "texts").mkdir()
    write_jsonl(folder / "a.jsonl", sentences(30), key="verse")
    (folder / "b.jsonl").write_text('{"verse": "a cat", "title": "a title that is far longer than the verse"}')
    (folder / "c.txt").write_text(" <|endoftext|> ".join(sentences(60, seed=1)))
    return folder


def written(folder):
    store = Store.open(folder)
    return store.files, store.sources, store.notes, sorted(path.name for path in folder.iterdir())


def interrupted(monkeypatch, owner, name, calls, config):
    """Whether `prepare_data` got as far as one call of a method after `calls`. It is cut off in that one."""
    real, count = getattr(owner, name), itertools.count()

    def cut_off(*arguments):
        if next(count) == calls:
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, cut_off)
        try:
            prepare_data(config)
        except KeyboardInterrupt:
            return True
    return False


@pytest.mark.parametrize("data", ["texts", "chats"])
def test_a_writer_that_is_cut_off_at_every_save_ends_with_the_same_store(tmp_path, monkeypatch, request, caplog, data):
    settings = {"data.path": request.getfixturevalue(data), "tokenizer.kind": "bpe", "data.validation": 0.01}
    prepare_data(tiny(tmp_path / "whole", None, settings))
    caplog.clear()
    config = tiny(tmp_path / "store", None, settings)
    # Each attempt saves once, and leaves what it wrote after that behind. One that started afresh would never end.
    attempts = next(n for n in range(30) if not interrupted(monkeypatch, Journal, "save", 1, config))
    assert attempts > 3 and caplog.text.count("Fitting") <= 2
    assert written(tmp_path / "store") == written(tmp_path / "whole")
    spelled = [note.count for note in Store.open(tmp_path / "store").notes[0] if "special tokens" in note.text]
    assert spelled == ([1] if data == "texts" else [])


def test_a_store_is_whole_or_refused_wherever_its_last_moves_are_cut_off(tmp_path, monkeypatch, corpus, store):
    monkeypatch.setattr(Journal, "is_due", False)
    for calls in itertools.count():
        config = tiny(folder := tmp_path / str(calls), corpus)
        if not interrupted(monkeypatch, Path, "replace", calls, config):
            break
        if folder.exists():
            with pytest.raises(InputError, match="not finished"):
                train(tiny(tmp_path / "run", folder))
        assert written(prepare_data(config)) == written(store)
    assert calls > 7


@pytest.mark.parametrize("change", ["file", "setting", "lost spool", "tokenizer"])
def test_work_that_no_longer_fits_is_begun_again(tmp_path, monkeypatch, texts, change):
    assert interrupted(monkeypatch, Journal, "save", 5, tiny(tmp_path / "store", texts))
    changes = {"setting": {"data.validation": 0.4}, "tokenizer": {"tokenizer.kind": "byte"}}.get(change, {})
    if change == "file":
        write_jsonl(texts / "a.jsonl", sentences(30, seed=2), key="verse")
    if change == "lost spool":
        next(tmp_path.rglob("0.train.spool")).write_bytes(b"a")
    stores = [prepare_data(tiny(tmp_path / name, texts, changes)) for name in ("store", "whole")]
    assert written(stores[0]) == written(stores[1])


@pytest.mark.parametrize("name", ["0.train.spool", "0.train.table", "tokenizer.json"])
def test_a_damaged_scratch_file_is_not_built_on(tmp_path, monkeypatch, texts, caplog, name):
    assert interrupted(monkeypatch, Journal, "save", 5, tiny(tmp_path / "store", texts))
    flip_byte(next(tmp_path.rglob(name)), 0)
    stores = [prepare_data(tiny(tmp_path / name, texts)) for name in ("store", "whole")]
    assert written(stores[0]) == written(stores[1]) and "begun again" in caplog.text


@pytest.mark.parametrize(
    ("data", "suffix"), [("texts", "tokens"), ("texts", "boundaries"), ("chats", "tokens"), ("chats", "scored")]
)
def test_damaged_tokens_are_not_built_on(tmp_path, monkeypatch, request, caplog, data, suffix):
    path = request.getfixturevalue(data)
    assert interrupted(monkeypatch, Journal, "save", 5, tiny(tmp_path / "store", path))
    flip_byte(next(tmp_path.rglob(f"0.train.{suffix}")), 0)
    stores = [prepare_data(tiny(tmp_path / name, path)) for name in ("store", "whole")]
    assert written(stores[0]) == written(stores[1]) and "begun again" in caplog.text


def test_a_journal_without_checksums_can_be_interrupted_again(tmp_path):
    journal = Journal(tmp_path)
    journal.append("tokens", b"first")
    journal.save()
    record = read_record(tmp_path / JOURNAL, "journal", 1)
    write_record(tmp_path / JOURNAL, "journal", 1, {key: record[key] for key in ("sizes", "state")})
    journal = Journal(tmp_path)
    journal.append("tokens", b"second")
    journal.save()
    Journal(tmp_path).verify()
    assert (tmp_path / "tokens").read_bytes() == b"firstsecond"


@pytest.mark.parametrize(
    ("data", "change"),
    [("texts", {"notes": 1}), ("texts", {"0.train.written": {}}), ("chats", {"written": []}), ("chats", {"hashes": 1})],
)
def test_a_journal_with_a_wrong_state_is_not_built_on(tmp_path, monkeypatch, request, data, change):
    path = request.getfixturevalue(data)
    assert interrupted(monkeypatch, Journal, "save", 5, tiny(tmp_path / "store", path))
    record = read_record(journal := next(tmp_path.rglob("journal.json")), "journal", 1)
    write_record(journal, "journal", 1, record | {"state": record["state"] | change})
    stores = [prepare_data(tiny(tmp_path / name, path)) for name in ("store", "whole")]
    assert written(stores[0]) == written(stores[1])


def test_files_that_have_swapped_names_are_each_read_once(tmp_path, monkeypatch, texts):
    write_jsonl(texts / "b.jsonl", sentences(30, seed=2), key="verse")
    assert interrupted(monkeypatch, Journal, "save", 1, tiny(tmp_path / "store", texts))
    for old, new in ("ax", "ba", "xb"):
        (texts / f"{old}.jsonl").rename(texts / f"{new}.jsonl")
    stores = [prepare_data(tiny(tmp_path / name, texts)) for name in ("store", "whole")]
    assert written(stores[0]) == written(stores[1])


@pytest.mark.parametrize("data", ["texts", "chats"])
def test_processes_write_what_one_does(tmp_path, monkeypatch, request, data):
    path = request.getfixturevalue(data)
    prepare_data(tiny(tmp_path / "one", path))
    module = "text" if data == "texts" else "chat"
    monkeypatch.setattr(f"tokenloom.data.{module}.writer.tokenizing_processes", lambda *_: 2)
    monkeypatch.delattr("tokenloom.data.corpus.DocumentEncoder.trim")  # This process does none of the work.
    monkeypatch.delattr("tokenloom.data.chat.encoder.RecordEncoder._encode")
    assert written(prepare_data(tiny(tmp_path / "two", path))) == written(tmp_path / "one")


def test_a_preemption_while_the_data_is_read_gives_the_unfinished_exit_code(tmp_path, monkeypatch, texts, command):
    save = Journal.save
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "save", lambda journal: (save(journal), signal.raise_signal(signal.SIGTERM)))
        assert command(*flags(tmp_path / "run", texts), "--unfinished-exit-code", 75)[0] == 75
    assert (tmp_path / "run/data.unfinished" / JOURNAL).exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_command_goes_on_after_a_signal(tmp_path, number):
    text = " ".join(sentences(2000))
    path = write_jsonl(tmp_path / "a.jsonl", (f"{n} {text}" for n in range(8000)))
    command = ["data", "prepare", "--data.path", path, "--out"]
    with running(tmp_path / "log", *command, tmp_path / "store") as process:
        journal = tmp_path / "store/.unfinished/data.unfinished" / JOURNAL
        wait_until(lambda: "Tokenizing" in (tmp_path / "log").read_text())
        while not (journal.exists() and "written" in journal.read_text()):
            assert alive(process), "It finished without a save."
            stall(process, 1)  # Saves are timed, and a quick machine would finish before the next is due.
            time.sleep(0.05)
        processes = family(process)
        process.send_signal(number)
        wait_until(lambda: not any(map(alive, processes)))
    assert "Traceback" not in (tmp_path / "log").read_text()
    for name in ("store", "whole"):
        with running(tmp_path / f"{name}.log", *command, tmp_path / name) as process:
            assert process.wait() == 0
    assert "Going on" in (tmp_path / "store.log").read_text()
    assert written(tmp_path / "store") == written(tmp_path / "whole")
