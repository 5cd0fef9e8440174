"""Text that is already tokenized."""

import gzip

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import sentences, tiny
from shown import END, save, show
from tokenizers import processors

from tokenloom import InputError, evaluate, train
from tokenloom.data.text import spool
from tokenloom.text.fit import fit_bpe

TEXTS = [*sentences(40), "春眠不觉晓 🙂"]
TOKENIZER = fit_bpe(TEXTS, 300)
TOKENIZER.backend.add_special_tokens(["<s>", "<pad>"])
EOT, BOS, PAD = (TOKENIZER.backend.token_to_id(token) for token in (END, "<s>", "<pad>"))
DOCUMENTS = list(map(TOKENIZER.encode, TEXTS))
STREAM = [token for ids in DOCUMENTS for token in (*ids, EOT)]
LONGEST = max(map(len, DOCUMENTS)) + 20


@pytest.fixture
def named(tmp_path_factory):
    TOKENIZER.backend.save(str(path := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return {"tokenizer.path": str(path)}


def llmc(ids, magic=20240520, version=1, dtype="<u2", missing=0):
    return np.array([magic, version, len(ids) + missing, *[0] * 253], "<i4").tobytes() + np.array(ids, dtype).tobytes()


def padded(ids, token, left=False):
    padding, ones = [token] * (LONGEST - len(ids)), [1] * len(ids)
    zeros = [0] * len(padding)
    return {"input_ids": padding + ids, "attention_mask": zeros + ones} if left else {"input_ids": ids + padding}


FILES = {
    "nanoGPT.bin": np.array(STREAM, "<u2").tobytes(),
    "uint32.bin": np.array(STREAM, "<u4").tobytes(),
    "int64.bin": np.array(STREAM, "<i8").tobytes(),
    "llm.c.bin": llmc([EOT, *STREAM[:-1]]),
    "llama.bin": llmc(STREAM, 20240801, 7, "<u4"),
    "packed.bin.gz": gzip.compress(np.array(STREAM, "<u2").tobytes(), mtime=0),
}
ROWS = {
    "plain": [{"input_ids": ids, "labels": ids, "attention_mask": [1] * len(ids)} for ids in DOCUMENTS],
    "ended": [{"input_ids": [*ids, EOT]} for ids in DOCUMENTS],
    "masked": [padded(ids, 7, left=True) for ids in DOCUMENTS],
    "padded": [padded(ids, PAD) for ids in DOCUMENTS],
    "padded with the end": [padded(ids, EOT) for ids in DOCUMENTS],
    "padded before, with the end": [{"input_ids": padded(ids, EOT, left=True)["input_ids"]} for ids in DOCUMENTS],
    "packed": [{"input_ids": STREAM[start : start + 32]} for start in range(0, len(STREAM), 32)],
}


def holds_the_documents(shown):
    return sorted(shown.ids) == sorted([*ids, EOT] for ids in DOCUMENTS) and not shown.warnings


@pytest.mark.parametrize("name", FILES)
def test_token_files(tmp_path, named, monkeypatch, name):
    monkeypatch.setattr(spool, "CHUNK_BYTES", 12)
    (tmp_path / name).write_bytes(FILES[name])
    assert holds_the_documents(show(tmp_path / name, named))


@pytest.mark.parametrize("name", ROWS)
def test_columns_of_ids(tmp_path, named, name):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[name]), tmp_path / "a.parquet")
    assert holds_the_documents(show(tmp_path / "a.parquet", named))
    assert holds_the_documents(show(save(tmp_path / "a.jsonl", ROWS[name]), named))


def test_rows_without_ids_are_counted(tmp_path, named):
    empty = [{"input_ids": ids} for ids in ([], [EOT], [PAD, PAD])]
    shown = show(save(tmp_path / "a.jsonl", ROWS["ended"] + empty), named)
    assert holds_the_documents(shown) and shown.count("no token ids") == 3


