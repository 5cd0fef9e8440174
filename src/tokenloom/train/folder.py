"""The run's folder: claiming it, and what lies where.

run.json          marks the folder as a run, with its format version
config.toml       every setting, resolved
metrics.jsonl     a line for each step
launches.jsonl    a line for each launch that trained
data/             the token store
checkpoints/      step-00000040/ and so on
superseded/       what a rewind moved aside, each a run folder of its own
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from tokenloom.checkpoint.format import scan
from tokenloom.checkpoint.locate import CHECKPOINTS, CONFIG, RUN_RECORD, RUN_VERSION, STORE
from tokenloom.core import files
from tokenloom.core.errors import InputError, require

_LOCK = ".lock"
_SMALL_STORE_BYTES = 10_000_000
_CLUTTER = {_LOCK, f".{RUN_RECORD}.partial", ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / CONFIG

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def launches(self) -> Path:
        return self.path / "launches.jsonl"

    @property
    def store(self) -> Path:
        return self.path / STORE

    @property
    def checkpoints(self) -> Path:
        return self.path / CHECKPOINTS

    def check(self) -> None:
        """Refuse a folder that is not new, empty or a run."""
        path = self.path
        require(path.is_dir() or not path.exists(), f"--out {path} is a file. Give a new or empty folder.")
        names = sorted(_names(path) - _CLUTTER) if path.exists() else []
        require(
            not names or self.is_run(),
            f"{path} is not a tokenloom run, and holds other files ({', '.join(names[:3])}). "
            "Nothing was changed. Give a new or empty folder as --out.",
        )

    @contextlib.contextmanager
    def claim(self, patience: float) -> Iterator[None]:
        """Hold the folder against other trainers, waiting `patience` seconds for one that is dying.

        The lock is the operating system's, so it ends with its process, however that ends.
        """
        path, record = self.path, self.path / RUN_RECORD
        self.check()
        created = not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(path / _LOCK).acquire(timeout=patience)
        except Timeout:
            raise InputError(f"Another trainer is using {path}. Stop it first, or give another --out.") from None
        with lock:
            if not record.exists():
                files.write_record(record, "run", RUN_VERSION, {})
            files.read_record(record, "run", RUN_VERSION)
            for folder in (path, self.checkpoints, path / "superseded"):
                files.sweep(folder)
            try:
                yield
            finally:
                # A new run that was refused leaves nothing, except a store that took long to write.
                stored = sum(file.stat().st_size for file in self.store.glob("*"))
                if created and _names(path) <= {_LOCK, RUN_RECORD, self.store.name} and stored < _SMALL_STORE_BYTES:
                    shutil.rmtree(path, ignore_errors=True)

    def move_aside(self, step: int) -> Path | None:
        """Move the checkpoints after `step` into a run folder of their own, with a copy of its history.

        The copy appears atomically, and then each checkpoint moves by one rename, the latest first.
        Wherever that is cut short, what remains here is the same run at an earlier step.
        """
        later = [checkpoint for checkpoint in scan(self.checkpoints)[0] if checkpoint.step > step]
        if not later:
            return None
        aside = RunFolder(self._interrupted_move() or files.unused_name(self.path / "superseded" / later[-1].path.name))
        if not aside.path.exists():
            with files.staged(aside.path) as staging:
                (staging / CHECKPOINTS).mkdir(parents=True)
                for path in (self.path / RUN_RECORD, self.config, self.metrics, self.launches):
                    if path.exists():
                        shutil.copy(path, staging)
        for checkpoint in reversed(later):
            checkpoint.path.rename(files.unused_name(aside.checkpoints / checkpoint.path.name))
        files.sync(aside.checkpoints)
        files.sync(self.checkpoints)
        return aside.path

    def open_metrics(self, step: int) -> BinaryIO:
        """The metrics file, open for appending, without the lines after `step` or a torn last one."""
        file = self.metrics.open("a+b", buffering=0)
        with self.metrics.open("rb") as lines:
            end = 0
            for line in lines:
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    if json.loads(line)["step"] > step:
                        break
                    if line.endswith(b"\n"):
                        end = lines.tell()
        file.truncate(end)
        return file

    def is_run(self) -> bool:
        record = self.path / RUN_RECORD
        return record.is_file() and b"tokenloom" in record.read_bytes()

    def _interrupted_move(self) -> Path | None:
        """A folder made for these very metrics and settings, by a move that was cut short."""
        for other in map(RunFolder, self.path.glob("superseded/step-*")):
            pairs = ((self.metrics, other.metrics), (self.config, other.config))
            if all(a.exists() and b.exists() and a.read_bytes() == b.read_bytes() for a, b in pairs):
                return other.path
        return None


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}
