"""A launch and its mirror: taking the run from there when the mirror is ahead, and recording its lineage."""

import contextlib
import logging
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tokenloom.checkpoint.format import Checkpoint, folder_name, scan
from tokenloom.checkpoint.mirror.download import download_superseded, stage_branch_point, stage_log, stage_run
from tokenloom.checkpoint.mirror.format import LINEAGE, Contents, Index, Lineage, Mirror, log_files
from tokenloom.checkpoint.retention import set_aside
from tokenloom.checkpoint.rules import Rule, first_intact
from tokenloom.config.stored import stored_config
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import DamagedError, InputError, TokenloomError, require
from tokenloom.storage.atomic import atomic_write, discard, rename_aside, sync
from tokenloom.storage.remote import RemoteError, Vanished
from tokenloom.storage.run_folder import RunFolder
from tokenloom.trainer.setup.resume import RunDiffers
from tokenloom.trainer.setup.rewind import move_aside

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 15  # A run that can go on from its own folder waits this long for the mirror to answer.
_LONG_PATIENCE_SECONDS = 60
_READS = 10  # Another machine may update the mirror under a download.
_STAGING = ".download"


@contextlib.contextmanager
def restored(given: TrainConfig, folder: RunFolder, dry: bool) -> Iterator[Mirror | None]:
    """Bring `folder` up to the mirror. A folder that had no run is left without one if the block refuses the launch."""
    if not given.checkpoint.mirror:
        yield None
        return
    mirror = Mirror(given.checkpoint.mirror)
    if mirror.remote.path and given.out:
        one = mirror.remote.path.resolve()
        other = Path(given.out).expanduser().resolve()
        is_apart = not one.is_relative_to(other) and not other.is_relative_to(one)
        require(is_apart, "The mirror and --out lie one inside the other. Put the mirror on another disk.")
    if mirror.remote.is_relative:
        log.warning(
            f"The mirror is the folder {mirror.url} on this machine, and may be lost with it. For object storage, "
            "give a URL such as s3://BUCKET/NAME."
        )
    if dry and given.out and (lineage := Lineage.read(RunFolder(Path(given.out).expanduser()))):
        lineage.write(folder)  # A dry run's folder is a temporary twin of --out.
    was_empty = not folder.config.exists() and not any(folder.checkpoints.glob("*step-*"))
    _restore(mirror, folder, given.resume_from)
    try:
        yield mirror
    except InputError as error:
        if not was_empty or not (checkpoints := scan(folder.checkpoints)[0]):
            raise
        for checkpoint in [*reversed(checkpoints), *scan(folder.branch_point)[0]]:
            discard(checkpoint.path)
        for path in (*log_files(folder), folder.path / LINEAGE):
            path.unlink(missing_ok=True)
        _remove_if_empty(folder.branch_point)
        _remove_if_empty(folder.checkpoints)
        command = shlex.join(["tokenloom", "download", mirror.url, given.out or "RUN"])
        if isinstance(error, RunDiffers):  # Its own advice names the checkpoints that have just been removed.
            raise InputError(
                f"The mirror {mirror.url} holds {error.differences}\nNothing was changed. Undo that to resume, or give "
                "another --checkpoint.mirror to start afresh.\nTo go on from its weights with the change, download "
                f"them, and then repeat this command for the next step: {command}"
            ) from None
        raise type(error)(
            f"{error}\nThe run came from the mirror {mirror.url}, and was not kept here. A new run needs another "
            f"--checkpoint.mirror. To get this one's checkpoints, run: {command}"
        ) from None


def download(url: str, out: Path) -> int:
    """Make `out` a copy of the mirrored run, without training or writing to the mirror. Returns its last step."""
    mirror, folder = Mirror(url), RunFolder(out)
    with folder.claim(patience=2):
        with _reachable(mirror):
            _catch_up(mirror, folder, _latest(folder), None)
            for aside in download_superseded(mirror, folder):
                log.info("The run was rewound or extended. Its last checkpoint from before that is in %s.", aside)
        checkpoints = scan(folder.checkpoints)[0]
        require(checkpoints, f"There is no mirrored checkpoint in {mirror.url}.")
    return checkpoints[-1].step


def mirrored_settings(url: str, own: RunFolder | None, is_branch: bool) -> TrainConfig | None:
    """The mirror's settings, unless the run has its `own` folder here, and that is not behind the mirror."""
    mirror = Mirror(url)
    if own:
        lineage, saved = Lineage.read(own), scan(own.checkpoints)[0]
        with contextlib.suppress(RemoteError):  # The launch reports it.
            contents = mirror.read(_PATIENCE_SECONDS)
            index = contents.latest
            if lineage and index and index.is_ahead_of(lineage, saved[-1].step if saved else 0):
                log.info("The mirror is further than %s, so the mirror's settings are used.", own.path)
                return _settings(mirror, contents)
        return None
    with _reachable(mirror):
        contents = mirror.read(_LONG_PATIENCE_SECONDS)
        if contents.latest is None or (is_branch and not contents.latest.checkpoints):
            return None
        return _settings(mirror, contents)


def record_lineage(folder: RunFolder, start: Checkpoint | None, config: TrainConfig) -> None:
    """Note that the run goes on from `start`, or begins afresh. Call this before a rewind moves anything.

    A run that has had a mirror keeps count even while it has none.
    """
    lineage = Lineage.read(folder)
    if lineage is None and not config.checkpoint.mirror:
        return
    if config.checkpoint.mirror is None:
        log.warning('This run had a mirror, and now has none. Give it as --checkpoint.mirror, or give "" for none.')
    saved = scan(folder.checkpoints)[0]
    if lineage is None or start is None or not saved:
        lineage = Lineage.new()
    elif config.train.steps:
        fork = start.step, config.train.steps
        is_new_budget = stored_config(start).train.steps != config.train.steps and lineage.forks[-1:] != (fork,)
        if is_new_budget or start.step < saved[-1].step:
            lineage = replace(lineage, forks=(*lineage.forks, fork))
    lineage.write(folder)


