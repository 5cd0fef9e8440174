"""`train`: claim the run folder, prepare the run, and start the workers."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from tokenloom.config.stored import changes
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError, TokenloomError, require
from tokenloom.core.log import reporting
from tokenloom.data.examples import Datasets, Examples
from tokenloom.data.text.writer import Documents
from tokenloom.distributed.launch import LocalRank, launch
from tokenloom.distributed.signals import end_with_parent, stop_requests
from tokenloom.storage.run_folder import RunFolder
from tokenloom.tasks.base import Overrides
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.trainer.logging.trackers import Tracker
from tokenloom.trainer.setup.machine import choose_workers, is_under_torchrun
from tokenloom.trainer.setup.prepare import PreparedRun, prepare_run

if TYPE_CHECKING:  # PyTorch is imported late, so a mistake is reported at once, and all workers import it together.
    from torch import nn

    from tokenloom.checkpoint.tensors import Optimizer
    from tokenloom.models.build import OwnNetwork
    from tokenloom.tasks.objectives import Objective
    from tokenloom.trainer.state import Callback, TrainContext


def train(
    config: TrainConfig,
    *,
    documents: Documents | None = None,
    tokenizer: Tokenizer | None = None,
    examples: Examples | None = None,
    validation_examples: Examples | None = None,
    model: OwnNetwork | None = None,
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
    - `model`: a module that maps ids to (logits, state). It is trained in place. Or a model factory: a function
      from the vocabulary size to such a module.
    - `objective`: a function (model, batch) -> (summed loss, count), and optionally a dict of further sums to log.
    - `optimizer`: a function from the model to its optimizer. The schedule scales its learning rates.

    Each of `callbacks` is called with the context after every step, in this process. What it adds to
    `context.metrics` is logged. Each of `trackers` is a `Tracker`, which gets the metrics on rank 0, as do those of
    `config.tracking`.
    """
    if not config.out:
        raise InputError("Give the run a folder: --out runs/NAME.")
    require(examples is None or documents is None, "Give documents or examples, not both.")
    require(examples is not None or validation_examples is None, "validation_examples go with examples.")
    folder = RunFolder(Path(config.out).expanduser().absolute())
    datasets = (
        None if examples is None else Datasets(examples, () if validation_examples is None else validation_examples)
    )
    overrides = Overrides(documents, datasets, tokenizer, model, objective, optimizer)
    deadline = time.monotonic() + 60 * (config.stop_after_minutes or math.inf)
    start = _join_torchrun if is_under_torchrun() else _launch_locally
    with reporting():
        return start(config, folder, overrides, callbacks=callbacks, trackers=trackers, deadline=deadline)


def _launch_locally(config: TrainConfig, folder: RunFolder, overrides: Overrides, **own: Any) -> TrainContext:
    """`own` are the arguments of `work` that only the calling process gets."""
    with folder.claim(patience=2), contextlib.ExitStack() as stack:
        run = prepare_run(config, folder, overrides)
        overrides = replace(overrides, documents=None)  # They are in the store now.
        # A user's own objects are copied to other processes only on request.
        built_in = all(value is None for value in vars(overrides).values())
        world_size = choose_workers(run.config) if built_in or config.workers else 1
        main = partial(_work_locally, run, overrides)
        stop = stack.enter_context(stop_requests())
        return main(stack.enter_context(launch(main, world_size)) if world_size > 1 else None, stop, **own)


def _work_locally(
    run: PreparedRun, overrides: Overrides, place: LocalRank | None, stop: Event, **own: Any
) -> TrainContext:
    from tokenloom.distributed.collectives import Collectives
    from tokenloom.trainer.worker import work, worker_device

    device = worker_device(run.config.device, place.rank if place else 0)
    with (
        place.join(device, run.config.worker_timeout_minutes)
        if place
        else contextlib.nullcontext(Collectives()) as collectives
    ):
        return work(run, overrides, collectives, device, stop, **own)


def _join_torchrun(config: TrainConfig, folder: RunFolder, overrides: Overrides, **own: Any) -> TrainContext:
    """Every process runs the same command. Rank 0 prepares the run, and sends the others its result."""
    if torchrun := "TORCHELASTIC_RUN_ID" in os.environ:
        end_with_parent(os.getppid())
    from tokenloom.distributed.process_group import torchrun_group
    from tokenloom.trainer.worker import work, worker_device

    device = worker_device(config.device, int(os.environ.get("LOCAL_RANK", 0)))
    with torchrun_group(device, config.worker_timeout_minutes) as collectives, contextlib.ExitStack() as stack:
        configs = collectives.all_gather(config)
        for rank, other in enumerate(configs):
            differences = "; ".join(map(str, changes(configs[0], other)))
            require(not differences, f"Workers 0 and {rank} were given different settings: {differences}.")
        outcome: PreparedRun | TokenloomError | None = None
        if collectives.rank == 0:
            try:
                stack.enter_context(folder.claim(patience=30))  # A restart may overlap the last attempt.
                outcome = prepare_run(config, folder, overrides)
            except TokenloomError as error:
                outcome = error
        run = collectives.all_gather(outcome)[0]
        if isinstance(run, TokenloomError):
            raise run
        assert run
        shared = all(collectives.all_gather(run.folder.path.exists()))
        require(shared, f"Not every machine sees {run.folder.path}. --out must be on a shared file system.")
        stop = stack.enter_context(stop_requests(quiet=collectives.rank > 0, torchrun=torchrun))
        return work(run, overrides, collectives, device, stop, **own)
