"""Which tensors Muon updates, and that the settings and the console say so."""

import pytest
from helpers import outcome, random_model, tiny
from robots import reaching, tiny_policy

from tokenloom import TrainConfig, train
from tokenloom.models.network import find_layer_matrices
from tokenloom.models.policy import PolicyNetwork
from tokenloom.trainer.setup import defaults

LORA = {"lora.rank": 2, "tokenizer.kind": None, "model.dropout": None}


def with_muon(context):
    return set(context.optimizer.param_groups[0]["params"])


def test_a_last_layer_as_wide_as_the_vocabulary_is_still_hidden():
    gpt, lstm = random_model("gpt", vocab_size=32), random_model("lstm", vocab_size=16)
    assert gpt.layers[-1].mlp.down_proj.weight in gpt.hidden_matrices()
    assert lstm.projection.weight in lstm.hidden_matrices()


def test_an_untied_policys_head_gets_adamw_unless_the_stored_run_gave_it_muon(tmp_path, monkeypatch, caplog):
    data, untied = reaching(tmp_path / "reach.jsonl"), {"model.tied": False, "train.steps": 4}
    new = train(tiny_policy(tmp_path / "new", data, untied | {"stop_at": 1}))
    assert with_muon(new) == find_layer_matrices(new.model) - {new.model.trunk.lm_head.weight}
    assert f"Muon for {len(with_muon(new))} matrices" in caplog.text

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(PolicyNetwork, "hidden_matrices", find_layer_matrices)
        train(tiny_policy(tmp_path / "whole", data, untied))
        train(tiny_policy(tmp_path / "old", data, untied | {"stop_at": 2}))
    old = train(tiny_policy(tmp_path / "old", data, untied))
    assert old.model.trunk.lm_head.weight in with_muon(old)
    assert outcome(tmp_path / "old") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("kind", [None, "muon"])
def test_lora_says_adamw_also_where_an_earlier_release_stored_muon(
    tmp_path, corpus, finished_run, monkeypatch, caplog, kind
):
    def run(name, changes):
        return train(tiny(tmp_path / name, corpus, LORA | {"init": finished_run, "optimizer.kind": kind} | changes))

    whole = run("whole", {"optimizer.lr": 0.003})
    assert not with_muon(whole) and "Updates: AdamW" in caplog.text
    assert ("This run uses adamw" in caplog.text) == (kind == "muon")

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(defaults, "_choose_optimizer", lambda config, lr: config.optimizer)
        old = run("old", {"optimizer.kind": "muon", "optimizer.lr": 0.003, "stop_at": 3})
    assert old.config.optimizer.kind == "muon"
    run("old", {})
    assert outcome(tmp_path / "old") == outcome(tmp_path / "whole")
    for name in ("whole", "old"):
        assert TrainConfig.from_toml(tmp_path / name / "config.toml").optimizer.kind == "adamw"
