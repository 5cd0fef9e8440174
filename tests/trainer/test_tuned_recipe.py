"""Where the tuned recipe applies, what it does, and that it keeps the promises of the classic one."""

import gguf
import pytest
import torch
import transformers
from helpers import outcome, sentences, tiny, write_jsonl
from torch.nn.functional import cross_entropy

from tokenloom import InputError, ModelConfig, TrainConfig, export, load_artifact, train
from tokenloom.core.seeds import derive_seed
from tokenloom.models.build import build_tuned_model
from tokenloom.storage.run_folder import RunFolder
from tokenloom.tasks.base import Overrides
from tokenloom.trainer.setup.prepare import resolve_run

TUNED = {"train.recipe": "tuned", "model.width": 64, "model.dropout": None, "tokenizer.kind": None}


@pytest.fixture(scope="module")
def enough_text(tmp_path_factory):
    """About 400,000 training bytes."""
    return write_jsonl(tmp_path_factory.mktemp("text") / "text.jsonl", sentences(17_000))


@pytest.fixture(scope="module")
def tuned_run(tmp_path_factory, corpus):
    out = tmp_path_factory.mktemp("tuned") / "run"
    train(tiny(out, corpus, TUNED | {"train.steps": 20}))
    return out


def resolved(out, data, changes):
    given = TrainConfig().override({"data.path": data, "out": out, "tokenizer.kind": "byte", "device": "cpu"} | changes)
    return resolve_run(given, RunFolder(out), Overrides()).config


@pytest.mark.parametrize(
    "shape", [{"width": 128, "heads": 2}, {"width": 96, "heads": 3}, {"width": 256, "heads": 4, "kv_heads": 2}]
)
def test_an_untrained_network_predicts_what_it_has_seen_earlier_in_the_text(shape):
    config = ModelConfig(layers=3, context=128, vocab_size=1000, tied=False, rope_base=1e6, **shape)
    ids = torch.randint(1000, (8, 64)).repeat(1, 2)
    with torch.no_grad():
        losses = cross_entropy(build_tuned_model(config, 0)(ids)[0][:, :-1].mT, ids[:, 1:], reduction="none")
    assert losses[:, 65:].mean() < losses[:, :63].mean() - 0.3  # Without the circuit, the two are equal.


def test_enough_text_gets_the_tuned_recipe_with_more_weight_decay_the_less_there_is(tmp_path, enough_text):
    config = resolved(tmp_path / "once", enough_text, {})
    assert (config.train.recipe, config.model.tied, config.model.context) == ("tuned", False, 512)
    more = resolved(tmp_path / "more", write_jsonl(tmp_path / "more.jsonl", sentences(50_000)), {})
    assert more.optimizer.weight_decay == pytest.approx(config.optimizer.weight_decay / 3, abs=0.02)
    longer = resolved(tmp_path / "longer", enough_text, {"train.epochs": 20})
    assert resolved(tmp_path / "wider", enough_text, {"model.width": 192}).model.layers == config.model.layers
    assert (longer.model, longer.optimizer) == (config.model, config.optimizer)


@pytest.mark.parametrize(
    "changes",
    [
        {"train.recipe": "classic"},
        {"model.tied": True},
        {"model.kind": "lstm"},
        {"model.size": "50m"},
        {"optimizer.kind": "adamw"},
        {"data.validation": 0.4},  # This leaves too little text.
    ],
)
def test_all_else_gets_the_classic_recipe(tmp_path, enough_text, changes):
    config = resolved(tmp_path, enough_text, changes)
    assert (config.train.recipe, config.model.tied) == ("classic", True)
    assert (config.optimizer.weight_decay, config.optimizer.beta1, config.optimizer.beta2) == (0.1, 0.9, 0.95)


