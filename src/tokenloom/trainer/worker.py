"""The life of one data-parallel worker: build its state, check that all workers agree, and run the loop."""

import contextlib
import logging
import math
import os
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from threading import Event

import torch

from tokenloom.checkpoint.format import scan
from tokenloom.core.errors import InputError, TokenloomError, require
from tokenloom.core.resources import is_out_of_memory
from tokenloom.distributed.collectives import Collectives
from tokenloom.models.build import pick_device
from tokenloom.models.family import describe_architecture
from tokenloom.tasks.base import Overrides
from tokenloom.trainer.logging.console import announce
from tokenloom.trainer.logging.trackers import Tracker
from tokenloom.trainer.loop import run_loop
from tokenloom.trainer.precision import kernel_settings, set_fused
from tokenloom.trainer.setup.memory_advice import advice_after_running_out
from tokenloom.trainer.setup.prepare import PreparedRun
from tokenloom.trainer.state import Callback, TrainContext, WorkerState

log = logging.getLogger(__name__)

_NOT_DETERMINISTIC = re.compile(r"([^\n:]+) does not have a deterministic implementation")


def worker_device(name: str | None, local_rank: int) -> torch.device:
    device = pick_device(name)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    require(
        device.type != "cuda" or device.index is None or local_ranks == 1,
        f"--device {name} would put all {local_ranks} ranks of this machine on one GPU. Give --device cuda, and "
        "choose the GPUs with CUDA_VISIBLE_DEVICES.",
    )
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", local_rank if local_rank else torch.cuda.current_device())
    return device


def work(
    run: PreparedRun,
    overrides: Overrides,
    collectives: Collectives,
    device: torch.device,
    stop: Event,
    callbacks: Sequence[Callback] = (),
    trackers: Sequence[Tracker] = (),
    deadline: float = math.inf,
) -> TrainContext:
    """Train until the run is finished, `stop` is set, or `time.monotonic` passes `deadline`."""
    with kernel_settings(run.config, device), reporting_kernel_errors(run, device):
        state = WorkerState(run, overrides, collectives, device, stop)
        context = state.context
        everyone = collectives.all_gather((state.data, state.environment))
        for rank, (data, _) in enumerate(everyone):
            require(data == everyone[0][0], f"Workers 0 and {rank} have different data.")
        if collectives.rank == 0:
            announce(state)
            if any(environment != state.environment for _, environment in everyone):
                log.warning("The workers' devices or PyTorch versions differ, so the bits depend on their number.")
        if not context.finished and context.step < state.resolved.last_step:
            run_loop(state, callbacks, trackers, lambda: stop.is_set() or time.monotonic() > deadline)
        collectives.barrier()  # No rank leaves before the last checkpoint is written.
    set_fused(context.model, False)  # The caller may give the network another dtype or device, or hooks.
    if collectives.rank == 0 and not context.finished:
        command = ["tokenloom", "train", "--out", str(run.folder.path)]
        if mirror := context.config.checkpoint.mirror:  # With this, the command works on another machine too.
            command += ["--checkpoint.mirror", mirror]
        advice = f"To go on, run: {shlex.join(command)}"
        if any(value is not None for value in vars(overrides).values()):
            advice = "To go on, call train again with the same objects."
        log.info(f"Stopped at step {context.step:,}. {advice}")
    return context


@contextlib.contextmanager
def reporting_kernel_errors(run: PreparedRun, device: torch.device, dry: bool = False) -> Iterator[None]:
    """Turn a lack of memory, or of a deterministic kernel, into one line that says how to go on."""
    try:
        yield
    except Exception as error:
        if found := _NOT_DETERMINISTIC.search(str(error)):
            raise InputError(
                f"This architecture ({describe_architecture(run.config.model)}) needs {found[1].strip()}, which "
                f"PyTorch cannot compute deterministically on {device.type}. Train it with --train.exact false."
            ) from error
        if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
            raise
        on_host = device.type == "cpu" or isinstance(error, MemoryError) or "CPUAllocator" in str(error)
        advice = "Lower --train.micro-batch-size, or set --train.recompute."
        if not dry:
            latest = max((each.path for each in scan(run.folder.checkpoints)[0]), default=None)
            advice = advice_after_running_out(run.config, run.folder.path, latest, on_host)
        raise TokenloomError(f"Out of memory on {'cpu' if on_host else device}. {advice}") from error
