"""The life of one data-parallel worker: build its state, check that all workers agree, and run the loop."""

import contextlib
import logging
import math
import shlex
import time
from collections.abc import Iterator, Sequence
from threading import Event

import torch

from tokenloom.core.errors import TokenloomError, require
from tokenloom.core.resources import is_out_of_memory
from tokenloom.distributed.collectives import Collectives
from tokenloom.models.build import pick_device
from tokenloom.tasks.base import Overrides
from tokenloom.trainer.logging.console import announce
from tokenloom.trainer.logging.trackers import Tracker
from tokenloom.trainer.loop import run_loop
from tokenloom.trainer.precision import kernel_settings
from tokenloom.trainer.setup.prepare import PreparedRun
from tokenloom.trainer.state import Callback, TrainContext, WorkerState

log = logging.getLogger(__name__)


def worker_device(name: str | None, local_rank: int) -> torch.device:
    device = pick_device(name)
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
    with kernel_settings(run.config, device), _reporting_lack_of_memory(device):
        state = WorkerState(run, overrides, collectives, device, stop)
        context, everyone = state.context, collectives.all_gather((state.data, state.environment))
        for rank, (data, _) in enumerate(everyone):
            require(data == everyone[0][0], f"Workers 0 and {rank} have different data.")
        if collectives.rank == 0:
            announce(state)
            if any(environment != state.environment for _, environment in everyone):
                log.warning("The workers' devices or PyTorch versions differ, so the bits depend on their number.")
        if not context.finished and context.step < state.resolved.last_step:
            run_loop(state, callbacks, trackers, lambda: stop.is_set() or time.monotonic() > deadline)
        collectives.barrier()  # No rank leaves before the last checkpoint is written.
    if collectives.rank == 0 and not context.finished:
        command = f"tokenloom train --out {shlex.quote(str(run.folder.path))}"
        advice = f"To go on, run: {command}"
        if any(value is not None for value in vars(overrides).values()):
            advice = "To go on, call train again with the same objects."
        log.info(f"Stopped at step {context.step:,}. {advice}")
    return context


@contextlib.contextmanager
def _reporting_lack_of_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
            raise
        on_host = device.type == "cpu" or isinstance(error, MemoryError) or "CPUAllocator" in str(error)
        where, advice = ("cpu", "Use fewer --workers") if on_host else (device, "Free the device of other programs")
        raise TokenloomError(
            f"Out of memory on {where}. {advice}, or start a new run with a lower --train.micro-batch-size or a "
            "smaller model."
        ) from error
