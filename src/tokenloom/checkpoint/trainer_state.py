"""What the trainer stores in a manifest's `extra`. A checkpoint that a user's own loop saved has none of it."""

from dataclasses import dataclass
from typing import Any

from tokenloom.checkpoint.format import MANIFEST, Checkpoint
from tokenloom.storage.records import parse_record


@dataclass
class Progress:
    """What a run remembers beside its tensors. Going back to a checkpoint takes it back too."""

    tokens: int = 0
    skipped: int = 0
    """The steps in a row whose gradient was not finite."""
    best_loss: float | None = None
    best_step: int | None = None
    stale: int = 0
    """The validations in a row without enough of a gain, for early stopping."""


@dataclass(frozen=True)
class DataIdentity:
    """Tells whether the data has changed. The size is for the message that says so."""

    fingerprint: str
    size: str

    def __str__(self) -> str:
        return f"{self.size} ({self.fingerprint:.8})"


@dataclass(frozen=True)
class TrainerState:
    config: dict[str, Any]
    progress: Progress
    data: DataIdentity
    environment: dict[str, str]
    """What the bits depend on beside the data and the settings: the PyTorch version and the kind of device."""


def trainer_state(checkpoint: Checkpoint | None) -> TrainerState | None:
    if checkpoint is None or not {"config", "progress"} <= checkpoint.extra.keys():
        return None
    return parse_record(checkpoint.extra, TrainerState, checkpoint.path / MANIFEST)
