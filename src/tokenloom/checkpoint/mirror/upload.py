"""Bringing a mirror up to date with a run folder, one update at a time."""

import contextlib
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from tokenloom.checkpoint.config import CheckpointConfig
from tokenloom.checkpoint.format import MANIFEST, Checkpoint, scan
from tokenloom.checkpoint.mirror.format import INDEX, Contents, Copy, Index, Lineage, Mirror, log_files
from tokenloom.checkpoint.rules import Rule
from tokenloom.core.errors import DamagedError
from tokenloom.core.fingerprints import fingerprint
from tokenloom.storage.integrity import checksums
from tokenloom.storage.run_folder import CHECKPOINTS, LAUNCH, RunFolder

log = logging.getLogger(__name__)


class Outdated(Exception):
    """The run folder or the mirror has moved on under an update, which must begin again."""


class Uploader:
    """An update uploads checkpoints, commits an index, and only then deletes what that index does not name.

    Several machines may write at once. Each commits only if it is as far as the mirror, and deletes only in the folders
    of launches up to its own, and only while its index is the latest. So the mirror follows whichever is furthest.
    """

    def __init__(self, folder: RunFolder, config: CheckpointConfig, damaged: frozenset[str]) -> None:
        lineage = Lineage.read(folder)
        assert config.mirror and lineage
        self.mirror = Mirror(config.mirror)
        self.mirror.damaged.update(damaged)
        self._folder, self._config, self._lineage = folder, config, lineage
        self._launch, self._updates = "", 0
        self._committed: Index | None = None
        self._unsound: set[int] = set()
        self.step: int | None = None
        """The step that the mirror was last seen to hold."""
        self.is_behind = False
        """Whether another machine has taken the mirror further than this run is."""

    def update(self, rules: Callable[[], Sequence[str]], is_outdated: Callable[[], bool]) -> bool:
        """Returns whether checkpoints are left to upload. `is_outdated` is asked before each file.

        The latest checkpoint goes first, with those that `rules` pick, so that every index can restore the whole run.
        The others follow one at a time, and give way to each newer one.
        """
        contents = self.mirror.read()
        local = [c for c in scan(self._folder.checkpoints)[0] if c.step not in self._unsound]
        inherited = self._inherit(contents, local)
        if inherited is None:
            return False
        copies, superseded = inherited
        self._choose_launch(contents)
        if not contents.indexes:  # This marks the place as a mirror.
            self._commit(contents, [], [], [])
            return bool(local)

        missing = [c for c in reversed(local) if not any(copy.holds(c) for copy in copies)]
        picked = [c for rule in ("latest", *rules()) for c in Rule.parse(rule).rank(local)[:1]]
        batch = [c for c in missing if c in picked] or missing[:1]
        by_step = {copy.step: copy for copy in copies + self._upload(batch, contents, is_outdated)}
        steps = sorted(by_step)
        keep = self._config.keep
        every = self._config.keep_every
        wanted = {*steps[-keep:], *(c.step for c in local), *(step for step in steps if every and step % every == 0)}
        branch_point = self._upload_branch_point(contents, is_outdated) if local else []
        if is_outdated():
            raise Outdated
        self._commit(contents, [by_step[step] for step in steps if step in wanted], superseded, branch_point)
        return len(missing) > len(batch)

    def _inherit(self, contents: Contents, local: list[Checkpoint]) -> tuple[list[Copy], list[Copy]] | None:
        """The mirror's checkpoints that belong to this history, and the superseded ones. None if it is ahead."""
        index, self.is_behind = contents.latest, False
        if index is None or not index.checkpoints:
            return [], index.superseded if index else []
        self.mirror.check_same_run(index, self._lineage)
        copies = self.mirror.usable(contents, index.checkpoints)
        fork = self._lineage.fork_since(index.lineage)
        self.step = copies[-1].step if copies else None
        replaced = [copy for copy in copies if fork is not None and copy.step > fork]
        copies = [copy for copy in copies if copy not in replaced]
        is_as_far = local and all(copy.step <= local[-1].step for copy in copies)
        self.is_behind = not (is_as_far and self._lineage.follows(index.lineage))
        return None if self.is_behind else (copies, index.superseded + replaced[-1:])

    def _choose_launch(self, contents: Contents) -> None:
        """Take a number above all others: at first, and whenever another launch has committed over this one."""
        if self._launch and (contents.latest is None or contents.latest.name < f"{self._launch}~"):
            return
        if self._committed:
            log.warning("Another machine writes to the mirror %s too. Stop one of them.", self.mirror.url)
            self._committed = None
        number = max((int(match[1]) for match in map(LAUNCH.match, contents.sizes) if match), default=0) + 1
        self._launch = f"launch-{number:06d}-{uuid.uuid4().hex[:8]}/"

    def _upload(self, batch: list[Checkpoint], contents: Contents, is_outdated: Callable[[], bool]) -> list[Copy]:
        if not batch:
            return []
        copies = []
        # The next launch sweeps this folder if a kill leaves it.
        with tempfile.TemporaryDirectory(".partial", ".upload-", self._folder.checkpoints) as pins:
            for checkpoint in [self._pin(each, Path(pins)) for each in batch]:
                folder = f"{self._launch}{CHECKPOINTS}/{checkpoint.path.name}"
                sizes = {name: (checkpoint.path / name).stat().st_size for name in (*checkpoint.files, MANIFEST)}
                for name, size in sizes.items():
                    if is_outdated():
                        raise Outdated
                    if contents.sizes.get(f"{folder}/{name}") != size:  # An attempt that was cut may have sent it.
                        self.mirror.remote.upload(checkpoint.path / name, f"{folder}/{name}")
                copies.append(Copy(folder, checkpoint.step, fingerprint(checkpoint.files), sizes))
        return copies

    def _upload_branch_point(self, contents: Contents, is_outdated: Callable[[], bool]) -> list[Copy]:
        local = [c for c in scan(self._folder.branch_point)[0] if c.step not in self._unsound]
        there = self.mirror.usable(contents, contents.indexes[0].branch_point)
        return [copy for copy in there if any(map(copy.holds, local))] or self._upload(local, contents, is_outdated)

    def _pin(self, checkpoint: Checkpoint, pins: Path) -> Checkpoint:
        """A verified twin of hard links, which stays when the trainer prunes the checkpoint."""
        try:
            twin = Checkpoint.open(shutil.copytree(checkpoint.path, pins / checkpoint.path.name, copy_function=_link))
            twin.verify()
        except (OSError, DamagedError) as error:
            if checkpoint.path.exists():
                if isinstance(error, OSError):
                    raise
                log.warning("%s is damaged, so it is not uploaded to the mirror.", checkpoint.path)
                self._unsound.add(checkpoint.step)
            raise Outdated from None
        return twin

    def _commit(self, before: Contents, copies: list[Copy], superseded: list[Copy], branch_point: list[Copy]) -> None:
        self._updates += 1
        update = f"{self._launch}update-{self._updates:09d}/"
        with tempfile.TemporaryDirectory(prefix="tokenloom-mirror-") as name:
            scratch = Path(name)
            for path in log_files(self._folder):  # They are copied after the scan, so they reach every checkpoint.
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(path, scratch / path.name)
            index = Index(update + INDEX, self._lineage, checksums(scratch), copies, superseded, branch_point)
            for file in index.logs:
                self.mirror.remote.upload(scratch / file, update + file)
            now = self.mirror.read()
            if now.latest != before.latest or not all(map(now.is_whole, copies + branch_point)):
                raise Outdated
            self.mirror.commit(index, scratch)
        self._committed = index
        self.step = copies[-1].step if copies else None
        self._clean(index)

    def _clean(self, index: Index) -> None:
        """Delete pruned checkpoints and the leftovers of cut uploads. The update before this one stays, as a spare."""
        contents = self.mirror.read()
        if contents.latest != index or not all(map(contents.is_whole, index.checkpoints)):
            raise Outdated
        updates = tuple(each.folder for each in contents.indexes[:2])
        kept = {name for copy in index.copies for name in copy.files}
        ours = [name for name in contents.sizes if (launch := LAUNCH.match(name)) and launch[0] <= self._launch]
        doomed = [name for name in ours if name not in kept and not name.startswith(updates)]
        for name in sorted(doomed, key=lambda name: not name.endswith((INDEX, MANIFEST))):  # The seals go first.
            self.mirror.remote.delete(name)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # The file system has no hard links, or the checkpoint is on another.
        shutil.copyfile(source, target)
