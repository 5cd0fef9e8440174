"""Each layout of a record is stored with the right ids and loss mask."""

import csv
import json
import math

import pyarrow
import pyarrow.parquet
import pytest
from shown import END, assistant, call, exchange, save, show, tool, user

from tokenloom import InputError


@pytest.fixture
def records(tmp_path):
    return lambda *records, **changes: show(save(tmp_path / "a.jsonl", records), changes)


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"loss_weight": 0.0},
        {"Loss-Weight": "0"},
        {"train": False},
        {"trainable": "false"},
        {"loss": False},
        {"loss_mask": 0},
        {"loss_scale": 0},
        {"masked": True},
    ],
    ids=str,
)
def test_a_turn_marked_as_not_to_train_on_is_context(records, mark):
    shown = records({"messages": [user("Tide?"), assistant("Low.", **mark), user("Sure?"), assistant("High.")]})
    assert shown.texts == [f"User:\nTide?\n\nAssistant:\nLow.{END}\n\n{exchange('Sure?', 'High.')}"]
    assert shown.count("context only") == 1 and not shown.warnings


def test_weights_that_cannot_be_honoured_are_reported(records):
    shown = records({"messages": [user("a", weight=1), assistant("b", weight=0.5)]})
    assert shown.scored == ["b"] and shown.count("other than 0 or 1") == shown.count("user turn.s. are marked") == 1
    with pytest.raises(InputError, match="line 1: message 1 has the key 'mask'"):
        records({"messages": [user("a"), assistant("b", mask=True)]})


@pytest.mark.parametrize(
    ("key", "no", "yes"), [("label", False, True), ("kto_tag", "FALSE", "TRUE"), ("label", 0, 1), ("label", -1, 1)]
)
def test_an_undesirable_answer_is_left_out_and_counted(records, key, no, yes):
    shown = records(
        *({"prompt": "Hi", "completion": text, key: label} for text, label in [("Go.", no), ("Hello.", yes)])
    )
    assert shown.scored == ["Hello."] and shown.count("undesirable") == 1 and len(shown.warnings) == 1


@pytest.mark.parametrize(("key", "labels"), [("label", [False, True, "unsure"]), ("weight", [0, 1, 0.5])])
def test_a_false_counts_among_other_labels(records, key, labels):
    shown = records(*({"prompt": "q", "completion": f"k{n}", key: label} for n, label in enumerate(labels)))
    assert shown.scored == ["k1", "k2"] and shown.count(f"'{key}', which is not used") == 1


def test_a_label_that_means_something_else_leaves_nothing_out(records):
    rows = [{"prompt": "Green?", "output": "No.", "label": False}, {"text": "A dull film.", "label": False}]
    assert records(*rows).scored == ["A dull film."]
    assert records(*rows, **{"data.keep_undesirable": True}).scored == ["No.", "A dull film."]
    assert records(rows[0], **{"data.answer_column": "label"}).scored == ["False"]


@pytest.mark.parametrize(
    "turn",
    [assistant([{"type": "text", "text": "b", "train": False}]), assistant("b", train_detail=[{"train": False}])],
)
def test_a_mark_on_a_part_of_a_turn_is_refused(records, turn):
    with pytest.raises(InputError, match="only whole turns"):
        records({"messages": [user("a"), turn]})


@pytest.mark.parametrize("answer", ["Human: hi\n\nAssistant: yo", json.dumps([user("hi"), assistant("yo")])])
def test_an_answer_that_spells_a_dialogue_is_the_answer(records, answer):
    assert records({"instruction": "Write a chat", "output": answer}).texts == [exchange("Write a chat", answer)]


def test_a_comment_with_its_author_is_no_chat(records):
    assert records({"user": "kim", "reply": "That is a fine point."}).scored == ["That is a fine point."]


def test_anthropics_tool_results(records):
    use, result = {"type": "tool_use", "id": "t", "name": "f", "input": {}}, {"type": "tool_result", "tool_use_id": "t"}
    turns = [user("a"), assistant([use]), user([result | {"content": "sunny"}]), assistant("b")]
    assert records({"messages": turns}).texts[0].endswith(f"Tool:\nsunny\n\nAssistant:\n[[b{END}]]")


