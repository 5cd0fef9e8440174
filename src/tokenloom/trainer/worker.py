"""The life of one worker: build the context, check that all agree, and run the loop."""

import logging
import shlex
import time
from collections.abc import Sequence
from threading import Event

import torch

from tokenloom.core.errors import TokenloomError, require
from tokenloom.distributed.collectives import Collectives
from tokenloom.models.build import pick_device
from tokenloom.tasks.overrides import Overrides
from tokenloom.trainer import precision as kernels
from tokenloom.trainer.context import Callback, TrainContext, build_context
from tokenloom.trainer.logging.console import announce
from tokenloom.trainer.logging.trackers import Tracker
from tokenloom.trainer.loop import run_loop
from tokenloom.trainer.setup.resolve import Start

log = logging.getLogger(__name__)


def worker_device(name: str | None, local_rank: int) -> torch.device:
    device = pick_device(name)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", local_rank if local_rank else torch.cuda.current_device())
    return device


def work(
    start: Start,
    parts: Overrides,
    collectives: Collectives,
    device: torch.device,
    stop: Event,
    callbacks: Sequence[Callback] = (),
    trackers: Sequence[Tracker] = (),
    deadline: float = float("inf"),
) -> TrainContext:
    """Train until finished, `stop` is set, or `time.monotonic` passes `deadline`."""
    config = start.config
    with kernels.configured(config, device):
        context = build_context(start, parts, collectives, device)
        identities = collectives.exchange(context._identity)
        for rank, identity in enumerate(identities):
            require(identity["data"] == identities[0]["data"], f"Workers 0 and {rank} have different data.")
        if collectives.rank == 0:
            announce(context)
            if any(identity != identities[0] for identity in identities):
                log.warning("The workers' devices or PyTorch versions differ, so the bits depend on their number.")
        if not context.finished and context.step < (config.stop_at or float("inf")):
            try:
                run_loop(context, callbacks, trackers, lambda: stop.is_set() or time.monotonic() > deadline)
            except torch.OutOfMemoryError as error:
                raise TokenloomError(
                    f"Out of memory on {device}. Lower --train.micro-batch-size, or choose a smaller model."
                ) from error
        collectives.any(False)  # Nobody leaves before the last checkpoint is written.
    if collectives.rank == 0 and not context.finished:
        log.info(
            f"Stopped at step {context.step:,}. To go on, run: tokenloom train --out {shlex.quote(config.out or '')}"
        )
    return context
