"""What a checkpoint folder holds, and reading its manifest. Nothing here needs PyTorch.

step-00000040/
    manifest.json     the step, metrics, whatever the trainer adds, and a checksum of every file
    model/            model.safetensors, model.json, tokenizer.json: usable alone
    state/            optimizer.safetensors, optimizer.json: what only resuming needs; also a task's own state
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.core.errors import DamagedError
from tokenloom.storage.integrity import confine, verify_checksums
from tokenloom.storage.records import parse_record, read_record

VERSION = 1
MANIFEST = "manifest.json"
WEIGHTS = "model.safetensors"
MODEL_RECORD = "model.json"
OPTIMIZER_TENSORS = "state/optimizer.safetensors"
TASK_STATE = "state/{}.safetensors"
OPTIMIZER_VALUES = "state/optimizer.json"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint folder and what its manifest says."""

    path: Path
    step: int
    """The number of steps taken."""
    epoch: float | None
    """The number of epochs taken, with the fraction of the current one."""
    metrics: dict[str, float]
    extra: dict[str, Any]
    """What the trainer stored: for `tokenloom train`, the settings and the state of the run."""
    files: dict[str, str]
    """The SHA-256 of each file."""

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        record = read_record(path / MANIFEST, "checkpoint", VERSION)
        return parse_record(record | {"path": path}, cls, path / MANIFEST)

    def verify(self) -> None:
        """Raise `DamagedError` if any file is missing or has changed."""
        confine(self.path, self.path.rglob("*"))  # This covers the files that the manifest does not list.
        verify_checksums(self.path, self.files)


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def scan(folder: Path) -> tuple[list[Checkpoint], dict[Path, DamagedError]]:
    """The checkpoints in `folder`, sorted by step, and the error of each step-N folder that cannot be opened.

    Only manifests are read. File times are never trusted, nor is a name that disagrees with its manifest.
    """
    checkpoints, broken = [], {}
    for path in folder.glob("step-*"):
        if re.fullmatch(r"step-\d{8,}", path.name) and path.is_dir():
            try:
                checkpoint = Checkpoint.open(path)
                if folder_name(checkpoint.step) != path.name:
                    raise DamagedError(f"{path} holds step {checkpoint.step}, not the step in its name.")
                checkpoints.append(checkpoint)
            except DamagedError as error:
                broken[path] = error
        if not os.path.lexists(path):  # A running trainer has pruned it, and so has saved one that is not listed here.
            return scan(folder)
    return sorted(checkpoints, key=lambda checkpoint: checkpoint.step), broken
