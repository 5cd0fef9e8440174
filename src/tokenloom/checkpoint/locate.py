"""Finding the weights that MODEL names: a run, a checkpoint, a `model/` folder, a file or a Hugging Face model."""

import logging
import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import safetensors

from tokenloom.checkpoint import pretrained
from tokenloom.checkpoint.config import CheckpointConfig
from tokenloom.checkpoint.format import MANIFEST, MODEL_RECORD, WEIGHTS, Checkpoint
from tokenloom.checkpoint.model_folder import LoraRecord, ModelFolder
from tokenloom.checkpoint.pretrained import Pretrained
from tokenloom.checkpoint.recovery import run_settings
from tokenloom.checkpoint.rules import Rule, StrPath, find_checkpoint, find_path
from tokenloom.checkpoint.trainer_state import trainer_state
from tokenloom.core.errors import DamagedError, InputError, require
from tokenloom.core.fingerprints import file_fingerprint, fingerprint
from tokenloom.core.registry import DEFAULT_TASK
from tokenloom.core.settings import from_dict
from tokenloom.models.config import USUAL_CONTEXT, ModelConfig
from tokenloom.models.family import get_family, resolve_model
from tokenloom.storage.integrity import confine, verify_checksums
from tokenloom.storage.run_folder import CHECKPOINTS, CONFIG, RunFolder, is_run

log = logging.getLogger(__name__)

Origin = ModelFolder | Pretrained
"""The folder of the weights that a run is initialized or resumed from."""

_UNUSABLE = r"[^/\\]{256}|[\0\ud800-\udc7f\udd00-\udfff]"  # The operating system refuses a path with any of these.


@dataclass(frozen=True)
class Located:
    """Verified weights, with the model folder and the checkpoint that hold them, if there are any."""

    weights: Path
    folder: Origin | None = None
    checkpoint: Checkpoint | None = None
    settings: Path | None = None  # The config.toml of the run whose rule picked weights alone.
    run: RunFolder | None = None  # The run that was named, if one of its own checkpoints was picked.
    rule: str | None = None  # The rule that picked it.

    @property
    def fingerprint(self) -> str:
        """A hash of the weights, and of a LoRA's base. It does not depend on their path."""
        return fingerprint([*map(file_fingerprint, self.shards), self.lora and self.lora.fingerprint])

    @property
    def lora(self) -> LoraRecord | None:
        return self.folder.lora if self.folder else None

    @property
    def shards(self) -> tuple[Path, ...]:
        return self.folder.shards if isinstance(self.folder, Pretrained) else (self.weights,)

    @property
    def stored_parameters(self) -> int:
        """The elements in the weight files. Only headers are read, which safetensors checks against the file sizes."""
        count = 0
        for path in {shard.resolve() for shard in self.shards}:
            with _open_header(path) as file:
                count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
        return count

    @property
    def is_bfloat16(self) -> bool:
        """Whether all matrices are stored in bfloat16. A LoRA's are not."""
        dtypes = set()
        for path in self.shards:
            with _open_header(path) as file:
                slices = map(file.get_slice, file.keys())
                dtypes |= {each.get_dtype() for each in slices if len(each.get_shape()) > 1}
        return dtypes == {"BF16"}

    def check_size(self, settings: ModelConfig) -> None:
        """Refuse, before it is built, a network that is far too large for these weights."""
        if self.lora:
            locate_base(self.lora).check_size(settings)
            return
        settings, stored = resolve_model(settings), self.stored_parameters
        family = get_family(settings.kind)
        wanted = family.count_parameters(settings)
        require(
            wanted <= 2 * stored + (1 << 20),
            f"{self.weights} does not fit the model: it holds {stored:,} parameters, not {wanted:,}.",
        )
        require(
            family.buffer_size(settings) <= max(stored, 1 << 24),
            f"A context of {settings.positions:,} tokens is out of all proportion to {self.weights}.",
        )

    @property
    def data_kind(self) -> str | None:
        """The `data.kind` that the weights were last trained on, if their checkpoint tells."""
        state = trainer_state(self.checkpoint)
        return state.config.get("data", {}).get("kind") if state else None

    def text_context(self, settings: ModelConfig) -> int | None:
        """The window for plain text. The context of a run on chats is only the length of its longest one."""
        if settings.max_context and self.data_kind not in (None, DEFAULT_TASK):
            return max(settings.context or 1, min(settings.positions, USUAL_CONTEXT))
        return settings.context

    @property
    def address(self) -> str:
        """A Hub name or an absolute path that names these weights from any working folder."""
        if isinstance(self.folder, Pretrained) and not Path(self.folder.name).expanduser().exists():
            return self.folder.name
        return str((self.folder.path if self.folder else self.weights).absolute())


