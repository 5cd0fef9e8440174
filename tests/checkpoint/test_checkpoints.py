"""Saving, choosing and keeping checkpoints from a loop of one's own."""

import os
import shutil

import pytest
import safetensors.torch
import torch
from helpers import flip_byte, random_model

from tokenloom import (
    InputError,
    find_checkpoint,
    load_weights,
    prune_checkpoints,
    restore_checkpoint,
    save_checkpoint,
    save_weights,
)

LOSSES = {10: 3.0, 20: 1.0, 30: 2.0, 40: float("nan"), 50: 2.5}


@pytest.fixture
def folder(tmp_path):
    for step, loss in LOSSES.items():
        metrics = {"val_loss": loss, "score": -abs(step - 30)}
        saved = save_checkpoint(tmp_path / "saved", step, torch.nn.Linear(2, 2), epoch=step / 20, metrics=metrics)
        os.utime(saved.path, (0, 0))
    return tmp_path / "saved"


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("rule", "step"),
    [
        ("latest", 50),
        ("step:30", 30),
        ("epoch:2", 40),
        ("best", 20),
        ("best:score:max", 30),
        ("best:score", 10),
        ("step-00000010", 10),
    ],
)
def test_rules(folder, rule, step):
    assert find_checkpoint(folder, rule).step == step


def test_a_relative_path_is_searched_for_in_order(folder, tmp_path):
    shutil.copytree(folder / "step-00000010", tmp_path / "a/chosen")
    shutil.copytree(folder / "step-00000020", tmp_path / "b/chosen")
    assert find_checkpoint(folder, "chosen", search=[folder, tmp_path / "b", tmp_path / "a"]).step == 20
    assert find_checkpoint(folder, str(tmp_path / "a/chosen")).step == 10


@pytest.mark.parametrize("rule", ["step:35", "epoch:9", "best:accuracy", "chosen"])
def test_no_match_says_where_it_looked_and_what_is_there(folder, rule):
    with pytest.raises(InputError) as refusal:
        find_checkpoint(folder, rule)
    assert all(word in str(refusal.value) for word in (rule, str(folder), "step-00000010", "step-00000050"))


def test_a_misspelt_rule_is_not_taken_for_a_path(folder):
    with pytest.raises(InputError, match="not a checkpoint rule"):
        find_checkpoint(folder, "step:last")


def test_a_damaged_checkpoint_is_passed_over_and_can_be_saved_again(folder, caplog):
    flip_byte(folder / "step-00000050/model/model.safetensors", -1)
    assert find_checkpoint(folder).step == 40 and "does not match its checksum" in caplog.text
    with pytest.raises(InputError, match="damaged"):
        find_checkpoint(folder, "step:50")
    save_checkpoint(folder, 50, torch.nn.Linear(2, 2))
    assert find_checkpoint(folder).step == 50 and "damaged-step-00000050" in names(folder)
    with pytest.raises(InputError, match="never overwritten"):
        save_checkpoint(folder, 50, torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"keep": 1}, [20, 50]),
        ({"keep": 2, "rules": ()}, [40, 50]),
        ({"keep": 1, "keep_every": 30, "rules": ["step-00000010"]}, [10, 30, 50]),
    ],
)
def test_pruning_goes_by_manifests_and_ignores_strays(folder, options, kept):
    (folder / "step-00000999").mkdir()
    shutil.copytree(folder / "step-00000010", folder / "step-00000998")
    prune_checkpoints(folder, **options)
    assert names(folder) == [f"step-{step:08d}" for step in [*kept, 998, 999]]
    assert find_checkpoint(folder).step == 50


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = torch.nn.Embedding(5, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 5)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.norm(self.embed(ids)))


def update(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(5)).square().sum().backward()
    optimizer.step()


def test_a_restored_model_and_optimizer_go_on_exactly_and_stay_tied(tmp_path):
    models = Tied(), Tied()
    optimizers = [torch.optim.AdamW(model.parameters(), lr) for model, lr in zip(models, (0.1, 0.5), strict=True)]
    update(models[0], optimizers[0])
    save_checkpoint(tmp_path, 1, models[0], optimizers[0], extra={"mine": [1]})
    restore_checkpoint(found := find_checkpoint(tmp_path), models[1], optimizers[1])
    for pair in zip(models, optimizers, strict=True):
        update(*pair)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), atol=0, rtol=0)
    assert models[1].head.weight is models[1].embed.weight and found.extra == {"mine": [1]}


def test_compiled_and_wrapped_models_save_the_same_file(tmp_path):
    model = Tied()
    save_weights(model, tmp_path / "plain.safetensors")
    model.norm = torch.compile(model.norm)
    wrapped = torch.nn.DataParallel(torch.compile(model))
    save_weights(wrapped, tmp_path / "wrapped.safetensors")
    assert (tmp_path / "plain.safetensors").read_bytes() == (tmp_path / "wrapped.safetensors").read_bytes()
    save_weights(other := Tied(), tmp_path / "other.safetensors")
    load_weights(wrapped, tmp_path / "other.safetensors")
    assert torch.equal(model.head.bias, other.head.bias)


def test_missing_extra_and_misshapen_tensors_are_named_and_nothing_loads(tmp_path):
    model = random_model("gpt")
    weights = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items() if name != "norm.weight"}
    weights |= {"extra.weight": torch.zeros(1), "embed_tokens.weight": torch.zeros(2, 3)}
    safetensors.torch.save_file(weights, tmp_path / "w.safetensors")
    with pytest.raises(InputError) as refusal:
        load_weights(model, tmp_path / "w.safetensors")
    for problem in (
        "norm.weight is missing",
        "extra.weight is not in",
        "embed_tokens.weight has shape (2, 3), not (50, 32)",
    ):
        assert problem in str(refusal.value)
    assert model.layers[0].mlp.up_proj.weight.any()
