"""Validation files validate, test files are left out, and no other name of a file matters."""

import math

import pytest
from helpers import metrics, outcome, sentences, tiny
from robots import reaching, tiny_policy
from shown import save, show

from tokenloom import InputError, evaluate, train
from tokenloom.data.store import Store

KINDS = {"text": lambda text: {"text": text}, "chat": lambda text: {"prompt": "q", "completion": text}}
AUTOMATIC = {"data.validation": None}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl val.jsonl test.jsonl",
        "data/train-00000-of-00001.jsonl data/validation-00000-of-00001.jsonl data/test-00000-of-00001.jsonl",
        "train/0.jsonl dev/0.jsonl test/0.jsonl",
        "qa_train_sft.jsonl qa.valid.jsonl QaTest.jsonl",
        "corpus.jsonl eval.jsonl test.jsonl",
        "extra.jsonl validation_matched.jsonl test-00000-of-00001-ab12cd.jsonl",
    ],
)
def test_split_files_are_recognised_by_name(tmp_path, kind, names):
    for name, text in zip(names.split(), ("learn", "check", "secret"), strict=True):
        save(tmp_path / name, [KINDS[kind](text)] * 20)
    (tmp_path / "README.md").write_text("A data set.")
    shown = show(tmp_path, AUTOMATIC)
    assert shown.scored == ["learn"] * 20 and shown.count("named as held-out") == 1
    assert shown.count("are the validation split") == 1
    assert show(tmp_path, AUTOMATIC, "validation").scored == ["check"] * 20
    assert {"learn", "check", "secret"} <= set(show(tmp_path, {"data.split_files": False}).scored)
    assert show(tmp_path / name).scored == ["secret"] * 20  # A file that is named by itself is trained on.


def test_documents_about_testing_are_documents(tmp_path):
    names = ["index.md", "testing.md", "dev/setup.md", "dev-tools/link-training.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    shown = show(tmp_path)
    assert sorted(shown.scored) == sorted(names) and shown.count("'testing.md', have names like") == 1


def test_plain_text_splits_and_the_card_of_a_data_set(tmp_path):
    for name in ("corpus", "valid", "test"):
        (tmp_path / f"{name}.txt").write_text(name)
    assert (show(tmp_path).scored, show(tmp_path, split="validation").scored) == (["corpus"], ["valid"])
    save(tmp_path / "hub/data/train-00000-of-00001.jsonl", [{"text": "row"}])
    (tmp_path / "hub/README.md").write_text("A card.")
    assert show(tmp_path / "hub").scored == ["row"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_validation_path_is_all_that_is_held_out(tmp_path, kind):
    save(tmp_path / "all.jsonl", [KINDS[kind]("learn")] * 20)
    changes = AUTOMATIC | {"data.validation_path": save(tmp_path / "mine.jsonl", [KINDS[kind]("check")] * 3)}
    assert show(tmp_path, changes).scored == ["learn"] * 20
    assert show(tmp_path, changes, "validation").scored == ["check"] * 3
    with pytest.raises(InputError, match="nothing is left to train on"):
        show(tmp_path / "mine.jsonl", changes)


def test_a_resume_notices_other_validation_data(tmp_path, corpus):
    changes = {"data.validation_path": save(tmp_path / "held.jsonl", ["the cat."])}
    train(tiny(tmp_path / "run", corpus, changes | {"stop_at": 2}))
    save(tmp_path / "held.jsonl", ["the dog."])
    with pytest.raises(InputError, match="the data has changed"):
        train(tiny(tmp_path / "run", corpus, changes))


def test_a_validation_path_of_episodes(tmp_path):
    data, held = reaching(tmp_path / "a.jsonl", 5), reaching(tmp_path / "b.jsonl", 2)
    train(tiny_policy(tmp_path / "run", data, {"data.validation_path": held, "train.steps": 2}))
    store = Store.open(tmp_path / "run/data")
    assert (store.count("train", "documents"), store.count("validation", "documents")) == (5, 2)
    assert evaluate(tmp_path / "run").loss == pytest.approx(evaluate(tmp_path / "run", held).loss)


def test_each_source_of_a_mixture_has_its_validation_loss(tmp_path):
    held = save(tmp_path / "held.jsonl", [{"text": "ab" * 30}])
    mix = [
        {"path": save(tmp_path / "words.jsonl", [{"text": text} for text in sentences(60)])},
        {"path": save(tmp_path / "pairs.jsonl", [{"text": "ab" * 50}] * 5), "validation_path": held},
    ]
    changes = {"data.mix": mix, "validation.tokens": 10_000}
    train(tiny(tmp_path / "one", None, changes))
    train(tiny(tmp_path / "two", None, changes | {"workers": 2}))
    line, store = metrics(tmp_path / "one")[-1], Store.open(tmp_path / "one/data")
    assert line["val_loss/pairs"] == pytest.approx(evaluate(tmp_path / "one", held).loss, abs=1e-5)
    total = sum(
        line[f"val_loss/{name}"] * store.counts(n, "validation").tokens for n, name in enumerate(["words", "pairs"])
    )
    assert math.isclose(total / line["val_tokens"], line["val_loss"], abs_tol=1e-5)
    assert outcome(tmp_path / "one") == outcome(tmp_path / "two")


def test_renaming_chat_files_changes_nothing(tmp_path):
    parts = [[KINDS["chat"](text) for text in sentences(15, seed)] for seed in range(3)]
    for folder, names in {"one": "abc", "two": "cab"}.items():
        for name, records in zip(names, parts, strict=True):
            save(tmp_path / folder / f"{name}.jsonl", records)
    for split in ("train", "validation"):
        assert show(tmp_path / "one", AUTOMATIC, split).ids == show(tmp_path / "two", AUTOMATIC, split).ids
    by_name = show(tmp_path / "two", {"data.file_order": "name"})
    assert by_name.scored == [record["completion"] for number in (1, 2, 0) for record in parts[number]]


def test_renaming_episode_files_changes_nothing(tmp_path):
    episodes = reaching(tmp_path / "all.jsonl", 4).read_text().splitlines()
    for folder, names in {"one": "abcd", "two": "dcab"}.items():
        (tmp_path / folder).mkdir()
        for name, episode in zip(names, episodes, strict=True):
            (tmp_path / folder / f"{name}.jsonl").write_text(episode)
        train(tiny_policy(tmp_path / f"run-{folder}", tmp_path / folder, {"train.steps": 2}))
    assert outcome(tmp_path / "run-one") == outcome(tmp_path / "run-two")