def test_a_vocabulary_that_is_large_for_its_text_gets_the_classic_recipe(tmp_path):
    letters = torch.randint(0x4E00, 0x4E00 + 5000, (400, 1000)).tolist()
    text = write_jsonl(tmp_path / "text.jsonl", ["".join(map(chr, row)) for row in letters])
    assert resolved(tmp_path / "run", text, {"tokenizer.kind": "char"}).train.recipe == "classic"


@pytest.mark.parametrize(
    "changes",
    [{"train.batch_tokens": 256}, {"train.batch_size": 64}, {"model.max_context": 256}, {"model.kv_heads": 4}],
)
def test_settings_that_were_written_for_the_classic_shape_still_fit(tmp_path, enough_text, changes):
    config = resolved(tmp_path, enough_text, changes)
    expected = (512, 4) if "model.kv_heads" in changes else (128, 2)
    assert (config.train.recipe, config.model.context, config.model.heads) == ("tuned", *expected)


@pytest.mark.parametrize("changes", [{"model.tied": True}, {"model.layers": 1}, {"model.kind": "lstm"}])
def test_a_network_that_cannot_take_the_tuned_recipe_is_refused(tmp_path, corpus, changes):
    with pytest.raises(InputError, match=r"Use --train\.recipe classic"):
        train(tiny(tmp_path, corpus, TUNED | changes))


def test_each_role_has_its_rate_and_a_multiplier_takes_its_place(tmp_path, corpus):
    """AdamW's first step moves each entry that has a gradient by the learning rate."""
    changes = {"stop_at": 1, "optimizer.lr": 0.001, "optimizer.weight_decay": 0, "schedule.warmup_steps": 0}
    changes |= {"optimizer.lr_multipliers": ["layers.0.input_layernorm=7"], "optimizer.embedding_lr_factor": 5}
    context = train(tiny(tmp_path, corpus, TUNED | changes))
    before = build_tuned_model(context.config.model, derive_seed(0, "weights")).state_dict()
    after = context.model.state_dict()
    for name, factor in {"embed_tokens": 5, "lm_head": 0.5, "norm": 3, "layers.0.input_layernorm": 7}.items():
        moved = (after[f"{name}.weight"] - before[f"{name}.weight"]).abs().max()
        assert float(moved) == pytest.approx(0.001 * factor, rel=0.01)


def test_a_tuned_run_that_is_made_longer_equals_one_planned_that_long(tmp_path, corpus, tuned_run):
    train(tiny(tmp_path, corpus, TUNED | {"train.steps": 15}))
    train(tiny(tmp_path, corpus, TUNED | {"train.steps": 20, "train.recipe": None}))
    assert outcome(tmp_path) == outcome(tuned_run)


def test_it_exports_as_qwen3_with_qwens_pre_tokenizer(tmp_path, tuned_run, caplog):
    export(tuned_run, tmp_path / "model.gguf", format="gguf")
    fields = gguf.GGUFReader(tmp_path / "model.gguf").fields
    assert [fields[key].contents() for key in ("general.architecture", "tokenizer.ggml.pre")] == ["qwen3", "qwen2"]
    assert "ids will differ" not in caplog.text

    export(tuned_run, tmp_path / "hf")
    ours, text = load_artifact(tuned_run, "training"), "the old cat.\n\n1234 (a) 猫，猫"
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(text, return_tensors="pt").input_ids
    assert ids[0].tolist()[-len(ours.tokenizer.encode(text)) :] == list(ours.tokenizer.encode(text))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(theirs(ids[:, :16]).logits, ours.model(ids[:, :16])[0], atol=1e-4, rtol=0)


def test_another_schedule_refuses_a_decay_share_and_a_branch_does_not_inherit_one(tmp_path, corpus, tuned_run):
    with pytest.raises(InputError, match="decay_share has no effect on cosine"):
        TrainConfig().override({"schedule.kind": "cosine", "schedule.decay_share": 0.5})
    changes = {"resume_from": tuned_run, "schedule.kind": "linear_with_warmup", "train.steps": 22}
    assert train(tiny(tmp_path, corpus, TUNED | changes)).config.schedule.decay_share is None
