"""Whatever a data set holds is used, or reported with a count, or refused."""

import json

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from helpers import tiny
from shown import END, assistant, exchange, save, show, user

from tokenloom import InputError, train
from tokenloom.data.chat.dataset import ChatDataset
from tokenloom.data.store import Store


def test_a_key_that_nobody_foresaw_is_counted_at_every_level(tmp_path):
    turns = [user([{"type": "text", "text": "a", "tone": "dry"}]), assistant("b", footnote="see c", id="m1")]
    shown = show(
        save(tmp_path / "a.jsonl", [{"messages": turns, "critique": "weak", "created_at": 5, "blank": ""}] * 2)
    )
    assert sorted(shown.warnings) == [
        "2 content part(s) have the key 'tone', which is not used.",
        "2 message(s) have the key 'footnote', which is not used.",
        "2 record(s) have the key 'critique', which is not used.",
    ]
    assert shown.count("bookkeeping keys 'id', 'created_at'") == 4


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_the_other_columns_of_a_text_are_counted(tmp_path, suffix):
    rows = [{"text": f"body {n}", "title": "head", "url": "x"} for n in range(3)]
    save(tmp_path / "a.jsonl", rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    shown = show(tmp_path / f"a.{suffix}")
    assert shown.warnings == ["3 record(s) have the key 'title', which is not used."] and shown.count("'url'") == 3


def test_turns_that_cannot_be_scored_are_counted(tmp_path):
    chats = [[assistant("Hi!"), user("a"), assistant("b"), user("Thanks")], [user("Anyone?")]]
    shown = show(save(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats]))
    assert shown.scored == ["b"]
    assert [shown.count(each) for each in ("open their", "after the last scored", "no assistant turn")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("name", "lines", "kept"),
    [
        ("a.jsonl", ['{"text": "a"}', '{"text": "cut', '{"text": "b"}'], ["a", "b"]),
        ("a.jsonl", ['{"text": "a"}', '{"text": 5}', '{"text": "b"}'], ["a", "b"]),
        ("a.csv", ["id,text", "1,too,wide", "2,a", "3,b", "4,c"], ["a", "b", "c"]),
        ("a.jsonl", ['{"prompt": "q", "output": "a"}', '{"prompt": "q"}'], ["a"]),
        ("a.jsonl", ['{"prompt": "q", "output": "a"}', '{"messages": [{"role": "elf", "content": ""}]}'], ["a"]),
    ],
)
def test_a_bad_record_names_its_line_or_is_skipped_and_counted(tmp_path, name, lines, kept):
    (tmp_path / name).write_text("\n".join(lines))
    with pytest.raises(InputError, match=rf"{name}, line 2: .*--data.skip-bad-records"):
        show(tmp_path / name)
    shown = show(tmp_path / name, {"data.skip_bad_records": True})
    assert sorted(shown.scored) == kept and shown.count(rf"(?s)bad record.*{name}, line 2") == 1


def test_a_record_that_the_template_refuses_can_be_skipped(tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ raise_exception('No.') if m.role == 'system' else m.content }}{{ eos_token }}"
        "{% endfor %}"
    )
    records = [{"prompt": "q", "output": "a"}, {"prompt": "q", "output": "b", "system": "s"}]
    changes = {"tokenizer.chat_template": tmp_path / "t.jinja"}
    with pytest.raises(InputError, match="line 2: the model's chat template refuses it: No"):
        show(save(tmp_path / "a.jsonl", records), changes)
    assert show(tmp_path / "a.jsonl", changes | {"data.skip_bad_records": True}).scored == ["a"]


def test_every_launch_repeats_the_warnings(tmp_path, caplog):
    data = save(tmp_path / "a.jsonl", [{"prompt": "q", "output": "a", "hint": "h"}] * 7)
    for stop in (1, 2):
        caplog.clear()
        train(tiny(tmp_path / "run", data, {"model.context": None, "stop_at": stop}))
        assert "7 record(s) have the key 'hint'" in caplog.text


def test_a_quote_that_may_swallow_rows_of_a_csv_names_its_line(tmp_path, caplog):
    (tmp_path / "a.csv").write_text('id,text\n7,"Open up\n8,the middle\n9,a disk of 3"\n')
    show(tmp_path / "a.csv")
    assert "a.csv, line 2: a quote opens a field" in caplog.text


