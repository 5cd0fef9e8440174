"""One corpus in every compression and container, and the runs that are older than those."""

import bz2
import gzip
import json
import lzma
import random
import shutil
import sys
from dataclasses import replace

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from documents import read_documents
from helpers import outcome, sentences, tiny, write_jsonl

from tokenloom import InputError, TrainConfig, train
from tokenloom.data.config import DataConfig
from tokenloom.data.store import Store
from tokenloom.sources.io import streams
from tokenloom.sources.io.file_choice import NEWER_FORMATS
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.robot.episodes import read_episodes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXTS = [*sentences(120), "Ünïcode 诗"]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
TABLE = pa.table({"text": TEXTS})
COMPRESSORS = {"gz": gzip.compress, "zst": zstd.compress, "xz": lzma.compress, "bz2": bz2.compress}
SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x04\0\0\0abcd"


def in_parts(compress, between=b""):
    """As a parallel compressor writes it: the cuts fall in the middle of lines."""
    return between.join(compress(LINES[start : start + 999]) for start in range(0, len(LINES), 999))


def long_window():
    """A stream of unknown size whose header asks for a window of 2 GiB, as `zstd --long=31` writes it."""
    compressor = zstd.ZstdCompressor()
    frame = bytearray(compressor.compress(LINES) + compressor.flush())
    frame[5] = (31 - 10) << 3
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(frame)
    return bytes(frame)


def written(write, table=TABLE):
    sink = pa.BufferOutputStream()
    write(table, sink)
    return sink.getvalue().to_pybytes()


def arrow_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=50)


FORMS = {
    **{f"a.jsonl.{suffix}": in_parts(compress) for suffix, compress in COMPRESSORS.items()},
    "A.JSONL.ZSTD": SKIPPABLE_FRAME + in_parts(zstd.compress, SKIPPABLE_FRAME),
    "padded.jsonl.xz": in_parts(lzma.compress, bytes(8)) + bytes(4),
    "lines.json.zst": zstd.compress(LINES),
    "RC_2023-01.zst": long_window(),
    "misnamed.jsonl": bz2.compress(LINES),
    "stream.arrow": written(arrow_stream),
    "large.arrows": written(arrow_stream, TABLE.cast(pa.schema({"text": pa.large_string()}))),
    "file.arrow": written(pyarrow.feather.write_feather),
    "coded.feather": written(pyarrow.feather.write_feather, pa.table({"text": pa.array(TEXTS).dictionary_encode()})),
    "a.arrow.zst": zstd.compress(written(arrow_stream)),
    "a.parquet": written(pyarrow.parquet.write_table),
    "a.parquet.xz": lzma.compress(written(pyarrow.parquet.write_table)),
}


@pytest.mark.parametrize("block", [7, streams.BLOCK_BYTES])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_holds_the_same_texts(read, monkeypatch, name, block):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block)
    assert read(name, FORMS[name], encoding="utf-8") == TEXTS


def test_every_form_trains_to_the_same_weights(tmp_path):
    names = [*(f"a.jsonl.{suffix}" for suffix in COMPRESSORS), "file.arrow", "a.parquet"]
    saved = {"data-00000-of-00001.arrow": FORMS["stream.arrow"], "state.json": b"{}", "dataset_info.json": b"{}"}
    results = []
    for number, files in enumerate([{"a.jsonl": LINES}, saved, *({name: FORMS[name]} for name in names)]):
        (folder := tmp_path / f"data{number}").mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        train(tiny(run := tmp_path / f"run{number}", folder, {"train.steps": 3}))
        results.append((Store.open(run / "data").fingerprint, outcome(run)))
    assert results == [results[0]] * 8


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("damage", ["cut", "flipped", "second header"])
def test_a_damaged_file_names_itself(read, suffix, damage):
    checksum = {"options": {zstd.CompressionParameter.checksum_flag: 1}} if suffix == "zst" else {}
    part = COMPRESSORS[suffix](random.Random(0).randbytes(500).hex().encode(), **checksum)
    flipped = part[:200] + bytes([part[200] ^ 1]) + part[201:]
    second = {"cut": part[:-9], "flipped": flipped, "second header": b"?" + part[1:]}[damage]
    with pytest.raises(InputError, match=rf"a\.txt\.{suffix}: it is a truncated or damaged"):
        read(f"a.txt.{suffix}", part + second)


@pytest.mark.parametrize("suffix", ["zst", "xz", "bz2"])
def test_a_bomb_is_refused(read, monkeypatch, suffix):
    monkeypatch.setattr(streams, "UNCHECKED_BYTES", 1 << 20)
    with pytest.raises(InputError, match="unpacks to"):
        read(f"a.txt.{suffix}", COMPRESSORS[suffix](b"a" * (1 << 20)) * 8)


def test_a_bare_name_that_is_not_json_is_text(read):
    assert read("enwik9.xz", lzma.compress(b"<page>")) == ["<page>"]
    assert read("notes.txt", b"BZh9 is how bzip2 begins") == ["BZh9 is how bzip2 begins"]


def test_an_arrow_stream_that_is_cut(tmp_path):
    path, notes = tmp_path / "a.arrow", Notes()
    path.write_bytes(FORMS["stream.arrow"])
    assert len(list(read_documents([path], notes=notes))) == len(TEXTS) and not notes.summary()
    path.write_bytes(written(arrow_stream, TABLE[:100])[:-8])
    assert len(list(read_documents([path], notes=notes))) == 100 and "may be cut short" in notes.summary()[0].text
    path.write_bytes(FORMS["stream.arrow"][:-50])
    with pytest.raises(InputError, match=r"a\.arrow: it is damaged"):
        list(read_documents([path]))


def test_compressed_tables_of_actions_and_states_are_paired(tmp_path):
    (tmp_path / "0_action.csv.zst").write_bytes(zstd.compress(b"x,y\n1,2\n3,4\n"))
    (tmp_path / "0_state.csv.bz2").write_bytes(bz2.compress(b"q\n5\n6\n"))
    (episode,) = read_episodes(tmp_path)
    assert (episode.actions.tolist(), episode.states.tolist()) == ([[1, 2], [3, 4]], [[5], [6]])


@pytest.mark.parametrize("loses_store", [False, True])
def test_an_older_run_goes_on_without_the_files_that_it_skipped(tmp_path, monkeypatch, caplog, loses_store):
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "a.jsonl", sentences(100, seed=1))
    write_jsonl(folder / "package.json", ["An older run read this too."])
    train(tiny(tmp_path / "whole", folder, {"data.exclude": "none"}))
    with monkeypatch.context() as older:  # It stores no data.exclude, and leaves nothing out.
        with_defaults = DataConfig.with_defaults
        older.setattr(DataConfig, "with_defaults", lambda self: replace(with_defaults(self), exclude=None))
        older.setattr("tokenloom.data.config.VENDORED", "none")
        train(tiny(tmp_path / "run", folder, {"stop_at": 3}))
    assert TrainConfig.from_toml(tmp_path / "run/config.toml").data.exclude is None
    (folder / "b.jsonl.zst").write_bytes(FORMS["a.jsonl.zst"])
    if loses_store:
        shutil.rmtree(tmp_path / "run/data")
    train(tiny(tmp_path / "run", folder))
    assert outcome(tmp_path / "run")[::2] == outcome(tmp_path / "whole")[::2]
    assert TrainConfig.from_toml(tmp_path / "run/config.toml").data.exclude == NEWER_FORMATS
    assert "before tokenloom could read b.jsonl.zst" in caplog.text
