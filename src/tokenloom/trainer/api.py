"""`train`: claim the folder, prepare the run, start the workers."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import TokenloomError, require
from tokenloom.core.log import reporting
from tokenloom.data.order.micro_batches import Task
from tokenloom.data.store import Store
from tokenloom.data.text.writer import Documents
from tokenloom.distributed.launch import start_helpers
from tokenloom.distributed.signals import end_with_parent, stop_requests
from tokenloom.storage.run_folder import RunFolder
from tokenloom.tasks.overrides import Overrides
from tokenloom.trainer.logging.trackers import Tracker
from tokenloom.trainer.setup import resume
from tokenloom.trainer.setup.machine import choose_workers
from tokenloom.trainer.setup.resolve import Start, prepare_run

if TYPE_CHECKING:  # PyTorch is imported late: a mistake is reported at once, and helpers import it alongside.
    from torch import nn

    from tokenloom.checkpoint.tensors import Optimizer
    from tokenloom.data.examples import Examples
    from tokenloom.tasks.objectives import Objective
    from tokenloom.text.tokenizer import Tokenizer
    from tokenloom.trainer.context import Callback, TrainContext


def train(
    config: TrainConfig,
    *,
    documents: Documents | None = None,
    tokenizer: Tokenizer | None = None,
    examples: Examples | None = None,
    validation_examples: Examples | None = None,
    model: nn.Module | None = None,
    objective: Objective | None = None,
    optimizer: Callable[[nn.Module], Optimizer] | None = None,
    callbacks: Sequence[Callback] = (),
    trackers: Sequence[Tracker] = (),
) -> TrainContext:
    """Train, or resume the run in `config.out`. Returns the context after the last step.

    Each keyword replaces a built-in part:

    - `documents`: an iterable of texts, instead of files.
    - `tokenizer`: any `Tokenizer`.
    - `examples`, `validation_examples`: map-style data sets of `Example`s or of id sequences.
    - `model`: a module that maps ids to (logits, state). It is trained in place.
    - `objective`: a function (model, batch) -> (summed loss, count).
    - `optimizer`: a function from the model to its optimizer. The schedule scales its rates.

    Each of `callbacks` is called with the context after every step, in this process. Each of
    `trackers` is a `Tracker`, which gets the metrics on worker 0, as do those of `config.tracking`.
    """
    require(config.out, "Give the run a folder: --out runs/NAME.")
    require(examples is None or documents is None, "Give documents or examples, not both.")
    require(examples is not None or validation_examples is None, "validation_examples go with examples.")
    folder = RunFolder(Path(config.out or "").expanduser().absolute())
    parts = Overrides(model, examples, validation_examples, tokenizer, objective, optimizer)
    deadline = time.monotonic() + 60 * (config.stop_after_minutes or math.inf)
    launch = _join_torchrun if "RANK" in os.environ and "MASTER_ADDR" in os.environ else _launch_locally
    with reporting():
        return launch(config, folder, parts, documents, callbacks, trackers, deadline)


def _launch_locally(
    config: TrainConfig,
    folder: RunFolder,
    parts: Overrides,
    documents: Documents | None,
    callbacks: Sequence[Callback],
    trackers: Sequence[Tracker],
    deadline: float,
) -> TrainContext:
    with folder.claim(patience=2), contextlib.ExitStack() as stack:
        start = prepare_run(config, folder, parts, documents)
        task = Task.of(start.config, Store.open(folder.store) if parts.examples is None else None, parts)
        # A user's own objects are copied to other processes only on request.
        size = choose_workers(start.config, task.most_micro_batches if parts.built_in else 1)
        stop = stack.enter_context(stop_requests())
        helpers = stack.enter_context(start_helpers(start, parts, size)) if size > 1 else None

        from tokenloom.distributed.collectives import Collectives
        from tokenloom.distributed.process_group import local_team
        from tokenloom.trainer.worker import work, worker_device

        collectives, device = Collectives(), worker_device(config.device, 0)
        if helpers:
            helpers.wait_until_ready()
            collectives = stack.enter_context(local_team(helpers.folder / "rendezvous", 0, size, device))
        return work(start, parts, collectives, device, stop, callbacks, trackers, deadline)


def _join_torchrun(
    config: TrainConfig,
    folder: RunFolder,
    parts: Overrides,
    documents: Documents | None,
    callbacks: Sequence[Callback],
    trackers: Sequence[Tracker],
    deadline: float,
) -> TrainContext:
    """Every process runs the same command. Worker 0 prepares, and the others wait for its word."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        end_with_parent(os.getppid())
    from tokenloom.distributed.process_group import torchrun_team
    from tokenloom.trainer.worker import work, worker_device

    device = worker_device(config.device, int(os.environ.get("LOCAL_RANK", 0)))
    with torchrun_team(device) as collectives, contextlib.ExitStack() as stack:
        configs = collectives.exchange(config)
        for rank, other in enumerate(configs):
            changes = resume.disagreements(configs[0], other)
            require(not changes, f"Workers 0 and {rank} were given different settings: {'; '.join(changes)}.")
        outcome: Start | TokenloomError | None = None
        if collectives.rank == 0:
            try:
                stack.enter_context(folder.claim(patience=30))  # A restart may overlap the last attempt.
                outcome = prepare_run(config, folder, parts, documents)
            except TokenloomError as error:
                outcome = error
        start = collectives.exchange(outcome)[0]
        if isinstance(start, TokenloomError):
            raise start
        assert start and start.config.out
        shared = all(collectives.exchange(Path(start.config.out).exists()))
        require(shared, f"Not every machine sees {start.config.out}. --out must be on a shared file system.")
        stop = stack.enter_context(stop_requests(collectives.rank > 0))
        return work(start, parts, collectives, device, stop, callbacks, trackers, deadline)
