import csv
import gzip
import itertools
import os

import numpy as np
import pytest
from helpers import flip_byte, sentences, write_jsonl

from tokenloom.data import corpus_files
from tokenloom.data.config import DataConfig
from tokenloom.data.text import spool
from tokenloom.data.text.dataset import TextDataset
from tokenloom.data.text.writer import TextWriter
from tokenloom.data.writing.seal import prepare_store
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.files import read_tokenizer


def build(folder, path, kind="char", **data):
    return prepare_store(folder, TextWriter(DataConfig(str(path), **data), TokenizerConfig(kind)))


def tokenizer_of(store):
    return read_tokenizer(store.folder, store.tokenizer)


def texts(store, split):
    tokens, ends, tokenizer = store.tokens(0, split), store.boundaries(0, split), tokenizer_of(store)
    assert (tokens[ends] == tokenizer.eot_id).all() and ends[-1] == len(tokens) - 1 == store.count(split, "tokens")
    return [tokenizer.decode(tokens[start + 1 : stop].tolist()) for start, stop in itertools.pairwise(ends)]


@pytest.mark.parametrize("kind", ["char", "byte", "bpe"])
def test_documents_are_split_whole_and_none_is_lost(tmp_path, corpus, kind):
    store = build(tmp_path / "store", corpus, kind, validation=0.25)
    assert sorted(texts(store, "train") + texts(store, "validation")) == sorted(sentences(80))
    assert store.count("validation", "bytes") == pytest.approx(0.25 * len("".join(sentences(80))), rel=0.05)


def test_a_single_file_gives_its_tail_and_the_tokenizer_never_sees_it(tmp_path):
    (tmp_path / "a.txt").write_text("ab" * 45 + "abababZZQb")
    store = build(tmp_path / "store", tmp_path / "a.txt", validation=0.1)
    assert texts(store, "train") == ["ab" * 45]
    assert texts(store, "validation") == ["ababab" + "<|unk|>" * 3 + "b"]
    assert (store.count("train", "unknown"), store.count("validation", "unknown")) == (0, 3)


def test_two_books_each_give_their_tail_rather_than_one_book(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["春" * 100, "b" * 100])
    assert sorted(texts(build(tmp_path / "s", tmp_path / "a.jsonl", "byte"), "validation")) == ["b" * 10, "春" * 10]


@pytest.mark.parametrize("text", [" ".join(sentences(300)), "春眠不觉晓，🙂\n" * 300, "春🙂" * 900])
def test_a_long_document_is_tokenized_in_chunks_and_stays_one(tmp_path, monkeypatch, text):
    monkeypatch.setattr(spool, "CHUNK_BYTES", 101)
    monkeypatch.setattr("tokenloom.data.text.writer._BATCH_CHUNKS", 7)
    (tmp_path / "a.txt").write_text(text)
    store = build(tmp_path / "store", tmp_path / "a.txt", "bpe", validation=0.0)
    assert texts(store, "train") == [text]
    if " " in text:
        assert store.tokens(0, "train")[1:-1].tolist() == tokenizer_of(store).encode(text)


def test_the_store_depends_on_the_text_and_not_on_names_formats_or_encodings(tmp_path, corpus):
    (tmp_path / "files").mkdir()
    for number, text in enumerate(reversed(sentences(80))):
        (tmp_path / "files" / f"{number}.txt").write_text(text, encoding="utf-16")
    with gzip.open(tmp_path / "table.csv.gz", "wt", newline="") as file:
        csv.writer(file).writerows([["text"], *([text] for text in sentences(80))])
    paths = [corpus, tmp_path / "files", tmp_path / "table.csv.gz"]
    assert len({build(tmp_path / f"store{n}", path, "bpe").fingerprint for n, path in enumerate(paths)}) == 1


@pytest.mark.parametrize("large", [False, True])
def test_a_store_is_reused_until_an_input_changes(tmp_path, monkeypatch, caplog, large):
    monkeypatch.setattr(corpus_files, "_ALWAYS_HASH_BYTES", 0 if large else 1e9)
    path = write_jsonl(tmp_path / "a.jsonl", sentences(40))

    def rewritten(*kind, **data):
        caplog.clear()
        build(tmp_path / "store", path, *kind, **data)
        return "Tokenizing" in caplog.text

    assert [rewritten(), rewritten(), rewritten("byte"), rewritten("byte")] == [True, False, True, False]
    assert rewritten("byte", validation=0.3) and rewritten()
    stat = path.stat()
    path.write_text(path.read_text().replace("cat", "dog", 1))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # The same size and the same time.
    assert rewritten()
    flip_byte(tmp_path / "store" / "0.train.tokens")
    assert rewritten() and "damaged" in caplog.text


@pytest.mark.parametrize("packing", ["windows", "documents"])
def test_examples_score_each_token_exactly_once(tmp_path, corpus, packing):
    store = build(tmp_path / "store", corpus)
    examples = TextDataset(store, "train", 16, packing)
    rows = [examples[index].ids for index in range(len(examples))]
    assert np.array_equal(np.concatenate([ids[1:] for ids in rows]), store.tokens(0, "train")[1:])
    assert max(map(len, rows)) == 17
    if packing == "documents":
        assert not any(tokenizer_of(store).eot_id in ids[1:-1] for ids in rows)
        assert examples.lengths.tolist() == [len(ids) - 1 for ids in rows]
