import copy

import pytest
import torch
from helpers import random_model

from tokenloom.config.resolved import ResolvedOptimizer
from tokenloom.config.train import OptimizerConfig
from tokenloom.core.resolved import narrow
from tokenloom.trainer.optim import MuonAdamW


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_updates_agree_with_pytorchs_own_optimizers(kind):
    ours = random_model("gpt", tied=False)
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    hidden = [p for p in theirs.layers.parameters() if p.ndim == 2 and kind == "muon"]
    rest = [p for p in theirs.parameters() if p not in set(hidden)]
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim == 2)} for p in rest]
    config = narrow(ResolvedOptimizer, OptimizerConfig(kind, lr=0.01).with_classic_defaults(), recipe="classic")
    optimizers = [MuonAdamW(ours, config, 50), torch.optim.AdamW(groups, 0.01, (0.9, 0.95))]
    if hidden:
        optimizers.append(torch.optim.Muon(hidden, 0.01, momentum=0.9, adjust_lr_fn="match_rms_adamw"))
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        for p, q in zip(ours.parameters(), theirs.parameters(), strict=True):
            p.grad = torch.randn(p.shape, generator=generator)
            q.grad = p.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for p, q, origin in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        # PyTorch's Muon iterates in bfloat16.
        assert (p - q).norm() / (q - origin).norm() < (0.05 if q in set(hidden) else 1e-4)
