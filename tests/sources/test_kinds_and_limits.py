"""Chats as people save them, telling the kinds of data apart, and files that unpack without end."""

import csv
import gzip
import json

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zarr
from documents import read_documents

from tokenloom import InputError
from tokenloom.sources.io import streams
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.robot import arrays
from tokenloom.sources.robot.episodes import is_robot_data, read_episodes
from tokenloom.sources.text.chats import chat_kind, read_chats
from tokenloom.sources.text.files import find_files, without_descriptions
from tokenloom.sources.text.layouts import Columns

TURNS = [{"role": "user", "content": "Add\n\n1 and 2"}, {"role": "assistant", "content": "3"}]
ALPACA = {"instruction": "Add", "input": "1 and 2", "output": "3"}


def conversations(path):
    files = without_descriptions(find_files(str(path), Notes()))
    assert chat_kind(files, None) == "chat"
    return [chat.messages for file in files for _, (chat,) in read_chats(file, None, Columns(), False, Notes())]


def test_parquet_chats_keep_their_input_and_system(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ALPACA | {"system": "Hm"}]), tmp_path / "a.parquet")
    assert conversations(tmp_path) == [[{"role": "system", "content": "Hm"}, *TURNS]]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_messages_in_cells_beside_unrelated_files(tmp_path, spell):
    folder = tmp_path / "诗, 1 [a]"
    folder.mkdir()
    for name in ("README.md", "dataset_info.json", ".DS_Store"):
        (folder / name).write_text("{}")
    rows = [["", spell(TURNS[:1]), spell(TURNS[1:])], [spell(TURNS), "", ""]]
    with (folder / "talk.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Export"], ["Messages", " Prompt", "COMPLETION"], *rows])
    assert conversations(folder) == [TURNS, TURNS]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": TURNS, "functions": 5}, "its functions must be a list"),
        ({"messages": [{"role": "assistant", "tool_calls": 5}]}, "message 0 has tool calls that are not a list"),
        ({"messages": [{"role": "assistant", "tool_calls": [5]}]}, "message 0 has a tool call without a function"),
        ({"messages": [{"role": "assistant", "function_call": "f"}]}, "message 0 has a tool call without a function"),
        ({"messages": TURNS, "tools": [{"name": "\ud83d"}]}, ".* is a lone surrogate"),
    ],
)
def test_a_malformed_chat_is_named_with_the_cause(tmp_path, record, message):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    with pytest.raises(InputError, match=f"a.jsonl, line 1: {message}"):
        conversations(tmp_path)


@pytest.mark.parametrize("labels", ["action", "messages", "chosen,rejected"])
def test_texts_with_labels_are_texts(tmp_path, labels):
    path = tmp_path / "posts.csv"
    path.write_text(f"text,{labels}\n" + f"a cat,{','.join('1' for _ in labels.split(','))}\n" * 3)
    assert (is_robot_data(path), chat_kind([path], None)) == (False, None)


@pytest.mark.parametrize("name", ["a.txt.gz", "a.parquet", "a.npz", "a.h5", "a.zarr"])
def test_a_bomb_is_refused(tmp_path, monkeypatch, name):
    for module in (streams, arrays):
        monkeypatch.setattr(module, "UNCHECKED_BYTES", 1 << 20)
    path = tmp_path / name
    if name == "a.txt.gz":
        path.write_bytes(gzip.compress(b"a" * (64 << 20)))
    elif name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * (4 << 20)]}), path, compression="zstd")
    elif name == "a.npz":
        np.savez_compressed(path, actions=np.zeros((1 << 18, 2)))
    elif name == "a.h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("actions", (1 << 36, 2), "f8", chunks=(64, 2))
    else:
        zarr.open_group(path, mode="w").create_array("actions", shape=(1 << 36, 2), dtype="f8", chunks=(64, 2))
    with pytest.raises(InputError, match="200 times its size"):
        list(next(read_documents([path])).pieces if name in ("a.txt.gz", "a.parquet") else read_episodes(path))


def test_zarr_unpickles_nothing(tmp_path):
    path = tmp_path / "a.zarr"
    zarr.create_array(path, data=np.ones((4, 2)), zarr_format=2)
    about = json.loads((path / ".zarray").read_text())
    (path / ".zarray").write_text(json.dumps(about | {"compressor": {"id": "pickle"}}))
    with pytest.raises(InputError, match=r"pickled objects|'pickle'"):
        list(read_episodes(path))
