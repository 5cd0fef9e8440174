"""Measuring during a run. It moves nothing that training depends on."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tokenloom.core.seeds import derive_seed
from tokenloom.data.batches import collate, seed_all
from tokenloom.data.examples import StoredExamples
from tokenloom.trainer.context import TrainContext
from tokenloom.trainer.precision import autocast


def validate(context: TrainContext) -> dict[str, Any]:
    """The loss on the fixed subset, the same on any number of workers. It updates the best so far."""
    config, examples, progress = context.config, context._task.validation_examples, context._progress
    micro_batches = context._task.validation_micro_batches()
    if not micro_batches:
        return {}
    names = getattr(context._objective, "sums", ())
    tallies = torch.zeros(len(micro_batches), 2 + len(names), device=context.device)
    with evaluating(context.model), autocast(config.train.precision, context.device):
        for number in range(context.rank, len(micro_batches), context.world_size):
            seed_all(derive_seed("validation", number), context.device)
            batch = collate(examples, micro_batches[number].tolist(), config.model.vocab_size)
            for place, value in enumerate(context._objective(context.model, batch.to(context.device))):
                tallies[number, place] = value
    losses, counts, *more = zip(*context._collectives.combine(tallies), strict=True)
    if not all(map(math.isfinite, losses)) or not any(counts):
        progress.stale += 1
        return {"val_loss": None}

    loss, best = math.fsum(losses) / math.fsum(counts), progress.best_loss
    progress.stale = 0 if best is None or loss < best - config.validation.min_delta else progress.stale + 1
    if best is None or loss < best:
        progress.best_loss, progress.best_step = loss, context.step
    sums, count = {name: math.fsum(values) for name, values in zip(names, more, strict=True)}, math.fsum(counts)
    metrics = {"val_loss": loss} | ({} if "tokens" in sums else {"val_perplexity": perplexity(loss)})
    metrics["val_tokens"] = round(sums.pop("tokens", count))
    metrics |= {f"val_{name}": value / count for name, value in sums.items()}
    if isinstance(examples, StoredExamples):
        metrics["val_bits_per_byte"] = bits_per_byte(loss, examples)
    return metrics


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # Any more would overflow.


def bits_per_byte(loss: float, examples: StoredExamples) -> float:
    """A loss for each token as bits for each UTF-8 byte, which compares across tokenizers."""
    store, split = examples.store, examples.split
    return loss / math.log(2) * store.count(split, "tokens") / store.count(split, "bytes")


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train()
