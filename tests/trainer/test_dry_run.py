import itertools
import json
import re
import shutil
import tomllib

import pytest
from helpers import contents, flags, flip_byte, sentences, write_jsonl

from tokenloom.checkpoint.locate import locate
from tokenloom.trainer import dry_run


def test_it_shows_what_the_run_then_uses(tmp_path, corpus, finished_run, command, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("time.perf_counter", lambda: next(ticks) / 1000)  # However busy the machine is.
    status, shown, _ = command(*flags(tmp_path / "new/run", corpus), "--dry-run")
    assert status == 0 and not list(tmp_path.iterdir())
    stored = tomllib.loads((finished_run / "config.toml").read_text())
    assert tomllib.loads(shown) == stored | {"out": str(tmp_path / "new/run"), "workers": 1, "device": "cpu"}
    assert f"{locate(finished_run).folder.record.parameters:,} parameters" in shown
    assert "training tokens" in shown and "warmup 1-2, stable 3-6, decay 7-8" in shown
    assert re.search(r"Memory: +about 0\.\d GB", shown) and re.search(r"Time: +about 0:00:\d\d for 8 steps", shown)


def test_long_steps_are_cut_short_and_inferred(corpus, command, monkeypatch):
    clock = []  # A micro-batch takes 10 seconds, and nothing else takes any.
    monkeypatch.setattr(dry_run, "forward_backward", lambda *_: clock.append(10))
    monkeypatch.setattr(dry_run.time, "perf_counter", lambda: sum(clock))
    shown = command(*flags(None, corpus, {"workers": 2}), "--dry-run")[1]
    assert "about 0:02:40 for 8 steps, at 20 s each" in shown and len(clock) == 6


def test_an_existing_run_is_left_as_it_is(tmp_path, finished_run, command):
    run = shutil.copytree(finished_run, tmp_path / "run")
    other = write_jsonl(tmp_path / "other.jsonl", sentences(50, seed=1))

    def attempt(*arguments):
        before = contents(run)
        status, shown, error = command("train", "--out", run, *arguments, "--dry-run")
        assert contents(run) == before
        return status, shown + error

    assert "for 0 steps after step 8" in attempt()[1]
    assert "for 14 steps after step 6" in attempt("--train.steps", 20)[1]  # It would go back.
    assert "after step 6" in attempt("--checkpoint.resume", run / "checkpoints/step-00000006")[1]
    status, message = attempt("--optimizer.lr", 0.5)
    assert status == 2 and f"{run} holds a run that differs" in message
    assert attempt("--data.path", other)[0] == 2
    flip_byte(run / "checkpoints/step-00000008/model/model.safetensors")
    flip_byte(run / "data/0.train.tokens")
    assert "for 2 steps after step 6" in attempt()[1]  # It would set the damage aside.


def test_a_folder_that_train_would_refuse(corpus, command):
    status, _, error = command(*flags(corpus.parent, corpus), "--dry-run")
    assert status == 2 and "is not a tokenloom run" in error


@pytest.mark.parametrize("unit", ["conversations", "preference pairs"])
def test_chats(tmp_path, command, unit):
    def record(text):
        if unit == "conversations":
            return {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}]}
        return {"prompt": text, "chosen": text[::-1], "rejected": "no"}

    data = tmp_path / "chats.jsonl"
    data.write_text("".join(json.dumps(record(text)) + "\n" for text in sentences(30)))
    changes = {"tokenizer.kind": "byte", "model.context": None}
    status, shown, error = command(*flags(None, data, changes), "--dry-run")
    assert status == 0, error
    assert unit in shown and "for 8 steps" in shown and "out" not in tomllib.loads(shown)


def test_robot_data(tmp_path):
    robots = pytest.importorskip("robots")
    shown = dry_run.dry_run(robots.tiny_policy(tmp_path / "run", robots.reaching(tmp_path / "episodes.jsonl")))
    assert "chunks of 6 frames" in shown and "for 8 steps" in shown and not (tmp_path / "run").exists()