def test_pairs_that_compare_nothing_are_counted(records):
    apart = {"chosen": [user("a"), assistant("x")], "rejected": [user("b"), assistant("y")]}
    shown = records({"prompt": "q", "chosen": "a", "rejected": "a"}, apart)
    assert shown.count("same answer") == shown.count("different prompts") == 1


def test_a_label_of_classes_leaves_nothing_out(records):
    shown = records(*({"prompt": "Kind?", "completion": f"k{label}", "label": label} for label in range(3)))
    assert shown.scored == ["k0", "k1", "k2"] and shown.count("'label', which is not used") == 3


@pytest.mark.parametrize("spell", [list, json.dumps, repr])
def test_history_comes_first(records, spell):
    record = {"instruction": "Now?", "output": "Dusk.", "system": "Be brief.", "history": spell([["Time?", "Noon."]])}
    assert records(record).texts == ["System:\nBe brief.\n\n" + exchange("Time?", "Noon.", "Now?", "Dusk.")]


@pytest.mark.parametrize(
    "keys",
    ["input output", "question answer", "query response", "problem solution", "inputs targets", "source target"],
)
def test_usual_pairs_of_keys_are_a_prompt_and_an_answer(records, keys):
    shown = records(dict(zip(keys.split(), ("Salt?", "A pinch of it, and no more than that."), strict=True)))
    assert shown.texts == [exchange("Salt?", "A pinch of it, and no more than that.")] and not shown.warnings


def test_nan_is_an_empty_field(records):
    record = {"instruction": "Wave", "input": math.nan, "system": math.nan, "history": math.nan, "output": "o/"}
    assert records(record).texts == [exchange("Wave", "o/")]
    assert "nan" not in records(record | {"history": [["a", math.nan]]}).texts[0]
    assert records({"text": math.nan}, {"text": "one"}).scored == ["one"]
    with pytest.raises(InputError, match="line 2: it has no output"):
        records(record, record | {"output": math.nan})


def test_a_blank_answer_is_reported(records):
    shown = records({"prompt": "a", "output": ""})
    assert shown.scored == [""] and shown.warnings == ["1 assistant turn(s) are blank, and are kept that way."]


def test_a_tables_padding_is_not_trained_on(tmp_path):
    chats = [
        {
            "messages": [user("Tea"), assistant(None, tool_calls=[call("boil", ml="300")])],
            "tools": [tool("boil", "ml")],
        },
        {"messages": [user("Dim"), assistant("Ok", tool_calls=[call("lamp", at="5")])], "tools": [tool("lamp", "at")]},
    ]
    table = pyarrow.Table.from_pylist(chats)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert "null" in json.dumps(table.to_pylist()[0]["tools"])
    clean = show(save(tmp_path / "a.jsonl", chats))
    assert clean.scored[0] == '{"name": "boil", "arguments": {"ml": "300"}}'
    assert show(tmp_path / "a.parquet").ids == show(save(tmp_path / "padded.jsonl", table.to_pylist())).ids == clean.ids


def test_padding_is_removed_from_calls_without_tool_definitions(tmp_path):
    calls = [call("boil", ml="300"), call("lamp", at="5")]
    chats = [{"messages": [user("Go"), assistant("", tool_calls=[each])]} for each in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), tmp_path / "a.parquet")
    assert show(tmp_path / "a.parquet").scored == [json.dumps(each["function"]) for each in calls]


def test_a_null_that_the_tool_declares_is_kept(records):
    chat = {"messages": [user("a"), assistant("", tool_calls=[call("f", x=None)])], "tools": [tool("f", "x")]}
    assert records(chat).scored == ['{"name": "f", "arguments": {"x": null}}']


@pytest.mark.parametrize(
    "turn",
    [
        assistant("9", reasoning_content="Three threes."),
        assistant("9", reasoning="Three threes."),
        assistant("9", thinking="Three threes."),
        assistant([{"type": "reasoning", "value": "Three threes."}, {"type": "text", "value": "9"}]),
        assistant([{"type": "thinking", "thinking": "Three threes."}, {"type": "text", "text": "9"}]),
    ],
    ids=str,
)
def test_reasoning_is_trained_on_under_the_default_template(records, turn):
    shown = records({"messages": [user("3x3?"), turn]})
    assert shown.texts == [exchange("3x3?", "<think>\nThree threes.\n</think>\n\n9")] and not shown.warnings


CALLS = [{"name": "ring", "arguments": {"bell": "a"}}, {"name": "ring", "arguments": {"bell": "b"}}]