@pytest.mark.parametrize("ids", [(7, 8, 9, 10), ("a1f", "7bc", "Why not?", "x")])
def test_a_stray_quote_does_not_swallow_rows(tmp_path, ids):
    name = "a.tsv"
    rows = 'id\ttext\n{}\t"Open up\n{}\tthe middle\n{}\ta disk of 3"\n{}\tthe end\n'.format(*ids)
    (tmp_path / name).write_text(rows)
    with pytest.raises(InputError, match="line 2: a quote opens a field"):
        show(tmp_path / name)
    (tmp_path / name).write_text(rows.replace('"Open up', '"""Open up"'))  # As the message advises.
    assert sorted(show(tmp_path / name).scored) == ['"Open up', 'a disk of 3"', "the end", "the middle"]


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.csv", 'id,text\n1,"Dear all\nwell, hello"\n', "Dear all\nwell, hello"),
        ("a.csv", 'tag,text\nspam,"Dear all\nwell, hello"\n', "Dear all\nwell, hello"),
        ("a.tsv", 'name\ttext\nf\t"def f():\n\treturn"\n', "def f():\n\treturn"),
    ],
)
def test_a_quoted_field_may_span_lines(tmp_path, name, content, text, caplog):
    (tmp_path / name).write_text(content)
    assert show(tmp_path / name).scored == [text] and "a quote opens" not in caplog.text


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_a_data_set_that_was_saved_to_disk(tmp_path, writer):
    for name, texts in {"train/data-0": ["one", "two"], "train/cache-1f": ["x"], "validation/data-0": ["six"]}.items():
        table, path = pyarrow.table({"text": texts}), tmp_path / f"{name}.arrow"
        path.parent.mkdir(exist_ok=True)
        with writer(str(path), table.schema) as file:
            file.write_table(table)
        path.with_name("dataset_info.json").write_text('{"description": "A set of texts"}')
        path.with_name("state.json").write_text(json.dumps({"_fingerprint": "abc"}))
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "validation"]}')
    assert sorted(show(tmp_path).scored) == ["one", "two"] and show(tmp_path, split="validation").scored == ["six"]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="not an Arrow file"):
        show(path)


def test_plain_text_is_mixed_with_chats(tmp_path):
    save(tmp_path / "set/a.jsonl", [{"text": "A note."}, {"prompt": "q", "output": "a"}])
    (tmp_path / "set/b.txt").write_text("A page.")
    expected = [f"{END}[[A note.{END}]]", f"{END}[[A page.{END}]]", exchange("q", "a")]
    assert sorted(show(tmp_path / "set").texts) == expected
    mix = [{"path": tmp_path / "set/b.txt"}, {"path": tmp_path / "set/a.jsonl"}]
    assert sorted(show(None, {"data.mix": mix}).texts) == expected


def test_a_long_text_among_chats_is_trained_on_whole(tmp_path):
    save(tmp_path / "set/a.jsonl", [{"prompt": "q", "output": "a"}])
    (tmp_path / "set/b.txt").write_text(text := " ".join(map(str, range(500))))
    changes = {"tokenizer.kind": "byte", "model.context": 40, "data.validation": 0.0, "train.steps": 4}
    train(tiny(tmp_path / "run", tmp_path / "set", changes))
    examples = ChatDataset(Store.open(tmp_path / "run/data"), "train", 40)
    scored = [examples[n].ids[1:][examples[n].scored[1:]].tolist() for n in range(len(examples))]
    scored.remove([ord("a"), 256])
    assert [token for ids in scored for token in ids] == [*text.encode(), 256]
    assert (examples.truncated, examples.dropped, examples.lengths.max()) == (0, 0, 40)


def test_windows_are_refused_for_chats(tmp_path):
    data = save(tmp_path / "a.jsonl", [{"prompt": "q", "output": "a"}])
    with pytest.raises(InputError, match="not packed into windows"):
        show(data, {"data.packing": "windows"})
    assert show(data, {"data.packing": "documents"}).scored == ["a"]


def test_the_keys_of_a_call_a_speakers_name_and_a_named_columns_siblings_are_counted(tmp_path):
    calls = [{"function": {"name": "f"}, "params": {"x": 1}, "timeout": 5}]
    shown = show(save(tmp_path / "a.jsonl", [{"messages": [user("a", name="Kim"), assistant("", tool_calls=calls)]}]))
    assert shown.scored == ['{"name": "f", "arguments": {"x": 1}}']
    assert shown.count("tool call.s. have the key 'timeout'") == shown.count("name.s. of speakers") == 1
    nested = save(tmp_path / "b.jsonl", [{"r": {"q": "a", "a": "b", "hint": "c"}}])
    shown = show(nested, {"data.prompt_column": "r.q", "data.answer_column": "r.a"})
    assert shown.warnings == ["1 record(s) have the key 'r.hint', which is not used."]


@pytest.mark.parametrize("text", ["[INST] a [/INST] b", "<start_of_turn>user", "Look: <image>"])
def test_markers_in_plain_text_are_reported(tmp_path, text):
    assert len(show(save(tmp_path / "a.jsonl", [{"text": text}])).warnings) == 1


@pytest.mark.parametrize(
    "table",
    [{"prompt": {"0": "q"}, "completion": {"0": "a"}}, {"columns": ["text"], "index": [0], "data": [["a"]]}],
)
def test_other_orients_of_pandas_are_named(tmp_path, table):
    with pytest.raises(InputError, match="orient='records'"):
        show(save(tmp_path / "a.json", [table]))
