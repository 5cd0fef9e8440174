"""Find the frames of a LeRobot data set's cameras: in its Parquet files, or in videos under `videos/`."""

import glob
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import require
from tokenloom.sources.io.streams import blame_file
from tokenloom.sources.robot.cameras.footage import Indices, NoFootage, StoredFrames, Unreadable
from tokenloom.sources.robot.cameras.pairing import Seconds
from tokenloom.sources.robot.cameras.parquet_frames import ParquetColumn, ParquetFrames
from tokenloom.sources.robot.cameras.video import VIDEO_SUFFIXES
from tokenloom.sources.robot.cameras.video_frames import Span, VideoFrames

_VIDEO_FIELDS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
_NUMBERED = re.compile(r"(episode|file|chunk)[-_](\d+)")


@dataclass(frozen=True)
class Rows:
    """The rows of one recording in a data file."""

    path: Path
    episode: int
    numbers: Indices
    share: tuple[int, int] | None  # As in `VideoFrames`.
    picture_columns: frozenset[str]


def video_columns(cameras: tuple[str, ...]) -> list[str]:
    """The columns of `meta/episodes` that place an episode in the shared videos of v3.0."""
    return [f"videos/{camera}/{name}" for camera in cameras for name in _VIDEO_FIELDS]


def picture_columns(schema: Any) -> frozenset[str]:
    """The columns of a data file that may hold pictures: all but those that are empty or point into a video."""
    return frozenset(field.name for field in schema if field.type != "null" and "timestamp:" not in str(field.type))


class _VideoFolder:
    """The videos of a data set. They are searched for, because published data sets have wrong path templates."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @cached_property
    def _files(self) -> dict[tuple[str, int], list[str]]:
        files: dict[tuple[str, int], list[str]] = {}
        # Unlike `Path.rglob`, this follows links to folders, and skips hidden files.
        for name in sorted(glob.iglob("videos/**/*.*", root_dir=self._root, recursive=True)):  # noqa: PTH207
            path = Path(name)
            if path.suffix.lower() in VIDEO_SUFFIXES and (match := _NUMBERED.fullmatch(path.stem)):
                files.setdefault((match[1], int(match[2])), []).append(path.as_posix())
        return files

    def find(self, camera: str, kind: str, number: int, chunk: int | None) -> Path:
        """Return the video of a camera that is named for an episode, or for a file of a chunk."""
        names = [name for name in self._files.get((kind, number), ()) if f"/{camera}/" in name]
        in_chunk = [name for name in names if chunk is None or _chunk_of(name) in (chunk, None)]
        names = in_chunk if kind == "file" else in_chunk or names
        if not names:
            raise NoFootage(f"{self._root / 'videos'} has no {kind} {number} of {camera}. Download the videos too.")
        require(len(names) == 1, f"{self._root} has {' and '.join(names)} for one episode. Remove all but one.")
        return self._root / names[0]


class LeRobotCameras:
    """Tells where the frames of each recording are, without opening any file."""

    def __init__(self, root: Path, fps: object, cameras: tuple[str, ...], listed: Mapping[int, Any]) -> None:
        self._videos, self._listed = _VideoFolder(root.absolute()), listed
        self._fps = float(fps) if isinstance(fps, int | float) and 0 < fps < math.inf else None
        self._columns: dict[tuple[Path, str], ParquetColumn] = {}
        self._first_files: dict[int, Path] = {}
        self._file_stops: dict[tuple[str, int, int], float] = {}
        for camera in cameras:
            for episode in listed:
                if place := self._place(camera, episode):
                    chunk, file, _, stop = place
                    self._file_stops[camera, chunk, file] = max(stop, self._file_stops.get((camera, chunk, file), 0))

    def frames(self, camera: str, rows: Rows) -> StoredFrames:
        if camera in rows.picture_columns:
            column = self._columns.setdefault((rows.path, camera), ParquetColumn(rows.path, camera))
            return ParquetFrames(column, rows.numbers, len(rows.numbers))
        if (other := self._first_files.setdefault(rows.episode, rows.path)) != rows.path:
            return Unreadable(f"{other} has the same episode_index, so it is unclear whose the video is. Renumber one.")
        if place := self._place(camera, rows.episode):
            chunk, file, start, stop = place
            find = partial(self._videos.find, camera, "file", file, chunk)
            span = Span(start, stop, self._file_stops[camera, chunk, file])
        else:
            find = partial(self._videos.find, camera, "episode", rows.episode, _chunk_of(rows.path.parent.name))
            span = None
        clocks = partial(_read_clocks, rows.path, rows.numbers, self._fps)
        return VideoFrames(find, self._fps, span, clocks, rows.path, share=rows.share)

    def _place(self, camera: str, episode: int) -> tuple[int, int, float, float] | None:
        row = self._listed.get(episode, {})
        values = [row.get(column) for column in video_columns((camera,))]
        if not all(isinstance(value, int | float) and 0 <= value < math.inf for value in values):
            return None
        return int(values[0]), int(values[1]), values[2], values[3]


def _chunk_of(name: str) -> int | None:
    return next((int(number) for kind, number in _NUMBERED.findall(name) if kind == "chunk"), None)


def _read_clocks(path: Path, rows: Indices, fps: float | None) -> list[Seconds]:
    """Return the times of the rows by `frame_index`, and then by `timestamp`, which may be a wall clock."""
    import pyarrow.parquet

    if fps is None:
        return []
    with blame_file(path), pyarrow.parquet.ParquetFile(path) as file:
        table = file.read(["frame_index", "timestamp"], use_threads=False).take(rows)
        columns = {key: np.ravel(table[key].to_pylist()).astype(np.float64) for key in table.column_names}
    clocks = [columns.get("frame_index", np.arange(len(rows))) / fps]
    if "timestamp" in columns:
        clocks.append(columns["timestamp"] - columns["timestamp"][0])
    return clocks
