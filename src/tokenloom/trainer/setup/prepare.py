"""Preparing a run: write its token store, resolve its settings, and find where it starts.

It happens once, before any worker trains, and needs no PyTorch. Every check comes before the first change to an
existing run.
"""

import contextlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tokenloom.checkpoint.format import Checkpoint
from tokenloom.checkpoint.locate import Origin, locate
from tokenloom.checkpoint.mirror.background import BackgroundUpload
from tokenloom.checkpoint.model_folder import LoraRecord, ModelFolder
from tokenloom.checkpoint.recovery import set_aside_damaged_settings
from tokenloom.checkpoint.retry import retry_if_pruned
from tokenloom.checkpoint.trainer_state import trainer_state
from tokenloom.config.stored import storable, stored_config
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError, require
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
from tokenloom.trainer.setup.machine import check_workers, warn_of_slow_precision
from tokenloom.trainer.setup.memory_advice import check_memory
from tokenloom.trainer.setup.mirror import record_lineage, restored
from tokenloom.trainer.setup.paths import with_absolute_paths
from tokenloom.trainer.setup.rewind import keep_branch_point, move_aside
from tokenloom.trainer.setup.shared_store import with_prepared_settings
from tokenloom.trainer.setup.unused import warn_of_unused_settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRun:
    """What rank 0 tells the other workers. `config` has every automatic choice filled in."""

    config: TrainConfig
    folder: RunFolder
    checkpoint: Checkpoint | None
    tokenizer: Tokenizer | None
    lora: LoraRecord | None
    damaged_copies: frozenset[str] = frozenset()
    """The mirror's checkpoints that turned out to be damaged when they were downloaded."""

    @property
    def resumes(self) -> bool:
        """Whether the checkpoint is the run's own, and not that of a run which it branches from."""
        return (
            self.checkpoint is not None and self.checkpoint.path.parent.resolve() == self.folder.checkpoints.resolve()
        )


class Start(NamedTuple):
    """Where a run starts, and its task before the token store is written."""

    task: Task
    origin: Origin | None
    own: Checkpoint | None
    """The run's own checkpoint, if it is resumed."""
    parent: Checkpoint | None
    """The checkpoint of another run, if it branches from one."""
    lora: LoraRecord | None
    initial_context: int | None
    """The context of the model of --init."""


def prepare_run(given: TrainConfig, folder: RunFolder, overrides: Overrides) -> PreparedRun:
    """Resolve the run, and leave its folder ready for the first step."""
    run = resolve_run(given, folder, overrides)
    record_lineage(folder, run.checkpoint, run.config)
    if run.checkpoint and not run.resumes:
        keep_branch_point(folder, run.checkpoint, run.config)
    if run.checkpoint and (aside := move_aside(folder, run.checkpoint.step)):
        log.info("Going back to step %d. The later checkpoints are kept in %s.", run.checkpoint.step, aside)
    set_aside_damaged_settings(folder)
    write_text(folder.config, to_toml(storable(run.config)))
    if run.config.checkpoint.mirror and not _has_steps_left(run):  # Otherwise the loop's checkpointer does this.
        upload = BackgroundUpload(folder, run.config.checkpoint, run.damaged_copies, lambda: ["best"])
        with contextlib.closing(upload):
            upload.finish()
    return run


def _has_steps_left(run: PreparedRun) -> bool:
    config, state = run.config, trainer_state(run.checkpoint)
    if not (run.checkpoint and run.resumes and state):
        return True
    assert config.train.steps
    last_step = min(config.train.steps, config.stop_at or config.train.steps)
    return not state.progress.is_finished(run.checkpoint.step, last_step, config.validation.patience)


def find_start(given: TrainConfig, folder: RunFolder, overrides: Overrides) -> Start:
    own = resume.resume_point(given, folder)
    parent = resume.branch_point(given.resume_from) if given.resume_from and own is None else None
    checkpoint = own or parent
    given = with_prepared_settings(given, resume.with_stored_settings(given, folder, own, parent), own)
    config = with_absolute_paths(replace(given, data=given.data.with_defaults()), folder)
    again = " To go on decoding this run's frames, repeat its first command." if folder.frames.exists() else ""
    require(
        config.data.sources or overrides.has_data,
        f"Nothing to train on. Give a file, folder or glob as --data.path.{again}",
    )
    require(not (config.data.sources and overrides.has_data), "Give data.path, or data from Python, not both.")
    require(not (config.data.validation_path and overrides.has_data), "data.validation_path goes with data.path.")

    initial = locate(config.init) if config.init and checkpoint is None else None
    origin: Origin | None = ModelFolder.open(checkpoint.path / "model") if checkpoint else None
    if initial:
        config, origin = with_architecture(initial, config), initial.folder
    if origin and (origin.changed_class or (checkpoint and not origin.settings.kind)) and overrides.model is None:
        raise InputError(f"{origin.path} holds a network with code of your own. From Python, pass model=.")
    config = with_kind(config, origin)
    task = task_of_run(config, overrides)(config, overrides, folder.store).inherit(origin, checkpoint is not None)
    lora = lora_record(config, initial, origin, task.added_tokens)
    return Start(task, origin, own, parent, lora, initial.text_context(origin.settings) if initial and origin else None)


def resolve_run(given: TrainConfig, folder: RunFolder, overrides: Overrides, dry: bool = False) -> PreparedRun:
    check_extras(given.tracking)
    with restored(given, folder, dry) as mirror:
        if mirror is None:
            return _resolve(given, folder, overrides, dry)
        given = replace(given, checkpoint=replace(given.checkpoint, mirror=mirror.url))
        return replace(_resolve(given, folder, overrides, dry), damaged_copies=frozenset(mirror.damaged))


@retry_if_pruned
def _resolve(given: TrainConfig, folder: RunFolder, overrides: Overrides, dry: bool) -> PreparedRun:
    task, origin, own, parent, lora, initial_context = find_start(given, folder, overrides)
    task = replace(task, dry=dry)
    has_tokenizer = task.tokenizer is not None and not task.shared

    def resolve_with(store_folder: Path) -> Task:
        stored = replace(task, folder=store_folder).with_store_choices()
        resolved = replace(stored, config=choose_defaults(stored, initial_context))
        check_workers(resolved.config)
        if resolved.tokenizer:
            for prompt in given.samples.prompts:
                encode_prompt(resolved.tokenizer, prompt)
        if own:
            resume.check_resume(own, resolved)
        return resolved

    # A run with checkpoints keeps its store unless it can go on with the new one.
    task.write_store(origin, (lambda new: resolve_with(new.folder)) if own else None)
    task = resolve_with(folder.store)
    if parent:
        resume.check_branch(parent, task.config)
        mirror = task.config.checkpoint.mirror
        is_shared = mirror and mirror == stored_config(parent).checkpoint.mirror
        require(not is_shared, f"{mirror} is the parent's mirror. Give the branch a --checkpoint.mirror of its own.")
    checkpoint = resume.rewind_point(folder, own, task.config) if own else parent
    if checkpoint is None:
        warn_of_unused_settings(given, task, has_tokenizer)
        warn_of_slow_precision(task.config)
    check_memory(task.config, checkpoint.path if checkpoint else None, branches=bool(parent))
    return PreparedRun(task.config, folder, checkpoint, task.tokenizer, lora)
