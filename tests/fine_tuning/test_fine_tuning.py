import math
import shutil

import peft
import pytest
import torch
from helpers import flip_byte, metrics, outcome, tiny
from pretrained import logit_gap, theirs

from tokenloom import Batch, InputError, evaluate, export, load, train
from tokenloom.checkpoint.tensors import read_tensors
from tokenloom.models.config import LoraConfig
from tokenloom.models.lora import LoraLinear
from tokenloom.tasks import dpo_loss
from tokenloom.tasks.dpo_loss import DPOLoss

LORA = {"lora": {"rank": 2, "alpha": 6, "dropout": 0.1}, "optimizer.lr": 0.02}


def tuning(out, data, base, changes=None):
    unset = dict.fromkeys(("tokenizer.kind", "model.layers", "model.width", "model.heads", "model.context"))
    return tiny(out, data, unset | {"init": base}).override(changes or {})


@pytest.mark.parametrize(
    "changes", [{"data.kind": "chat"}, LORA | {"data.kind": "chat"}, LORA], ids=["full", "lora", "dpo"]
)
def test_fine_tuning_learns_and_resumes_exactly_on_other_workers(changes, base, pairs, tmp_path):
    train(tuning(tmp_path / "whole", pairs, base, changes))
    train(tuning(tmp_path / "broken", pairs, base, changes | {"workers": 2, "stop_at": 3}))
    train(tuning(tmp_path / "broken", pairs, base, changes))
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    first, last = (line for line in metrics(tmp_path / "whole") if "val_loss" in line)
    assert last["val_loss"] < first["val_loss"]
    if "data.kind" in changes:
        assert evaluate(tmp_path / "whole", pairs).loss < evaluate(base, pairs).loss


def test_the_dpo_loss_of_a_worked_example():
    # Over two tokens, the model gives id 0 a probability of 3/4. The reference gave each sequence 1/4.
    def model(ids):
        return torch.tensor([0.75, 0.25]).log().expand(*ids.shape, 2), None

    targets = torch.tensor([[0, 0], [1, -100]])
    batch = Batch(targets.clamp(0), targets, {"reference": torch.full((2, 1), math.log(0.25))}, [0, 0])
    loss, count, terms = DPOLoss(beta=0.5)(model, batch)
    margin, right, tokens = (terms[name] for name in ("reward_margin", "reward_accuracy", "tokens"))
    # The margin is 0.5 * (log((9/16) / (1/4)) - log(1)) = log(1.5), and its sigmoid is 0.6.
    assert (float(loss), float(margin)) == pytest.approx((-math.log(0.6), math.log(1.5)))
    assert (count, right, tokens) == (1, 1, 3)


def test_dpo_starts_at_its_reference_and_computes_that_once(base, pairs, tmp_path, monkeypatch):
    changes = {"model.dropout": 0.0, "optimizer.lr": 1e-3}
    train(tuning(tmp_path, pairs, base, changes | {"stop_at": 2}))
    monkeypatch.setattr(dpo_loss, "reference_log_probabilities", None)
    train(tuning(tmp_path, pairs, base, changes))
    lines = metrics(tmp_path)
    assert (lines[0]["loss"], lines[0]["reward_margin"]) == pytest.approx((math.log(2), 0), abs=1e-5)
    assert lines[-1]["val_reward_accuracy"] == 1 and lines[-1]["val_reward_margin"] > 0


def test_the_reference_is_scored_without_dropout_and_training_has_it(base, pairs, tmp_path):
    references, margins = [], []
    for rate in (0.0, 0.5):
        run = tmp_path / str(rate)
        train(tuning(run, pairs, base, {"model.dropout": rate, "stop_at": 1}))
        references.append(read_tensors(run / "checkpoints/step-00000001/state/reference.safetensors"))
        margins.append(abs(metrics(run)[0]["reward_margin"]))
    torch.testing.assert_close(*references)
    assert margins[0] < 1e-5 and margins[1] > 1e-2


def test_an_adapter_drops_its_own_input_and_only_in_training():
    base, x = torch.nn.Linear(8, 8), torch.ones(200, 8)
    layer = LoraLinear(base, LoraConfig(rank=2, dropout=0.5), torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    torch.testing.assert_close(layer(x), base(x))
    torch.nn.init.ones_(layer.lora_B)
    assert layer(x).std(dim=0).min() > 0.1 and layer.eval()(x).std(dim=0).max() < 1e-5


def test_a_lora_is_small_and_exports_merged_or_for_peft(base, pairs, tmp_path):
    trained = train(tuning(tmp_path / "run", pairs, base, LORA)).model.eval()
    saved = read_tensors(tmp_path / "run/checkpoints/step-00000008/model/model.safetensors")
    assert len(saved) == 2 * 7 * 2 and all("lora_" in name for name in saved)
    export(tmp_path / "run", tmp_path / "merged")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert logit_gap(trained, theirs(base)) > 0.1
    assert logit_gap(trained, theirs(tmp_path / "merged")) < 1e-3
    assert logit_gap(trained, peft.PeftModel.from_pretrained(theirs(base), tmp_path / "adapter").eval()) < 1e-3
    again = train(tuning(tmp_path / "again", pairs, tmp_path / "run", LORA)).model.eval()  # A LoRA on a LoRA.
    export(tmp_path / "again", tmp_path / "twice")
    assert logit_gap(again, theirs(tmp_path / "twice")) < 1e-3


def test_a_missing_or_changed_base_is_refused_by_name(base, pairs, tmp_path):
    old, new, run = shutil.copytree(base, tmp_path / "old-base"), tmp_path / "new-base", tmp_path / "run"
    train(tuning(run, pairs, old, LORA | {"stop_at": 2}))
    old.rename(new)
    for attempt in (lambda: load(run), lambda: train(tuning(run, pairs, old, LORA))):
        with pytest.raises(InputError, match=r"needs its base, .*old-base"):
            attempt()
    assert load(run, base=str(new)) and train(tuning(run, pairs, new, LORA)).finished and load(run)
    flip_byte(next(new.glob("*.safetensors")), -5)
    with pytest.raises(InputError, match="new-base has changed"):
        load(run)


def test_lora_needs_a_base_and_keeps_its_settings(base, pairs, corpus, tmp_path):
    with pytest.raises(InputError, match="--init"):
        train(tiny(tmp_path / "none", corpus, LORA))
    train(tuning(tmp_path / "run", corpus, base, LORA | {"stop_at": 1}))
    with pytest.raises(InputError, match="other lora settings"):
        train(tuning(tmp_path / "run", corpus, base, LORA | {"lora.rank": 3}))
