"""Weights in half the memory, for inference, for export, and as the frozen base of a LoRA."""

import shutil

import pytest
import torch
from helpers import outcome, tiny
from pretrained import from_base, save_tiny, theirs
from safetensors.torch import load_file

from tokenloom import InputError, ModelConfig, evaluate, export, load, train
from tokenloom.models import layers
from tokenloom.models.build import build_model, empty_model

IDS = torch.arange(24).view(2, 12) * 7 % 300
LORA = {"lora.rank": 2, "train.steps": 3, "schedule.warmup_steps": 0, "optimizer.lr": 0.01, "model.context": 16}


@pytest.fixture(scope="module", params=["qwen2", "mistral"])
def narrow(request, tmp_path_factory):
    """A model of our own family, and one of transformers, both stored in bfloat16."""
    folder = tmp_path_factory.mktemp("narrow")
    export(save_tiny(folder / "wide", request.param), folder / "narrow", dtype="bfloat16")
    return folder / "narrow"


def dtypes(tensors):
    return {tensor.dtype for tensor in tensors}


def test_export_and_inference_take_a_dtype(narrow, corpus, command):
    assert dtypes(load_file(narrow / "model.safetensors").values()) == {torch.bfloat16}
    wide, half = load(narrow), load(narrow, dtype="bf16")
    assert [dtypes(each.model.parameters()) for each in (wide, half)] == [{torch.float32}, {torch.bfloat16}]
    assert torch.allclose(wide.model(IDS)[0], theirs(narrow)(IDS).logits, atol=1e-4)
    losses = [evaluate(narrow, corpus, dtype=dtype).loss for dtype in (None, "bfloat16")]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.02)
    flags = "--prompt", "the cat", "--temperature", 0, "--max-tokens", 9, "--dtype", "bfloat16"
    assert command("generate", narrow, *flags)[1] == half.generate("the cat", max_tokens=9, temperature=0)


def test_a_lora_trains_and_resumes_on_a_bfloat16_base(narrow, corpus, tmp_path):
    changes = from_base(narrow) | LORA | {"train.base_dtype": "bfloat16", "tokenizer.special_tokens": ["<|new|>"]}
    model = train(tiny(tmp_path / "whole", corpus, changes)).model
    assert dtypes(p for p in model.parameters() if p.ndim == 2 and not p.requires_grad) == {torch.bfloat16}
    assert dtypes(p for p in model.parameters() if p.requires_grad) == {torch.float32}
    train(tiny(tmp_path / "parts", corpus, changes | {"stop_at": 1}))
    train(tiny(tmp_path / "parts", corpus, changes))
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    train(tiny(tmp_path / "wide", corpus, changes | {"train.base_dtype": "float32"}))
    losses = [[line["loss"] for line in outcome(tmp_path / name)[2]] for name in ("whole", "wide")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5 if model.widens_matrices else 0.02)


def test_a_widened_product_is_the_float32_one_and_keeps_no_copy(monkeypatch):
    monkeypatch.setattr(layers, "_MAX_WIDENED_ON_CPU", 24)
    weight, x, kept = torch.randn(10, 8).bfloat16(), torch.randn(2, 3, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        ours = layers.linear(x, weight)
    results = [(y, *torch.autograd.grad(y.square().sum(), x)) for y in (ours, x @ weight.float().T)]
    torch.testing.assert_close(*results)
    assert dtypes(kept) == {torch.bfloat16}
    with pytest.raises(RuntimeError, match="dtype"):  # It would get no gradient.
        layers.linear(x, weight.requires_grad_())


@pytest.mark.parametrize("kind", ["gpt", "lstm"])
def test_an_empty_model_has_the_buffers_of_a_built_one_and_initializes_nothing(kind, monkeypatch):
    built = build_model(config := ModelConfig(kind, vocab_size=50))
    monkeypatch.setattr(torch.Tensor, "normal_", None)
    monkeypatch.setattr(torch.Tensor, "uniform_", None)
    empty = empty_model(config, torch.device("cpu"), torch.float32)
    empty.load_state_dict(built.state_dict())
    assert torch.equal(empty(IDS % 50)[0], built(IDS % 50)[0])


def test_whatever_else_a_lora_trains_is_saved_resumed_and_merged(corpus, tmp_path):
    def with_norm(model):
        model.norm.requires_grad_(True)
        return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)

    changes = from_base(save_tiny(tmp_path / "base")) | LORA
    trained = train(tiny(tmp_path / "whole", corpus, changes), optimizer=with_norm).model
    for stop in (1, None):
        train(tiny(tmp_path / "parts", corpus, changes | {"stop_at": stop}), optimizer=with_norm)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    merged, base = (load(tmp_path / name).model.norm.weight for name in ("whole", "base"))
    assert torch.equal(merged, trained.norm.weight) and not torch.equal(merged, base)
    with pytest.raises(InputError, match=r"also trained norm\.weight"):
        export(tmp_path / "whole", tmp_path / "adapter", adapter=True)
    with pytest.raises(InputError, match="takes no dtype"):
        export(tmp_path / "whole", tmp_path / "adapter", adapter=True, dtype="bfloat16")


def test_a_dtype_that_cannot_be_used_is_refused(finished_run, corpus, tmp_path):
    with pytest.raises(InputError, match="dtype cannot be 'int4'"):
        load(finished_run, dtype="int4")
    with pytest.raises(InputError, match="takes no dtype"):
        load(finished_run, int8=True, dtype="bfloat16")
    train(tiny(tmp_path / "lstm", corpus, {"model.kind": "lstm", "train.steps": 3}))
    with pytest.raises(InputError, match="takes no dtype"):
        export(tmp_path / "lstm", tmp_path / "out", dtype="bfloat16")
    large = theirs(save_tiny(tmp_path / "base"))
    large.model.norm.weight.data[0] = 1e6
    shutil.rmtree(tmp_path / "base")
    large.save_pretrained(tmp_path / "base")
    with pytest.raises(InputError, match="too large for float16"):
        export(tmp_path / "base", tmp_path / "out", dtype="float16")
