"""The cross-entropy of each token, computed without holding all logits at once."""

from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tokenloom.models.family import MAX_LOGITS
from tokenloom.models.network import is_stock

IGNORE_INDEX = -100  # The target of a position outside the loss mask. It is what PyTorch's cross-entropy ignores.


def token_losses(model: nn.Module, inputs: Tensor, targets: Tensor, features: Mapping[str, Tensor]) -> Tensor:
    """The cross-entropy (batch, time) of each target inside the loss mask, and 0 elsewhere.

    With a large vocabulary, the logits can outweigh all other activations. So a stock network computes them in
    chunks, and recomputes each chunk in the backward pass.
    """
    flat = targets.flatten()
    if not is_stock(model) or features:
        return _cross_entropy(model(inputs, **features)[0].flatten(0, 1), flat).view_as(targets)
    hidden = model.trunk(inputs)[0].flatten(0, 1)

    def head_loss(rows: Tensor, labels: Tensor) -> Tensor:
        if not model.fused:
            return _cross_entropy(model.logits(rows), labels)
        from tokenloom.models.fused.functions import HeadLoss

        return HeadLoss.apply(rows, (model.lm_head or model.embed_tokens).weight, labels)

    def chunked_loss(rows: Tensor, labels: Tensor) -> Tensor:
        most = MAX_LOGITS["gpu" if rows.is_cuda else "cpu"]
        if rows.is_cpu and any(p.dtype == torch.bfloat16 for p in model.parameters()):
            most //= 2  # Weights are bfloat16 on a CPU only to save memory.
        size = max(1, most // model.vocab_size)
        recompute = len(rows) > size and rows.requires_grad
        loss = partial(checkpoint, head_loss, use_reentrant=False) if recompute else head_loss
        return torch.cat([loss(*chunk) for chunk in zip(rows.split(size), labels.split(size), strict=True)])

    # On a CPU, masked positions skip the head. On a GPU, finding them would cost a host sync.
    if flat.is_cpu and len(scored := (flat != IGNORE_INDEX).nonzero()[:, 0]) < len(flat):
        losses = chunked_loss(hidden[scored], flat[scored])
        return losses.new_zeros(len(flat)).index_copy(0, scored, losses).view_as(targets)
    return chunked_loss(hidden, flat).view_as(targets)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="none")
