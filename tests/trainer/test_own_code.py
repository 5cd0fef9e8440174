"""A user's loss terms, metrics, model factory, changed network and learning rates."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import metrics, outcome, tiny
from torch import nn

from tokenloom import InputError, ModelConfig, build_model, evaluate, export, load, save_checkpoint, train, write_report
from tokenloom.models.family import resolve_model
from tokenloom.models.gpt.network import GPT

BYTES = {"tokenizer.kind": "byte", "validation.tokens": 10_000}


def with_z_loss(model, batch):
    logits, kept = model(batch.inputs)[0], batch.targets != -100
    entropy = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten(), reduction="sum")
    z_loss = logits.logsumexp(-1)[kept].square().sum()
    return entropy + z_loss, kept.sum(), {"entropy": entropy, "z_loss": z_loss}


def test_named_terms_are_logged_and_perplexity_is_of_the_cross_entropy(tmp_path, corpus):
    train(tiny(tmp_path / "run", corpus, BYTES), objective=with_z_loss)
    line, result = metrics(tmp_path / "run")[-1], evaluate(tmp_path / "run")
    assert line["loss"] == pytest.approx(line["entropy"] + line["z_loss"])
    assert line["val_loss"] == pytest.approx(line["val_entropy"] + line["val_z_loss"]) and line["val_z_loss"] > 1
    assert (line["val_perplexity"], line["val_bits_per_byte"]) == pytest.approx(
        (result.perplexity, result.bits_per_byte)
    )
    assert "val_z_loss" in write_report(tmp_path / "run", tmp_path / "a.html").read_text()


def test_named_terms_reach_a_worker_without_a_micro_batch(tmp_path, corpus):
    def objective(model, batch):
        logits = model(batch.inputs)[0]
        return logits.square().sum(), len(logits), {"peak": logits.amax(dim=(1, 2)).sum()}

    for workers in (1, 2):
        changes = {"workers": workers, "train.micro_batch_size": 6}
        train(tiny(tmp_path / str(workers), corpus, changes), objective=objective)
    assert "val_peak" in metrics(tmp_path / "2")[-1]
    assert outcome(tmp_path / "1") == outcome(tmp_path / "2")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda loss: loss, "An objective returns"),
        (lambda loss: (loss, 1, loss), "An objective returns"),
        (lambda loss: (loss, 1, {"each": torch.ones(2)}), "hold one number"),
        (lambda loss: (loss, 1, {"lr": loss}), "cannot be named 'lr'"),
    ],
)
def test_a_wrong_result_of_an_objective_is_explained(tmp_path, corpus, result, message):
    with pytest.raises(InputError, match=message):
        train(tiny(tmp_path, corpus), objective=lambda model, batch: result(model(batch.inputs)[0].sum()))


def test_a_term_that_is_not_finite_and_a_model_without_logits_stop_nothing(tmp_path, corpus):
    class OwnLoss(Bigram):
        def forward(self, ids, targets=None):
            assert targets is not None
            return F.cross_entropy(self.table(ids).flatten(0, 1), targets.flatten(), reduction="sum")

    def objective(model, batch):
        return model(batch.inputs, batch.targets), batch.targets.numel(), {"aux": math.nan}

    line = train(tiny(tmp_path, corpus, {"samples.tokens": 0}), model=OwnLoss, objective=objective).metrics
    assert line["loss"] > 0 and line["aux"] is None and line["val_loss"] > 0 and "val_perplexity" not in line


def test_what_a_callback_adds_is_logged(tmp_path, corpus, caplog):
    def measure(context):
        context.metrics |= {"half": torch.tensor(context.step / 2), "n": np.int64(3), "bad": math.inf, "odd": object()}
        context.metrics |= {"step": "mine", "samples": 128, "val_loss/x": "text"}

    train(tiny(tmp_path / "run", corpus), callbacks=[measure])
    lines = metrics(tmp_path / "run")
    assert [(line["step"], line["half"], line["n"], line["bad"]) for line in lines] == [
        (step, step / 2, 3, None) for step in range(1, 9)
    ]
    assert caplog.text.count("'odd' is not logged") == 1
    assert "<b>half</b>" in write_report(tmp_path / "run", tmp_path / "a.html").read_text()


class Bigram(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table = nn.Embedding(vocab_size, vocab_size)

    def forward(self, ids, state=None):
        return self.table(ids), None


def test_a_model_factory_gets_the_vocabulary_size_and_a_seed(tmp_path, corpus):
    context = train(tiny(tmp_path / "one", corpus), model=Bigram)
    assert context.model.table.num_embeddings == context.tokenizer.vocab_size
    train(tiny(tmp_path / "two", corpus, {"stop_at": 3}), model=lambda size: Bigram(size))
    train(tiny(tmp_path / "two", corpus), model=lambda size: Bigram(size))
    assert outcome(tmp_path / "one") == outcome(tmp_path / "two")
    assert torch.equal(load(tmp_path / "one", model=Bigram).model.table.weight, context.model.table.weight)
    assert evaluate(tmp_path / "one", model=Bigram).loss > 0
    with pytest.raises(InputError, match="pass model="):
        train(tiny(tmp_path / "one", corpus))


SETTINGS = resolve_model(ModelConfig(layers=1, width=16, heads=2, context=16, vocab_size=257))


class Capped(GPT):
    def forward(self, ids, state=None):
        logits, state = super().forward(ids, state)
        return logits.tanh() / 10, state


def patched():
    model = build_model(SETTINGS)
    model.forward = lambda ids, state=None: (GPT.forward(model, ids, state)[0].tanh() / 10, state)
    return model


def with_another_layer():
    model = build_model(SETTINGS)
    model.layers[0].dropout = nn.Tanh()
    return model


@pytest.mark.parametrize("build", [lambda: Capped(SETTINGS), patched, with_another_layer])
def test_a_changed_gpt_is_never_taken_for_the_stock_one(tmp_path, corpus, build):
    config = tiny(tmp_path / "run", corpus, BYTES | {"stop_at": 4})
    context = train(config, model=build())
    for use in (load, evaluate, lambda _: train(config.override({"stop_at": None}))):
        with pytest.raises(InputError, match="pass model="):
            use(tmp_path / "run")
    assert evaluate(tmp_path / "run", model=build()).loss == pytest.approx(context.metrics["val_loss"], abs=1e-5)
    export(tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out/config.json").exists()
    with pytest.raises(InputError, match="pass model="):
        load(save_checkpoint(tmp_path / "own", 1, build(), tokenizer=context.tokenizer).path)


def test_a_stock_gpt_that_the_user_built_loads_by_itself(tmp_path, corpus):
    model = build_model(SETTINGS)
    model.norm.register_forward_hook(lambda *_: None)
    train(tiny(tmp_path, corpus, BYTES), model=model)
    assert "changed_class" not in json.loads(next(tmp_path.rglob("model.json")).read_text())
    assert isinstance(load(tmp_path).model, GPT)


@pytest.mark.parametrize("kind", ["muon", "adamw"])
def test_learning_rate_multipliers_scale_the_update_by_name(tmp_path, corpus, kind):
    def update(name, multipliers):
        model = build_model(SETTINGS)
        before = {key: value.clone() for key, value in model.state_dict().items()}
        changes = {"optimizer.kind": kind, "optimizer.lr_multipliers": multipliers, "stop_at": 1}
        train(tiny(tmp_path / name, corpus, BYTES | changes | {"schedule.warmup_steps": 0}), model=model)
        return {key: value - before[key] for key, value in model.state_dict().items()}

    plain, scaled = update("a", []), update("b", ["layers.*.o_proj=3", "embed=0", "layers=0.5"])
    for name, factor in [
        ("layers.0.self_attn.o_proj", 3),
        ("layers.0.mlp.down_proj", 0.5),
        ("embed_tokens", 0),
        ("norm", 1),
    ]:
        assert plain[f"{name}.weight"].abs().max() > 0
        torch.testing.assert_close(scaled[f"{name}.weight"], factor * plain[f"{name}.weight"])
    with pytest.raises(InputError, match=r"'head' in optimizer.lr_multipliers matches no .* embed_tokens.weight"):
        update("c", ["head=2"])
