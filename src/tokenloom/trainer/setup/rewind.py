"""Going back to an earlier checkpoint of a run. Nothing is deleted: the later checkpoints are moved aside."""

import os
import shutil
from pathlib import Path

from tokenloom.checkpoint.format import Checkpoint, folder_name, scan
from tokenloom.config.train import TrainConfig
from tokenloom.schedules.curves import Schedule
from tokenloom.storage.atomic import atomic_write, discard, sync, unused_name
from tokenloom.storage.run_folder import CHECKPOINTS, SUPERSEDED, RunFolder


def move_aside(folder: RunFolder, step: int) -> Path | None:
    """Move the checkpoints after `step` into a run folder of their own, with a copy of its history.

    The copy appears atomically, and then each checkpoint moves by one rename, the latest first.
    Wherever that is cut short, what remains here is the same run at an earlier step.
    """
    later = [checkpoint for checkpoint in scan(folder.checkpoints)[0] if checkpoint.step > step]
    if not later:
        return None
    aside = RunFolder(_interrupted_move(folder) or unused_name(folder.path / SUPERSEDED / later[-1].path.name))
    if not aside.path.exists():
        with atomic_write(aside.path) as staging:
            staging.mkdir()
            _make_checkpoints(folder, staging, aside.path.name)
            for path in (folder.record, folder.config, folder.metrics, folder.launches):
                if path.exists():
                    shutil.copy(path, staging)
    for checkpoint in reversed(later):
        _move(checkpoint.path, unused_name(aside.checkpoints / checkpoint.path.name))
    sync(aside.checkpoints)
    sync(folder.checkpoints)
    if not scan(folder.checkpoints)[0]:  # A branch has gone back to its start, and all its log is in the copy.
        folder.metrics.unlink(missing_ok=True)
    return aside.path


def keep_branch_point(folder: RunFolder, parent: Checkpoint, config: TrainConfig) -> None:
    """Copy the start of a branch that begins in its decay. A longer budget goes back there, as it has nothing earlier.

    The parent run may prune its own by then, or replace it with another of the same step.
    """
    if parent.path.parent.resolve() == folder.branch_point.resolve():
        return
    for earlier in scan(folder.branch_point)[0]:  # A launch that never saved has left it.
        discard(earlier.path)
    schedule = Schedule(config.schedule, config.train.steps)
    if config.schedule.kind == "warmup_stable_decay" and parent.step >= schedule.decay_start:
        with atomic_write(folder.branch_point / folder_name(parent.step)) as copy:
            shutil.copytree(parent.path, copy, copy_function=shutil.copyfile)


def _make_checkpoints(folder: RunFolder, aside: Path, name: str) -> None:
    """Give `aside` its checkpoints/. They must stay on their disk: no rename leaves it, and no other may have room."""
    is_apart = folder.checkpoints.is_symlink() or folder.checkpoints.stat().st_dev != aside.stat().st_dev
    if not is_apart:
        (aside / CHECKPOINTS).mkdir()
        return
    place = unused_name(folder.path.resolve() / CHECKPOINTS / SUPERSEDED / name)
    place.mkdir(parents=True)
    (aside / CHECKPOINTS).symlink_to(os.path.relpath(place, aside.resolve()), target_is_directory=True)


def _move(source: Path, target: Path) -> None:
    if source.is_symlink():  # A relative link would lead nowhere from another folder.
        target.symlink_to(source.resolve(), target_is_directory=True)
        source.unlink()
    else:
        source.rename(target)


def _interrupted_move(folder: RunFolder) -> Path | None:
    """A folder made for these very metrics and settings, by a move that was cut short."""
    for other in map(RunFolder, folder.path.glob(f"{SUPERSEDED}/step-*")):
        pairs = ((folder.metrics, other.metrics), (folder.config, other.config))
        if all(a.exists() and b.exists() and a.read_bytes() == b.read_bytes() for a, b in pairs):
            return other.path
    return None
