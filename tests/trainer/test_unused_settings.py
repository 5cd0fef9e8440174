"""A new run names the settings that it was given in vain."""

import torch
from helpers import tiny
from robots import reaching, tiny_policy

from tokenloom import TrainConfig, load, train

ONE_STEP = {"train.steps": 1, "schedule.warmup_steps": 0}


def unused(caplog):
    lists = [message.partition("have no effect")[2].partition(": ")[2] for message in caplog.messages]
    return {name for each in lists if each for name in each.rstrip(".").split(", ")}


def test_each_setting_without_effect_is_named(tmp_path, corpus, caplog):
    idle = {
        "lora.alpha": 4.0,
        "lora.targets": ["q_proj"],
        "train.dpo_beta": 0.5,
        "model.embedding_width": 8,
        "optimizer.head_lr_factor": 0.5,
        "validation.min_delta": 0.1,
        "tracking.project": "mine",
    }
    train(tiny(tmp_path / "run", corpus, ONE_STEP | idle))
    assert unused(caplog) == set(idle)


def test_settings_that_are_used_are_not_named(tmp_path, corpus, caplog):
    used = {"model.tied": False, "optimizer.head_lr_factor": 0.5, "validation.patience": 2, "validation.min_delta": 0.1}
    train(tiny(tmp_path / "run", corpus, ONE_STEP | used | {"tokenizer.kind": "bpe", "tokenizer.vocab_size": 300}))
    train(TrainConfig.from_toml(tmp_path / "run/config.toml").override({"out": tmp_path / "again"}))
    assert unused(caplog) == set()


def test_an_lstm_and_an_optimizer_of_your_own(tmp_path, corpus, caplog):
    config = tiny(tmp_path / "run", corpus, ONE_STEP | {"model.kind": "lstm", "optimizer.lr": 0.5})
    train(config, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1))
    assert unused(caplog) == {"model.heads", "optimizer.lr"}


def test_a_pretrained_model_keeps_its_tokenizer(tmp_path, corpus, caplog):
    train(tiny(tmp_path / "base", corpus, ONE_STEP | {"tokenizer.kind": "bpe"}))
    changes = {"init": tmp_path / "base", "tokenizer.kind": None, "tokenizer.vocab_size": 300}
    train(tiny(tmp_path / "run", corpus, ONE_STEP | changes))
    assert unused(caplog) == {"tokenizer.vocab_size"}


def test_a_policy_has_no_samples_no_int8_and_no_rollouts_without_an_environment(tmp_path, caplog):
    episodes = reaching(tmp_path / "reach.jsonl")
    train(tiny_policy(tmp_path / "run", episodes, ONE_STEP | {"samples.count": 3, "rollout.episodes": 3}))
    load(tmp_path / "run", int8=True)
    assert unused(caplog) - {"samples.tokens"} == {"samples.count", "rollout.episodes", "int8"}
