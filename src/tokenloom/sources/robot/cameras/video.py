"""Index the packets of a video file, and decode a run of its frames in order."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, import_extra, require
from tokenloom.sources.io.streams import blame_file
from tokenloom.sources.robot.cameras.footage import Indices, NoFootage, NotPictures, Pictures, stamp_files
from tokenloom.sources.robot.cameras.pixels import MAX_PIXELS, check_size

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
# FFmpeg picks a format by content, and a playlist could lead it to other files or to URLs.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "none"}
_DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS)}
_INDEX_LOCKS = [threading.Lock() for _ in range(64)]  # Threads wait only for the indexing of their own file.


@dataclass(frozen=True)
class VideoIndex:
    """The frames of a video in presentation order, which differs from the stored order if it has B-frames."""

    size: tuple[int, int]
    times: NDArray[np.float64]  # The time of each frame in seconds, from 0.
    period: float  # The usual time between two frames.
    pts: Indices | None  # The presentation timestamps, or None if the file has none that identify its frames.
    keyframes: Indices  # The presentation timestamps of the keyframes.


def index_video(path: Path) -> VideoIndex:
    """Read the header and the packet list of a video. The episodes that share a file share the result."""
    with _INDEX_LOCKS[hash(path) % len(_INDEX_LOCKS)]:
        return _index_video(path, stamp_files([path]))


@lru_cache(maxsize=256)
def _index_video(path: Path, stamp: str) -> VideoIndex:
    with _open_video(path) as (container, stream):
        pixel_format = stream.codec_context.format
        size = check_size(path, stream.codec_context.height, stream.codec_context.width)
        if pixel_format and len(pixel_format.components) == 1 and pixel_format.components[0].bits > 8:
            raise NotPictures(f"{path} holds {pixel_format.name}, as depth does, and no colour or 8-bit pictures.")
        packets = [
            (packet.pts, packet.is_keyframe, packet.is_discard)
            for packet in container.demux(stream)
            if packet.size and not packet.is_corrupt
        ]
        # A video that was cut without encoding it again begins with packets that are decoded but not shown.
        shown = [pts for pts, _, is_discarded in packets if not is_discarded]
        period = 1 / float(stream.average_rate or stream.guessed_rate or 1)
        # Such a cut may also hide whole packets, but then the declared duration is shorter too.
        is_cut = stream.duration and stream.duration * stream.time_base < (len(shown) + 0.5) * period
        require(
            shown and (len(packets) >= stream.frames or is_cut),
            f"{path} is truncated: it has {len(packets)} of its {stream.frames} frames. Copy it again.",
        )
        if container.format.name == "avi" or None in shown or len(set(shown)) < len(shown):
            return VideoIndex(
                size, np.arange(len(shown), dtype=np.float64) * period, period, None, np.zeros(0, np.int64)
            )
        pts = np.sort(shown)
        times = (pts - pts[0]) * float(stream.time_base)
        steps = np.diff(times)
        if len(steps):  # The mean undoes the rounding of timestamps, and the median keeps gaps out of it.
            period = float(steps[steps < 1.5 * np.median(steps)].mean())
        return VideoIndex(size, times, period, pts, np.sort([pts for pts, is_key, _ in packets if is_key]))


def decode_video(path: Path, indices: Indices) -> Pictures:
    """Yield the frames with these increasing numbers. It seeks once, to the keyframe before the first."""
    index = index_video(path)
    av = import_extra("av", "cameras", f"Reading {path}")
    reformatter = av.video.reformatter.VideoReformatter()
    # Since version 17, av converts colours on every core unless it is told otherwise.
    options = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}
    with _open_video(path) as (container, stream):
        wanted = indices if index.pts is None else index.pts[indices]
        earlier = index.keyframes[index.keyframes <= wanted[0]]
        if len(earlier) > 1:
            container.seek(int(earlier[-1]), stream=stream)
        # Timestamps show which frames a seek has led to, and whether the decoder has skipped one.
        frames = ((n if index.pts is None else frame.pts, frame) for n, frame in enumerate(container.decode(stream)))
        for number, target in zip(indices.tolist(), wanted.tolist(), strict=True):
            position, frame = next((each for each in frames if each[0] >= target), (None, None))
            if frame is None or position != target or frame.is_corrupt:
                raise InputError(f"{path} is damaged: frame {number} does not decode. Copy or export it again.")
            yield np.ascontiguousarray(reformatter.reformat(frame, format="rgb24", **options).to_ndarray())


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield the container and its first video stream, which decodes on the calling thread."""
    if not path.is_file():
        raise NoFootage(f"{path} is absent. Download the videos too.")
    av = import_extra("av", "cameras", f"Reading {path}")
    with (
        blame_file(path, "truncated, damaged or not an MP4, Matroska or AVI video"),
        path.open("rb") as file,
        av.open(
            file, options=_DECODER_OPTIONS, container_options=_CONTAINER_OPTIONS, metadata_errors="ignore"
        ) as video,
    ):
        require(video.streams.video, f"{path} has no video stream. Export it again.")
        stream = video.streams.video[0]
        require(stream.codec_context, f"{path} has a codec that av cannot decode. Convert it to H.264 or AV1.")
        stream.codec_context.thread_count = 1
        stream.codec_context.options = dict(_DECODER_OPTIONS)
        yield video, stream
