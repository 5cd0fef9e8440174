"""The registry of robot data formats: which files and folders hold episodes, and which reader each one needs."""

import re
from collections.abc import Sequence
from pathlib import Path

from tokenloom.core.errors import require
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.readers import format_suffix
from tokenloom.sources.io.walk import Paths, as_paths, find_paths, name_paths, skipped_type
from tokenloom.sources.robot.arrays import read_hdf5, read_npy, read_npz, read_zarr
from tokenloom.sources.robot.cameras.named_files import IMAGE_SUFFIXES
from tokenloom.sources.robot.cameras.video import VIDEO_SUFFIXES
from tokenloom.sources.robot.keys import natural_key
from tokenloom.sources.robot.lerobot import read_lerobot
from tokenloom.sources.robot.recording import Recordings
from tokenloom.sources.robot.tabular import read_csv_recordings, read_json_recordings, read_parquet_recordings

BINARY_READERS = {
    "LeRobot": read_lerobot,
    ".zarr": read_zarr,
    ".hdf5": read_hdf5,
    ".h5": read_hdf5,
    ".npy": read_npy,
    ".npz": read_npz,
}
# These also take the encoding, the patterns of --data.actions, and the maximum number of records to read.
TABULAR_READERS = {
    ".csv": read_csv_recordings,
    ".tsv": read_csv_recordings,
    ".json": read_json_recordings,
    ".jsonl": read_json_recordings,
    ".ndjson": read_json_recordings,
    ".parquet": read_parquet_recordings,
}
# A folder that holds one of these files is a single source.
_MARKER_FILES = {
    "meta/info.json": "LeRobot",
    **dict.fromkeys((".zgroup", ".zarray", "zarr.json"), ".zarr"),
    **dict.fromkeys(("action.npy", "actions.npy"), ".npy"),
}
_METADATA_FILE = re.compile(r"(.*_)?(stats|statistics|config|info|meta|metadata)\.jsonl?")
_DESCRIPTION_FILE = re.compile(r"(readme|licen[cs]e|notes).*|.*\.(md|ya?ml|toml)", re.IGNORECASE)


def format_of(path: Path) -> str | None:
    """Return the key of the reader for a file or a folder, or None if it has no reader."""
    if path.is_dir():
        return next((kind for marker, kind in _MARKER_FILES.items() if (path / marker).is_file()), None)
    suffix = ".zarr" if path.name.lower().endswith(".zarr.zip") else format_suffix(path)
    return suffix if suffix in BINARY_READERS or suffix in TABULAR_READERS else None


def find_sources(path: Paths, notes: Notes) -> list[Path]:
    """Return the files and data set folders that `path` holds, in natural order. It may be a glob, or several."""
    given = [Path(each).name for each in as_paths(path)]

    def is_source(entry: Path, named: bool) -> bool:
        is_metadata = _METADATA_FILE.fullmatch(entry.name) and given != [entry.name]
        return not is_metadata and format_of(entry) is not None

    sources, skipped = find_paths(path, is_source, natural_key)
    kinds = ", ".join([*BINARY_READERS, *TABULAR_READERS])
    require(sources, f"{name_paths(path)} holds no robot data. Give a file or folder of one of these kinds: {kinds}.")
    # A glob with ** also matches the files inside a data set, and links can lead to one source twice.
    found = set(sources)
    unique: dict[Path, Path] = {}
    for source in sources:
        if found.isdisjoint(source.parents):
            unique.setdefault(source.resolve(), source)
    for entry, reason in skipped.items():
        if found.isdisjoint(entry.parents):
            _note_skipped(entry, reason, notes)
    for folder in unique.values():
        if folder.is_dir() and format_of(folder) == ".npy":
            _note_beside_arrays(folder, notes)
    return list(unique.values())


def _note_skipped(entry: Path, reason: str, notes: Notes) -> None:
    """Warn of a file that may hold episodes in a format without a reader. Whatever else is skipped is a remark."""
    if reason in (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES):
        notes.remark("image or video file(s) are read only where an episode names them.")
    elif reason != skipped_type(entry):  # It is hidden, or tokenloom wrote it.
        notes.remark(f"item(s) are skipped: {reason}.")
    elif _METADATA_FILE.fullmatch(entry.name) or _DESCRIPTION_FILE.fullmatch(entry.name):
        notes.remark("file(s) describe the data set, such as a README, and are skipped.")
    else:
        notes.warn(f"file(s) are skipped for their type: {reason}.")


def _note_beside_arrays(folder: Path, notes: Notes) -> None:
    """A folder with actions.npy is one source, of which only the .npy files are read."""
    for entry in sorted(folder.glob("[!.]*")):
        if entry.is_dir() or (entry.suffix != ".npy" and format_of(entry)):
            notes.warn("file(s) or folder(s) beside actions.npy are skipped, as only the .npy files there are read.")
        elif entry.suffix != ".npy":
            _note_skipped(entry, skipped_type(entry), notes)


def read_recordings(
    path: Path, encoding: str | None, actions: Sequence[str], limit: int | None, notes: Notes
) -> Recordings:
    """Yield the recordings of one of the sources that `find_sources` returned."""
    kind = format_of(path) or ""
    if kind in TABULAR_READERS:
        return TABULAR_READERS[kind](path, encoding, actions, limit, notes)
    return BINARY_READERS[kind](path, notes)
