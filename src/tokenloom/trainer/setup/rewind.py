"""Going back to an earlier checkpoint of a run. Nothing is deleted: the later checkpoints are moved aside."""

import shutil
from pathlib import Path

from tokenloom.checkpoint.format import scan
from tokenloom.storage.atomic import atomic_write, sync, unused_name
from tokenloom.storage.run_folder import CHECKPOINTS, RUN_RECORD, RunFolder


def move_aside(folder: RunFolder, step: int) -> Path | None:
    """Move the checkpoints after `step` into a run folder of their own, with a copy of its history.

    The copy appears atomically, and then each checkpoint moves by one rename, the latest first.
    Wherever that is cut short, what remains here is the same run at an earlier step.
    """
    later = [checkpoint for checkpoint in scan(folder.checkpoints)[0] if checkpoint.step > step]
    if not later:
        return None
    aside = RunFolder(_interrupted_move(folder) or unused_name(folder.path / "superseded" / later[-1].path.name))
    if not aside.path.exists():
        with atomic_write(aside.path) as staging:
            (staging / CHECKPOINTS).mkdir(parents=True)
            for path in (folder.path / RUN_RECORD, folder.config, folder.metrics, folder.launches):
                if path.exists():
                    shutil.copy(path, staging)
    for checkpoint in reversed(later):
        checkpoint.path.rename(unused_name(aside.checkpoints / checkpoint.path.name))
    sync(aside.checkpoints)
    sync(folder.checkpoints)
    return aside.path


def _interrupted_move(folder: RunFolder) -> Path | None:
    """A folder made for these very metrics and settings, by a move that was cut short."""
    for other in map(RunFolder, folder.path.glob("superseded/step-*")):
        pairs = ((folder.metrics, other.metrics), (folder.config, other.config))
        if all(a.exists() and b.exists() and a.read_bytes() == b.read_bytes() for a, b in pairs):
            return other.path
    return None
