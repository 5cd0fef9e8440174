"""A user's own multiple-choice and exact-match files: reading them, scoring them, and picking a checkpoint by them."""

import json

import pandas as pd
import pytest
from helpers import metrics, outcome, saved_steps, tiny, write_jsonl
from robots import reaching, tiny_policy
from scripted import scripted

from tokenloom import InputError, evaluate_questions, find_checkpoint, load, train, write_report
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.questions import read_questions
from tokenloom.text.fit import fit_bpe

CHOICES = ["it's red", "blue, dark", "7"]
LABELLED = [{"text": text, "label": label} for text, label in zip(CHOICES, "ABC", strict=True)]


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(path, notes=None):
    return [(each.prompt, each.choices, each.answers) for each in read_questions(path, None, notes or Notes())]


LAYOUTS = {
    "index": lambda n: {"question": "Q", "choices": CHOICES, "answer": n},
    "from one": lambda n: {"question": "Q", "choices": CHOICES, "answer": n + 1},
    "text": lambda n: {"Prompt": "Q", "options": CHOICES, "target": CHOICES[n]},
    "hellaswag": lambda n: {"ctx": "Q", "endings": CHOICES, "label": str(n)},
    "arc": lambda n: {"question": "Q", "choices": {"text": CHOICES, "label": list("123")}, "answerKey": "123"[n]},
    "stem": lambda n: {"question": {"stem": "Q", "choices": LABELLED}, "answerKey": "ABC"[n]},
    "lettered": lambda n: {"题目": "Q", "options": [f"{c['label']}. {c['text']}" for c in LABELLED], "答案": "ABC"[n]},
    "object": lambda n: {"question": "Q", "options": dict(zip("ABC", CHOICES, strict=True)), "answer": "ABC"[n]},
    "columns": lambda n: {"question": "Q", **dict(zip("ABCD", [*CHOICES, ""], strict=True)), "answer": f"({'abc'[n]})"},
    "numbered": lambda n: {"goal": "Q", **{f"Option {k + 1}": text for k, text in enumerate(CHOICES)}, "gold": n + 1},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_questions_in_each_format(tmp_path, layout):
    records = list(map(LAYOUTS[layout], (2, 0, 1)))
    expected = [("Q", tuple(CHOICES), (CHOICES[n],)) for n in (2, 0, 1)]
    pd.DataFrame(records).to_parquet(tmp_path / "a.parquet")
    assert read(save(tmp_path / "a.jsonl", records)) == read(tmp_path / "a.parquet") == expected
    if layout not in ("arc", "stem", "object"):
        pd.DataFrame(records).to_csv(tmp_path / "python.csv", sep=";")
        pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "numpy.csv")
        assert read(tmp_path / "python.csv") == read(tmp_path / "numpy.csv") == expected


def test_an_answer_that_reads_in_two_ways_is_named_and_so_is_an_unused_key(tmp_path):
    notes, record = Notes(), {"question": "1+1", "choices": ["2", "3", "4"], "answer": 2, "hint": "even"}
    assert read(save(tmp_path / "a.jsonl", [record]), notes)[0][2] == ("4",)
    said = " ".join(str(note) for note in notes.summary() if note.warning)
    assert "counted from 0, but could also be its number" in said and "'hint'" in said
    assert read(save(tmp_path / "a.jsonl", [record | {"answer": "A"}]))[0][2] == ("2",)
    assert read(save(tmp_path / "a.jsonl", [record | {"answer": "2"}]))[0][2] == ("2",)


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"choices": CHOICES, "answer": 0}, "no question"),
        ({"question": "Q", "choices": CHOICES}, "no answer"),
        ({"question": "Q", "choices": CHOICES, "answer": 3}, "names none of its choices"),
        ({"question": "Q", "choices": CHOICES, "answer": -1}, "names none of its choices"),
        ({"question": "Q", "choices": "red or blue", "answer": 0}, "must be a list"),
        ({"question": "Q", "choices": ["a", " "], "answer": 0}, "is empty"),
        ({"question": "Q", "choices": ["a", {"b": 1}], "answer": 0}, "where text is expected"),
        ({"question": "Q", "choices": ["a"], "answer": 0}, "only one choice"),
        ({"question": "Q", "answer": True}, "is no text"),
        ("text", "expected an object"),
    ],
)
def test_a_bad_record_is_refused_by_its_line_before_any_training(tmp_path, corpus, record, problem):
    path = save(tmp_path / "a.jsonl", [LAYOUTS["index"](0), record])
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{problem}"):
        train(tiny(tmp_path / "run", corpus, {"questions.path": path}))
    assert not (tmp_path / "run/data").exists()


def test_what_counts_as_right(tmp_path):
    model = scripted(
        {"Sky:": " blue\nmore", "Sum:": "\n42", "Sea:": " blue sea", "天：": "蓝", "User:\nSun?\n\nAssistant:\n": "hot"}
    )

    def accuracy(record, **options):
        return evaluate_questions(model, save(tmp_path / "a.jsonl", [record]), **options)["question_accuracy"]

    assert accuracy({"question": "Sky:", "answer": "blue"}) == accuracy({"question": "Sum: ", "answer": 42}) == 1
    assert accuracy({"question": "Sky:", "answers": ["azure", "blue\nmore"]}) == 1
    assert accuracy({"question": "Sea:", "answer": "blue"}) == accuracy({"question": "Sky:", "answer": "Blue"}) == 0
    for question, choices in {"Sky:": ["r", "blue"], "Sky: ": ["r", "blue"], "天：": ["a", "蓝"]}.items():
        assert [accuracy({"question": question, "choices": choices, "answer": each}) for each in "AB"] == [0, 1]
    with pytest.raises(InputError, match=r"--questions\.encoding 'x' is unknown"):
        accuracy({"question": "Sky:", "answer": "blue"}, encoding="x")
    for record in ({"question": "Sun?", "answer": "hot"}, {"question": "Sun?", "choices": ["a", "hot"], "answer": "B"}):
        assert (accuracy(record, apply_chat_template=True), accuracy(record)) == (1, 0)


