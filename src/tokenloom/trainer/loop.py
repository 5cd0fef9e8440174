"""The one training loop, for every model and task. Each worker runs it, and they move in step."""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

from tokenloom.core.errors import TokenloomError
from tokenloom.core.seeds import derive_seed
from tokenloom.data.batches import Batch, RankBatches, seed_all
from tokenloom.tasks.samples import write_samples
from tokenloom.trainer.checkpointer import Saver
from tokenloom.trainer.context import Callback, TrainContext
from tokenloom.trainer.logging.console import show_progress
from tokenloom.trainer.logging.launches import record_launch
from tokenloom.trainer.logging.trackers import Tracker, tracking
from tokenloom.trainer.precision import autocast
from tokenloom.trainer.validation import validate


def run_loop(
    context: TrainContext, callbacks: Sequence[Callback], trackers: Sequence[Tracker], interrupted: Callable[[], bool]
) -> None:
    """Train until the run is finished or told to stop. Either way, the last step is saved."""
    config, progress, leader = context.config, context._progress, context.rank == 0
    steps = config.train.steps or 0
    last = min(steps, config.stop_at or steps)
    with contextlib.ExitStack() as stack:
        if leader:
            record_launch(context._folder, context.step, context.world_size, context.device.type)
        track = stack.enter_context(tracking(config, context.step, trackers)) if leader else None
        metrics_file = stack.enter_context(context._folder.open_metrics(context.step)) if leader else None
        saver = stack.enter_context(Saver(context))
        show = stack.enter_context(show_progress(context)) if leader else None
        shares = context.batches.load(range(context.step, last), config.loader, context.device)
        try_out = _trial(context)
        clock = time.perf_counter()
        for share in stack.enter_context(contextlib.closing(shares)):
            before = progress.tokens
            context.metrics = take_step(context, share)
            context.metrics["tokens_per_second"] = round((progress.tokens - before) / (time.perf_counter() - clock))

            every = config.validation.every
            if context.step == steps or (every and context.step % every == 0):
                context.metrics |= validate(context) | try_out(context)
            if metrics_file and track and show:
                metrics_file.write(json.dumps(context.metrics).encode() + b"\n")
                track(context.metrics)
                show()
            if progress.skipped >= config.train.max_skipped:
                raise TokenloomError(
                    f"The gradient was not finite in {progress.skipped} steps in a row, up to step {context.step}. "
                    "The last good checkpoint is kept. Branch from it with --resume-from and a lower --optimizer.lr."
                )
            for callback in callbacks:
                callback(context)

            stop, overdue = context._collectives.any(context._stop or interrupted(), saver.overdue())
            stop = stop or context.finished or context.step == last
            if stop or saver.due(overdue):
                saver.save()
            if stop:
                break
            clock = time.perf_counter()


def take_step(context: TrainContext, share: RankBatches) -> dict[str, Any]:
    """One update, from this worker's micro-batches and the other workers'. Returns its metrics."""
    begin_step(context, share)
    for number, batch in share.batches.items():
        add_gradient(context, number, batch)
    return update(context)


def begin_step(context: TrainContext, share: RankBatches) -> None:
    context._gradients.begin(share.total, len(getattr(context._objective, "sums", ())))


def add_gradient(context: TrainContext, number: int, batch: Batch) -> None:
    seed_all(derive_seed(context.config.train.seed, "step", context.step, number), context.device)
    with autocast(context.config.train.precision, context.device):
        outcome = context._objective(context.model, batch.to(context.device))
    context._gradients.add(number, *outcome)


def update(context: TrainContext) -> dict[str, Any]:
    config, gradients, progress = context.config, context._gradients, context._progress
    totals = gradients.reduce()

    factor = context.schedule(context.step)
    rates = [peak * factor for peak in context._peak_rates]
    if totals.finite and totals.count:
        for group, rate in zip(context.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        clip = config.optimizer.clip
        gradients.publish((clip / totals.norm if 0 < clip < totals.norm else 1.0) / totals.count)
        if gradients.owned:
            seed_all(derive_seed(config.train.seed, "update", context.step), context.device)
            context.optimizer.step()
        gradients.share_weights()

    context.step += 1
    sums = dict(zip(getattr(context._objective, "sums", ()), totals.sums, strict=False))
    progress.tokens += round(sums.pop("tokens", totals.count))
    progress.skipped = 0 if totals.finite else progress.skipped + 1
    metrics: dict[str, Any] = {"step": context.step, "loss": totals.loss, "lr": rates[0], "grad_norm": totals.norm}
    if not totals.finite:
        metrics |= {"loss": None, "grad_norm": None, "skipped": True}
    return metrics | {name: value / (totals.count or 1) for name, value in sums.items()} | {"tokens": progress.tokens}


def _trial(context: TrainContext) -> Callable[[TrainContext], dict[str, Any]]:
    """What shows, at each validation, how the model does in use: samples, or a policy's errors and rollouts."""
    if context._task.processor is None:
        return write_samples
    from tokenloom.tasks.policy_eval import start_judging  # Only policies wait for the codec's compiler.

    return start_judging(context)
