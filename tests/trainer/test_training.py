"""A run from files, with the built-in parts."""

import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import metrics, outcome, public_data, saved_steps, sentences, tiny, write_jsonl

from tokenloom import InputError, TrainConfig, evaluate, load, train


@pytest.mark.parametrize("kind", ["gpt", "lstm"])
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_model_learns_to_recite_and_its_folder_works_alone(tmp_path, kind, optimizer):
    line = "the quick brown fox jumps over the lazy dog. "
    (tmp_path / "fox.txt").write_text(line * 60)
    changes = {"model.kind": kind, "model.width": 32, "model.layers": 1, "optimizer.kind": optimizer}
    changes |= {"optimizer.lr": 0.03, "train.steps": 90, "train.micro_batch_size": 6, "validation.every": 0}
    train(tiny(tmp_path / "run", tmp_path / "fox.txt", changes))
    shutil.copytree(tmp_path / "run/checkpoints/step-00000090/model", tmp_path / "alone")
    shutil.rmtree(tmp_path / "run")
    assert load(tmp_path / "alone").generate("the quick", max_tokens=24, temperature=0) == line[9:33]


def test_with_no_settings_it_chooses_all_and_says_so(tmp_path, corpus, caplog):
    context = train(TrainConfig().override({"data.path": corpus, "out": tmp_path / "run", "stop_at": 1, "workers": 1}))
    stored = TrainConfig.from_toml(tmp_path / "run/config.toml")
    assert (stored.tokenizer.kind, stored.model.size, stored.train.steps, stored.threads) == ("bpe", "1m", 100, 1)
    assert stored.model == context.config.model and stored.stop_at is None
    assert stored.model.context < 128  # It gives way to so little text.
    for word in ("training tokens", "4 layers of width 128", "100 steps", "config.toml"):
        assert word in caplog.text


def test_each_step_is_logged_with_validation_and_samples(finished_run):
    lines = metrics(finished_run)
    assert [line["step"] for line in lines] == list(range(1, 9))
    assert [line["step"] for line in lines if "val_loss" in line and line["samples"]] == [4, 8]
    assert lines[0]["loss"] == pytest.approx(math.log(load(finished_run).tokenizer.vocab_size), abs=0.1)
    assert lines[-1]["val_perplexity"] == pytest.approx(math.exp(lines[-1]["val_loss"]))
    assert lines[-1]["val_tokens"] <= 100 < evaluate(finished_run).tokens
    assert lines[-1]["tokens"] == 8 * 6 * 16


def test_a_finished_run_is_left_as_it_is(tmp_path, finished_run, corpus, caplog):
    shutil.copytree(finished_run, tmp_path / "run")
    assert train(tiny(tmp_path / "run", corpus)).finished
    assert outcome(tmp_path / "run") == outcome(finished_run) and "Tokenizing" not in caplog.text


@pytest.mark.parametrize(
    ("budget", "steps"),
    [({"train.tokens": 1000}, 11), ({"train.epochs": 2}, 8), ({"train.epochs": 2.5, "train.steps_per_epoch": 2}, 5)],
)
def test_budgets(tmp_path, budget, steps):
    (tmp_path / "a.txt").write_text("abcdefgh" * 40)  # 19 windows, so 4 batches.
    assert train(tiny(tmp_path / "run", tmp_path / "a.txt", budget)).step == steps


def test_early_stopping_keeps_the_best_and_stays_stopped(tmp_path):
    (tmp_path / "a.txt").write_text("ab" * 450 + "aabb" * 25)  # The tail breaks the rule that is learned.
    changes = {"train.steps": 200, "validation.every": 2, "validation.patience": 3, "checkpoint.keep": 1}
    context = train(tiny(tmp_path / "run", tmp_path / "a.txt", changes))
    best = min((line for line in metrics(tmp_path / "run") if "val_loss" in line), key=lambda line: line["val_loss"])
    assert context.finished and context.step == best["step"] + 6 < 200
    assert saved_steps(tmp_path / "run") == [best["step"], context.step]
    assert train(tiny(tmp_path / "run", tmp_path / "a.txt", changes)).step == context.step


def test_evaluate_scores_every_token_once_and_counts_unknowns(tmp_path, finished_run):
    text = "the cat sees a dog near the 猫 house " * 3
    (tmp_path / "a.txt").write_text(text)
    loaded, result = load(finished_run, device="cpu"), evaluate(finished_run, tmp_path / "a.txt")
    ids = torch.tensor([loaded.tokenizer.eot_id, *loaded.tokenizer.encode(text), loaded.tokenizer.eot_id])
    windows = [ids[start : start + 17] for start in range(0, len(ids) - 1, 16)]
    nats = sum(F.cross_entropy(loaded.model(w[None, :-1])[0][0], w[1:], reduction="sum").item() for w in windows)
    assert (result.tokens, result.unknown) == (len(text) + 1, 3)
    assert result.loss == pytest.approx(nats / result.tokens, rel=1e-5)
    assert result.bits_per_byte == pytest.approx(nats / math.log(2) / len(text.encode()), rel=1e-5)


@pytest.mark.parametrize("packing", ["windows", "documents"])
def test_evaluate_agrees_with_an_uncapped_validation(tmp_path, corpus, packing):
    last = train(tiny(tmp_path / "run", corpus, {"validation.tokens": 10**6, "data.packing": packing})).metrics
    result = evaluate(tmp_path / "run")
    expected = last["val_tokens"], last["val_loss"], last["val_bits_per_byte"]
    assert (result.tokens, result.loss, result.bits_per_byte) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(InputError, match=r"--data\.path"):
        evaluate(tmp_path / "run/checkpoints/step-00000008/model")


def test_a_run_inside_its_data_folder_does_not_read_itself(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", sentences(60))
    train(tiny(tmp_path / "runs/a", tmp_path, {"stop_at": 4}))
    assert train(tiny(tmp_path / "runs/a", tmp_path)).finished


def test_bfloat16_changes_the_bits_but_hardly_the_loss(tmp_path, corpus, finished_run):
    loss = train(tiny(tmp_path / "run", corpus, {"train.precision": "bfloat16"})).loss
    assert 0 < abs(loss - metrics(finished_run)[-1]["loss"]) < 0.05


@pytest.mark.parametrize(
    ("precision", "is_fast", "warns"), [("bfloat16", False, True), ("bfloat16", True, False), ("auto", False, False)]
)
def test_bfloat16_on_a_processor_that_is_slow_at_it_is_named(
    tmp_path, corpus, monkeypatch, caplog, precision, is_fast, warns
):
    monkeypatch.setattr("tokenloom.trainer.setup.machine.cpu_has_fast_bfloat16", lambda: is_fast)
    train(tiny(tmp_path / "run", corpus, {"train.precision": precision, "stop_at": 1}))
    assert ("--train.precision auto" in caplog.text) == warns


def test_real_poems_need_no_setting_for_their_column(tmp_path):
    context = train(tiny(tmp_path / "run", public_data("text/poems-zh.csv"), {"model.kind": "lstm"}))
    assert context.tokenizer.unknown_id not in context.tokenizer.encode("车遥遥兮马洋洋，追思君兮不可忘。")


@pytest.mark.parametrize(("name", "content"), [("a.txt", b""), ("a.txt", b"\xef\xbb\xbf \n"), ("a.csv", b"id,text\n")])
def test_a_file_without_text_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"no text in .*{name}"):
        train(tiny(tmp_path / "run", tmp_path / name))
