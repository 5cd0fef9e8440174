"""The run folder: its layout, its lock, and its JSON Lines logs.

run.json          marks the folder as a run, with its format version
config.toml       every setting, resolved
metrics.jsonl     a line for each step
launches.jsonl    a line for each launch that trained
data/             the token store
frames/           the frame cache of a policy that has cameras
checkpoints/      step-00000040/ and so on; in branch-point/, the start of a branch that began in its decay
superseded/       what a rewind moved aside, each a run folder of its own
"""

import contextlib
import json
import logging
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tokenloom.core.errors import DamagedError, InputError, require
from tokenloom.storage.atomic import rename_aside, sweep
from tokenloom.storage.lock import LOCK, locked
from tokenloom.storage.records import read_record, write_record

log = logging.getLogger(__name__)

_RUN_VERSION = 1
_RUN_RECORD = "run.json"
CONFIG = "config.toml"
CHECKPOINTS = "checkpoints"
SUPERSEDED = "superseded"
STORE = "data"
STORE_RECORD = "store.json"
UNFINISHED = ".unfinished"
FRAMES = "frames"
LAUNCH = re.compile(r"launch-(\d{6})-[0-9a-f]{8}/")
"""The folder that a launch writes in the run's mirror."""

_FIRST_TOKENS = "0.train.tokens"
_SMALL_STORE_BYTES = 10_000_000
_CLUTTER = {LOCK, f".{_RUN_RECORD}.partial", ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


class RunFolder:
    """The paths inside a run folder, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / _RUN_RECORD
        self.config = path / CONFIG
        self.metrics = path / "metrics.jsonl"
        self.launches = path / "launches.jsonl"
        self.store = path / STORE
        self.frames = path / FRAMES
        self.checkpoints = path / CHECKPOINTS
        self.branch_point = self.checkpoints / "branch-point"

    def check(self) -> None:
        """Refuse a folder that is not new, empty or a run."""
        path = self.path
        for link in (path, self.checkpoints, self.metrics):
            require_target(link)
        require(path.is_dir() or not path.exists(), f"--out {path} is a file. Give a new or empty folder.")
        names = other_files(path)
        if self.checkpoints.is_dir() and _names(self.checkpoints) <= _CLUTTER:
            names.remove(CHECKPOINTS)  # A new run may be given another disk for its checkpoints.
        require(
            not names or is_run(path),
            f"{path} is not a tokenloom run, and holds other files ({', '.join(names[:3])}). "
            "Nothing was changed. Give a new or empty folder as --out.",
        )

    @contextlib.contextmanager
    def claim(self, patience: float) -> Iterator[None]:
        """Hold the folder against other trainers, waiting `patience` seconds for one that is dying."""
        path = self.path
        self.check()
        created = not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        with locked(path, patience, "trainer"):
            self._write_record()
            for folder in (path, self.checkpoints, self.branch_point, path / SUPERSEDED):
                sweep(folder)
            try:
                yield
            finally:
                # A new run that was refused leaves nothing, except a store or frames that took long to write.
                stored = sum(file.stat().st_size for file in (*self.store.glob("*"), *self.frames.glob("*")))
                if created and _names(path) <= {LOCK, _RUN_RECORD, STORE, FRAMES} and stored < _SMALL_STORE_BYTES:
                    shutil.rmtree(path, ignore_errors=True)

    def record_damage(self) -> DamagedError | None:
        """What is wrong with run.json, if the checkpoints show that this is a run all the same.

        Damage without such a checkpoint is refused, and so is a newer version.
        """
        try:
            read_record(self.record, "run", _RUN_VERSION)
        except DamagedError as error:
            if not _has_trained(self):
                raise
            return error
        return None

    def _write_record(self) -> None:
        if self.record.exists() or _has_trained(self):
            if (damage := self.record_damage()) is None:
                return
            log.warning("%s The checkpoints show that this is a run, so the file is written again.", damage)
            if self.record.exists():
                log.warning("The damaged file is kept as %s.", rename_aside(self.record, "damaged").name)
        write_record(self.record, "run", _RUN_VERSION, {})

    def open_metrics(self, step: int) -> BinaryIO:
        """The metrics file, open for appending, without the lines after `step` or a torn last one.

        A file of which nothing would remain is kept under another name.
        """
        kept = 0
        for line, end in read_log(self.metrics):
            if line["step"] > step:
                break
            kept = end
        if not kept and any(read_log(self.metrics)):
            log.warning(
                "No intact checkpoint holds the steps in %s, so they are trained again. That log is kept as %s.",
                self.metrics,
                rename_aside(self.metrics, "earlier").name,
            )
        file = self.metrics.open("a+b", buffering=0)
        file.truncate(kept)
        return file


def run_around(model: Path) -> "RunFolder | None":
    """The run that has this `model/` folder in one of its checkpoints, if any has."""
    # The path may be a link into a run, or the run's checkpoints may be a link to another disk.
    for path in (model.absolute(), model.resolve()):
        if (checkpoints := path.parent.parent).name == CHECKPOINTS and is_run(checkpoints.parent):
            return RunFolder(checkpoints.parent)
    return None


def is_run(folder: Path) -> bool:
    """Whether run.json marks `folder` as a run, or else its checkpoints do."""
    record = folder / _RUN_RECORD
    return (record.is_file() and b"tokenloom" in record.read_bytes()) or _has_trained(RunFolder(folder))


def require_target(path: Path) -> None:
    """Refuse a link that leads nowhere. To take it for an absent file would start the run again."""
    if path.is_symlink() and not path.exists():
        raise InputError(
            f"{path} links to {path.readlink()}, which is not there. Nothing was changed. "
            "Mount that disk, or remove the link if what it held is gone for good."
        )


def other_files(folder: Path) -> list[str]:
    """The names in a folder, without those that an empty one may have. The folder need not exist."""
    return sorted(_names(folder) - _CLUTTER) if folder.exists() else []


def is_store(folder: Path) -> bool:
    """Whether `folder` is a token store, even one that is unfinished or has lost its record."""
    if (folder / _FIRST_TOKENS).is_file() or (folder / UNFINISHED).is_dir():
        return True
    record = folder / STORE_RECORD
    return record.is_file() and b"tokenloom" in record.read_bytes()


def read_log(path: Path, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line of metrics.jsonl or launches.jsonl from the offset `start`, with the offset of its end.

    The file may be absent or still growing, and a kill may have torn a line. Lines without a step are skipped.
    """
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        end = file.seek(start)
        for text in file:
            end += len(text)
            try:
                line = json.loads(text)
            except ValueError:
                continue
            if text.endswith(b"\n") and isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line, end


def _has_trained(run: RunFolder) -> bool:
    """Whether the folder has a file of a run, and a checkpoint that the trainer saved, and not a user's own loop."""
    if not any(path.exists() for path in (run.record, run.config, run.metrics)):
        return False
    for manifest in filter(Path.is_file, run.checkpoints.glob("step-*/manifest.json")):
        with contextlib.suppress(FileNotFoundError):  # A running trainer may have pruned it.
            text = manifest.read_bytes()
            if b'"tokenloom.checkpoint"' in text and b'"environment"' in text:
                return True
    return False


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}
