"""What MODEL means: a run folder, a checkpoint folder, a `model/` folder, or a weights file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tokenloom.checkpoint.config import CheckpointConfig
from tokenloom.checkpoint.format import MANIFEST, MODEL_RECORD, WEIGHTS, Checkpoint
from tokenloom.checkpoint.model_folder import ModelFolder
from tokenloom.checkpoint.rules import Rule, StrPath, find_checkpoint, find_path
from tokenloom.core import files
from tokenloom.core.errors import InputError, require
from tokenloom.core.settings import from_dict, read_table

RUN_VERSION = 1
RUN_RECORD = "run.json"
CONFIG = "config.toml"
CHECKPOINTS = "checkpoints"
STORE = "data"


@dataclass(frozen=True)
class Located:
    """Verified weights, and as much as lies around them."""

    weights: Path
    folder: ModelFolder | None = None
    checkpoint: Checkpoint | None = None
    settings: Path | None = None  # The config.toml of the run whose rule picked weights alone.


def locate(model: StrPath, rule: str | None = None, purpose: Literal["test", "deploy"] = "deploy") -> Located:
    """Find the weights that `model` names. In a run, `rule` picks them, or else the run's own rule."""
    path = Path(model).expanduser()
    require(path.exists(), f"{path} does not exist. Give a run folder, a checkpoint or its model/ folder.")
    if (path / RUN_RECORD).is_file() or (path / CHECKPOINTS).is_dir():
        settings = _run_settings(path)
        rule = rule or getattr(settings, purpose)
        if Rule.parse(rule).kind == "path":
            found = locate(find_path(rule, search_folders(path, settings)))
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
    raise InputError(f"{path} is not a run folder, a checkpoint, a model/ folder or a .safetensors file.")


def search_folders(run: Path, settings: CheckpointConfig) -> list[Path]:
    """Where a rule's relative path is looked for. Relative folders start at the run, and move with it."""
    return [run / Path(folder).expanduser() for folder in settings.search or (CHECKPOINTS, ".")]


def _in_checkpoint(checkpoint: Checkpoint) -> Located:
    return Located(checkpoint.path / "model" / WEIGHTS, ModelFolder.open(checkpoint.path / "model"), checkpoint)


def _run_settings(run: Path) -> CheckpointConfig:
    if not (run / RUN_RECORD).is_file():
        return CheckpointConfig()
    files.read_record(run / RUN_RECORD, "run", RUN_VERSION)
    section = read_table(run / CONFIG).get("checkpoint", {}) if (run / CONFIG).is_file() else {}
    return from_dict(CheckpointConfig, section, "checkpoint.")
