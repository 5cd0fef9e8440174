"""Stopping and going on, and changing one's mind in between."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import contents, flags, metrics, outcome, saved_steps, sentences, tiny, write_jsonl

from tokenloom import InputError, evaluate, train
from tokenloom.tasks.objectives import next_token
from tokenloom.text.fit import fit_bpe

TEN = [np.random.default_rng(n).integers(12, size=3 + n) for n in range(10)]
# An epoch is three steps, of 4, 4 and 2 examples, and a step of 4 is micro-batches of 3 and 1.
THREE_EPOCHS = {"model.vocab_size": 12, "train.epochs": 3, "train.batch_size": 4, "train.micro_batch_size": 3}


@pytest.mark.parametrize("kind", ["gpt", "lstm"])
@pytest.mark.parametrize("stop", range(1, 9))
def test_a_run_stopped_after_any_step_equals_the_unbroken_one(tmp_path, kind, stop):
    def run(name, stops):
        ids = []

        def objective(model, batch):
            ids.extend(batch.indices)
            return next_token(model, batch)

        for stop_at in stops:
            changes = THREE_EPOCHS | {"model.kind": kind, "stop_at": stop_at}
            train(tiny(tmp_path / name, changes=changes), examples=TEN, objective=objective)
        return ids, outcome(tmp_path / name)

    ids, whole = run("whole", [None])
    assert run("parts", [stop, None]) == (ids, whole)
    epochs = np.reshape(ids, (3, 10))
    assert (np.sort(epochs) == np.arange(10)).all() and len(set(map(tuple, epochs))) == 3


def test_validation_samples_saves_and_loaders_leave_the_bits_alone(tmp_path, corpus, finished_run):
    busy = {"validation.every": 1, "samples.count": 3, "checkpoint.every": 1, "loader.workers": 1}
    for name, changes in {"busy": busy, "idle": {"validation.every": 0, "samples.count": 0}}.items():
        train(tiny(tmp_path / name, corpus, changes), callbacks=[lambda _: torch.rand(3)])
        assert outcome(tmp_path / name)[1] == outcome(finished_run)[1]


@pytest.fixture
def stopped(tmp_path, corpus):
    train(tiny(tmp_path / "run", corpus, {"stop_at": 3}))
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer.lr": 0.5}, "optimizer.lr: 0.025 -> 0.5"),
        ({"train.batch_size": 4}, "train.batch_size: 6 -> 4"),
        ({"train.micro_batch_size": 3}, "train.micro_batch_size: 2 -> 3"),
        ({"train.exact": False}, "train.exact: True -> False"),
        ({"threads": 2}, "threads: 1 -> 2"),
        ({"model.dropout": 0.0}, "model.dropout: 0.1 -> 0.0"),
        ({"schedule.kind": "cosine"}, "schedule.kind"),
        ({"data.validation": 0.3}, "data.validation: 0.1 -> 0.3"),
        ({"data.packing": "documents"}, "data.packing"),
        ({"train.steps": 2}, "3 steps are taken"),
    ],
)
def test_changed_settings_are_refused_with_the_difference_and_the_way_to_branch(stopped, corpus, changes, message):
    before = contents(stopped)
    with pytest.raises(InputError, match=r"--resume-from \S+step-00000003 --out") as refusal:
        train(tiny(stopped, corpus, changes))
    assert message in str(refusal.value) and contents(stopped) == before


def test_another_weight_in_a_mixture_is_refused(tmp_path, corpus):
    def mixed(weight):
        return tiny(tmp_path / "run", changes={"data.mix": [{"path": corpus, "weight": weight}, {"path": other}]})

    other = write_jsonl(tmp_path / "other.jsonl", sentences(40, seed=1))
    train(mixed(3).override({"stop_at": 1}))
    with pytest.raises(InputError, match=r"data.mix: .*weight 3.* -> .*weight 2"):
        train(mixed(2))


def test_one_changed_token_is_refused(stopped, corpus, tmp_path):
    (tmp_path / "new.jsonl").write_text(corpus.read_text().replace("cat", "hat", 1))
    before = contents(stopped)
    with pytest.raises(InputError, match="the data has changed"):
        train(tiny(stopped, tmp_path / "new.jsonl"))
    assert contents(stopped) == before
    train(tiny(tmp_path / "ids", changes=THREE_EPOCHS | {"stop_at": 1}), examples=TEN)
    with pytest.raises(InputError, match="the data has changed"):
        train(tiny(tmp_path / "ids", changes=THREE_EPOCHS), examples=[*TEN[:9], TEN[9][::-1]])


def test_two_swapped_ids_or_another_kind_of_tokenizer_are_refused(tmp_path, corpus):
    path = tmp_path / "tokenizer.json"
    fit_bpe(sentences(50), 280).backend.save(str(path))
    train(tiny(tmp_path / "run", corpus, {"tokenizer.path": path, "stop_at": 1}))
    stored = json.loads(path.read_text())
    vocab = stored["model"]["vocab"]
    vocab["Q"], vocab["Z"] = vocab["Z"], vocab["Q"]  # Neither is in the text, so no stored token changes.
    path.write_text(json.dumps(stored))
    for changes in ({"tokenizer.path": path}, {"tokenizer.kind": "byte"}):
        with pytest.raises(InputError, match=r"tokenizer differs"):
            train(tiny(tmp_path / "run", corpus, changes))


def test_a_moved_run_with_renamed_and_resaved_data_finishes_the_same(stopped, tmp_path, corpus, finished_run):
    (tmp_path / "else where").mkdir()
    data = write_jsonl(tmp_path / "else where/другой.jsonl", reversed(sentences(80)), key="body")
    run = stopped.rename(tmp_path / "else where/moved")
    harmless = {"checkpoint.every": 1, "checkpoint.keep": 1, "loader.prefetch": 5, "model.width": None}
    train(tiny(run, data, harmless))
    assert outcome(run) == outcome(finished_run) and evaluate(run) == evaluate(finished_run)


def test_another_pytorch_warns_and_goes_on(stopped, corpus, monkeypatch, caplog):
    monkeypatch.setattr(torch, "__version__", "9.9.0")
    assert train(tiny(stopped, corpus)).finished
    assert "PyTorch 9.9" in caplog.text and "bits may now differ" in caplog.text


@pytest.mark.parametrize("stop_at", [None, 13, 16])
def test_a_longer_budget_equals_a_run_planned_that_long(tmp_path, corpus, stop_at):
    automatic = {"schedule.warmup_steps": None, "checkpoint.keep": 1, "validation.patience": 50}
    run, planned = tmp_path / "run", tmp_path / "planned"
    train(tiny(run, corpus, automatic | {"train.steps": 20, "stop_at": stop_at}))
    shorter = outcome(run)
    train(tiny(run, corpus, automatic | {"train.steps": 30, "stop_at": 17}))
    train(tiny(run, corpus, automatic | {"train.steps": None}))  # The longer budget is now the stored one.
    train(tiny(planned, corpus, automatic | {"train.steps": 30}))
    assert outcome(run) == outcome(planned) and saved_steps(run) == saved_steps(planned)
    # The decay began at step 14. Before that, there is nothing to take back.
    assert [outcome(folder) for folder in run.glob("superseded/*")] == ([] if stop_at == 13 else [shorter])


def test_the_best_so_far_and_early_stopping_rewind(tmp_path):
    def run(name, steps):
        def objective(model, batch):
            """Validation is best at step 4, except in the decay of the shorter run."""
            if model.training:
                return next_token(model, batch)
            return torch.tensor(0.0 if steps == 20 and step[0] > 14 else 1.0 + (step[0] != 3)), 1

        step = [0]
        changes = {"model.vocab_size": 12, "train.steps": steps, "validation.patience": 5, "checkpoint.keep": 1}
        own = {"examples": TEN, "validation_examples": TEN[:1], "objective": objective}
        context = train(tiny(tmp_path / name, changes=changes), **own, callbacks=[lambda c: step.insert(0, c.step)])
        return context.step, saved_steps(tmp_path / name)

    assert run("run", 20) == (20, [4, 14, 16, 20])
    assert run("run", 60) == run("planned", 60) == (24, [4, 24])


@pytest.mark.parametrize(
    "changes", [{"schedule.kind": "cosine"}, {"schedule.warmup_steps": 0.25}, {"schedule.kind": "linear_with_warmup"}]
)
def test_a_budget_that_would_change_the_past_is_refused(tmp_path, corpus, changes):
    train(tiny(tmp_path / "run", corpus, changes))
    with pytest.raises(InputError, match=r"(?s)would change the rates already used.*--resume-from"):
        train(tiny(tmp_path / "run", corpus, changes | {"train.steps": 16}))


def test_a_constant_schedule_just_goes_on(tmp_path, corpus):
    for name, steps in [("run", 8), ("run", 12), ("planned", 12)]:
        train(tiny(tmp_path / name, corpus, {"schedule.kind": "constant_with_warmup", "train.steps": steps}))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "planned")


def test_a_longer_budget_needs_the_checkpoint_where_the_decay_began(tmp_path, corpus, finished_run):
    run = shutil.copytree(finished_run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/step-00000006")
    with pytest.raises(InputError, match="step 6, where the decay began, is gone"):
        train(tiny(run, corpus, {"train.steps": 12}))
    assert metrics(run) == metrics(finished_run)


def test_a_time_limit_stops_like_stop_at(tmp_path, corpus, finished_run, caplog):
    assert train(tiny(tmp_path / "run", corpus, {"stop_after_minutes": 1e-9})).step == 1
    assert "To go on, run: tokenloom train --out" in caplog.text
    train(tiny(tmp_path / "run", corpus))
    assert outcome(tmp_path / "run") == outcome(finished_run)


@pytest.mark.parametrize("schedule", [{"schedule.kind": "constant_with_warmup"}, {"schedule.decay_steps": 0}])
@pytest.mark.parametrize("last_loss", [0.0, 9.0])
def test_early_stopping_forgets_the_validation_that_ended_a_shorter_run(tmp_path, schedule, last_loss):
    def run(name, steps):
        def objective(model, batch):
            """Validation is best at step 8, but for step 6, where only the shorter run validates."""
            if model.training:
                return next_token(model, batch)
            return torch.tensor({4: 2.0, 6: last_loss, 8: 1.0 if last_loss == 0 else 3.0}.get(step[0] + 1, 3.0)), 1

        step = [0]
        changes = schedule | {"model.vocab_size": 12, "train.steps": steps, "validation.patience": 2}
        own = {"examples": TEN, "validation_examples": TEN[:1], "objective": objective}
        return train(tiny(tmp_path / name, changes=changes), **own, callbacks=[lambda c: step.insert(0, c.step)]).step

    assert run("run", 6) == 6
    assert run("run", 40) == run("planned", 40) == (16 if last_loss == 0 else 12)


@pytest.mark.parametrize("start", [6, 7])
def test_a_branch_begun_in_its_decay_can_be_extended_without_its_parent(tmp_path, corpus, start):
    train(tiny(tmp_path / "parent", corpus, {"stop_at": start}))
    branch = {"resume_from": tmp_path / "parent"}
    train(tiny(tmp_path / "planned", corpus, branch | {"train.steps": 16}))
    train(tiny(tmp_path / "run", corpus, branch))
    shorter = outcome(tmp_path / "run")
    shutil.rmtree(tmp_path / "parent")
    train(tiny(tmp_path / "run", corpus, branch | {"train.steps": 16}))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "planned")
    assert outcome(tmp_path / "run/superseded/step-00000008") == shorter
    assert not [*tmp_path.glob("run/earlier-*"), *tmp_path.glob("planned/checkpoints/branch-point")]


def test_milestones_outlive_a_launch_that_does_not_name_them(tmp_path, corpus):
    run = tmp_path / "run"
    train(tiny(run, corpus, {"checkpoint.keep_every": 2, "checkpoint.keep": 1, "stop_at": 5}))
    train(tiny(run, corpus, {"checkpoint.every": 1, "checkpoint.keep": 1}))
    assert {2, 4, 8} <= set(saved_steps(run)) and not {5, 7} & set(saved_steps(run))


def test_a_command_that_leaves_out_the_retention_deletes_nothing(tmp_path, corpus, command):
    run, every = tmp_path / "run", {"checkpoint.every": 1}
    assert command(*flags(run, corpus, every | {"checkpoint.keep": 0, "stop_at": 5}))[0] == 0
    assert command(*flags(run, corpus, every | {"stop_at": 7}))[0] == 0
    assert saved_steps(run) == [1, 2, 3, 4, 5, 6, 7]
    assert command(*flags(run, corpus, {"checkpoint.keep": 1}))[0] == 0
    assert 1 not in saved_steps(run)
