"""`TrainContext`: the public view of a run, which callbacks receive."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import Event
from typing import Any

import torch
from torch import nn

from tokenloom.checkpoint.tensors import Optimizer
from tokenloom.checkpoint.trainer_state import Progress
from tokenloom.config.resolved import ResolvedConfig
from tokenloom.config.train import TrainConfig
from tokenloom.data.loader import BatchLoader
from tokenloom.distributed.collectives import Collectives
from tokenloom.schedules.curves import Schedule
from tokenloom.text.tokenizer import Tokenizer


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
    step: int
    """The number of steps taken. It is the whole position in the data and in the schedule."""
    metrics: dict[str, Any]
    """The last step's line of metrics.jsonl."""
    _resolved: ResolvedConfig
    _collectives: Collectives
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
    def rank(self) -> int:
        return self._collectives.rank

    @property
    def world_size(self) -> int:
        return self._collectives.world_size

    @property
    def finished(self) -> bool:
        """Whether the budget is spent, or early stopping has ended the run."""
        patience = self._resolved.validation.patience
        return self.step >= self._resolved.steps or 0 < patience <= self._progress.stale

    def request_stop(self) -> None:
        """Save and stop after this step. The same command resumes."""
        self._stop.set()


Callback = Callable[[TrainContext], object]
