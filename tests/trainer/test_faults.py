"""Failing disks, damaged files and bad gradients."""

import errno
import itertools
import os
import shutil
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import contents, flags, flip_byte, metrics, outcome, saved_steps, tiny

from tokenloom import InputError, TokenloomError, TrainConfig, load, train
from tokenloom.checkpoint.save import Snapshot
from tokenloom.tasks.objectives import next_token

SHORT = {"train.steps": 4, "schedule.warmup_steps": 1, "schedule.decay_steps": 2, "model.layers": 1}
SHORT |= {"checkpoint.every": 1, "checkpoint.keep": 1, "samples.count": 0, "train.micro_batch_size": 6}


def fail_from(patch, first):
    """From its `first` call on, no change to the disk succeeds, not even clearing up: as after a kill."""
    calls = itertools.count(1)

    def failing(real):
        def call(*arguments, **options):
            if next(calls) >= first:
                raise OSError(errno.EIO, "The disk is gone")
            return real(*arguments, **options)

        return call

    for name in ("fsync", "replace", "rename", "unlink", "rmdir"):
        patch.setattr(os, name, failing(getattr(os, name)))
    patch.setattr(safetensors.torch, "save_file", failing(safetensors.torch.save_file))


@pytest.mark.parametrize("longer", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_failure_at_any_write_sync_rename_or_delete_loses_nothing(tmp_path, corpus, longer):
    changes = SHORT | {"train.steps": 5} if longer else SHORT
    train(tiny(tmp_path / "shorter", corpus, SHORT))
    train(tiny(tmp_path / "whole", corpus, changes))
    for first in itertools.count(1):
        run = tmp_path / str(first)
        if longer:
            shutil.copytree(tmp_path / "shorter", run)
        with pytest.MonkeyPatch.context() as patch:
            fail_from(patch, first)
            try:  # After a rewind, saves are as in the other case.
                train(tiny(run, corpus, changes | {"stop_at": 3 if longer else 2}))
                break
            except (TokenloomError, OSError) as error:
                assert "The disk is gone" in str(error)
        train(tiny(run, corpus, changes))
        assert outcome(run) == outcome(tmp_path / "whole"), first
        assert not list(run.rglob("*.partial")) + list(run.rglob("damaged-*"))
        assert [outcome(folder) for folder in run.glob("superseded/*")] == [outcome(tmp_path / "shorter")] * longer
    assert first > 25


def test_files_are_synced_before_the_rename_and_staged_beside_it(tmp_path, corpus, monkeypatch):
    synced, renamed, fsync, replace = set(), [], os.fsync, os.replace

    def checked_replace(source, target):
        assert source.parent == target.parent
        renamed.append({path.stat().st_ino for path in [source, *source.rglob("*")]} <= synced)
        replace(source, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: (fsync(descriptor), synced.add(os.fstat(descriptor).st_ino)))
    monkeypatch.setattr(os, "replace", checked_replace)
    train(tiny(tmp_path / "run", corpus, {"stop_at": 1}))
    assert len(renamed) > 4 and all(renamed) and (tmp_path / "run/metrics.jsonl").stat().st_ino in synced


FILES = ["manifest.json", "model/model.safetensors", "model/model.json", "model/tokenizer.json"]
FILES += ["state/optimizer.safetensors", "state/optimizer.json"]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", [flip_byte, lambda path: os.truncate(path, 40), os.unlink])
def test_damage_is_set_aside_and_the_run_ends_with_the_same_bytes(tmp_path, corpus, finished_run, caplog, name, damage):
    run = shutil.copytree(finished_run, tmp_path / "run")
    damage(run / "checkpoints/step-00000008" / name)
    broken = sorted(contents(run / "checkpoints/step-00000008").values())
    train(tiny(run, corpus))
    assert outcome(run) == outcome(finished_run)
    assert name in caplog.text and "Resuming from step 6" in caplog.text
    assert sorted(contents(run / "checkpoints/damaged-step-00000008").values()) == broken


def test_a_flipped_byte_never_loads(tmp_path, finished_run):
    model = shutil.copytree(finished_run / "checkpoints/step-00000008/model", tmp_path / "model")
    flip_byte(model / "model.safetensors")
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        load(model)


def test_a_torn_metrics_line_and_a_lost_store_are_mended(tmp_path, corpus, finished_run):
    train(tiny(tmp_path / "run", corpus, {"stop_at": 3}))
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 1.0}\n{"step": 5, "lo')
    shutil.rmtree(tmp_path / "run/data")
    train(tiny(tmp_path / "run", corpus))
    assert outcome(tmp_path / "run") == outcome(finished_run)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EACCES])
