"""Validation during a run. It changes nothing that training depends on."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenloom.core.seeds import derive_seed
from tokenloom.data.batches import Batch, collate
from tokenloom.data.loader import seed_all
from tokenloom.data.order.plan import Indices
from tokenloom.distributed.exact_sum import sum_terms
from tokenloom.models.network import evaluating
from tokenloom.tasks.base import perplexity
from tokenloom.tasks.objectives import Objective, next_token, run_objective
from tokenloom.trainer.state import WorkerState


class _Score(NamedTuple):
    loss: float
    total: float
    """The count that the loss is a mean over."""
    terms: dict[str, float]


def validate(state: WorkerState) -> dict[str, Any]:
    """The validation losses, and the task's own measures unless the last step was skipped."""
    metrics = _validation_loss(state) | _source_losses(state)
    if not state.progress.skipped:
        metrics |= state.task.validation_extras(state.replica, state.training.datasets)
    return metrics


def _validation_loss(state: WorkerState) -> dict[str, Any]:
    """The loss on a fixed subset, which is the same on any number of workers. It updates the best loss so far."""
    progress = state.progress
    micro_batches = state.batcher.for_validation(state.resolved.validation.tokens)
    if not micro_batches:
        return {}
    score = _score(state, state.training.objective, micro_batches)
    progress.add_validation(state.context.step, score.loss if score else None, state.resolved.validation.min_delta)
    if score is None:
        return {"val_loss": None}

    loss, count, terms = score
    # Perplexity and bits per byte come from the cross-entropy, whatever the run minimizes.
    cross_entropy = score if state.training.objective is next_token else None
    if state.task.overrides.objective:
        cross_entropy = _score(state, _cross_entropy_if_any, micro_batches)
    metrics: dict[str, Any] = {"val_loss": loss}
    if cross_entropy:
        metrics["val_perplexity"] = perplexity(cross_entropy.loss)
    metrics["val_tokens"] = round(terms.pop("tokens", count))
    metrics |= {f"val_{name}": value / count if math.isfinite(value) else None for name, value in terms.items()}
    return metrics | (state.task.derived_metrics(cross_entropy.loss) if cross_entropy else {})


def _source_losses(state: WorkerState) -> dict[str, float | None]:
    """The loss of each source of a mixture, on a subset of its own. A small source might have no part in `val_loss`."""
    data, losses = state.context.config.data, {}
    if len(data.mix) < 2 or data.validation_path:
        return {}
    for source, name in enumerate(data.source_names):
        if micro_batches := state.batcher.for_validation(state.resolved.validation.tokens // len(data.mix), source):
            score = _score(state, state.training.objective, micro_batches)
            losses[f"val_loss/{name}"] = score.loss if score else None
    return losses


def _score(state: WorkerState, objective: Objective, micro_batches: list[Indices]) -> _Score | None:
    """A collective. None means that the loss is not finite, or that nothing was scored."""
    context, collectives, terms = state.context, state.replica.collectives, {}
    examples = state.training.datasets.validation
    tallies = torch.zeros(len(micro_batches), 2, device=context.device)
    with evaluating(context.model), state.replica.autocast():
        for number in range(context.rank, len(micro_batches), context.world_size):
            seed_all(derive_seed("validation", number), context.device)
            with state.micro_batch():
                batch = collate(examples, micro_batches[number].tolist(), context.batches.vocab_size).to(context.device)
                tallies[number, 0], tallies[number, 1], terms[number] = run_objective(objective, context.model, batch)
    losses, counts = zip(*collectives.merge_disjoint(tallies), strict=True)
    if not all(map(math.isfinite, losses)) or not any(counts):
        return None
    return _Score(math.fsum(losses) / math.fsum(counts), math.fsum(counts), sum_terms(terms, collectives))


def _cross_entropy_if_any(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
    """Under an objective of its own, a user's network need not give next-token logits. It then has no perplexity."""
    try:
        return next_token(model, batch)
    except Exception:  # It is the user's code that fails, in whatever way it checks its arguments.
        return torch.tensor(math.nan), 0
