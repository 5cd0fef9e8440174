"""The loop's batches, its saves, and the places that a run can start from."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import contents, flags, metrics, outcome, saved_steps, sentences, tiny, write_jsonl

from tokenloom import BucketBatchSampler, InputError, ScheduleKind, evaluate, get_scheduler, load, train
from tokenloom.tasks.objectives import next_token
from tokenloom.text.fit import fit_chars


def spy(seen):
    def objective(model, batch):
        if model.training:
            seen.append(batch)
        return next_token(model, batch)

    return objective


@pytest.mark.parametrize("size", [{"train.batch_size": 6}, {"train.batch_tokens": 70}])
def test_the_loop_takes_the_batches_of_the_stand_alone_sampler(tmp_path, corpus, size):
    context = train(tiny(tmp_path / "run", corpus, {"data.packing": "documents", "train.seed": 4, "stop_at": 1} | size))
    lengths = context.batches.examples.lengths
    sampler = BucketBatchSampler(
        lengths, size.get("train.batch_size"), max_tokens=size.get("train.batch_tokens"), seed=4
    )
    sampler.set_epoch(2)
    for step, expected in enumerate(sampler, start=2 * len(sampler)):
        assert [index for batch in context.batches[step].batches.values() for index in batch.indices] == expected


@pytest.mark.parametrize("packing", ["windows", "documents"])
def test_a_mixture_follows_its_weights_and_has_no_epochs(tmp_path, packing):
    few, many = write_jsonl(tmp_path / "x.jsonl", ["q" * 15] * 7), write_jsonl(tmp_path / "y.jsonl", ["y" * 15] * 300)
    mix = {"data.mix": [{"path": few, "weight": 3}, {"path": many}], "data.packing": packing, "train.batch_size": 2}
    seen = []
    context = train(tiny(tmp_path / "run", changes=mix | {"train.tokens": 640}), objective=spy(seen))
    text = context.tokenizer.decode(torch.cat([batch.targets.flatten() for batch in seen]).tolist())
    assert (text.count("q"), text.count("y"), context.step, context.epoch) == (450, 150, 20, None)
    with pytest.raises(InputError, match="A mixture has no epochs"):
        train(tiny(tmp_path / "other", changes=mix | {"train.epochs": 1}))


@pytest.mark.parametrize("kind", ScheduleKind)
def test_the_loop_uses_the_rates_of_the_stand_alone_scheduler_across_a_resume(tmp_path, corpus, kind):
    used, changes = [], {"schedule.kind": kind.value, "schedule.warmup_steps": 0.25, "schedule.start_at_zero": True}

    def optimizer(model):
        sgd = torch.optim.SGD(model.parameters(), 0.5)
        sgd.register_step_pre_hook(lambda *_: used.append(sgd.param_groups[0]["lr"]))
        return sgd

    for stop_at in (3, None):
        train(tiny(tmp_path / "run", corpus, changes | {"stop_at": stop_at}), optimizer=optimizer)
    schedule = get_scheduler(kind, torch.optim.SGD([torch.zeros(1)]), 2, 8, start_at_zero=True).schedule
    assert used == [0.5 * schedule(step) for step in range(8)] == [line["lr"] for line in metrics(tmp_path / "run")]


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"every": 4, "keep": 0}, [4, 8, 12, 13]),
        ({"every_epochs": 2, "keep": 0}, [6, 12, 13]),
        ({"every_minutes": 1e-9, "keep": 2}, [12, 13]),
        ({"every": 1, "keep": 1, "keep_every": 5, "deploy": "epoch:1"}, [3, 5, 10, 13]),
    ],
)
def test_what_is_saved_and_kept(tmp_path, corpus, settings, steps):
    changes = {"train.steps": 13, "train.steps_per_epoch": 3, "schedule.kind": "cosine", "data.validation": 0}
    train(tiny(tmp_path / "run", corpus, changes | {"checkpoint": settings}))
    assert saved_steps(tmp_path / "run") == steps


def test_resuming_testing_and_deploying_have_rules_of_their_own(tmp_path, corpus, command, finished_run):
    run, rules = tmp_path / "run", {"checkpoint": {"every": 1, "keep": 1, "test": "step:3", "deploy": "step-00000005"}}
    train(tiny(run, corpus, rules))
    assert evaluate(run) == evaluate(run / "checkpoints/step-00000003") != evaluate(run, rule="latest")
    assert json.loads(command("inspect", run, "--json")[1])["step"] == 5
    steps = []
    train(tiny(run, corpus, {"checkpoint.resume": "step:3"}), callbacks=[lambda context: steps.append(context.step)])
    assert steps == [4, 5, 6, 7, 8] and outcome(run) == outcome(finished_run)
    assert saved_steps(run / "superseded/step-00000008") == [4, 5, 6, 8]
    with pytest.raises(InputError, match="use --resume-from"):
        train(tiny(run, corpus, {"checkpoint.resume": str(finished_run / "checkpoints/step-00000008")}))


def test_init_starts_at_step_0_from_the_weights_and_tokenizer(tmp_path, finished_run, command):
    shutil.copytree(finished_run / "checkpoints/step-00000008/model", tmp_path / "base")
    data = write_jsonl(tmp_path / "new.jsonl", ["the red cat"] * 50)
    arguments = "train", "--data.path", data, "--out", tmp_path / "run", "--init", tmp_path / "base", "--workers", 1
    arguments += "--optimizer.lr", 1e-9, "--train.steps", 2, "--model.context", 8
    assert "model.width is 64, but" in command(*arguments, "--model.width", 64)[2]
    assert "tokenizer differs" in command(*arguments, "--tokenizer.kind", "byte")[2]
    assert command(*arguments, "--stop-at", 1)[0] == 0
    shutil.rmtree(tmp_path / "base")  # The run no longer needs it.
    assert command(*arguments)[0] == 0
    old, new = load(finished_run), load(tmp_path / "run")
    torch.testing.assert_close(new.model.state_dict(), old.model.state_dict(), atol=1e-6, rtol=0)
    assert new.tokenizer.fingerprint == old.tokenizer.fingerprint and metrics(tmp_path / "run")[0]["step"] == 1


def test_a_branch_equals_its_parent_until_a_setting_differs(tmp_path, finished_run, command):
    before, source = contents(finished_run), finished_run / "checkpoints/step-00000006"
    branch = "train", "--resume-from", source, "--workers", 1, "--out"
    assert command(*branch, tmp_path / "same", "--stop-at", 7)[0] == command(*branch, tmp_path / "same")[0] == 0
    assert outcome(tmp_path / "same") == (*outcome(finished_run)[:2], metrics(finished_run)[6:])
    assert command(*branch, tmp_path / "slow", "--optimizer.lr", 1e-4)[0] == 0
    first = metrics(tmp_path / "slow")[0]
    assert (first["step"], first["lr"], first["loss"]) == (7, 1e-4, metrics(finished_run)[6]["loss"])
    assert "keeps its model" in command(*branch, tmp_path / "wide", "--model.layers", 3)[2]
    assert "Use --init" in command("train", "--resume-from", source / "model", "--out", tmp_path / "x")[2]
    assert contents(finished_run) == before


def test_the_folder_alone_resumes_and_a_flag_at_its_default_still_counts(tmp_path, corpus, command):
    command(*flags(tmp_path / "run", corpus, {"train.seed": 3, "stop_at": 2}))
    assert "train.seed: 3 -> 0" in command("train", "--out", tmp_path / "run", "--train.seed", 0)[2]
    assert command("train", "--out", tmp_path / "run", "--workers", 1)[1].startswith("Finished at step 8")


def test_a_run_starts_at_the_later_of_a_given_position_and_its_checkpoint(tmp_path):
    def steps(epoch, batch, stop_at):
        changes = {"train.start_epoch": epoch, "train.start_batch": batch, "train.steps": 20, "stop_at": stop_at}
        train(tiny(tmp_path / "run", changes=changes), examples=[[1, 2]] * 24, tokenizer=tokenizer)
        return [line["step"] for line in metrics(tmp_path / "run")]

    tokenizer = fit_chars(sentences(9))
    assert steps(1, 2, stop_at=8) == [7, 8]
    assert steps(1, 3, stop_at=9) == [7, 8, 9]  # Not epoch 2 of the checkpoint with batch 3 of the settings.
    assert steps(3, 0, stop_at=13) == [7, 8, 9, 13]
    with pytest.raises(InputError, match="start_batch must be below 4"):
        steps(0, 4, None)


def test_seeking_reads_no_skipped_example(tmp_path):
    class Endless:
        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            read.append(index)
            return np.array([1, 2, 3])

    read, changes = [], {"model.vocab_size": 4, "train.start_batch": 10**6, "train.steps": 10**6 + 1}
    assert train(tiny(tmp_path / "run", changes=changes), examples=Endless()).step == 10**6 + 1
    assert len(read) == 6