def test_a_full_or_forbidden_disk_is_loud_and_loses_nothing(tmp_path, corpus, finished_run, command, number):
    def half_written(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(number, os.strerror(number))

    train(tiny(tmp_path / "run", corpus, {"stop_at": 3}))
    before = contents(tmp_path / "run/checkpoints")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", half_written)
        status, out, err = command(*flags(tmp_path / "run", corpus, {"checkpoint.keep": 1}))
    assert (status, out) == (1, "") and os.strerror(number) in err and "Earlier checkpoints are intact" in err
    assert contents(tmp_path / "run/checkpoints") == before
    train(tiny(tmp_path / "run", corpus))
    assert outcome(tmp_path / "run") == outcome(finished_run)


def test_saving_goes_on_behind_training_from_a_snapshot(tmp_path, corpus, finished_run, monkeypatch):
    moved_on, write = threading.Event(), Snapshot.write

    def slow(snapshot, folder):
        assert moved_on.wait(30)
        return write(snapshot, folder)

    monkeypatch.setattr(Snapshot, "write", slow)
    train(tiny(tmp_path / "run", corpus), callbacks=[lambda context: context.step == 6 and moved_on.set()])
    late, prompt = (run / "checkpoints/step-00000004" for run in (tmp_path / "run", finished_run))
    assert outcome_of(late) == outcome_of(prompt)


def outcome_of(checkpoint):
    return [(checkpoint / name).read_bytes() for name in FILES[1:]]


@pytest.mark.parametrize(
    "url", ["s3://key:secret@bucket/run", "GS://bucket/run?secret", "simplecache::s3://secret/run"]
)
def test_a_url_as_out_is_refused_without_being_repeated(tmp_path, corpus, command, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    (settings := tmp_path / "run.toml").write_text(f'out = "{url}"')
    for arguments in (flags(url, corpus), ["train", "--out", url], ["train", settings, "--dry-run"]):
        status, _, err = command(*arguments)
        assert status == 2 and "a local --out and --checkpoint.mirror URL" in err and "secret" not in err
    for out in (url, Path(url)):
        with pytest.raises(InputError, match="not a URL"):
            train(TrainConfig(out=out))
    assert list(tmp_path.iterdir()) == [settings]


@pytest.mark.parametrize("out", ["C://runs/a", "runs/12:30/a", "run:1", "./s3://a"])
def test_a_folder_with_a_colon_is_not_a_url(out):
    assert TrainConfig(out=out).out == out


def test_an_error_line_holds_no_escape_bytes(tmp_path, command):
    status, _, err = command("train", tmp_path / "\x1b]0;title\x07\x9b2J.toml")
    assert status == 2 and "title" in err and err.removesuffix("\n").isprintable()


def test_a_second_trainer_is_refused(tmp_path, corpus, finished_run):
    def intrude(context):
        if context.step == 2:
            with pytest.raises(InputError, match="Another trainer is using"):
                train(tiny(tmp_path / "run", corpus))

    train(tiny(tmp_path / "run", corpus), callbacks=[intrude])
    assert outcome(tmp_path / "run") == outcome(finished_run)


def poisoned(values):
    """An objective with a finite loss, whose gradient in one entry is `values[n]` in its nth micro-batch."""
    calls = itertools.count()

    def objective(model, batch):
        loss, count = next_token(model, batch)
        if model.training and (number := next(calls)) in values:
            entry = model.norm.weight[0] * 1.0
            entry.register_hook(lambda gradient: gradient * values[number])
            loss = loss + entry
        return loss, count

    return objective


NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("values", "exact"),
    [
        *itertools.product([{3: NAN}, {3: NAN, 5: NAN}, {3: INF, 4: -INF}], [True, False]),
        ({3: 1e12, 4: 1e12}, True),  # Each overflows, and the two wrapped integers add up to zero.
        ({3: 4e9, 4: 4e9, 5: 4e9}, True),  # Each fits, and the sum does not.
    ],
)
def test_a_bad_gradient_skips_the_step_and_is_logged(tmp_path, corpus, caplog, values, exact):
    weights = []
    config = tiny(tmp_path / "run", corpus, {"train.exact": exact, "stop_at": 3})
    train(config, objective=poisoned(values), callbacks=[lambda c: weights.append(c.model.embed_tokens.weight.clone())])
    assert [line.get("skipped", False) for line in metrics(tmp_path / "run")] == [False, True, False]
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[1], weights[2])
    assert "Step 2 is skipped" in caplog.text


def test_many_bad_steps_stop_the_run_and_keep_the_last_good_checkpoint(tmp_path, corpus):
    changes = {"train.steps": 50, "train.max_skipped": 4, "checkpoint.every": 1, "checkpoint.keep": 1}
    with pytest.raises(TokenloomError, match="not finite in 4 steps in a row"):
        train(
            tiny(tmp_path / "run", corpus, changes | {"validation.every": 0}),
            objective=poisoned(dict.fromkeys(range(6, 99), NAN)),
        )
    assert saved_steps(tmp_path / "run") == [2]


def test_only_bad_steps_in_a_row_stop_the_run(tmp_path, corpus):
    config = tiny(tmp_path / "run", corpus, {"train.max_skipped": 2, "train.steps": 4})
    assert train(config, objective=poisoned({0: NAN, 6: NAN})).finished
    assert [line.get("skipped", False) for line in metrics(tmp_path / "run")] == [True, False, True, False]


def test_weights_that_are_not_finite_never_replace_good_ones(tmp_path, corpus):
    def ruin(context):
        if context.step == 3:
            context.model.norm.weight.data[0] = INF

    with pytest.raises(TokenloomError, match="weights are not finite at step 3"):
        train(tiny(tmp_path / "run", corpus, {"checkpoint.every": 1, "checkpoint.keep": 1}), callbacks=[ruin])
    assert saved_steps(tmp_path / "run") == [2]
