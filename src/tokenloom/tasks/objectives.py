"""Objectives: the loss of a micro-batch, as a sum and a count."""

import math
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from tokenloom.core.arithmetic import ceil_div
from tokenloom.data.batches import Batch, collate
from tokenloom.data.examples import Examples, lengths_of
from tokenloom.data.order.micro_batches import in_chunks
from tokenloom.models.losses import IGNORE_INDEX, token_losses

_EVALUATION_BATCH_TOKENS = 4096


class Objective(Protocol):
    def __call__(self, model: nn.Module, batch: Batch, /) -> tuple[Any, ...]:
        """The loss summed over the micro-batch, and how many things that sums over.

        Never a mean: the loop divides by the count of the whole step, across all workers. An objective
        with an attribute `sums` returns one more sum for each name in it, and their means are logged.
        """


def extra_sums(objective: Objective) -> tuple[str, ...]:
    """The names of what an objective returns after its loss and its count."""
    return tuple(getattr(objective, "sums", ()))


def next_token(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """The cross-entropy, summed over the tokens inside the loss mask."""
    losses = token_losses(model, batch.inputs, batch.targets, batch.features)
    return losses.sum(), (batch.targets != IGNORE_INDEX).sum()


@torch.no_grad()
def summed_loss(model: nn.Module, examples: Examples, longest: int, device: torch.device) -> float:
    """The cross-entropy of a whole data set, whose longest example has this many tokens."""
    lengths = lengths_of(examples)
    order = np.arange(len(examples)) if lengths is None else np.argsort(lengths)
    batches = (
        collate(examples, each.tolist()) for each in in_chunks(order, ceil_div(_EVALUATION_BATCH_TOKENS, longest))
    )
    return math.fsum(float(next_token(model, batch.to(device))[0]) for batch in batches)
