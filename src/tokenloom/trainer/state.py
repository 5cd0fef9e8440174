"""All that one worker trains with. One function builds it, so that no order of calls can be wrong."""

import logging
import platform
from dataclasses import dataclass, replace
from functools import partial
from threading import Event

import torch
from torch import nn

from tokenloom.checkpoint.format import WEIGHTS
from tokenloom.checkpoint.locate import locate
from tokenloom.checkpoint.tensors import Optimizer, load_optimizer, load_weights
from tokenloom.checkpoint.trainer_state import DataIdentity, Progress, trainer_state
from tokenloom.checkpoint.weights import fill_network
from tokenloom.config.resolved import ResolvedConfig, resolve, resolve_batching
from tokenloom.core.errors import require
from tokenloom.core.seeds import derive_seed
from tokenloom.data.loader import BatchLoader
from tokenloom.data.order.micro_batches import MicroBatcher
from tokenloom.distributed.collectives import Collectives
from tokenloom.distributed.exact_sum import GradientSum
from tokenloom.distributed.zero1 import Shards
from tokenloom.models.lora import add_adapters
from tokenloom.schedules.curves import Schedule
from tokenloom.tasks.base import Replica, Task, Training
from tokenloom.tasks.overrides import Overrides
from tokenloom.tasks.select import task_of_run
from tokenloom.trainer.context import TrainContext
from tokenloom.trainer.optim import MuonAdamW
from tokenloom.trainer.precision import autocast, configure_blocks
from tokenloom.trainer.setup.prepare import PreparedRun

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerState:
    context: TrainContext
    """The model, the optimizer, the step and the metrics, which callbacks see too."""
    run: PreparedRun
    resolved: ResolvedConfig
    task: Task
    replica: Replica
    training: Training
    batcher: MicroBatcher
    shards: Shards
    gradients: GradientSum
    peak_lrs: list[float]
    """The learning rate of each parameter group, which the schedule scales."""
    progress: Progress
    data: DataIdentity
    environment: dict[str, str]


def build_state(
    run: PreparedRun,
    overrides: Overrides,
    collectives: Collectives,
    device: torch.device,
    stop: Event,
    dry: bool = False,
) -> WorkerState:
    """The state at the start of the run, or at its checkpoint. A `dry` one is only good for timing steps."""
    config, saved = run.config, run.checkpoint
    task = task_of_run(config, overrides)(config, overrides, run.folder.store, run.tokenizer)
    batching = resolve_batching(config)
    batcher = MicroBatcher(batching, task.datasets(batching.context))
    resolved = resolve(config, batcher.steps_per_pass)

    model = _build_network(run, task).to(device).train()
    configure_blocks(model, resolved)
    if overrides.model is not None:  # Under torchrun, each process has initialized weights of its own.
        for tensor in model.state_dict().values():
            collectives.broadcast_from_owners([tensor])
    replica = Replica(model, device, collectives, resolved, partial(autocast, resolved.precision, device))
    training = task.start(replica, batcher.datasets, saved, dry)
    training = replace(training, objective=overrides.objective or training.objective)

    optimizer: Optimizer
    if overrides.optimizer is None:
        optimizer = MuonAdamW(model, resolved.optimizer, config.model.vocab_size)
        units = optimizer.units
    else:  # A user's optimizer may couple its tensors, so one rank updates them all.
        optimizer = overrides.optimizer(model)
        units = [[p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]]
    require(any(units), "The model has no parameters to train.")
    peak_lrs = [float(group["lr"]) for group in optimizer.param_groups]  # A checkpoint would load scaled ones.
    shards = Shards(units, collectives)

    progress, environment = Progress(), _environment(device)
    if saved and (stored := trainer_state(saved)):
        load_optimizer(model, optimizer, saved.path, only=shards.owned)
        # A branch has no best checkpoint of its own yet.
        progress = stored.progress if run.resumes else Progress(tokens=stored.progress.tokens)
        if stored.environment != environment and collectives.rank == 0:
            log.warning(
                "This run was saved under %s, and now runs under %s. It goes on, but its bits may now differ "
                "from those of an unbroken run.",
                *(", ".join(each.values()) for each in (stored.environment, environment)),
            )
    loader = BatchLoader(
        training.datasets.train,
        batcher.for_step,
        resolved.seed,
        config.model.vocab_size,
        collectives.rank,
        collectives.world_size,
    )
    context = TrainContext(
        config=config,
        model=model,
        tokenizer=run.tokenizer,
        optimizer=optimizer,
        schedule=Schedule(config.schedule, resolved.steps),
        batches=loader,
        device=device,
        step=max(resolved.first_step, saved.step if saved else 0),
        metrics={"step": saved.step, **saved.metrics} if saved else {},
        _resolved=resolved,
        _collectives=collectives,
        _progress=progress,
        _stop=stop,
    )
    return WorkerState(
        context=context,
        run=run,
        resolved=resolved,
        task=task,
        replica=replica,
        training=training,
        batcher=batcher,
        shards=shards,
        gradients=GradientSum(shards, resolved.exact),
        peak_lrs=peak_lrs,
        progress=progress,
        data=task.data_identity(),
        environment=environment,
    )


def _build_network(run: PreparedRun, task: Task) -> nn.Module:
    """The user's own network or a new one, with the weights to start or go on from."""
    config, seed = run.config, derive_seed(run.config.train.seed, "weights")
    model = task.build_network(seed) if task.overrides.model is None else task.overrides.model
    if run.lora:
        fill_network(model, locate(run.lora.base))
        add_adapters(model, config.lora, seed)
    elif config.init and not run.checkpoint:
        fill_network(model, locate(config.init))
    if run.checkpoint:
        load_weights(model, run.checkpoint.path / "model" / WEIGHTS)
    return model


def _environment(device: torch.device) -> dict[str, str]:
    """What the bits depend on beside the data and the settings."""
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    else:
        kind = f"{device.type} ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    return {"torch": f"PyTorch {torch.__version__}", "device": kind}
