"""The loss of direct preference optimization, and the reference log-probabilities that it measures against."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.data.batches import Batch, collate
from tokenloom.data.chat.dataset import ChatDataset
from tokenloom.data.order.micro_batches import in_chunks
from tokenloom.models.losses import IGNORE_INDEX, token_losses
from tokenloom.models.network import evaluating
from tokenloom.tasks.base import Replica

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DPOLoss:
    """The rows of a batch alternate: chosen, then rejected. The feature "reference" has their reference values."""

    beta: float

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int, dict[str, Tensor]]:
        rewards = self.beta * (_log_probabilities(model, batch) - batch.features["reference"][:, 0])
        margins = rewards[::2] - rewards[1::2]
        loss = -F.logsigmoid(margins).sum()
        tokens = (batch.targets != IGNORE_INDEX).sum()
        return (
            loss,
            len(margins),
            {"reward_margin": margins.sum(), "reward_accuracy": (margins > 0).sum(), "tokens": tokens},
        )


def reference_log_probabilities(replica: Replica, splits: Sequence[ChatDataset]) -> dict[str, Tensor]:
    """For each split, the (pairs, 2) log-probabilities of its answers under the model as it is now."""
    collectives, reference = replica.collectives, {}
    if collectives.rank == 0:
        log.info(f"Scoring {sum(map(len, splits)):,} pairs with the starting weights, once.")
    with evaluating(replica.model), replica.autocast():
        for pairs in splits:
            values = torch.zeros(len(pairs), 2, device=replica.device)
            # The micro-batches are fixed, whichever worker computes them.
            batches = in_chunks(np.argsort(pairs.lengths, kind="stable"), replica.resolved.batching.micro_batch_size)
            for indices in batches[collectives.rank :: collectives.world_size]:
                batch = collate(pairs, indices.tolist()).to(replica.device)
                values[indices] = _log_probabilities(replica.model, batch).view(-1, 2)
            reference[str(pairs.split)] = torch.tensor(collectives.merge_disjoint(values)).view(-1, 2)
    return reference


def _log_probabilities(model: nn.Module, batch: Batch) -> Tensor:
    return -token_losses(model, batch.inputs, batch.targets, {}).sum(dim=1)
