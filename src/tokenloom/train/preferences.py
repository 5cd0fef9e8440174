"""Direct preference optimization: the objective, and the reference that it measures against."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.data.batches import IGNORED, Batch, collate
from tokenloom.data.examples import Examples
from tokenloom.train.objectives import token_losses
from tokenloom.train.task import in_chunks
from tokenloom.train.team import Team


@dataclass(frozen=True)
class Preference:
    """Rows alternate: chosen, then rejected. Each has its reference log-probability as the feature "reference"."""

    beta: float
    sums = ("reward_margin", "reward_accuracy", "tokens")

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Tensor | int, ...]:
        rewards = self.beta * (_log_probabilities(model, batch) - batch.features["reference"][:, 0])
        margins = rewards[::2] - rewards[1::2]
        loss, tokens = -F.logsigmoid(margins).sum(), (batch.targets != IGNORED).sum()
        return loss, len(margins), margins.sum(), (margins > 0).sum(), tokens


@torch.no_grad()
def reference_values(model: nn.Module, pairs: Examples, size: int, team: Team, device: torch.device) -> Tensor:
    """(pairs, 2) log-probabilities under the model as it is. The micro-batches are fixed, whoever computes them."""
    values = torch.zeros(len(pairs), 2, device=device)
    order = np.argsort(pairs.lengths, kind="stable")  # type: ignore[attr-defined]
    model.eval()
    for indices in in_chunks(order, size)[team.rank :: team.size]:
        values[indices] = _log_probabilities(model, collate(pairs, indices.tolist()).to(device)).view(-1, 2)
    model.train()
    return torch.tensor(team.combine(values)).view(-1, 2)


def _log_probabilities(model: nn.Module, batch: Batch) -> Tensor:
    return -token_losses(model, replace(batch, features={})).sum(dim=1)