def _restore(mirror: Mirror, folder: RunFolder, resume_from: str | None) -> None:
    own = _latest(folder)
    with _reachable(mirror):
        try:
            _catch_up(mirror, folder, own, resume_from)
        except RemoteError as error:
            if own is None:
                raise
            log.warning("The mirror %s cannot be read: %s. Going on from %s.", mirror.url, error, own.path)


def _catch_up(mirror: Mirror, folder: RunFolder, own: Checkpoint | None, resume_from: str | None) -> None:
    staging = RunFolder(folder.checkpoints / _STAGING)  # It is on the checkpoints' disk, and outlives a kill.
    for attempt in range(1, _READS + 1):
        contents = mirror.read(_PATIENCE_SECONDS if own else _LONG_PATIENCE_SECONDS)
        try:
            _take_if_ahead(mirror, contents, folder, staging, own, resume_from)
            break
        except Vanished:
            if attempt == _READS:
                raise
    shutil.rmtree(staging.path, ignore_errors=True)


def _take_if_ahead(
    mirror: Mirror,
    contents: Contents,
    folder: RunFolder,
    staging: RunFolder,
    own: Checkpoint | None,
    resume_from: str | None,
) -> None:
    for name in contents.damaged:
        log.warning("%s in the mirror is damaged. Passing over that update.", name)
    index = contents.latest
    if index is None or not index.checkpoints:
        log.info("The mirror %s holds no checkpoint yet.", mirror.url)
        return
    local, fork = scan(folder.checkpoints)[0], None
    if own:
        lineage = _recognize(mirror, index, folder, local)
        if not index.is_ahead_of(lineage, own.step):
            return
        fork = index.lineage.fork_since(lineage)
    elif resume_from:
        stored = _settings(mirror, contents)
        require(
            stored and stored.resume_from == resume_from,
            f"The mirror {mirror.url} holds another run than a branch from {resume_from}. It was not changed. "
            "Give the branch a --checkpoint.mirror of its own.",
        )

    log.info(f"Downloading step {index.checkpoints[-1].step:,} from the mirror {mirror.url}.")
    shared = [checkpoint for checkpoint in local if fork is None or checkpoint.step <= fork]
    copies = stage_run(mirror, contents, staging, shared)
    if own and fork is None and not any(copy.step > own.step for copy in copies):
        return
    if not copies:
        shutil.rmtree(staging.path, ignore_errors=True)
        _remove_if_empty(folder.checkpoints)
        raise DamagedError(
            f"Every checkpoint in the mirror {mirror.url} is damaged or incomplete. It was not changed. "
            "To train without it, give another --checkpoint.mirror."
        )
    has_branch_point = stage_branch_point(mirror, contents, staging, scan(folder.branch_point)[0])

    # Wherever a kill cuts this short, the folder is still behind the mirror, and the next launch takes it up again.
    if fork is not None and (aside := move_aside(folder, fork)):
        log.info("The mirrored run went back to step %d. The later checkpoints here are kept in %s.", fork, aside)
    if own is None and folder.metrics.exists() and Lineage.read(folder) != index.lineage:
        log.info("The log that was here is kept as %s.", rename_aside(folder.metrics, "earlier"))
    for source, target in zip(log_files(staging), log_files(folder), strict=True):
        if source.exists():
            with atomic_write(target) as partial:
                shutil.copyfile(source, partial)
    index.lineage.write(folder)
    if has_branch_point:
        if folder.branch_point.exists():
            discard(folder.branch_point)
        staging.branch_point.rename(folder.branch_point)
    for name in (folder_name(copy.step) for copy in copies):
        if not (folder.checkpoints / name).exists():
            (staging.checkpoints / name).rename(folder.checkpoints / name)
    sync(folder.checkpoints)
    log.info(f"Restored step {copies[-1].step:,} from the mirror.")


def _recognize(mirror: Mirror, index: Index, folder: RunFolder, local: list[Checkpoint]) -> Lineage:
    """The lineage of the run in `folder`, which must be the mirrored run."""
    lineage = Lineage.read(folder)
    if lineage is None and any(copy.holds(local[-1]) for copy in index.checkpoints):
        lineage = index.lineage
        lineage.write(folder)
    mirror.check_same_run(index, lineage)
    assert lineage
    return lineage


def _settings(mirror: Mirror, contents: Contents) -> TrainConfig | None:
    with tempfile.TemporaryDirectory(prefix="tokenloom-mirror-") as scratch:
        path = RunFolder(Path(scratch)).config
        if any(stage_log(mirror, contents, index, path) for index in contents.indexes):
            return replace(TrainConfig.from_toml(path), out=None)
    return None


def _latest(folder: RunFolder) -> Checkpoint | None:
    return first_intact(folder.checkpoints, Rule("latest"), set_aside)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def _reachable(mirror: Mirror) -> Iterator[None]:
    try:
        yield
    except RemoteError as error:
        raise TokenloomError(
            f"The mirror {mirror.url} cannot be read: {error}. An unread mirror is never taken for an empty one, so "
            "nothing was started. Check the address and the credentials, and that the bucket exists, and run the "
            "command again."
        ) from None
