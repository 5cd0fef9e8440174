"""The state of a run on one worker: `WorkerState` is all of it, and `TrainContext` is the part that callbacks see."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from threading import Event
from typing import Any

import torch
from torch import nn

from tokenloom.checkpoint.format import WEIGHTS
from tokenloom.checkpoint.locate import locate
from tokenloom.checkpoint.retry import retry_if_pruned
from tokenloom.checkpoint.tensors import Optimizer, load_weights, unwrap
from tokenloom.checkpoint.trainer_state import Progress, trainer_state
from tokenloom.checkpoint.weights import fill_network
from tokenloom.config.resolved import ResolvedConfig, resolve, resolve_batching
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.seeds import derive_seed
from tokenloom.data.loader import BatchLoader
from tokenloom.data.order.micro_batches import MicroBatcher
from tokenloom.distributed.collectives import Collectives
from tokenloom.models.build import changed_class, own_network
from tokenloom.models.lora import add_adapters
from tokenloom.models.network import Network
from tokenloom.schedules.curves import Schedule
from tokenloom.tasks.base import Overrides, Replica
from tokenloom.tasks.select import task_of_run
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.trainer.data_parallel import DataParallel
from tokenloom.trainer.optim import MuonAdamW
from tokenloom.trainer.precision import autocast, configure_blocks, describe_environment, is_fused, uses_bfloat16
from tokenloom.trainer.setup.prepare import PreparedRun

log = logging.getLogger(__name__)


@dataclass(repr=False)
class TrainContext:
    """The state of a run on one worker. Callbacks receive it after each step, and `train` returns it."""

    config: TrainConfig
    """The settings, with every automatic choice filled in."""
    model: nn.Module
    tokenizer: Tokenizer | None
    optimizer: Optimizer
    schedule: Schedule
    """A function from the step to the factor on the peak learning rate."""
    batches: BatchLoader
    """`batches[step]` is this worker's share of any step, counted from 0."""
    device: torch.device
    rank: int
    world_size: int
    step: int
    """The number of steps taken. It is the whole position in the data and in the schedule."""
    metrics: dict[str, Any]
    """The last step's line of metrics.jsonl."""
    _resolved: ResolvedConfig
    _progress: Progress
    _stop: Event

    @property
    def epoch(self) -> int | None:
        """The number of whole epochs taken. None in a mixture, which has none."""
        steps = self._resolved.steps_per_epoch
        return self.step // steps if steps else None

    @property
    def loss(self) -> float | None:
        """The last step's training loss. None if it was skipped."""
        return self.metrics.get("loss")

    @property
    def finished(self) -> bool:
        """Whether the budget is spent, or early stopping has ended the run."""
        return self._progress.is_finished(self.step, self._resolved.steps, self._resolved.validation.patience)

    def request_stop(self) -> None:
        """Save and stop after this step. The same command resumes."""
        self._stop.set()


Callback = Callable[[TrainContext], object]


