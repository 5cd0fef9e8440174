"""The console: what a run chose, and then a progress bar on a terminal or plain lines in a log file."""

import contextlib
import datetime
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from tokenloom.core.printable import printable
from tokenloom.core.progress import progress_bar
from tokenloom.models.family import describe_architecture
from tokenloom.trainer.optim import MuonAdamW
from tokenloom.trainer.state import WorkerState

log = logging.getLogger(__name__)


def announce(state: WorkerState) -> None:
    context = state.context
    for line in describe(state):
        log.info(line)
    log.info(f"Workers: {context.world_size} on {context.device.type}, {state.resolved.threads} thread(s) each")
    log.info(f"Every setting is in {state.run.folder.config}")
    if context.step and not context.finished:
        log.info(f"Resuming from step {context.step:,}.")


def describe(state: WorkerState) -> Iterator[str]:
    """The lines on the data, the model and the budget."""
    config = state.context.config
    resolved = state.resolved
    batching = state.resolved.batching
    yield from map(printable, state.task.describe(state.training.datasets))
    yield from map(printable, state.batcher.describe_unused(resolved.steps, config.data.source_names))
    parameters = list(state.context.model.parameters())
    size = f"{sum(p.numel() for p in parameters):,} parameters"
    if state.run.lora:
        size += f"; LoRA trains {sum(p.numel() for p in parameters if p.requires_grad):,}"
    yield f"Model:   {describe_architecture(config.model)}, context {batching.context:,}, {size}"
    batch = f"{batching.batch_tokens:,} tokens" if batching.batch_tokens else f"{batching.batch_size} examples"
    epochs = f", {resolved.steps / resolved.steps_per_epoch:.1f} epochs" if resolved.steps_per_epoch else ""
    schedule = f"peak learning rate {state.peak_lrs[0]:g}, {config.schedule.kind}"
    yield f"Budget:  {resolved.steps:,} steps of {batch}{epochs}; {schedule}"
    optimizer = state.context.optimizer
    updates = optimizer.describe() if isinstance(optimizer, MuonAdamW) else type(optimizer).__name__
    yield f"Updates: {updates}; the {config.train.recipe} recipe"


@contextlib.contextmanager
def show_progress(state: WorkerState) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives the function to call with each step's metrics."""
    steps, first = state.resolved.steps, state.context.step
    recent = deque([(time.monotonic(), first)], maxlen=200)
    with progress_bar("step", steps, first) as draw:

        def show(metrics: dict[str, Any]) -> None:
            recent.append((time.monotonic(), metrics["step"]))
            if len(recent) == 3 and recent[0][1] == first:
                recent.popleft()  # The first step pays for allocating and compiling.
            then, earlier = recent[0]
            now, step = recent[-1]
            left = datetime.timedelta(seconds=round((steps - step) * (now - then) / (step - earlier)))
            loss = "skipped" if metrics["loss"] is None else f"{metrics['loss']:.4f}"
            draw(step, f"loss {loss}  lr {metrics['lr']:.2e}  {metrics['tokens_per_second']:,} tokens/s  {left} left")
            if metrics.get("skipped"):
                log.warning(f"Step {step:,} is skipped: its gradient is not finite, or overflows.")
            for line in state.task.describe_validation(metrics):
                log.info(f"step {step:,}  {line}")
            for sample in metrics.get("samples", ()):
                # An untrained model writes any byte, and some of them are commands to a terminal.
                text = printable(sample["prompt"] + sample["text"])
                log.info("\n".join(f"  | {line}" for line in text.split("\n")))

        yield show