def test_a_full_row_among_padded_ones_is_a_document_of_its_own(tmp_path, named):
    full = [token for token in STREAM if token != EOT][:LONGEST]
    rows = [padded(ids, EOT) for ids in (full, DOCUMENTS[0], DOCUMENTS[1])]
    assert [*full, EOT] in show(save(tmp_path / "a.jsonl", rows), named).ids


def test_text_wins_over_ids_unless_their_column_is_named(tmp_path, named):
    path = save(tmp_path / "a.jsonl", [{"text": "a dog", "input_ids": DOCUMENTS[0], "tokens": DOCUMENTS[1]}])
    assert show(path, named).scored == ["a dog"]
    assert show(path, named | {"data.column": "tokens"}).scored == [TEXTS[1]]


def test_a_bos_token_is_neither_lost_nor_doubled(tmp_path):
    backend = type(TOKENIZER.backend).from_str(TOKENIZER.backend.to_str())
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.bin").write_bytes(llmc([BOS, *DOCUMENTS[0], BOS, *DOCUMENTS[1], EOT, *DOCUMENTS[2]]))
    shown = show(tmp_path / "a.bin", {"tokenizer.path": str(tmp_path / "tokenizer.json")})
    assert sorted(shown.ids) == sorted([BOS, *ids, EOT] for ids in DOCUMENTS[:3])


def test_a_nanogpt_folder_trains_and_scores_as_its_text_does(tmp_path, named):
    (folder := tmp_path / "data").mkdir()
    (folder / "train.bin").write_bytes(FILES["nanoGPT.bin"])
    (folder / "val.bin").write_bytes(np.array(DOCUMENTS[-1], "<u2").tobytes())
    (tmp_path / "val.txt").write_text(TEXTS[-1])
    train(tiny(tmp_path / "run", folder, {"train.steps": 2}).override(named))
    assert evaluate(tmp_path / "run") == evaluate(tmp_path / "run", tmp_path / "val.txt")


def test_one_long_document_gives_its_tail_in_whole_ids(tmp_path, named):
    ids = [token for token in STREAM if token != EOT][:101]
    (tmp_path / "a.bin").write_bytes(llmc(ids))
    parts = [show(tmp_path / "a.bin", named | {"data.validation": 0.1}, s).ids for s in ("train", "validation")]
    assert parts == [[[*ids[:90], EOT]], [[*ids[90:], EOT]]]


def test_what_is_doubtful_gets_a_warning(tmp_path, named):
    rows = [{"input_ids": ids, "labels": [-100, *ids[1:]], "weight": 2} for ids in DOCUMENTS]
    shown = show(save(tmp_path / "a.jsonl", rows), named)
    assert shown.count("loss mask, which is not used") == shown.count("'weight'") == len(rows)
    (tmp_path / "a.bin").write_bytes(llmc(list(" ".join(TEXTS).encode())))
    assert show(tmp_path / "a.bin", named).count("another may have written them") == 1


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.bin", llmc(STREAM, missing=1), "its header says"),
        ("a.bin", FILES["nanoGPT.bin"][:-1], "middle of a token"),
        ("a.bin", llmc([5, 400]), "id 400 lies outside"),
        ("a.bin", b"", "no text"),
        ("a.jsonl", b'{"input_ids": [5]}\n{"input_ids": [5, -1]}', "line 2: the id -1"),
        ("a.jsonl", b'{"input_ids": [5]}\n{"input_ids": [5, 1.5]}', "line 2: expected a list of integers"),
        ("a.jsonl", b'{"input_ids": [5, 6], "attention_mask": [1]}', "1 values for 2 ids"),
    ],
)
def test_bad_files_are_named(tmp_path, named, name, content, problem):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{problem}|{problem}.*{name}"):
        show(tmp_path / name, named)


def test_ids_need_their_tokenizer(tmp_path):
    (tmp_path / "a.bin").write_bytes(FILES["nanoGPT.bin"])
    with pytest.raises(InputError, match=r"--tokenizer\.path"):
        show(tmp_path / "a.bin")
