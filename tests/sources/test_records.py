import gzip
import io
import json
import logging
import math
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from documents import read_documents

from tokenloom.core.errors import InputError
from tokenloom.sources.io import jsonfiles, streams
from tokenloom.sources.io.notes import Notes

TEXTS = ["one, two", 'a "b"\nc']
RECORDS = [{"id": 1234.5e-30, "text": text} for text in TEXTS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
QUOTED = '"a ""b""\r\nc"'


def parquet(records):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer)
    return buffer.getvalue()


SAME = {
    "array.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1.25, "tags": ["x"], "rows": RECORDS, "note": "y"}),
    "wrapped-strings.json": json.dumps({"poems": TEXTS}),
    "lines.json": LINES,
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "a.NDJSON.GZ": gzip.compress(LINES.replace("\n", "\n\n").encode()),
    "lists.jsonl": '{"Body": ["one, two"]}\n{"body": ["a \\"b\\"\\rc"]}',
    "a.csv": f'id,text\n1,"one, two"\n2,{QUOTED}',
    "semicolon.csv": f"id;poem\n1;one, two\n\n;\n2;{QUOTED}\n",
    "declared.csv": f"sep=:\nid: TEXT \n1:one, two\n2:{QUOTED}\n",
    "title.csv": f'My poems,,\n\nid,poem,\n1,"one, two",\n2,{QUOTED},\n',
    "spaced.csv": f'id, text\n1, "one, two"\n2, {QUOTED}\n',
    "joined.csv": f',text\n1,"one, two"\n,text\n2,{QUOTED}\n',
    "a.tsv": f"id\ttext\n1\tone, two\n2\t{QUOTED}\n",
    "a.parquet": parquet(RECORDS),
    "a.parquet.gz": gzip.compress(parquet(RECORDS)),
}
BROKEN = {
    "syntax.jsonl": (LINES + "{oops}", "line 3: invalid JSON"),
    "syntax.json": ('[\n"a",\n{"text":\n oops}]', "line 4: invalid JSON"),
    "cut.json": ('["a",\n"b"', "line 2: .*ends early"),
    "missing.jsonl": (LINES + '{"id": 3}', "line 3: there is no column 'text'"),
    "number.json": ('[{"text": "a"},\n{"text": 5}]', "line 2: expected text, found 5"),
    "surrogate.jsonl": (LINES + '{"text": "\\ud83d"}', "line 3: .*lone surrogate"),
    "deep.json": ("[" * 100_000, "line 1: .*nested too deeply"),
    "deep.jsonl": ('{"a":' * 100_000, "line 1: .*nested too deeply"),
    "chat.json": ('{"id": "x", "messages": [{"role": "user", "content": "hi"}]}', "chat records"),
    "chat.jsonl": ('[{"role": "user", "content": "hi"}]\n' * 2, "chat records"),
    "splits.json": ('{"name": "x", "train": [{"text": "a"}], "test": [{"text": "b"}]}', "nested records"),
    "long.csv": (f"id,text\n1,{QUOTED}\n2,b,c\n", "line 4: expected 2 fields, found 3"),
    "short.csv": ("id,text\n1\n", "line 2: expected 2 fields, found 1"),
    "quote.csv": ('id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is unclosed"),
    "headerless.csv": ("1,hello\n2,world\n", "line 1: .*not a header"),
    "twice.csv": ("text,text\na,b\n", "two columns are named 'text'"),
    "cut.parquet": (parquet(RECORDS)[:-20], "damaged"),
    "number.parquet": (parquet([{"text": None}, {"text": 5}]), "row 2: expected text"),
}


@pytest.mark.parametrize("block", [5, streams.BLOCK_BYTES])
@pytest.mark.parametrize("name", SAME)
def test_same_documents_in_every_form(read, monkeypatch, name, block):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block)
    assert read(name, SAME[name]) == TEXTS


@pytest.mark.parametrize("name", BROKEN)
def test_broken_input_is_named(read, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=message) as error:
        read(name, content)
    assert name in str(error.value)


@pytest.mark.parametrize("form", ["[{}]", '{{"data": [{}]}}', "{}"])
def test_json_as_python_writes_it(tmp_path, form):
    """These are the values that streaming libraries refuse or change."""
    record = {"text": "a", "nan": math.nan, "inf": -math.inf, "id": 10**30, "float": 0.1, "half": "\ud83d"}
    (tmp_path / "a.json").write_text("\n" + form.format(json.dumps(record, indent=1)))
    assert repr(list(jsonfiles.read_json_records(tmp_path / "a.json", None, (), Notes()))) == repr([(2, record)])


def test_record_with_an_array_is_not_a_wrapper(read):
    assert read("a.json", '{"text": "post", "replies": [{"text": "reply"}]}') == ["post"]


def test_unquoted_tables(read):
    assert read("a.csv", "text\nhello, world\nfoo, bar\n") == ["hello, world", "foo, bar"]
    assert read("a.tsv", 'id\ttext\n1\t"Stop," he said\n') == ['"Stop," he said']


def test_long_field(read):
    assert read("a.csv", "id,text\n1," + "word " * 300_000) == ["word " * 300_000]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_record_size_limit(read, monkeypatch, name):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 50)
    for module in (streams, jsonfiles):
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", 100)
    with pytest.raises(InputError, match="line 3: the record is longer"):
        read(name, LINES + '{"text": "' + "a" * 500)


def test_dotted_column(read):
    record = {"text": "outer", "post": {"body": "inner"}}
    assert read("a.json", json.dumps(record), column="post.body") == ["inner"]
    assert read("a.parquet", parquet([record]), column="Post.Body") == ["inner"]
    with pytest.raises(InputError, match=r"Did you mean post\.body"):
        read("a.json", json.dumps(record), column="post.bdy")


def test_shards_share_one_column_and_one_note(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "1.csv").write_text("title,poem\nA,long and winding\nB,\n")
    (tmp_path / "2.csv").write_text("title,poem\nA very long title,short\n")
    documents = read_documents(sorted(tmp_path.iterdir()), notes=(notes := Notes()))
    assert [document.pieces for document in documents] == [("long and winding",), ("short",)]
    assert caplog.text.count("column 'poem'") == 1
    assert list(map(str, notes.summary())) == [
        "1 empty or null text(s) are skipped.",
        "3 record(s) have the key 'title', which is not used.",
    ]


@pytest.mark.skipif("TOKENLOOM_DATA" not in os.environ, reason="TOKENLOOM_DATA is not set")
def test_real_files():
    folder = Path(os.environ["TOKENLOOM_DATA"], "text")
    for name, count, start in [("poems-zh.csv", 4586, "车遥遥兮"), ("poems-tang.json", 1000, "秦川雄帝宅")]:
        texts = ["".join(document.pieces) for document in read_documents([folder / name])]
        assert len(texts) == count
        assert texts[0].startswith(start)
    with pytest.raises(InputError, match=r"(?s)--data\.column.*instruction: 'Evaluate"):
        next(read_documents([folder / "instructions.json"]))
