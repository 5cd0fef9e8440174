"""Direct preference optimization: the objective, and the reference that it measures against."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.checkpoint.format import REFERENCE, Checkpoint
from tokenloom.checkpoint.tensors import Tensors, read_tensors
from tokenloom.data.batches import IGNORED, Batch, collate
from tokenloom.data.chat.writer import ChatExamples
from tokenloom.data.order.micro_batches import Task, in_chunks
from tokenloom.distributed.collectives import Collectives
from tokenloom.tasks.objectives import token_losses
from tokenloom.trainer.precision import autocast

log = logging.getLogger(__name__)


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


def with_reference(
    task: Task,
    model: nn.Module,
    saved: Checkpoint | None,
    data: Any,
    collectives: Collectives,
    device: torch.device,
    dry: bool,
) -> tuple[Task, Tensors]:
    """Give each pair its log-probabilities under the starting weights: computed once, and kept in every checkpoint."""
    config, size = task.config, task.config.train.micro_batch_size or 1
    splits: Any = task.examples, task.validation_examples
    if dry:
        reference = {each.split: torch.zeros(len(each), 2) for each in splits}
    elif saved and (saved.extra["data"], saved.extra["config"]["model"]["context"]) == (data, config.model.context):
        reference = {name: values.clone() for name, values in read_tensors(saved.path / REFERENCE).items()}
    else:
        if collectives.rank == 0:
            log.info(f"Scoring {sum(map(len, splits)):,} pairs with the starting weights, once.")
        with autocast(config.train.precision, device):
            reference = {each.split: _score(model, each, size, collectives, device) for each in splits}
    return Task(config, *(replace(each, reference=reference[each.split].numpy()) for each in splits)), reference


@torch.no_grad()
def _score(model: nn.Module, pairs: ChatExamples, size: int, collectives: Collectives, device: torch.device) -> Tensor:
    """(pairs, 2) log-probabilities under the model as it is. The micro-batches are fixed, whoever computes them."""
    values = torch.zeros(len(pairs), 2, device=device)
    order = np.argsort(pairs.lengths, kind="stable")
    model.eval()
    for indices in in_chunks(order, size)[collectives.rank :: collectives.size]:
        values[indices] = _log_probabilities(model, collate(pairs, indices.tolist()).to(device)).view(-1, 2)
    model.train()
    return torch.tensor(collectives.combine(values)).view(-1, 2)


def _log_probabilities(model: nn.Module, batch: Batch) -> Tensor:
    return -token_losses(model, replace(batch, features={})).sum(dim=1)
