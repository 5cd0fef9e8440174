"""Find the cameras of a recording from a table, JSON or bare Parquet."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenloom.sources.robot.cameras.footage import NotPictures, StoredFrames, Unreadable
from tokenloom.sources.robot.cameras.named_files import IMAGE_SUFFIXES, ImageFiles, find_named
from tokenloom.sources.robot.cameras.pixels import is_encoded
from tokenloom.sources.robot.cameras.video import VIDEO_SUFFIXES
from tokenloom.sources.robot.cameras.video_frames import VideoFrames
from tokenloom.sources.robot.keys import is_camera
from tokenloom.sources.robot.recording import Recording, leaf_name

Embedded = Callable[[str, int], StoredFrames]  # It takes the key and the length of a column that holds its frames.

_VIDEO_LENGTH_KEYS = ("videolength", "videoframes", "numvideoframes")


def with_cameras(recording: Recording, path: Path, embedded: Embedded | None = None) -> Recording:
    """Return the recording with the places of its cameras' frames."""
    path = path.absolute()
    frames: dict[str, StoredFrames] = {}
    for key, series in recording.series.items():
        first = next((value for value in series.read() if value is not None), None)
        # Hugging Face's Image feature is a struct of bytes and a path, which is flattened to two keys.
        parent, _, leaf = key.rpartition(".")
        camera = parent if parent and leaf in ("bytes", "path") else key
        if _names(first, IMAGE_SUFFIXES):
            frames.setdefault(camera, ImageFiles(path, tuple(series.read())))
        elif _is_image(first) or (is_camera(key, series) and not isinstance(first, dict) and not _video_in(first)):
            if embedded and not isinstance(first, str):
                frames[camera] = embedded(camera, series.shape[0])
            else:
                problem = f"{path}, {key} names no image file or video. Pixels are read from arrays and Parquet only."
                frames.setdefault(camera, Unreadable(problem, NotPictures))
    for key, name in _named_videos(recording):
        find = partial(find_named, path, name)
        frames[key] = VideoFrames(find, recording.fps, table=path, stated_counts=_stated_counts(recording))
    return replace(recording, frames=frames)


def _is_image(value: object) -> bool:
    if isinstance(value, dict):
        return is_encoded(value.get("bytes")) or _names(value.get("path"), IMAGE_SUFFIXES)
    return is_encoded(value)


def _named_videos(recording: Recording) -> Iterator[tuple[str, str]]:
    """Yield the key and the path of each video. Those in a list are numbered, as `videos.0`."""
    yield from ((key, value) for key, value in recording.metadata.items() if _names(value, VIDEO_SUFFIXES))
    for key, series in recording.series.items():
        items = series.read()
        if not items or not _video_in(items[0]):
            continue
        if not recording.is_table:
            yield from ((f"{key}.{number}", name) for number, name in enumerate(map(_video_in, items)) if name)
        elif all(item == items[0] for item in items):
            yield key, _video_in(items[0])


def _video_in(item: Any) -> str:
    values = item.values() if isinstance(item, dict) else [item]
    return next((value for value in values if _names(value, VIDEO_SUFFIXES)), "")


def _stated_counts(recording: Recording) -> tuple[int, ...]:
    """The length of the videos as the episode states it, or else the lengths of its arrays of vectors."""
    stated = [value for key, value in recording.metadata.items() if leaf_name(key) in _VIDEO_LENGTH_KEYS]
    lengths = [series.shape[0] for series in recording.series.values() if series.numeric and len(series.shape) == 2]
    counts = {str(count).strip().removesuffix(".0") for count in stated or lengths}
    return tuple(sorted(int(count) for count in counts if count.isdecimal()))


def _names(value: object, suffixes: tuple[str, ...]) -> bool:
    return isinstance(value, str) and value.lower().endswith(suffixes)
