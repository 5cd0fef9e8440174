"""The one training loop, for every task and model family. Each worker runs it, in step with the others."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from tokenloom.core.errors import TokenloomError
from tokenloom.core.seeds import derive_seed
from tokenloom.data.batches import Batch
from tokenloom.data.loader import RankBatches, seed_all
from tokenloom.tasks.objectives import run_objective
from tokenloom.trainer.checkpointer import Checkpointer
from tokenloom.trainer.logging.callback_metrics import CallbackMetrics
from tokenloom.trainer.logging.console import show_progress
from tokenloom.trainer.logging.launches import record_launch
from tokenloom.trainer.logging.trackers import Tracker, tracking
from tokenloom.trainer.state import Callback, WorkerState
from tokenloom.trainer.validation import validate


def run_loop(
    state: WorkerState, callbacks: Sequence[Callback], trackers: Sequence[Tracker], interrupted: Callable[[], bool]
) -> None:
    """Train until the run is finished or told to stop. Either way, the last step is saved."""
    context, resolved, progress = state.context, state.resolved, state.progress
    with contextlib.ExitStack() as stack:
        log_metrics = _start_logging(state, trackers, stack) if context.rank == 0 else None
        checkpointer = stack.enter_context(Checkpointer(state))
        state.task.check_validation(state.replica)
        steps = range(context.step, resolved.last_step)
        loader = stack.enter_context(context.batches.load(steps, resolved.loader, context.device))
        added_metrics, clock = CallbackMetrics(), time.perf_counter()
        for _ in steps:
            with state.parallel.bounded():
                batches = next(loader)
            before = progress.tokens
            context.metrics = train_step(state, batches)
            context.metrics["tokens_per_second"] = round((progress.tokens - before) / (time.perf_counter() - clock))

            every = resolved.validation.every
            if context.step == resolved.steps or (every and context.step % every == 0):
                context.metrics |= validate(state)
            line = dict(context.metrics)
            try:
                _check_divergence(state)
                for callback in callbacks:
                    callback(context)
            finally:  # The step is logged even if it is the last.
                context.metrics |= (added := added_metrics(context.metrics, line))
                if log_metrics:
                    log_metrics(line | added)

            # A collective: a signal or a clock on any one rank decides for all of them.
            stop, overdue = state.parallel.any(interrupted(), checkpointer.overdue())
            stop = stop or context.finished or context.step == resolved.last_step
            if stop or checkpointer.due(overdue):
                checkpointer.save()
            if stop:
                break
            clock = time.perf_counter()


def train_step(state: WorkerState, batches: RankBatches) -> dict[str, Any]:
    """One optimizer step, with gradient accumulation over the micro-batches of all workers. Returns its metrics."""
    state.parallel.begin(batches.total)
    for number, batch in batches.batches.items():
        with state.micro_batch():
            forward_backward(state, number, batch)
    return optimizer_step(state)


def forward_backward(state: WorkerState, number: int, batch: Batch) -> None:
    """Each micro-batch seeds its own dropout, so it does not matter which worker computes it."""
    context = state.context
    seed_all(derive_seed(state.resolved.seed, "step", context.step, number), context.device)
    with state.replica.autocast():
        outcome = run_objective(state.training.objective, context.model, batch.to(context.device))
    state.parallel.backward(number, *outcome)


def optimizer_step(state: WorkerState) -> dict[str, Any]:
    """Reduce and clip the gradient, and update the weights. A gradient that is not finite skips the update."""
    context, progress = state.context, state.progress
    totals = state.parallel.reduce()  # A collective, and a host sync.

    factor = context.schedule(context.step)
    lrs = [peak * factor for peak in state.peak_lrs]
    if totals.finite and totals.count:
        for group, lr in zip(context.optimizer.param_groups, lrs, strict=True):
            group["lr"] = lr
        clip = state.resolved.optimizer.clip
        shrink = clip / totals.grad_norm if 0 < clip < totals.grad_norm else 1.0
        seed_all(derive_seed(state.resolved.seed, "update", context.step), context.device)
        state.parallel.update(shrink / totals.count)  # A collective.

    context.step += 1
    sums = dict(totals.terms)
    progress.tokens += round(sums.pop("tokens", totals.count))
    progress.skipped = 0 if totals.finite else progress.skipped + 1
    metrics: dict[str, Any] = {"step": context.step, "loss": totals.loss, "lr": lrs[0], "grad_norm": totals.grad_norm}
    means = {name: value / (totals.count or 1) if math.isfinite(value) else None for name, value in sums.items()}
    if not totals.finite:
        metrics |= {"loss": None, "grad_norm": None, "skipped": True}
    return metrics | means | {"tokens": progress.tokens}


def _check_divergence(state: WorkerState) -> None:
    if (skipped := state.progress.skipped) >= state.resolved.max_skipped:
        raise TokenloomError(
            f"The gradient was not finite in {skipped} steps in a row, up to step {state.context.step}. "
            "The last good checkpoint is kept. Branch from it with --resume-from and a lower --optimizer.lr."
        )


def _start_logging(
    state: WorkerState, trackers: Sequence[Tracker], stack: contextlib.ExitStack
) -> Callable[[dict[str, Any]], None]:
    """Returns the function that sends a step's metrics to metrics.jsonl, the trackers and the console."""
    context, folder = state.context, state.run.folder
    stack.callback(record_launch(folder, context.step, context.world_size, context.device.type))
    track = stack.enter_context(tracking(context.config, context.step, trackers))
    file = stack.enter_context(folder.open_metrics(context.step))
    show = stack.enter_context(show_progress(state))

    def log_metrics(metrics: dict[str, Any]) -> None:
        file.write(json.dumps(metrics).encode() + b"\n")
        track(metrics)
        show(metrics)

    return log_metrics
