"""All that a worker trains with, built by one function, so that no order of calls can be wrong."""

import logging
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tokenloom.checkpoint.format import WEIGHTS, Checkpoint
from tokenloom.checkpoint.locate import locate
from tokenloom.checkpoint.tensors import Optimizer, Tensors, load_optimizer, load_weights
from tokenloom.checkpoint.weights import fill_network
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.seeds import derive_seed
from tokenloom.core.settings import from_dict
from tokenloom.data.batches import Batches
from tokenloom.data.order.micro_batches import Task
from tokenloom.data.store import Store
from tokenloom.distributed.collectives import Collectives
from tokenloom.distributed.gradients import Gradients
from tokenloom.models.build import build_model, build_policy
from tokenloom.models.lora import add_adapters
from tokenloom.schedules.curves import Schedule
from tokenloom.storage.run_folder import RunFolder
from tokenloom.tasks.objectives import Objective, next_token
from tokenloom.tasks.overrides import Overrides
from tokenloom.tasks.preference_loss import Preference, with_reference
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.trainer.optim import MuonAdamW
from tokenloom.trainer.precision import tune
from tokenloom.trainer.setup.resolve import Start, data_fingerprint

log = logging.getLogger(__name__)


@dataclass
class Progress:
    """What a run remembers beside its tensors. A checkpoint stores it, so a rewind rewinds it."""

    tokens: int = 0
    skipped: int = 0  # Steps in a row.
    best_loss: float | None = None
    best_step: int | None = None
    stale: int = 0  # Validations in a row without enough of a gain.


@dataclass(repr=False)
class TrainContext:
    """The state of a run on one worker. Callbacks receive it after each step, and `train` returns it."""

    config: TrainConfig
    """The resolved settings."""
    model: nn.Module
    tokenizer: Tokenizer | None
    optimizer: Optimizer
    schedule: Schedule
    """A function from the step to the factor on the peak rate."""
    batches: Batches
    """`batches[step]` is this worker's share of any step, counted from 0."""
    device: torch.device
    step: int
    """The number of steps taken. It is the whole position in the data and in the schedule."""
    metrics: dict[str, Any]
    """The last step's line of metrics.jsonl."""
    _folder: RunFolder
    _collectives: Collectives
    _task: Task
    _objective: Objective
    _gradients: Gradients
    _peak_rates: list[float]
    _progress: Progress
    _identity: dict[str, Any]  # The data and the environment, as a checkpoint records them.
    _lora: dict[str, Any] | None
    _reference: Tensors
    _stop: bool = field(default=False, init=False)

    @property
    def epoch(self) -> int | None:
        """The number of whole epochs taken. None in a mixture, which has none."""
        return self._task.steps_per_epoch and self.step // self._task.steps_per_epoch

    @property
    def loss(self) -> float | None:
        """The last step's training loss. None if it was skipped."""
        return self.metrics.get("loss")

    @property
    def rank(self) -> int:
        return self._collectives.rank

    @property
    def world_size(self) -> int:
        return self._collectives.size

    @property
    def finished(self) -> bool:
        """Whether the budget is spent, or validation has stopped the run early."""
        patience = self.config.validation.patience
        return self.step >= (self.config.train.steps or 0) or 0 < patience <= self._progress.stale

    def request_stop(self) -> None:
        """Save and stop after this step. The same command resumes."""
        self._stop = True


Callback = Callable[[TrainContext], object]


def build_context(
    start: Start, parts: Overrides, collectives: Collectives, device: torch.device, dry: bool = False
) -> TrainContext:
    """The context for resolved settings, at the start of the run or at a checkpoint.

    A `dry` one is only for timing steps: it spares the pass over all preference pairs.
    """
    config = start.config
    folder, loop = RunFolder(Path(config.out or "")), config.train
    store = Store.open(folder.store) if parts.examples is None else None
    task = Task.of(config, store, parts)
    saved = Checkpoint.open(start.checkpoint) if start.checkpoint else None

    model = _network(start, task, saved, parts.model).to(device).train()
    tune(model, loop)
    if parts.model is not None:  # Under torchrun, each process has drawn weights of its own.
        for tensor in model.state_dict().values():
            collectives.send_from_owners([tensor])

    identity = {"data": data_fingerprint(store, parts), "environment": _environment(device)}
    objective: Objective = parts.objective or next_token
    reference: Tensors = {}
    if config.data.kind == "preference":
        task, reference = with_reference(task, model, saved, identity["data"], collectives, device, dry)
        objective = parts.objective or Preference(loop.dpo_beta)

    optimizer: Optimizer
    if parts.optimizer is None:
        optimizer = MuonAdamW(model, config.optimizer, config.model.vocab_size)
        units = optimizer.units
    else:  # It may couple its tensors, so one worker updates them all.
        optimizer = parts.optimizer(model)
        units = [[p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]]
    require(any(units), "The model has no parameters to train.")
    peak_rates = [float(group["lr"]) for group in optimizer.param_groups]  # Before a checkpoint's scaled ones.
    gradients = Gradients(units, collectives, loop.exact)
    if saved:
        load_optimizer(model, optimizer, saved.path, only=gradients.owned)

    environment = identity["environment"]
    if saved and saved.extra["environment"] != environment and collectives.rank == 0:
        log.warning(
            "This run was saved under %s, and now runs under %s. It goes on, but its bits may now differ "
            "from those of an unbroken run.",
            *(", ".join(each.values()) for each in (saved.extra["environment"], environment)),
        )
    progress = from_dict(Progress, saved.extra["progress"], "progress.") if saved else Progress()
    if saved and saved.path.parent.resolve() != folder.checkpoints.resolve():
        progress = Progress(tokens=progress.tokens)  # A branch has no best checkpoint of its own yet.
    return TrainContext(
        config=config,
        model=model,
        tokenizer=start.tokenizer,
        optimizer=optimizer,
        schedule=Schedule(config.schedule, loop.steps),
        batches=Batches(
            task.examples, task.micro_batches, loop.seed, config.model.vocab_size, collectives.rank, collectives.size
        ),
        device=device,
        step=max(task.first_step, saved.step if saved else 0),
        metrics={"step": saved.step, **saved.metrics} if saved else {},
        _folder=folder,
        _collectives=collectives,
        _task=task,
        _objective=objective,
        _gradients=gradients,
        _peak_rates=peak_rates,
        _progress=progress,
        _identity=identity,
        _lora=start.lora,
        _reference=reference,
    )


def _network(start: Start, task: Task, saved: Checkpoint | None, model: nn.Module | None) -> nn.Module:
    """The user's own or a new one, with the weights to go on from."""
    config, seed = start.config, derive_seed(start.config.train.seed, "weights")
    if task.processor:
        model = build_policy(config.model, seed, *task.processor.shape)
    elif model is None:
        model = build_model(config.model, seed)
    if start.lora:
        fill_network(model, locate(start.lora["base"]))
        add_adapters(model, config.lora, seed)
    elif config.init and not saved:
        fill_network(model, locate(config.init))
    if saved:
        load_weights(model, saved.path / "model" / WEIGHTS)
    return model


def _environment(device: torch.device) -> dict[str, str]:
    """What the bits depend on beside the data and the settings."""
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    else:
        kind = f"{device.type} ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    return {"torch": f"PyTorch {torch.__version__}", "device": kind}
