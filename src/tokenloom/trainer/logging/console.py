"""What a run tells its user: what it chose, and then a bar on a terminal or plain lines in a log."""

import contextlib
import datetime
import logging
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from tokenloom.data.chat.writer import ChatExamples
from tokenloom.data.examples import StoredExamples
from tokenloom.data.order.plan import Plan
from tokenloom.data.store import Store
from tokenloom.trainer.context import TrainContext

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_VALIDATION = {
    "step": "step {:,}",
    "val_loss": "validation loss {:.4f}",
    "val_perplexity": "perplexity {:.5g}",
    "val_bits_per_byte": "{:.3f} bits per byte",
    "val_reward_margin": "reward margin {:.3f}",
    "val_reward_accuracy": "accuracy {:.1%}",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def announce(context: TrainContext) -> None:
    for line in describe(context):
        log.info(line)
    log.info(f"Workers: {context.world_size} on {context.device.type}, {context.config.threads} thread(s) each")
    log.info(f"Every setting is in {context._folder.config}")
    if context.step and not context.finished:
        log.info(f"Resuming from step {context.step:,}.")


def describe(context: TrainContext) -> Iterator[str]:
    """Lines on the data, the model and the budget. What is amiss in the data is logged as a warning."""
    config, task = context.config, context._task
    model, loop = config.model, config.train
    if isinstance(task.examples, StoredExamples):
        store = task.examples.store
        kind = config.tokenizer.path or config.tokenizer.kind or "your own"
        yield (
            f"Data:    {store.count('train', 'tokens'):,} training tokens in {store.count('train', 'documents'):,} "
            f"document(s), {store.count('validation', 'tokens'):,} held out; "
            f"{kind} tokenizer of {store.record['vocab_size']:,} tokens"
        )
        if unknown := store.count("train", "unknown") + store.count("validation", "unknown"):
            log.warning(f"{unknown:,} characters are outside the tokenizer's vocabulary, and count as unknown.")
    elif isinstance(task.examples, ChatExamples) and isinstance(held := task.validation_examples, ChatExamples):
        unit = "preference pairs" if config.data.kind == "preference" else "conversations"
        yield (f"Data:    {len(task.examples):,} {unit}, {len(held):,} held out; only the assistant's turns are scored")
        if cut := task.examples.cut + held.cut:
            log.warning(f"{cut:,} {unit} are too long, and are cut to model.context, {model.context:,} tokens.")
        if dropped := task.examples.dropped + held.dropped:
            log.warning(f"{dropped:,} {unit} have nothing to score within the context, and are left out.")
    elif task.processor:
        yield from _describe_demonstrations(context)
    else:
        yield (f"Data:    {len(task.examples):,} examples, {len(task.validation_examples):,} held out")
    if isinstance(task.plan, Plan) and task.plan.dropped:
        yield (f"         {task.plan.dropped:,} examples are dropped from each epoch")
    shape = f"{model.kind}, {model.layers} layers of width {model.width}" if model.kind else "your own"
    parameters = sum(p.numel() for p in context.model.parameters())
    trained = (
        f"; LoRA trains {sum(p.numel() for p in context.model.parameters() if p.requires_grad):,}"
        if config.lora.rank
        else ""
    )
    yield (f"Model:   {shape}, context {model.context:,}, {parameters:,} parameters{trained}")
    batch = f"{loop.batch_size} examples" if loop.batch_size else f"{loop.batch_tokens:,} tokens"
    epochs = f", {(loop.steps or 0) / task.steps_per_epoch:.1f} epochs" if task.steps_per_epoch else ""
    yield (
        f"Budget:  {loop.steps:,} steps of {batch}{epochs}; peak rate {context._peak_rates[0]:g}, "
        f"{config.schedule.kind}"
    )


def _describe_demonstrations(context: TrainContext) -> Iterator[str]:
    store, policy, processor = Store.open(context._folder.store), context.config.policy, context._task.processor
    assert processor
    frames = store.count("train", "frames")
    yield (
        f"Data:    {frames:,} frames in {store.count('train', 'documents'):,} training episode(s), "
        f"{store.count('validation', 'documents'):,} held out"
    )
    yield (
        f"Policy:  chunks of {policy.horizon} frames, {policy.execute} executed, in "
        f"{store.count('train', 'tokens') / frames:.1f} tokens of {policy.vocab_size:,}; history {policy.history}"
    )
    for robot in processor.robots:
        start = "its state" if robot.starts_from_state else "reset(command=...)"
        anchor = "its state" if robot.settings.anchor else f"the previous command, and the first from {start}"
        anchor = f"; chunks start from {anchor}" if robot.anchored else ""
        yield (f"         {robot.name}: {robot.state_width} state and {robot.space.width} action columns{anchor}")
    if cameras := store.record["cameras"]:
        log.warning(f"The cameras ({', '.join(cameras)}) are not used: a policy sees state and text only.")


@contextlib.contextmanager
def show_progress(context: TrainContext) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each step."""
    steps = context.config.train.steps or 0
    recent = deque([(time.monotonic(), context.step)], maxlen=200)
    with _status_line(steps, context.step) as draw:

        def show() -> None:
            metrics = context.metrics
            recent.append((time.monotonic(), context.step))
            (then, earlier), (now, step) = recent[0], recent[-1]
            left = datetime.timedelta(seconds=round((steps - step) * (now - then) / (step - earlier)))
            loss = "skipped" if context.loss is None else f"{context.loss:.4f}"
            draw(
                step,
                f"loss {loss}  lr {metrics['lr']:.2e}  {metrics['tokens_per_second']:,} tokens/s  {left} left",
            )
            _log_events(metrics)

        yield show


@contextlib.contextmanager
def _status_line(steps: int, start: int) -> Iterator[Callable[[int, str], None]]:
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from rich import console, progress

        columns = progress.MofNCompleteColumn(), progress.BarColumn(None), "{task.description}"
        with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task("", total=steps, completed=start)
            yield lambda step, text: bar.update(task, completed=step, description=text)
        return
    due = 0.0

    def draw(step: int, text: str) -> None:
        nonlocal due
        if time.monotonic() >= due or step == steps:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.info(f"step {step:,}/{steps:,}  {text}")

    yield draw


def _log_events(metrics: dict[str, Any]) -> None:
    step = metrics["step"]
    if metrics.get("skipped"):
        log.warning(f"Step {step:,} is skipped: its gradient is not finite, or overflows.")
    if metrics.get("val_loss") is not None:
        log.info("  ".join(text.format(metrics[name]) for name, text in _VALIDATION.items() if name in metrics))
    for name in (key.removeprefix("val_error/") for key in metrics if key.startswith("val_error/")):
        error, still = metrics[f"val_error/{name}"], metrics[f"val_still/{name}"]
        log.info(f"step {step:,}  {name}: RMS error {error:.4g} on held-out chunks; holding still, {still:.4g}")
    if "rollout_score" in metrics:
        success = "" if metrics["rollout_success"] is None else f", success {metrics['rollout_success']:.0%}"
        log.info(f"step {step:,}  rollout score {metrics['rollout_score']:.3f}{success}")
    for sample in metrics.get("samples", ()):
        # An untrained model writes any byte, and some of them command a terminal.
        text = _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", sample["prompt"] + sample["text"])
        log.info("\n".join(f"  | {line}" for line in text.split("\n")))
