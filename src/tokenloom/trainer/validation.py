"""Validation during a run. It changes nothing that training depends on."""

import math
from typing import Any

import torch

from tokenloom.core.seeds import derive_seed
from tokenloom.data.batches import collate
from tokenloom.data.loader import seed_all
from tokenloom.models.network import evaluating
from tokenloom.tasks.base import perplexity
from tokenloom.tasks.objectives import extra_sums
from tokenloom.trainer.state import WorkerState


def validate(state: WorkerState) -> dict[str, Any]:
    """The validation loss, and the task's own measures unless the last step was skipped."""
    metrics = _validation_loss(state)
    if not state.progress.skipped:
        metrics |= state.task.validation_extras(state.replica, state.training.datasets)
    return metrics


def _validation_loss(state: WorkerState) -> dict[str, Any]:
    """The loss on a fixed subset, which is the same on any number of workers. It updates the best loss so far."""
    context, training, progress = state.context, state.training, state.progress
    micro_batches = state.batcher.for_validation(state.resolved.validation.tokens)
    if not micro_batches:
        return {}
    names = extra_sums(training.objective)
    tallies = torch.zeros(len(micro_batches), 2 + len(names), device=context.device)
    with evaluating(context.model), state.replica.autocast():
        for number in range(context.rank, len(micro_batches), context.world_size):
            seed_all(derive_seed("validation", number), context.device)
            batch = collate(training.datasets.validation, micro_batches[number].tolist(), context.batches.vocab_size)
            for column, value in enumerate(training.objective(context.model, batch.to(context.device))):
                tallies[number, column] = value
    losses, counts, *extras = zip(*state.replica.collectives.merge_disjoint(tallies), strict=True)
    if not all(map(math.isfinite, losses)) or not any(counts):
        progress.stale += 1
        return {"val_loss": None}

    count, best = math.fsum(counts), progress.best_loss
    loss = math.fsum(losses) / count
    progress.stale = 0 if best is None or loss < best - state.resolved.validation.min_delta else progress.stale + 1
    if best is None or loss < best:
        progress.best_loss, progress.best_step = loss, context.step
    sums = {name: math.fsum(values) for name, values in zip(names, extras, strict=True)}
    metrics = {"val_loss": loss}
    if "tokens" not in sums:  # An objective that counts its tokens apart is no mean over tokens.
        metrics["val_perplexity"] = perplexity(loss)
    metrics["val_tokens"] = round(sums.pop("tokens", count))
    return metrics | {f"val_{name}": value / count for name, value in sums.items()} | state.task.derived_metrics(loss)
