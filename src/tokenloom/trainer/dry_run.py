"""`tokenloom train --dry-run`: prepare the run in a temporary folder, and time a few of its steps."""

import datetime
import itertools
import math
import shutil
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError, TokenloomError
from tokenloom.core.toml import to_toml
from tokenloom.distributed.collectives import Collectives
from tokenloom.storage.run_folder import RunFolder
from tokenloom.tasks.overrides import Overrides
from tokenloom.trainer import precision as kernels
from tokenloom.trainer.context import TrainContext, build_context
from tokenloom.trainer.logging.console import describe
from tokenloom.trainer.loop import add_gradient, begin_step, update
from tokenloom.trainer.setup.machine import choose_workers, worker_bytes
from tokenloom.trainer.setup.resolve import settle_run
from tokenloom.trainer.worker import worker_device

_STEPS = 6
_SECONDS = 2  # For each. A longer step is cut short after a micro-batch, and the rest is inferred.


def dry_run(config: TrainConfig) -> str:
    """What `train` would do, as a settings file with the rest in comments. It refuses what `train` would."""
    out = Path(config.out).expanduser().absolute() if config.out else None
    with tempfile.TemporaryDirectory(prefix="tokenloom-dry-run-") as scratch:
        twin = RunFolder(Path(scratch))
        rule = config.checkpoint.resume
        if out:
            _mirror(RunFolder(out), twin)
            rule = rule.replace(str(out), scratch)  # It may be a checkpoint's path.
        try:
            start = settle_run(config.override({"checkpoint.resume": rule}), twin, Overrides(), None)
        except InputError as error:
            raise InputError(str(error).replace(scratch, str(out or "the run"))) from None
        device = worker_device(config.device, 0)
        with kernels.configured(start.config, device):
            try:
                context = build_context(start, Overrides(), Collectives(), device, dry=True)
                lines = [*describe(context), _phases(context), *_estimates(context)]
            except torch.OutOfMemoryError as error:
                raise TokenloomError(f"Out of memory on {device}. Lower --train.micro-batch-size.") from error
    comments = "\n".join(lines).replace("\n", "\n# ")
    shown = replace(start.config, out=str(out) if out else None, checkpoint=config.checkpoint)
    return f"{to_toml(shown)}\n# {comments}"


def _mirror(run: RunFolder, twin: RunFolder) -> None:
    """Link each file that preparing reads. It may rename or replace a link, but never writes through one."""
    run.check()
    if run.config.exists():
        shutil.copyfile(run.config, twin.config)
    for folder in (run.store, run.checkpoints):
        for file in filter(Path.is_file, folder.rglob("*")):
            link = twin.path / file.relative_to(run.path)
            link.parent.mkdir(parents=True, exist_ok=True)
            try:
                link.hardlink_to(file)
            except OSError:  # Another file system.
                shutil.copyfile(file, link)


def _phases(context: TrainContext) -> str:
    schedule, peak = context.schedule, context._peak_rates[0]
    steps = schedule.total_steps or 0
    edges = sorted({0, schedule.warmup, schedule.decay_start, schedule.decay_end, steps})
    spans = [f"{schedule.phase(first)} {first + 1:,}-{last:,}" for first, last in itertools.pairwise(edges)]
    return f"Rate:    {', '.join(spans)}; from {peak * schedule(0):.2g} to {peak * schedule(steps - 1):.2g} at the end"


def _estimates(context: TrainContext) -> list[str]:
    config, first = context.config, context.step
    left = 0 if context.finished else (config.train.steps or 0) - first
    workers = choose_workers(config, context._task.most_micro_batches)
    # The first step pays for allocating and compiling.
    seconds = statistics.median([_time_step(context, workers) for _ in range(_STEPS)][1:])
    on_gpu = context.device.type == "cuda"
    memory = torch.cuda.max_memory_allocated(context.device) if on_gpu else worker_bytes(config)
    return [
        f"Workers: {workers} on {context.device.type}, {config.threads} thread(s) each",
        f"Memory:  about {memory / 1e9:,.1f} GB {'on each GPU' if on_gpu else 'for each worker'}",
        f"Time:    about {datetime.timedelta(seconds=math.ceil(left * seconds))} for {left:,} steps"
        f"{f' after step {first:,}' if first else ''}, at {seconds:.3g} s each, without validating and saving",
    ]


def _time_step(context: TrainContext, workers: int) -> float:
    """Take a step alone. Gives the seconds that `workers` would need, if talking to each other cost nothing."""

    def now() -> float:
        if context.device.type == "cuda":
            torch.cuda.synchronize(context.device)
        return time.perf_counter()

    began = now()
    share = context.batches[context.step]
    begin_step(context, share)
    loaded, done = now(), 0
    for number, batch in share.batches.items():
        add_gradient(context, number, batch)
        done += 1
        if now() - loaded > _SECONDS:
            break
    computed = now()
    update(context)
    turns = math.ceil(share.total / workers)
    return (computed - loaded) / done * turns + (loaded - began + now() - computed) / workers
