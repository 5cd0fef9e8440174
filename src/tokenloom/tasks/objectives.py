"""The objective seam: what a micro-batch costs."""

from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tokenloom.data.batches import IGNORED, Batch
from tokenloom.models.gpt.network import GPT
from tokenloom.models.lstm.network import LSTM

_MOST_LOGITS = {False: 1 << 25, True: 1 << 29}  # At once: on a CPU, and on a GPU.


class Objective(Protocol):
    def __call__(self, model: nn.Module, batch: Batch, /) -> tuple[Any, ...]:
        """The loss summed over the micro-batch, and how many things that sums over.

        Never a mean: the loop divides by the count of the whole step, across all workers. An objective
        with an attribute `sums` returns one more sum for each name in it, and their means are logged.
        """


def next_token(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Cross-entropy, summed over the scored tokens."""
    return token_losses(model, batch).sum(), (batch.targets != IGNORED).sum()


def token_losses(model: Any, batch: Batch) -> Tensor:
    """(batch, time): the cross-entropy of each scored token, and 0 elsewhere.

    Logits can outweigh all other activations. So our own models compute a large vocabulary's in
    chunks, and again for the gradient; and on a CPU, where asking costs no wait, only where they are scored.
    """
    targets = batch.targets.flatten()
    if type(model) not in (GPT, LSTM) or batch.features:
        return _cross_entropy(model(batch.inputs, **batch.features)[0].flatten(0, 1), targets).view_as(batch.targets)
    hidden = model.transform(model.embed_tokens(batch.inputs))[0].flatten(0, 1)
    scored = (targets != IGNORED).nonzero()[:, 0] if targets.is_cpu else None
    if scored is not None and len(scored) == len(targets):
        scored = None

    def score(rows: Tensor, wanted: Tensor) -> Tensor:
        return _cross_entropy(model.logits(rows), wanted)

    rows, wanted = (hidden, targets) if scored is None else (hidden[scored], targets[scored])
    size = max(1, _MOST_LOGITS[hidden.is_cuda] // model.config.vocab_size)
    run = partial(checkpoint, score, use_reentrant=False) if len(rows) > size and rows.requires_grad else score
    losses = torch.cat([run(*chunk) for chunk in zip(rows.split(size), wanted.split(size), strict=True)])
    return (losses if scored is None else losses.new_zeros(len(targets)).index_copy(0, scored, losses)).view_as(
        batch.targets
    )


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="none")
