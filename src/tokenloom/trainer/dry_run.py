"""`tokenloom train --dry-run`: prepare the run in a temporary folder, and time a few of its steps."""

import datetime
import math
import shutil
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from threading import Event

import torch

from tokenloom.config.train import TrainConfig
from tokenloom.core.arithmetic import ceil_div
from tokenloom.core.errors import InputError
from tokenloom.core.toml import to_toml
from tokenloom.distributed.collectives import Collectives
from tokenloom.storage.run_folder import RunFolder
from tokenloom.tasks.base import Overrides
from tokenloom.trainer.logging.console import describe
from tokenloom.trainer.loop import forward_backward, optimizer_step
from tokenloom.trainer.precision import kernel_settings
from tokenloom.trainer.setup.machine import choose_workers, find_device, memory_demand
from tokenloom.trainer.setup.memory import estimate_memory
from tokenloom.trainer.setup.prepare import resolve_run
from tokenloom.trainer.state import WorkerState
from tokenloom.trainer.worker import reporting_kernel_errors, worker_device

_STEPS = 6
_SECONDS = 2  # A longer step is cut short after a micro-batch, and the rest of its time is inferred.


def dry_run(config: TrainConfig) -> str:
    """What `train` would do, as a settings file with the rest in comments. It refuses what `train` would."""
    out = Path(config.out).expanduser().absolute() if config.out else None
    with tempfile.TemporaryDirectory(prefix="tokenloom-dry-run-") as scratch:
        twin = RunFolder(Path(scratch))
        rule = config.checkpoint.resume
        if out:
            _link_files(RunFolder(out), twin)
            rule = rule.replace(str(out), scratch)  # It may be a checkpoint's path.
        try:
            run = resolve_run(config.override({"checkpoint.resume": rule}), twin, Overrides(), dry=True)
        except InputError as error:
            raise InputError(str(error).replace(scratch, str(out or "the run"))) from None
        device = worker_device(config.device, 0)
        resources = _resources(run.config, device)
        if (alone := memory_demand(run.config, workers=1)).share > 1:
            lines = [*resources, f"Time:    not measured, as one worker alone would take {alone}"]
        else:
            with kernel_settings(run.config, device), reporting_kernel_errors(run, device, dry=True):
                state = WorkerState(run, Overrides(), Collectives(), device, Event(), dry=True)
                lines = [*describe(state), _phases(state), *resources, *_measurements(state)]
    comments = "\n".join(lines).replace("\n", "\n# ")
    shown = replace(run.config, out=str(out) if out else None, checkpoint=config.checkpoint)
    return f"{to_toml(shown)}\n# {comments}"


def _link_files(run: RunFolder, twin: RunFolder) -> None:
    """Link each file that preparing reads. It may rename or replace a link, but never writes through one."""
    run.check()
    if run.config.exists():
        shutil.copyfile(run.config, twin.config)
    for folder in (run.store, run.branch_point, *run.checkpoints.glob("step-*")):
        for file in filter(Path.is_file, folder.rglob("*")):
            link = twin.path / file.relative_to(run.path)
            link.parent.mkdir(parents=True, exist_ok=True)
            try:
                link.hardlink_to(file)
            except OSError:  # Another file system.
                shutil.copyfile(file, link)


def _phases(state: WorkerState) -> str:
    schedule, peak, steps = state.context.schedule, state.peak_lrs[0], state.resolved.steps
    spans = [f"{phase} {first + 1:,}-{last:,}" for phase, first, last in schedule.phases()]
    return f"Rate:    {', '.join(spans)}; from {peak * schedule(0):.2g} to {peak * schedule(steps - 1):.2g} at the end"


def _resources(config: TrainConfig, device: torch.device) -> list[str]:
    workers = choose_workers(config)
    first, other = (estimate_memory(config, find_device(config.device), workers, rank) for rank in (0, 1))
    memory = f"{first.peak / 1e9:,.1f} GB"
    if device.type == "cuda":
        memory += f" on each GPU, and {(first.host + (workers - 1) * other.host) / 1e9:,.1f} GB on the host"
    elif workers > 1:
        memory += f" for worker 0, and {other.peak / 1e9:,.1f} GB for each other"
    return [
        f"Workers: {workers} on {device.type}, {config.threads} thread(s) each",
        f"Memory:  about {memory}",
        *(f"         {size / 1e9:6,.2f} GB {part}" for part, size in first.parts.items() if size),
    ]


def _measurements(state: WorkerState) -> list[str]:
    context = state.context
    config, first = context.config, context.step
    left = 0 if context.finished else state.resolved.steps - first
    workers = choose_workers(config)
    # The first step pays for allocating and compiling.
    seconds = statistics.median([_time_step(state, workers) for _ in range(_STEPS)][1:])
    peak = []
    if context.device.type == "cuda":
        peak = [f"Peak:    {torch.cuda.max_memory_reserved(context.device) / 1e9:,.1f} GB on the GPU, for one worker"]
    return [
        *peak,
        f"Time:    about {datetime.timedelta(seconds=math.ceil(left * seconds))} for {left:,} steps"
        f"{f' after step {first:,}' if first else ''}, at {seconds:.3g} s each, without validating and saving",
    ]


def _time_step(state: WorkerState, workers: int) -> float:
    """Take a step alone. Gives the seconds that `workers` would need, if communication cost nothing."""
    context = state.context

    def now() -> float:
        if context.device.type == "cuda":
            torch.cuda.synchronize(context.device)
        return time.perf_counter()

    began = now()
    batches = context.batches[context.step]
    state.parallel.begin(batches.total)
    loaded, done = now(), 0
    for number, batch in batches.batches.items():
        forward_backward(state, number, batch)
        done += 1
        if now() - loaded > _SECONDS:
            break
    computed = now()
    optimizer_step(state)
    accumulation_steps = ceil_div(batches.total, workers)
    return (computed - loaded) / done * accumulation_steps + (loaded - began + now() - computed) / workers
