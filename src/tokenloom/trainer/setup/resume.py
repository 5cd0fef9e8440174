"""Finding the checkpoint that a run goes on from, and refusing the changes that it cannot take."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from tokenloom.checkpoint.format import Checkpoint, folder_name, scan
from tokenloom.checkpoint.locate import locate, search_folders
from tokenloom.checkpoint.recovery import EDIT_ADVICE, run_settings, warn_of_gaps
from tokenloom.checkpoint.retention import set_aside
from tokenloom.checkpoint.rules import Rule, find_checkpoint, first_intact
from tokenloom.checkpoint.trainer_state import Progress, trainer_state
from tokenloom.config.other_trainers import refuse_foreign_names
from tokenloom.config.stored import as_stored, breaking_changes, inherit, stored_config, without_older_packing
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError, require
from tokenloom.core.resume_rules import OnResume
from tokenloom.core.settings import flatten, from_dict
from tokenloom.schedules.curves import Schedule
from tokenloom.storage.run_folder import RunFolder, is_run, read_log, require_target
from tokenloom.tasks.base import Task

log = logging.getLogger(__name__)


class RunDiffers(InputError):
    """The settings or the data are not those of the run that is to be resumed."""

    differences = ""
    """The part of the message that lists them."""


def settings_to_continue(out: str | None, resume_from: str | None) -> TrainConfig:
    """The settings of the run in `out`, or else of the one to branch from, or else the defaults."""
    folder = RunFolder(Path(out or "").expanduser())
    if out and is_run(folder.path) and (stored := _run_config(folder)):
        return stored
    return stored_config(branch_point(resume_from)) if resume_from else TrainConfig()


def _run_config(folder: RunFolder) -> TrainConfig | None:
    """The run's settings: those of config.toml, or of its latest checkpoint if that file is damaged."""
    table = run_settings(folder)
    try:
        refuse_foreign_names(flatten(table))
        return from_dict(TrainConfig, table) if table else None
    except InputError as error:
        raise InputError(f"{folder.config}: {error} {EDIT_ADVICE}") from None


def resume_point(given: TrainConfig, folder: RunFolder) -> Checkpoint | None:
    """The run's own checkpoint that `checkpoint.resume` picks, or None if it has none."""
    rule = Rule.parse(given.checkpoint.resume)
    latest = first_intact(folder.checkpoints, Rule("latest"), set_aside)
    for path in folder.checkpoints.glob("step-*"):
        if latest is None or path.name > folder_name(latest.step):
            require_target(path)
    if latest:
        warn_of_gaps(folder, latest)
    if rule.kind == "latest" or (latest is None and rule.kind != "path"):
        return latest
    found = find_checkpoint(folder.checkpoints, given.checkpoint.resume, search_folders(folder.path, given.checkpoint))
    own = [each for each in scan(folder.checkpoints)[0] if each.path.samefile(found.path)]  # Either may be a link.
    require(own, f"{found.path} is not a checkpoint of this run. To branch from it, use --resume-from.")
    return own[0]


def branch_point(resume_from: str) -> Checkpoint:
    path = Path(resume_from).expanduser()
    checkpoint = locate(path, "latest" if is_run(path) else None).checkpoint
    if checkpoint is None:
        raise InputError(f"{path} holds weights alone, and --resume-from needs a full checkpoint. Use --init.")
    return checkpoint


def with_stored_settings(
    given: TrainConfig, folder: RunFolder, own: Checkpoint | None, parent: Checkpoint | None
) -> TrainConfig:
    """`given`, with the automatic choices of the run that it resumes from `own`, or branches from at `parent`."""
    given, stored = without_older_packing(given), _run_config(folder)
    if own and stored:
        # After a rewind, the checkpoint's own settings would still hold the shorter budget.
        return inherit(given, as_stored(stored))
    if checkpoint := own or parent:
        return inherit(given, stored_config(checkpoint))
    if stored and stored.data.add_bos is None:
        return as_stored(given)  # An older run keeps its store, even if it has saved nothing else.
    return given


