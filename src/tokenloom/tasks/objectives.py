"""Objectives: the loss of a micro-batch, as a sum and a count."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from tokenloom.core.arithmetic import ceil_div
from tokenloom.core.errors import require
from tokenloom.core.progress import progress_bar
from tokenloom.data.batches import Batch, collate
from tokenloom.data.examples import Examples, lengths_of
from tokenloom.data.order.micro_batches import in_chunks
from tokenloom.models.losses import IGNORE_INDEX, token_losses

_EVALUATION_BATCH_TOKENS = 4096
_TAKEN_NAMES = ("step", "loss", "lr", "grad_norm", "skipped", "tokens_per_second", "samples")
_WRONG_RESULT = (
    'An objective returns (summed loss, count), or (summed loss, count, {"name": summed term}). '
    "The loss is a tensor, and it and each term hold one number."
)


class Objective(Protocol):
    def __call__(self, model: nn.Module, batch: Batch, /) -> tuple[Any, ...]:
        """The loss summed over the micro-batch, and how many things that sums over.

        Never a mean: the loop divides by the count of the whole step, across all workers. A third value may be a
        dict of further sums by name, whose means are logged.
        """


class Outcome(NamedTuple):
    loss: Tensor
    count: Tensor | int  # type: ignore[assignment]
    terms: dict[str, Tensor]


def run_objective(objective: Objective, model: nn.Module, batch: Batch) -> Outcome:
    """Call an objective, and check what it returns. Further sums may also be named by its attribute `sums`."""
    result = objective(model, batch)
    names = getattr(objective, "sums", ())
    require(isinstance(result, tuple | list) and len(result) >= 2 and isinstance(result[0], Tensor), _WRONG_RESULT)
    loss, count, *more = result
    if more and isinstance(more[0], Mapping):
        names, more = list(more[0]), list(more[0].values())
    sums = [torch.as_tensor(value).detach().float() for value in more]
    require(len(names) == len(sums) and all(each.numel() == 1 for each in (loss, *sums)), _WRONG_RESULT)
    for name in names:
        require(isinstance(name, str) and name not in _TAKEN_NAMES, f"A loss term cannot be named {name!r}.")
    return Outcome(loss, count, dict(zip(names, sums, strict=True)))


def next_token(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """The cross-entropy, summed over the tokens inside the loss mask."""
    losses = token_losses(model, batch.inputs, batch.targets, batch.features)
    return losses.sum(), (batch.targets != IGNORE_INDEX).sum()


@torch.no_grad()
def summed_loss(model: nn.Module, examples: Examples, longest: int, device: torch.device) -> float:
    """The cross-entropy of a whole data set, whose longest example has this many tokens."""
    lengths = lengths_of(examples)
    order = np.arange(len(examples)) if lengths is None else np.argsort(lengths)
    losses, done = [], 0
    with progress_bar("example", len(order), 0) as draw:
        for chunk in in_chunks(order, ceil_div(_EVALUATION_BATCH_TOKENS, longest)):
            losses.append(float(next_token(model, collate(examples, chunk.tolist()).to(device))[0]))
            done += len(chunk)
            draw(done, "scored")
    return math.fsum(losses)
