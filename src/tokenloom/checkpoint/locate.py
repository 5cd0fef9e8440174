"""What MODEL means: a run folder, a checkpoint folder, a `model/` folder, a weights file or a Hugging Face model."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors

from tokenloom.checkpoint import pretrained
from tokenloom.checkpoint.config import CheckpointConfig
from tokenloom.checkpoint.format import MANIFEST, MODEL_RECORD, WEIGHTS, Checkpoint
from tokenloom.checkpoint.model_folder import ModelFolder
from tokenloom.checkpoint.pretrained import Pretrained
from tokenloom.checkpoint.rules import Rule, StrPath, find_checkpoint, find_path
from tokenloom.core.errors import DamagedError, InputError, malformed, require
from tokenloom.core.fingerprints import file_fingerprint, fingerprint
from tokenloom.core.settings import from_dict
from tokenloom.core.toml import parse_toml
from tokenloom.models.config import ModelConfig, count_parameters, resolve_model
from tokenloom.storage.integrity import confine
from tokenloom.storage.records import read_record
from tokenloom.storage.run_folder import CHECKPOINTS, CONFIG, RUN_RECORD, RUN_VERSION

Origin = ModelFolder | Pretrained


@dataclass(frozen=True)
class Located:
    """Verified weights, and as much as lies around them."""

    weights: Path
    folder: Origin | None = None
    checkpoint: Checkpoint | None = None
    settings: Path | None = None  # The config.toml of the run whose rule picked weights alone.

    @property
    def fingerprint(self) -> str:
        """Of the weights, wherever they lie."""
        return fingerprint([*map(file_fingerprint, self._shards), self.lora and self.lora["fingerprint"]])

    @property
    def lora(self) -> dict[str, Any] | None:
        return self.folder.record.get("lora") if self.folder else None

    @property
    def numbers(self) -> int:
        """How many the weights hold. Only headers are read, which safetensors checks against the files' sizes."""
        count = 0
        for path in {shard.resolve() for shard in self._shards}:
            try:
                with safetensors.safe_open(path, "np") as file:
                    count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
            except (safetensors.SafetensorError, FileNotFoundError) as error:
                raise DamagedError(f"{path} is damaged, or not a safetensors file: {error}.") from None
        return count

    def check_size(self, settings: ModelConfig) -> None:
        """Refuse, before it is built, a network that these weights are far too few for."""
        if self.lora:
            locate_base(self.lora).check_size(settings)
            return
        settings, numbers = resolve_model(settings), self.numbers
        wanted, rotary = count_parameters(settings), settings.positions * (settings.head_width or 0)
        require(
            wanted <= 2 * numbers + (1 << 20),
            f"{self.weights} does not fit the model: it holds {numbers:,} parameters, not {wanted:,}.",
        )
        require(
            rotary <= max(numbers, 1 << 24),
            f"A context of {settings.positions:,} tokens is out of all proportion to {self.weights}.",
        )

    @property
    def _shards(self) -> tuple[Path, ...]:
        return self.folder.shards if isinstance(self.folder, Pretrained) else (self.weights,)

    @property
    def address(self) -> str:
        """A name that will go on meaning these very weights."""
        if isinstance(self.folder, Pretrained) and not Path(self.folder.name).expanduser().exists():
            return self.folder.name
        return str((self.folder.path if self.folder else self.weights).absolute())


def locate_base(lora: dict[str, Any], moved_to: str | None = None) -> Located:
    """The weights that a LoRA was trained on."""
    name = moved_to or lora["base"]
    try:
        found = locate(name)
    except InputError as error:
        raise InputError(
            f"This LoRA needs its base, {name}, which cannot be opened: {error} "
            "If it has moved, give its new place as --init when training, --base when exporting, or base= in Python."
        ) from None
    require(
        found.fingerprint == lora["fingerprint"],
        f"{name} has changed: it is not the base that this LoRA was trained on ({lora['fingerprint']:.12}).",
    )
    return found


def locate(model: StrPath, rule: str | None = None, purpose: Literal["test", "deploy"] = "deploy") -> Located:
    """Find the weights that `model` names. In a run, `rule` picks them, or else the run's own rule."""
    with malformed(model):
        found = _locate(model, rule, purpose)
        if found.folder and not found.lora and found.folder.settings.kind:
            found.check_size(found.folder.settings)
        return found


def _locate(model: StrPath, rule: str | None, purpose: str) -> Located:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib raises on an unknown ~user)
    require(max(map(len, path.parts), default=0) < 256, f"{path!s:.80} does not exist: its name is too long.")
    if (path / pretrained.CONFIG).is_file() or pretrained.is_hub_name(str(model)):
        require(rule is None, f"The rule {rule!r} picks among a run's checkpoints, and {model} is not a run folder.")
        opened = pretrained.open_pretrained(str(model))
        return Located(opened.shards[0], opened)
    require(
        path.exists(), f"{path} does not exist. Give a run, a checkpoint, its model/ folder, or a Hugging Face name."
    )
    if (path / RUN_RECORD).is_file() or (path / CHECKPOINTS).is_dir():
        settings = _run_settings(path)
        rule = rule or getattr(settings, purpose)
        if Rule.parse(rule).kind == "path":
            named = find_path(rule, search_folders(path, settings))
            require(named.resolve() != path.resolve(), f"The rule {rule!r} names the run {path} itself.")
            found = locate(named)
            return found if found.folder else Located(found.weights, settings=path / CONFIG)
        return _in_checkpoint(find_checkpoint(path / CHECKPOINTS, rule))
    if any(path.glob("step-*")):
        return _in_checkpoint(find_checkpoint(path, rule or "latest"))
    require(rule is None, f"The rule {rule!r} picks among a run's checkpoints, and {path} is not a run folder.")
    if (path / MANIFEST).is_file():
        return _in_checkpoint(find_checkpoint(path, "."))
    if (path / MODEL_RECORD).is_file():
        folder = ModelFolder.open(path)
        folder.verify()
        return Located(path / WEIGHTS, folder)
    if path.suffix == ".safetensors":
        beside = path.name == WEIGHTS and path.with_name(MODEL_RECORD).is_file()
        return locate(path.parent) if beside else Located(path)
    raise InputError(
        f"{path} is not a run folder, a checkpoint, a model/ folder, a Hugging Face folder or a .safetensors file."
    )


def search_folders(run: Path, settings: CheckpointConfig) -> list[Path]:
    """Where a rule's relative path is looked for. Relative folders start at the run, and move with it."""
    return [run / Path(folder).expanduser() for folder in settings.search or (CHECKPOINTS, ".")]


def _in_checkpoint(checkpoint: Checkpoint) -> Located:
    return Located(checkpoint.path / "model" / WEIGHTS, ModelFolder.open(checkpoint.path / "model"), checkpoint)


def _run_settings(run: Path) -> CheckpointConfig:
    if not (run / RUN_RECORD).is_file():
        return CheckpointConfig()
    read_record(run / RUN_RECORD, "run", RUN_VERSION)
    confine(run, [run / CONFIG])
    section = parse_toml(run / CONFIG).get("checkpoint", {}) if (run / CONFIG).is_file() else {}
    return from_dict(CheckpointConfig, section, "checkpoint.")