def check_resume(checkpoint: Checkpoint, task: Task) -> None:
    """Refuse settings and data that would not lead to the weights of an unbroken run."""
    changes = breaking_changes(stored_config(checkpoint), task.config, checkpoint.step)
    if (state := trainer_state(checkpoint)) and state.data.fingerprint != (new := task.data_identity()).fingerprint:
        changed = f"the data has changed: {state.data} -> {new}"
        raise _refusal(checkpoint, [changed, *changes], task.way_on(checkpoint))
    if changes:
        raise _refusal(checkpoint, changes)


def check_branch(parent: Checkpoint, config: TrainConfig) -> None:
    """The permanent settings of LoRA and of a task have been checked against the model folder already."""
    changes = breaking_changes(stored_config(parent), config, parent.step)
    refused = [c for c in changes if c.rule is OnResume.PERMANENT and c.key.startswith(("model.", "optimizer."))]
    require(
        not refused,
        f"A branch keeps its model and its kind of optimizer ({'; '.join(map(str, refused))}). Try --init.",
    )
    require(
        config.train.steps and config.train.steps > parent.step,
        f"{parent.path} is at step {parent.step}, which leaves nothing of the budget. Raise --train.steps.",
    )
    log.info("Branching from %s. Changed: %s.", parent.path, "; ".join(map(str, changes)) or "nothing")


def rewind_point(folder: RunFolder, checkpoint: Checkpoint, new: TrainConfig) -> Checkpoint:
    """The checkpoint to go on from: this one, unless the new budget would change its past learning rates."""
    old = stored_config(checkpoint)
    before = Schedule(old.schedule, old.train.steps)
    after = Schedule(new.schedule, new.train.steps)
    assert before.total_steps and after.total_steps
    if before == after:
        return checkpoint
    change = f"train.steps: {before.total_steps} -> {after.total_steps}"
    if after.total_steps < checkpoint.step:
        raise _refusal(checkpoint, [f"{change}, but {checkpoint.step} steps are taken"])
    same = next((step for step in range(checkpoint.step) if before(step) != after(step)), checkpoint.step)
    if same == checkpoint.step:
        return _without_last_validation(folder, checkpoint, new)
    longer = old.schedule.kind == "warmup_stable_decay" and after.total_steps > before.total_steps
    if longer and before.decay_start <= same:
        if start := first_intact(folder.checkpoints, Rule("step", before.decay_start), set_aside):
            return _without_last_validation(folder, start, new)
        if start := first_intact(folder.branch_point, Rule("latest"), set_aside):
            return start
        gone = f"step {before.decay_start}, where the decay began, is gone, or lies before the start of this run"
        raise _refusal(checkpoint, [f"{change}, but {gone}"])
    used = f"{change}, which would change the rates already used from step {same + 1} on"
    raise _refusal(checkpoint, [f"{used}. The run's own budget is --train.steps {before.total_steps}"])


def _without_last_validation(folder: RunFolder, checkpoint: Checkpoint, new: TrainConfig) -> Checkpoint:
    """A run validates at its end, where a longer one would not. Early stopping must not count that in the longer."""
    old = stored_config(checkpoint)
    state = trainer_state(checkpoint)
    every = new.validation.every
    is_regular = checkpoint.step != old.train.steps or (every and checkpoint.step % every == 0)
    if state is None or is_regular or not new.validation.patience:
        return checkpoint
    progress = Progress(state.progress.tokens, state.progress.skipped)
    for line, _ in read_log(folder.metrics):
        if "val_loss" in line and line["step"] < checkpoint.step and every and line["step"] % every == 0:
            progress.add_validation(line["step"], line["val_loss"], old.validation.min_delta)
    return replace(checkpoint, extra=checkpoint.extra | {"progress": asdict(progress)})


def _refusal(checkpoint: Checkpoint, changes: Sequence[object], advice: str | None = None) -> InputError:
    is_finished = checkpoint.step == stored_config(checkpoint).train.steps
    budget = f" --train.steps {2 * checkpoint.step}" if is_finished else ""  # A branch needs steps to take.
    branch = (
        f"To go on from its weights with the change, branch: --resume-from {checkpoint.path} --out NEW_FOLDER{budget}"
    )
    differences = "\n  ".join(["a run that differs from this one:", *map(str, changes)])
    error = RunDiffers(
        f"{checkpoint.path.parent.parent} holds {differences}\n"
        f"Nothing was changed. Undo that to resume, or give a new --out to start afresh.\n{advice or branch}"
    )
    error.differences = differences
    return error
