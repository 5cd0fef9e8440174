"""A launch does not read a large store, and damage is still noticed before it is trained on."""

import os
import shutil

import pytest
from helpers import flip_byte, outcome, sentences, tiny, write_jsonl
from looking import seeing, write_views

from tokenloom import InputError, prepare_data, train
from tokenloom.core.errors import DamagedError
from tokenloom.data import blocks
from tokenloom.data.chat.dataset import ChatDataset
from tokenloom.data.chat.writer import ChatWriter
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.robot.writer import EpisodeWriter
from tokenloom.data.store import Store
from tokenloom.data.text.dataset import TextDataset
from tokenloom.data.text.writer import TextWriter


@pytest.fixture(autouse=True)
def _every_store_is_large(monkeypatch):
    monkeypatch.setattr("tokenloom.data.store._ALWAYS_VERIFY_BYTES", 0)


def refused(examples):
    indices = []
    for index in range(len(examples)):
        try:
            examples[index]
        except DamagedError:
            indices.append(index)
    return indices


def test_exactly_the_examples_in_a_damaged_block_are_refused(tmp_path, monkeypatch):
    folder = prepare_data(tiny(tmp_path / "store", write_jsonl(tmp_path / "a.jsonl", sentences(400))))
    flip_byte(folder / "0.train.tokens", 8191)
    store = Store.open(folder)
    with monkeypatch.context() as patch:
        patch.delattr(blocks.Blocks, "check")  # A launch reads no block.
        store.verify(TextWriter)
    assert refused(TextDataset(store, "train", 128, "windows")) == list(range(15, 32))  # Tokens 2,048 to 4,095.
    with pytest.raises(DamagedError, match="data prepare"):
        store.verify(TextWriter)  # The next launch has been warned.


@pytest.mark.parametrize("name", ["0.train.tokens", "index/0.train.tokens.crc32"])
def test_a_run_stops_at_damage_and_goes_on_once_the_store_is_repaired(tmp_path, store, corpus, finished_run, name):
    copy = shutil.copytree(store, tmp_path / "store")
    train(tiny(tmp_path / "run", copy, {"stop_at": 4}))
    flip_byte(copy / name, 0)
    with pytest.raises(DamagedError, match=r"0\.train\.tokens is damaged"):
        train(tiny(tmp_path / "run", copy))
    prepare_data(tiny(copy, corpus))
    train(tiny(tmp_path / "run", copy))
    assert outcome(tmp_path / "run") == outcome(finished_run)


def test_a_run_writes_its_own_damaged_store_again(tmp_path, corpus, finished_run):
    train(tiny(tmp_path, corpus, {"stop_at": 4}))
    flip_byte(tmp_path / "data/0.train.tokens")
    with pytest.raises(DamagedError):
        train(tiny(tmp_path, corpus))
    train(tiny(tmp_path, corpus))
    assert outcome(tmp_path) == outcome(finished_run)


@pytest.mark.parametrize("size", [0, 100, 5000])
def test_a_file_of_another_size_is_refused_at_launch(tmp_path, store, size):
    with (shutil.copytree(store, tmp_path / "store") / "0.train.tokens").open("r+b") as file:
        file.truncate(size)
    with pytest.raises(DamagedError):
        Store.open(tmp_path / "store").verify(TextWriter)


@pytest.mark.parametrize("name", ["store.json", "tokenizer.json", "0.train.boundaries"])
def test_damage_comes_with_its_remedy_and_only_the_same_data_repairs_it(tmp_path, store, corpus, name):
    os.truncate((copy := shutil.copytree(store, tmp_path / "store")) / name, 99)
    with pytest.raises(DamagedError, match=r"store.* is damaged.*data prepare"):
        train(tiny(tmp_path / "run", copy))
    if name != "store.json":
        with pytest.raises(InputError, match="other files or settings"):
            prepare_data(tiny(copy, write_jsonl(tmp_path / "other.jsonl", sentences(50))))
    assert Store.open(prepare_data(tiny(copy, corpus))).files == Store.open(store).files


def test_a_store_that_is_replaced_under_a_run_is_noticed(tmp_path, corpus):
    opened = Store.open(prepare_data(tiny(tmp_path / "store", corpus)))
    shutil.rmtree(tmp_path / "store")
    reversed_text = write_jsonl(tmp_path / "b.jsonl", [text[::-1] for text in sentences(80)])
    prepare_data(tiny(tmp_path / "store", reversed_text))
    with pytest.raises(DamagedError, match="replaced"):
        opened.tokens(0, "train")


@pytest.mark.parametrize("name", ["0.train.tokens", "0.train.scored", "0.train.boundaries", "index/0.train.spans"])
def test_no_file_of_chats_is_used_unchecked(tmp_path, chats, name):
    flip_byte(prepare_data(tiny(tmp_path, chats)) / name)
    with pytest.raises(DamagedError, match=name):
        Store.open(tmp_path).verify(ChatWriter)
        list(ChatDataset(Store.open(tmp_path), "train", 999))


def test_camera_frames_are_checked_as_they_are_read(tmp_path):
    folder = prepare_data(seeing(tmp_path / "store", write_views(tmp_path / "views.npz"), {"data.validation": 0.0}))
    flip_byte(next(folder.glob("frames/*.pixels")), 0)
    Store.open(folder).verify(EpisodeWriter)
    indices = refused(RobotDataset(Store.open(folder), "train"))
    assert indices[0] == 0 and len(indices) < 4
    prepare_data(seeing(folder, tmp_path / "views.npz", {"data.validation": 0.0}))
    assert not refused(RobotDataset(Store.open(folder), "train"))
