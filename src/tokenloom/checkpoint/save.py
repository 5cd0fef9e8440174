"""Saving a full checkpoint, and restoring one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from tokenloom.checkpoint import format, tensors
from tokenloom.checkpoint.format import Checkpoint
from tokenloom.checkpoint.model_folder import SaveAssets, write_model_record
from tokenloom.checkpoint.retention import set_aside
from tokenloom.checkpoint.rules import StrPath
from tokenloom.checkpoint.tensors import Optimizer, Tensors
from tokenloom.core.errors import DamagedError, TokenloomError, require, require_integer
from tokenloom.models.build import changed_class
from tokenloom.models.config import ModelConfig
from tokenloom.storage.atomic import atomic_write
from tokenloom.storage.integrity import checksums
from tokenloom.storage.records import write_record
from tokenloom.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Snapshot:
    """A copy in CPU memory of all that a checkpoint holds, so that training can go on while it is written."""

    step: int
    weights: Tensors
    parameters: int
    settings: ModelConfig
    tokenizer: Tokenizer | None
    optimizer: tuple[Tensors, dict[str, Any]] | None
    epoch: float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    extra: Mapping[str, Any] = field(default_factory=dict)
    save_assets: SaveAssets | None = None
    task_state: Mapping[str, Tensors] = field(default_factory=dict)
    """Tensors that the task needs in order to resume, by the name of their file."""

    def write(self, folder: Path) -> Checkpoint:
        """Write `folder`/step-N, which appears whole or not at all."""
        target = folder / format.folder_name(self.step)
        if target.exists():
            try:
                Checkpoint.open(target).verify()
            except DamagedError as error:
                set_aside(target, error)
        require(not target.exists(), f"{target} exists already, and a checkpoint is never overwritten.")
        try:
            with atomic_write(target) as staging:
                self._fill(staging)
        except OSError as error:
            raise TokenloomError(
                f"Could not save {target}: {error}. Earlier checkpoints are intact. "
                "Make room or fix the permissions, and run again to resume."
            ) from error
        return Checkpoint.open(target)

    def _fill(self, path: Path) -> None:
        (path / "model").mkdir(parents=True)
        tensors.write_tensors(path / "model" / format.WEIGHTS, self.weights)
        write_model_record(path / "model", self.settings, self.tokenizer, self.step, self.parameters, self.save_assets)
        if self.optimizer is not None:
            (path / "state").mkdir()
            tensors.write_tensors(path / format.OPTIMIZER_TENSORS, self.optimizer[0])
            (path / format.OPTIMIZER_VALUES).write_text(json.dumps(self.optimizer[1], sort_keys=True))
        for name, state in self.task_state.items():
            tensors.write_tensors(path / format.TASK_STATE.format(name), state)
        manifest = {"step": self.step, "epoch": self.epoch, "metrics": self.metrics, "extra": self.extra}
        manifest["files"] = checksums(path)
        write_record(path / format.MANIFEST, "checkpoint", format.VERSION, manifest)


def save_checkpoint(
    folder: StrPath,
    step: int,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    epoch: float | None = None,
    metrics: Mapping[str, float] | None = None,
    extra: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Save any module and its optimizer as `folder`/step-N, atomically and with checksums.

    Rules choose by `step`, `epoch` and `metrics`. `extra` holds any JSON values, such as the
    `state_dict` of a scheduler or a sampler.
    """
    require_integer("step", step, 0)
    settings = getattr(tensors.unwrap(model), "config", None)
    return Snapshot(
        int(step),
        tensors.copy_weights(model),
        sum(parameter.numel() for parameter in model.parameters()),
        settings if isinstance(settings, ModelConfig) else ModelConfig(),
        tokenizer,
        None if optimizer is None else tensors.copy_optimizer(model, optimizer),
        epoch,
        {name: float(value) for name, value in (metrics or {}).items()},
        dict(extra or {}),
        save_assets=lambda _: {"changed_class": name} if (name := changed_class(tensors.unwrap(model))) else {},
    ).write(Path(folder))


def restore_checkpoint(checkpoint: Checkpoint, model: nn.Module, optimizer: Optimizer | None = None) -> None:
    """Load a checkpoint from `find_checkpoint` into the model, and into the optimizer if given."""
    tensors.load_weights(model, checkpoint.path / "model" / format.WEIGHTS)
    if optimizer is not None:
        tensors.load_optimizer(model, optimizer, checkpoint.path)