class WorkerState:
    """All that one worker trains with, at the start of the run or at its checkpoint.

    The constructor builds all of it, so that no order of calls can be wrong. A `dry` state only serves to time steps.
    """

    def __init__(
        self,
        run: PreparedRun,
        overrides: Overrides,
        collectives: Collectives,
        device: torch.device,
        stop: Event,
        dry: bool = False,
    ) -> None:
        config, saved = run.config, run.checkpoint
        self.run = run
        self.task = task_of_run(config, overrides)(config, overrides, run.folder.store, run.tokenizer)
        self.data = self.task.data_identity()
        batching = resolve_batching(config)
        self.batcher = MicroBatcher(batching, self.task.datasets(batching.context))
        self.resolved = resolved = resolve(config, self.batcher.steps_per_pass)

        seed = derive_seed(resolved.seed, "weights")
        if overrides.model is None:
            is_loaded = bool(saved or config.init)
            model = self.task.empty_network(device) if is_loaded else self.task.build_network(seed)
            self.changed_class = None
        else:
            model = own_network(overrides.model, config.model.vocab_size, seed)
            self.changed_class = changed_class(unwrap(model)) if config.model.kind else None
        _load_start(model, run, seed)
        model = model.to(device).train()
        if isinstance(model, Network):
            model.check(trains=True)
        configure_blocks(model, resolved, device)
        # Under torchrun, each process has initialized a user's network in its own way. And where --init names a run
        # that is still training, each worker may have picked another of its checkpoints.
        if overrides.model is not None or (config.init and not saved and not run.lora):
            collectives.broadcast(list(model.state_dict().values()), device)
        self.replica = Replica(model, device, collectives, resolved, partial(autocast, resolved, device))
        training = self.task.start(self.replica, self.batcher.datasets, saved, dry)
        self.training = replace(training, objective=overrides.objective or training.objective)

        optimizer: Optimizer
        if overrides.optimizer is None:
            in_bfloat16 = is_fused(resolved, device) and uses_bfloat16(resolved, device)
            optimizer = MuonAdamW(
                model, resolved.optimizer, config.model.vocab_size, saved.path if saved else None, in_bfloat16
            )
            units = optimizer.units
        else:  # A user's optimizer may couple its tensors, so one rank updates them all.
            require(not resolved.optimizer.multipliers, "optimizer.lr_multipliers is for the built-in optimizer.")
            optimizer = overrides.optimizer(model)
            units = [[p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]]
        require(any(units), "The model has no parameters to train.")
        # The schedule scales these. They are read now, because a checkpoint would load scaled ones.
        self.peak_lrs = [float(group["lr"]) for group in optimizer.param_groups]
        self.parallel = DataParallel(model, optimizer, units, collectives, resolved.exact, is_fused(resolved, device))

        self.progress = Progress()
        self.environment = describe_environment(resolved, device)
        if saved and (stored := trainer_state(saved)):
            self.parallel.load_optimizer(saved.path)
            # A branch has no best checkpoint of its own yet.
            self.progress = stored.progress if run.resumes else Progress(tokens=stored.progress.tokens)
            if stored.environment != self.environment and collectives.rank == 0:
                log.warning(
                    "This run was saved under %s, and now runs under %s. It goes on, but its bits may now differ "
                    "from those of an unbroken run.",
                    *(", ".join(each.values()) for each in (stored.environment, self.environment)),
                )
        self.context = TrainContext(
            config=config,
            model=model,
            tokenizer=run.tokenizer,
            optimizer=optimizer,
            schedule=Schedule(config.schedule, resolved.steps),
            batches=BatchLoader(
                training.datasets.train, self.batcher, config.model.vocab_size, collectives.rank, collectives.world_size
            ),
            device=device,
            rank=collectives.rank,
            world_size=collectives.world_size,
            step=max(resolved.first_step, saved.step if saved else 0),
            metrics={"step": saved.step, **saved.metrics} if saved else {},
            _resolved=resolved,
            _progress=self.progress,
            _stop=stop,
        )

    def micro_batch(self) -> contextlib.AbstractContextManager[None]:
        """The scope of one micro-batch, which must end within the workers' timeout unless it may have to compile."""
        return contextlib.nullcontext() if self.resolved.compile else self.parallel.bounded()


@retry_if_pruned
def _load_start(model: nn.Module, run: PreparedRun, seed: int) -> None:
    """Give the network the weights to start or go on from."""
    config = run.config
    if run.lora:
        fill_network(model, locate(run.lora.base), may_grow=bool(run.lora.tokens))
        add_adapters(model, config.lora, run.lora.tokens, seed)
    elif config.init and not run.checkpoint:
        fill_network(model, locate(config.init), may_grow=True)
    if run.checkpoint:
        load_weights(model, run.checkpoint.path / "model" / WEIGHTS)
