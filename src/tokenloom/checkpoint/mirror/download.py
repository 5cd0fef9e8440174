"""Downloading a mirrored run. Everything is verified in a staging folder before the run folder changes."""

import contextlib
import logging
import shutil
from pathlib import Path

from tokenloom.checkpoint.format import MANIFEST, Checkpoint, folder_name, scan
from tokenloom.checkpoint.mirror.format import Contents, Copy, Index, Mirror, log_files
from tokenloom.core.errors import DamagedError
from tokenloom.core.fingerprints import file_fingerprint
from tokenloom.storage.atomic import atomic_write, sync, unused_name
from tokenloom.storage.remote import Vanished
from tokenloom.storage.run_folder import CHECKPOINTS, SUPERSEDED, RunFolder

log = logging.getLogger(__name__)


def stage_run(mirror: Mirror, contents: Contents, staging: RunFolder, local: list[Checkpoint]) -> list[Copy]:
    """Download the logs, and the intact checkpoints that are not among `local`. Returns all the intact ones.

    `Vanished` means that another machine has updated the mirror meanwhile. What is staged already is used again.
    """
    latest = contents.indexes[0]
    indexes = [index for index in contents.indexes if index.lineage == latest.lineage]
    # Checkpoints are worth more than their logs, so the last resort is the latest index with whatever logs there are.
    for index, needs_logs in [*((each, True) for each in indexes), (latest, False)]:
        wanted = [path for path in log_files(staging) if path.name in index.logs]
        lost = [path.name for path in wanted if not stage_log(mirror, contents, index, path)]
        if lost and needs_logs:
            log.warning("%s%s in the mirror is damaged or missing. Passing over that update.", index.folder, lost[0])
        elif copies := _stage_checkpoints(mirror, contents, index.checkpoints, staging.checkpoints, local):
            return copies
    return []


def stage_branch_point(mirror: Mirror, contents: Contents, staging: RunFolder, local: list[Checkpoint]) -> bool:
    """Returns whether the mirror has an intact branch point that is not among `local`."""
    wanted = [copy for copy in contents.indexes[0].branch_point if not any(map(copy.holds, local))]
    return bool(_stage_checkpoints(mirror, contents, wanted, staging.branch_point, []))


def download_superseded(mirror: Mirror, folder: RunFolder) -> list[Path]:
    """Download the last checkpoint of each replaced history that is not here yet. Returns their run folders."""
    contents, places = mirror.read(), []
    local = [each for path in folder.path.glob(f"{SUPERSEDED}/step-*/{CHECKPOINTS}") for each in scan(path)[0]]
    superseded = contents.latest.superseded if contents.latest else []
    for copy in superseded:
        if any(map(copy.holds, local)):
            continue
        name = folder_name(copy.step)
        place = unused_name(folder.path / SUPERSEDED / name)
        try:
            with atomic_write(place) as staging:
                _stage_checkpoint(mirror, contents, copy, staging / CHECKPOINTS / name)
            places.append(place)
        except DamagedError:
            _warn_of_damage(copy)
    return places


def stage_log(mirror: Mirror, contents: Contents, index: Index, target: Path) -> bool:
    """Download the file of this name beside `index`. Returns whether it is intact. If not, `target` is left alone."""
    name = index.folder + target.name
    partial = target.with_suffix(".partial")
    if name not in contents.sizes:
        return False
    mirror.remote.download(name, partial)
    if file_fingerprint(partial) != index.logs.get(target.name):
        return False
    partial.replace(target)
    return True


def _stage_checkpoints(
    mirror: Mirror, contents: Contents, wanted: list[Copy], folder: Path, local: list[Checkpoint]
) -> list[Copy]:
    copies: list[Copy] = []
    for copy in reversed(wanted):
        if copy.folder in mirror.damaged:
            continue
        try:
            if not any(map(copy.holds, local)):
                _stage_checkpoint(mirror, contents, copy, folder / folder_name(copy.step))
            copies.insert(0, copy)
        except DamagedError:
            _warn_of_damage(copy)
            mirror.damaged.add(copy.folder)
        except Vanished:
            if not copies:  # An earlier one that another machine has just pruned is not missed.
                raise
    return copies


def _stage_checkpoint(mirror: Mirror, contents: Contents, copy: Copy, path: Path) -> None:
    with contextlib.suppress(DamagedError):
        return _verify(copy, path)  # A launch that was killed may have got this far.
    if not contents.is_whole(copy):
        raise DamagedError(copy.folder)
    shutil.rmtree(path, ignore_errors=True)
    # The names come from the index, whose schema keeps them inside the folder. The manifest's are only checked.
    for name in sorted(copy.sizes, key=lambda name: name == MANIFEST):
        mirror.remote.download(f"{copy.folder}/{name}", path / name)
    for each in path.rglob("*"):
        sync(each)
    return _verify(copy, path)


def _verify(copy: Copy, path: Path) -> None:
    checkpoint = Checkpoint.open(path)
    checkpoint.verify()
    if not copy.holds(checkpoint):
        raise DamagedError(copy.folder)


def _warn_of_damage(copy: Copy) -> None:
    log.warning("%s in the mirror is damaged or incomplete. Passing over that checkpoint.", copy.folder)
