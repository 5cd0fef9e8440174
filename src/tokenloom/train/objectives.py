"""The objective seam: what a micro-batch costs."""

from typing import Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.data.batches import IGNORED, Batch


class Objective(Protocol):
    def __call__(self, model: nn.Module, batch: Batch, /) -> tuple[Tensor, Tensor | int]:
        """The loss summed over the micro-batch, and how many things that sums over.

        Never a mean: the loop divides by the count of the whole step, across all workers.
        """


def next_token(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Cross-entropy, summed over the scored tokens."""
    logits, _ = model(batch.inputs, **batch.features)
    targets = batch.targets.flatten()
    return F.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="sum"), (targets != IGNORED).sum()
