"""The frames of one episode in a video: a whole file, or its part of a file that several episodes share."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokenloom.core.errors import InputError, require
from tokenloom.sources.robot.cameras.footage import Indices, Pictures, StoredFrames, stamp_files
from tokenloom.sources.robot.cameras.pairing import Seconds, pair_by_stride, pair_by_time
from tokenloom.sources.robot.cameras.video import VideoIndex, decode_video, index_video


@dataclass(frozen=True)
class Span:
    """An episode's part of a shared video, in seconds."""

    start: float
    stop: float
    file_stop: float  # Where the last episode of the file ends.


@dataclass(frozen=True)
class VideoFrames(StoredFrames):
    """A video with what is known of the times of the episode's rows."""

    find: Callable[[], Path]  # It searches for the file, and raises `NoFootage` if there is none.
    fps: float | None  # The rate of the rows.
    span: Span | None = None
    # These give the rows' times in seconds, in order of trust. Without them, the rows are evenly spaced.
    clocks: Callable[[], Iterable[Seconds]] | None = None
    table: Path | None = None  # The file that holds the rows.
    stated_counts: tuple[int, ...] = ()  # Numbers of frames that the episode's own data confirms.
    share: tuple[int, int] | None = None  # The first row and the total of rows, if one video has several recordings.

    def stamp(self) -> str:
        try:
            path = self.find()
        except InputError:
            path = None
        name = path.name if path else None
        return repr((name, stamp_files([path, self.table]), self.fps, self.span, self.stated_counts, self.share))

    def size(self) -> tuple[int, int]:
        return index_video(self.find()).size

    def read(self, indices: Indices) -> Pictures:
        return decode_video(self.find(), indices)

    def pair(self, rows: int) -> tuple[Indices, str | None]:
        path = self.find()
        index = index_video(path)
        first, stop = self._bounds(index)
        count = stop - first
        require(count > 0, f"{path} ends after {len(index.times)} frames, before the episode begins. Copy it again.")
        if self.share:
            offset, total = self.share
            require(
                count in (total, total + 1),
                f"{path} has {count} frames for several recordings with {total} rows in all, so it is unclear which "
                "frames are whose. Give each recording its own episode_index and video.",
            )
            return first + offset + np.arange(rows), None
        clocks = list(self.clocks()) if self.clocks and count != rows else []
        if self.fps and not clocks:
            clocks = [np.arange(rows) / self.fps]
        # One more frame is the outcome of the last action, unless a row is missing in the middle.
        if count == rows or (count == rows + 1 and not self._has_gap(clocks, rows)):
            return first + np.arange(rows), None
        times = index.times[first:stop] - index.times[first]
        paired = pair_by_time(times, index.period, clocks, self.fps) if self.fps else None
        if paired is None and count in self.stated_counts:
            paired = pair_by_stride(count, rows)
        if paired is None:
            rate = f" at {self.fps:g} fps" if self.fps else ", whose fps is not stored"
            raise InputError(
                f"{path} has {count} frames at {1 / index.period:.3g} fps for {rows} actions{rate}. They pair neither "
                "by number nor by time, so the video may be truncated. Copy it again, or store the right fps."
            )
        return first + paired[0], paired[1]

    def _bounds(self, index: VideoIndex) -> tuple[int, int]:
        """Return the numbers of the episode's first frame, and of the one after its last."""
        if self.span is None:
            return 0, len(index.times)
        if self.fps and round(self.span.file_stop * self.fps) == len(index.times):
            return round(self.span.start * self.fps), round(self.span.stop * self.fps)
        # The video has another rate, or lacks frames. For one that is merely short, this gives the same numbers.
        first, stop = np.searchsorted(index.times, np.array([self.span.start, self.span.stop]) - index.period / 2)
        return int(first), int(stop)

    def _has_gap(self, clocks: list[Seconds], rows: int) -> bool:
        return bool(self.fps and math.isclose((clocks[0][-1] - clocks[0][0]) * self.fps, rows))
