"""What the trainer stores in a manifest's `extra`. A checkpoint that a user's own loop saved has none of it."""

from dataclasses import dataclass, field, fields
from typing import Any

from tokenloom.checkpoint.format import MANIFEST, Checkpoint
from tokenloom.storage.records import parse_record


@dataclass
class Progress:
    """The counters of a run. Resuming from a checkpoint restores them with its tensors."""

    tokens: int = 0
    skipped: int = 0
    """The consecutive steps whose gradient was not finite."""
    best_loss: float | None = None
    best_step: int | None = None
    stale: int = 0
    """The consecutive validations without enough improvement, which early stopping compares with its patience."""

    def is_finished(self, step: int, steps: int, patience: int) -> bool:
        """Whether a run at `step` has spent its budget of `steps`, or early stopping has ended it."""
        return step >= steps or 0 < patience <= self.stale

    def add_validation(self, step: int, loss: float | None, min_delta: float) -> None:
        """Count a validation. A `loss` of None is one that was not finite."""
        best = self.best_loss
        improved = loss is not None and (best is None or loss < best - min_delta)
        self.stale = 0 if improved else self.stale + 1
        if loss is not None and (best is None or loss < best):
            self.best_loss, self.best_step = loss, step


@dataclass(frozen=True)
class DataIdentity:
    """The data's fingerprint, which detects a change on resume, and its size in words, for the error message."""

    fingerprint: str
    size: str
    stores: tuple[str, ...] = field(default=(), compare=False)
    """The folders of the shared token stores, if the data is in such."""

    def __str__(self) -> str:
        where = f" in the token store {', '.join(self.stores)}" if self.stores else ""
        return f"{self.size} ({self.fingerprint:.8}){where}"


@dataclass(frozen=True)
class TrainerState:
    config: dict[str, Any]
    progress: Progress
    data: DataIdentity
    environment: dict[str, str]
    """What a bit-exact resume depends on, beside the data and the settings: the PyTorch version and the device."""


def trainer_state(checkpoint: Checkpoint | None) -> TrainerState | None:
    """None for a checkpoint of a user's own loop, whose `extra` may happen to share some of the trainer's keys."""
    if checkpoint is None or any(each.name not in checkpoint.extra for each in fields(TrainerState)):
        return None
    return parse_record(checkpoint.extra, TrainerState, checkpoint.path / MANIFEST)