@pytest.mark.parametrize(
    "turns",
    [
        [{"from": "function_call", "value": json.dumps(CALLS)}],
        [{"role": "tool_call", "content": json.dumps(each)} for each in CALLS],
        [assistant([{"type": "tool_call", "value": json.dumps(each)} for each in CALLS])],
        [assistant([{"type": "tool_use", "name": "ring", "input": each["arguments"]} for each in CALLS])],
        [assistant(None, tool_calls=CALLS)],
    ],
    ids=["function_call", "tool_call", "parts", "tool_use", "flat"],
)
def test_each_spelling_of_tool_calls(records, turns):
    result = {"from": "observation", "value": {"rung": 2}}
    bare = json.dumps([tool("ring", "bell")["function"]])
    shown = records({"conversations": [user("Ring"), *turns, result, assistant("Done")], "tools": bare})
    calls = "".join(map(json.dumps, CALLS))
    assert shown.texts == [
        f"Tools:\n{json.dumps([tool('ring', 'bell')])}\n\n{exchange('Ring', calls)}\n\n"
        f'Tool:\n{{"rung": 2}}\n\nAssistant:\n[[Done{END}]]'
    ]


EARLIER = [user("Hi"), assistant("Hello"), user("Bye")]
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Bye\n\nAssistant:"


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": f"{TRANSCRIPT} Farewell", "rejected": f"{TRANSCRIPT} No"},
        {"prompt": TRANSCRIPT, "chosen": "Farewell", "rejected": "No"},
        {"chosen_messages": [*EARLIER, assistant("Farewell")], "rejected_messages": [*EARLIER, assistant("No")]},
        {"conversations": EARLIER, "chosen": {"from": "gpt", "value": "Farewell"}, "rejected": assistant("No")},
        {"messages": [*EARLIER, assistant("Farewell")], "rejected_response": "No"},
        {"instruction": "Bye", "history": [["Hi", "Hello"]], "chosen": "Farewell", "rejected": "No"},
        {
            "input": {"messages": EARLIER, "tools": []},
            "preferred_output": [assistant("Farewell")],
            "non_preferred_output": [assistant("No")],
        },
    ],
    ids=lambda record: " ".join(record),
)
def test_each_preference_layout(records, record):
    opening = f"User:\nHi\n\nAssistant:\nHello{END}\n\n"
    shown = records(record)
    assert shown.texts == [opening + exchange("Bye", "Farewell"), opening + exchange("Bye", "No")]
    assert shown.summary["kind"] == "preference" and not shown.warnings
    as_chat = records(record, **{"data.kind": "chat"})
    assert as_chat.scored[-1] == "Farewell" and as_chat.count("(rejected|non_preferred).*not used") == 1


def test_media_is_reported_or_refused(records):
    shown = records({"messages": [user("<image>Who?"), assistant("Ada")], "images": ["ada.png"]})
    assert shown.scored == ["Ada"] and shown.count("placeholder") == shown.count("'images'") == 1
    with pytest.raises(InputError, match=r"'image_url'\. Only text"):
        records({"messages": [user([{"type": "image_url", "value": "a.png"}]), assistant("Ada")]})


def test_columns_are_named_where_no_layout_fits(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Frage", "Gut", "Schlecht"], ["Wo", "Hier", "Weg"]])
    named = {"data.prompt_column": "frage", "data.answer_column": "Gut"}
    shown = show(tmp_path / "a.csv", named)
    assert shown.texts == [exchange("Wo", "Hier")] and shown.count("'Schlecht'") == 1
    assert show(tmp_path / "a.csv", named | {"data.rejected_column": "Schlecht"}).scored == ["Hier", "Weg"]
    with pytest.raises(InputError, match=r"--data.answer-column.*'Frage', 'Gut'"):
        show(tmp_path / "a.csv", {"data.kind": "chat"})
    with pytest.raises(InputError, match=r"no column 'Gutt'\. Did you mean Gut"):
        show(tmp_path / "a.csv", named | {"data.answer_column": "Gutt"})


def test_nested_columns_are_named_with_dots(records):
    named = {"data.prompt_column": "item.q", "data.answer_column": "item.a"}
    assert records({"item": {"q": "Wo", "a": "Hier"}}, **named).texts == [exchange("Wo", "Hier")]
