"""The run folder: its layout, its lock, and its JSON Lines logs.

run.json          marks the folder as a run, with its format version
config.toml       every setting, resolved
metrics.jsonl     a line for each step
launches.jsonl    a line for each launch that trained
data/             the token store
frames/           the frame cache of a policy that has cameras
checkpoints/      step-00000040/ and so on
superseded/       what a rewind moved aside, each a run folder of its own
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tokenloom.core.errors import require
from tokenloom.storage.atomic import sweep
from tokenloom.storage.lock import LOCK, locked
from tokenloom.storage.records import read_record, write_record

RUN_VERSION = 1
RUN_RECORD = "run.json"
CONFIG = "config.toml"
CHECKPOINTS = "checkpoints"
STORE = "data"
STORE_RECORD = "store.json"
UNFINISHED = ".unfinished"
FRAMES = "frames"

_SMALL_STORE_BYTES = 10_000_000
_CLUTTER = {LOCK, f".{RUN_RECORD}.partial", ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


class RunFolder:
    """The paths inside a run folder, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / CONFIG
        self.metrics = path / "metrics.jsonl"
        self.launches = path / "launches.jsonl"
        self.store = path / STORE
        self.frames = path / FRAMES
        self.checkpoints = path / CHECKPOINTS

    def check(self) -> None:
        """Refuse a folder that is not new, empty or a run."""
        path = self.path
        require(path.is_dir() or not path.exists(), f"--out {path} is a file. Give a new or empty folder.")
        names = sorted(_names(path) - _CLUTTER) if path.exists() else []
        require(
            not names or is_run(path),
            f"{path} is not a tokenloom run, and holds other files ({', '.join(names[:3])}). "
            "Nothing was changed. Give a new or empty folder as --out.",
        )

    @contextlib.contextmanager
    def claim(self, patience: float) -> Iterator[None]:
        """Hold the folder against other trainers, waiting `patience` seconds for one that is dying."""
        path, record = self.path, self.path / RUN_RECORD
        self.check()
        created = not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        with locked(path, patience, "trainer"):
            if not record.exists():
                write_record(record, "run", RUN_VERSION, {})
            read_record(record, "run", RUN_VERSION)
            for folder in (path, self.checkpoints, path / "superseded"):
                sweep(folder)
            try:
                yield
            finally:
                # A new run that was refused leaves nothing, except a store or frames that took long to write.
                stored = sum(file.stat().st_size for file in (*self.store.glob("*"), *self.frames.glob("*")))
                if created and _names(path) <= {LOCK, RUN_RECORD, STORE, FRAMES} and stored < _SMALL_STORE_BYTES:
                    shutil.rmtree(path, ignore_errors=True)

    def open_metrics(self, step: int) -> BinaryIO:
        """The metrics file, open for appending, without the lines after `step` or a torn last one."""
        kept = 0
        for line, end in read_log(self.metrics):
            if line["step"] > step:
                break
            kept = end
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
    record = folder / RUN_RECORD
    return record.is_file() and b"tokenloom" in record.read_bytes()


def is_store(folder: Path) -> bool:
    """Whether `folder` is a token store, or one that `tokenloom data prepare` has yet to finish."""
    record = folder / STORE_RECORD
    return (record.is_file() and b"tokenloom" in record.read_bytes()) or (folder / UNFINISHED).is_dir()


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


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}