def _open_header(path: Path) -> safetensors.safe_open:
    try:
        return safetensors.safe_open(path, "np")
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise DamagedError(f"{path} is damaged, or not a safetensors file: {error}.") from None


def locate_base(lora: LoraRecord, moved_to: str | None = None) -> Located:
    """The weights that a LoRA was trained on."""
    name = moved_to or lora.base
    try:
        found = locate(name)
    except InputError as error:
        raise InputError(
            f"This LoRA needs its base, {name}, which cannot be opened: {error} "
            "If it has moved, give its new place as --init when training, --base when exporting, or base= in Python."
        ) from None
    require(
        found.fingerprint == lora.fingerprint,
        f"{name} has changed: it is not the base that this LoRA was trained on ({lora.fingerprint:.12}).",
    )
    return found


def locate(model: StrPath, rule: str | None = None, purpose: Literal["test", "deploy"] = "deploy") -> Located:
    """Find the weights that `model` names. In a run, `rule` picks them, or else the run's own rule."""
    require(
        not re.search(_UNUSABLE, str(model)), f"{str(model)!r:.80} does not exist: its name is too long, or not valid."
    )
    found = _locate(model, rule, purpose)
    if found.folder and not found.lora and found.folder.settings.kind:
        found.check_size(found.folder.settings)
    return found


def announce_choice(found: Located, doing: str) -> None:
    """Say which checkpoint was picked. A run may have another rule for `eval` than for `generate` and `export`."""
    if found.checkpoint and found.rule:
        log.info(f"{doing} step {found.checkpoint.step:,}, which the rule {found.rule} picks.")


def _locate(model: StrPath, rule: str | None, purpose: str) -> Located:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib raises on an unknown ~user)
    if (path / pretrained.CONFIG).is_file() and (path / "model" / MODEL_RECORD).is_file():
        return _locate(path / "model", rule, purpose)  # An export for LeRobot, whose config.json this is.
    if (path / pretrained.CONFIG).is_file() or pretrained.is_hub_name(str(model)):
        require(rule is None, f"The rule {rule!r} picks among a run's checkpoints, and {model} is not a run folder.")
        opened = pretrained.open_pretrained(str(model))
        return Located(opened.shards[0], opened)
    require(
        path.exists(), f"{path} does not exist. Give a run, a checkpoint, its model/ folder, or a Hugging Face name."
    )
    if is_run(path) or (path / CHECKPOINTS).is_dir():
        settings = _checkpoint_settings(RunFolder(path))
        rule = rule or getattr(settings, purpose)
        if Rule.parse(rule).kind == "path":
            named = find_path(rule, search_folders(path, settings))
            require(named.resolve() != path.resolve(), f"The rule {rule!r} names the run {path} itself.")
            found = locate(named)
            if found.checkpoint and found.checkpoint.path.parent.resolve() == (path / CHECKPOINTS).resolve():
                return replace(found, run=RunFolder(path), rule=rule)
            return found if found.folder else Located(found.weights, settings=path / CONFIG)
        return replace(_in_checkpoint(find_checkpoint(path / CHECKPOINTS, rule)), run=RunFolder(path), rule=rule)
    if any(path.glob("step-*")):
        return _in_checkpoint(find_checkpoint(path, rule or "latest"))
    require(rule is None, f"The rule {rule!r} picks among a run's checkpoints, and {path} is not a run folder.")
    if (path / MANIFEST).is_file():
        return _in_checkpoint(find_checkpoint(path, "."))
    if (path / MODEL_RECORD).is_file():
        folder = ModelFolder.open(path)
        verify_checksums(path, folder.record.files)
        return Located(path / WEIGHTS, folder)
    require(
        not (path / "adapter_config.json").is_file(),
        f"{path} is an adapter for peft. Give the run that trained it, or an export of that without --adapter.",
    )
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


def _checkpoint_settings(run: RunFolder) -> CheckpointConfig:
    if not (run.record.is_file() or is_run(run.path)):
        return CheckpointConfig()
    if damage := run.record_damage():
        log.warning("%s The checkpoints show that this is a run, and are used all the same.", damage)
    confine(run.path, [run.config])
    section = run_settings(run).get("checkpoint", {})
    require(isinstance(section, dict), f"{run.config} is damaged: checkpoint must be a section.")
    return from_dict(CheckpointConfig, section, "checkpoint.")
