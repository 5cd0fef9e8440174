"""Which files and folders hold episodes, and which reader each one needs."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tokenloom.core.errors import InputError, require
from tokenloom.sources.robot.arrays import read_hdf5, read_npy, read_npz, read_zarr
from tokenloom.sources.robot.keys import natural
from tokenloom.sources.robot.lerobot import read_lerobot
from tokenloom.sources.robot.recording import Recording
from tokenloom.sources.robot.records import read_csv, read_json
from tokenloom.sources.text.documents import format_suffix
from tokenloom.sources.text.files import is_run

READERS: dict[str, Callable[[Path], Iterator[Recording]]] = {
    "LeRobot": read_lerobot,
    ".zarr": read_zarr,
    ".hdf5": read_hdf5,
    ".h5": read_hdf5,
    ".npy": read_npy,
    ".npz": read_npz,
}
# These also take the encoding, the patterns of --data.actions, and the most records to read.
TEXT_READERS: dict[str, Callable[[Path, str | None, Sequence[str], int | None], Iterator[Recording]]] = {
    ".csv": read_csv,
    ".tsv": read_csv,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
}
# A folder that holds one of these files is a single source.
_MARKERS = {
    "meta/info.json": "LeRobot",
    **dict.fromkeys((".zgroup", ".zarray", "zarr.json"), ".zarr"),
    **dict.fromkeys(("action.npy", "actions.npy"), ".npy"),
}
_UNRELATED = re.compile(r"\..*|~\$.*|__MACOSX|(.*_)?(stats|statistics|config|info|meta|metadata)\.jsonl?")


def format_of(path: Path) -> str | None:
    """The key of the reader for a file or a folder, if there is one."""
    if path.is_dir():
        return next((kind for marker, kind in _MARKERS.items() if (path / marker).is_file()), None)
    suffix = ".zarr" if path.name.lower().endswith(".zarr.zip") else format_suffix(path)
    return suffix if suffix in READERS or suffix in TEXT_READERS else None


def find_sources(path: str | os.PathLike[str]) -> list[Path]:
    """What a file, a folder (searched recursively) or a glob holds that has a reader, in natural order."""
    require(os.fspath(path), "The path of the data is empty. Give a file, a folder or a glob.")
    target = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on a name like "~$a.csv")
    try:
        if target.exists() and format_of(target):
            return [target]
        matches = [target] if target.exists() else [*map(Path, glob.glob(str(target), recursive=True))]  # noqa: PTH207
        require(matches, f"{path} does not exist and matches no file. Check its spelling.")
        entries = list(target.iterdir()) if target.is_dir() else matches
        sources = list(_walk(entries, set()))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None
    kinds = ", ".join([*READERS, *TEXT_READERS])
    require(sources, f"{path} holds no robot data. Give a file or folder of one of these kinds: {kinds}.")
    # A glob with ** also matches what lies inside a data set.
    found = set(sources)
    return [source for source in sources if found.isdisjoint(source.parents)]


def read_recordings(
    path: Path, encoding: str | None, actions: Sequence[str], limit: int | None = None
) -> Iterator[Recording]:
    """The episodes of one of the sources that `find_sources` gave."""
    kind = format_of(path) or ""
    return TEXT_READERS[kind](path, encoding, actions, limit) if kind in TEXT_READERS else READERS[kind](path)


def _walk(entries: list[Path], seen: set[Path]) -> Iterator[Path]:
    for entry in sorted(entries, key=natural):
        if _UNRELATED.fullmatch(entry.name) or is_run(entry) or entry.resolve() in seen:  # links can form a cycle
            continue
        seen.add(entry.resolve())
        if format_of(entry):
            yield entry
        elif entry.is_dir():
            yield from _walk(list(entry.iterdir()), seen)
