"""Preparing a run: write its token store, resolve its settings, and find where it starts.

It happens once, before any worker trains, and needs no PyTorch. Every check comes before the first change to an
existing run.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from tokenloom.checkpoint.format import Checkpoint
from tokenloom.checkpoint.locate import Origin, locate
from tokenloom.checkpoint.model_folder import LoraRecord, ModelFolder
from tokenloom.config.stored import inherit, storable, stored_config
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.toml import to_toml
from tokenloom.storage.atomic import write_text
from tokenloom.storage.run_folder import RunFolder
from tokenloom.tasks.base import Overrides, Task
from tokenloom.tasks.select import task_of_run, with_kind
from tokenloom.text.tokenizer import Tokenizer, encode_prompt
from tokenloom.trainer.logging.trackers import check_extras
from tokenloom.trainer.setup import resume
from tokenloom.trainer.setup.defaults import choose_defaults
from tokenloom.trainer.setup.init_from import lora_record, with_architecture
from tokenloom.trainer.setup.machine import check_machine
from tokenloom.trainer.setup.rewind import move_aside

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRun:
    """What rank 0 tells the other workers. `config` has every automatic choice filled in."""

    config: TrainConfig
    folder: RunFolder
    checkpoint: Checkpoint | None
    tokenizer: Tokenizer | None
    lora: LoraRecord | None

    @property
    def resumes(self) -> bool:
        """Whether the checkpoint is the run's own, and not that of a run which it branches from."""
        return (
            self.checkpoint is not None and self.checkpoint.path.parent.resolve() == self.folder.checkpoints.resolve()
        )


def prepare_run(given: TrainConfig, folder: RunFolder, overrides: Overrides) -> PreparedRun:
    """Resolve the run, and leave its folder ready for the first step."""
    run = resolve_run(given, folder, overrides)
    if run.checkpoint and run.resumes and (aside := move_aside(folder, run.checkpoint.step)):
        log.info("Going back to step %d. The later checkpoints are kept in %s.", run.checkpoint.step, aside)
    write_text(folder.config, to_toml(storable(run.config)))
    return run


def resolve_run(given: TrainConfig, folder: RunFolder, overrides: Overrides) -> PreparedRun:
    check_extras(given.tracking)
    own = resume.resume_point(given, folder)
    parent = resume.branch_point(given.resume_from) if given.resume_from and own is None else None
    checkpoint = own or parent
    if own and folder.config.exists():
        # After a rewind, the checkpoint's own settings would still hold the shorter budget.
        given = inherit(given, TrainConfig.from_toml(folder.config))
    elif checkpoint:
        given = inherit(given, stored_config(checkpoint))
    config = _with_absolute_paths(given, folder)
    require(
        config.data.sources or overrides.has_data, "Nothing to train on. Give a file, folder or glob as --data.path."
    )
    require(not (config.data.sources and overrides.has_data), "Give data.path, or data from Python, not both.")

    initial = locate(config.init) if config.init and checkpoint is None else None
    origin: Origin | None = ModelFolder.open(checkpoint.path / "model") if checkpoint else None
    if initial:
        config, origin = with_architecture(initial, config), initial.folder
    config = with_kind(config, origin)
    lora = lora_record(config, initial, origin)
    task = task_of_run(config, overrides)(config, overrides, folder.store).inherit(origin)
    initial_context = origin.settings.context if initial and origin else None

    def resolve_with(store_folder: Path) -> Task:
        stored = replace(task, folder=store_folder).with_store_choices()
        resolved = replace(stored, config=choose_defaults(stored, initial_context))
        check_machine(resolved.config)
        if resolved.tokenizer:
            for prompt in config.samples.prompts:
                encode_prompt(resolved.tokenizer, prompt)
        if own:
            resume.check_resume(own, resolved)
        return resolved

    # A run with checkpoints keeps its store unless it can go on with the new one.
    task.write_store(origin, (lambda new: resolve_with(new.folder)) if own else None)
    task = resolve_with(folder.store)
    if parent:
        resume.check_branch(parent, task.config)
    if own:
        checkpoint = resume.rewind_point(folder, own, task.config)
    return PreparedRun(task.config, folder, checkpoint, task.tokenizer, lora)


def _with_absolute_paths(config: TrainConfig, folder: RunFolder) -> TrainConfig:
    """Absolute paths let the stored settings resume the run from any working folder."""
    mix = tuple(replace(source, path=_absolute(source.path)) for source in config.data.mix)
    data = replace(config.data, path=config.data.path and _absolute(config.data.path), mix=mix)
    return replace(config, out=str(folder.path), data=data)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