def test_a_token_may_span_the_question_and_its_answer(tmp_path):
    tokenizer = fit_bpe(["问，首都是巴黎"] * 9 + ["京"] * 2, 400)
    assert len(tokenizer.encode("首都是巴黎")) == 1
    model = scripted({"问，": "首都是巴黎"}, tokenizer)
    for record, right in [
        ({"choices": ["京", "巴黎"], "answer": "B"}, 1),
        ({"choices": ["京", "巴黎"], "answer": "A"}, 0),
        ({"answer": "巴黎"}, 1),
        ({"answer": "巴黎", "question": "问，首都"}, 0),
    ]:
        path = save(tmp_path / "a.jsonl", [{"question": "问，首都是"} | record])
        assert evaluate_questions(model, path) == {"question_accuracy": right}


def test_a_run_scores_them_on_any_workers_and_keeps_its_best_and_its_weights(tmp_path, corpus, command):
    words = ["cat", "dog", "tree", "red", "a", "old", "sees"]
    pairs = [(a, b) for a in words for b in words if a != b]
    quiz = save(tmp_path / "quiz.jsonl", [{"question": f"the {a}", "choices": [a, b], "answer": "B"} for a, b in pairs])
    exact = save(tmp_path / "my words.jsonl", [{"question": "the", "answer": "cat"}])
    changes = {"train.steps": 12, "validation.every": 2, "checkpoint.keep": 1, "optimizer.lr": 0.1}
    train(tiny(tmp_path / "plain", corpus, changes))
    for workers in (1, 2):
        train(tiny(tmp_path / str(workers), corpus, changes | {"questions.path": [quiz, exact], "workers": workers}))
    run = tmp_path / "2"
    assert outcome(run) == outcome(tmp_path / "1") and outcome(run)[1] == outcome(tmp_path / "plain")[1]

    lines = [line for line in metrics(run) if "question_accuracy" in line]
    best = max(lines, key=lambda line: line["question_accuracy"])
    assert len(lines) == 6 and len({line["question_accuracy"] for line in lines}) > 1
    assert best["step"] in saved_steps(run) and best["step"] != 12
    assert find_checkpoint(run / "checkpoints", "best:question_accuracy").step == best["step"]
    printed = command("eval", run, "--rule", "best:question_accuracy", "--questions.path", quiz, exact, "--json")[1]
    assert json.loads(printed) == {key: value for key, value in best.items() if key.startswith("question")}
    assert best["question_accuracy"] == (best["question_accuracy/quiz"] + best["question_accuracy/my_words"]) / 2
    write_report([run], tmp_path / "report.html")
    assert "Question accuracy: quiz" in (tmp_path / "report.html").read_text()


def test_a_run_on_chats_asks_them_in_its_template(tmp_path):
    chats = save(tmp_path / "chats.jsonl", [{"prompt": word, "completion": word * 2} for word in "abab" * 5])
    quiz = save(tmp_path / "quiz.jsonl", [{"question": word, "answer": word * 2} for word in "ab"])
    changes = {"train.steps": 70, "validation.every": 0, "model.context": 32, "model.dropout": 0, "model.width": 32}
    changes["tokenizer.kind"] = "byte"
    context = train(tiny(tmp_path / "run", chats, changes | {"questions.path": quiz}))
    assert (
        context.metrics["question_accuracy"]
        == 1
        > evaluate_questions(load(tmp_path / "run"), quiz)["question_accuracy"]
    )


def test_what_cannot_be_scored_is_refused_and_a_leak_is_named(tmp_path, corpus, caplog):
    quiz = save(tmp_path / "quiz.jsonl", [{"question": "the Ω", "answer": "a"}])
    with pytest.raises(InputError, match=r"quiz\.jsonl, line 1: .*Ω"):
        train(tiny(tmp_path / "run", corpus, {"questions.path": quiz}))
    with pytest.raises(InputError, match="settings of questions are for"):
        train(tiny_policy(tmp_path / "policy", reaching(tmp_path / "reach.jsonl", 4), {"questions.path": quiz}))
    assert "lies in the training data" not in caplog.text
    (data := tmp_path / "data").mkdir()
    write_jsonl(data / "a.jsonl", ["the cat sees a dog"] * 30)
    quiz = save(data / "quiz.jsonl", [{"question": "the", "answer": "a", "text": "the a"}])
    train(tiny(tmp_path / "leak", data, {"questions.path": quiz, "train.steps": 2}))
    assert "quiz.jsonl lies in the training data" in caplog.text


def test_a_column_that_only_looks_like_a_choice_is_named(tmp_path):
    notes = Notes()
    read(save(tmp_path / "a.jsonl", [{"n": 1, "question": "Q", "A": "red", "B": "blue", "answer": "B"}]), notes)
    (note,) = notes.summary()
    assert note.warning and "the column 'n', which is read as a choice" in note.text
