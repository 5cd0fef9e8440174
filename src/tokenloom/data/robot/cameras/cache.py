"""The frame cache: every frame of a camera, decoded once and prepared at the training size.

    frames.json       the format's version
    NAME.pixels       uint8 (rows, height, width, 3), with a row for each of the source's frames file
    NAME.jsonl        a line for each episode that is decoded, with the checksum of its pixels

An episode's stamp is a hash of the camera's settings and of its file's size and time, and NAME is a hash of all the
stamps. An episode whose pixels do not match its line is decoded again, which covers an interruption, a power cut and
later damage alike. If another NAME has a line with its stamp, as after an episode is left out, it is copied from there.
"""

import contextlib
import datetime
import hashlib
import json
import logging
import math
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from threading import Event

import numpy as np

from tokenloom.core.arithmetic import ceil_div
from tokenloom.core.errors import DamagedError, InputError, require
from tokenloom.core.fingerprints import fingerprint
from tokenloom.core.progress import progress_bar
from tokenloom.core.resources import keeping_freed_memory
from tokenloom.data.blocks import mapped
from tokenloom.data.robot.cameras.clips import Clip, on_all_cores, refuse_broken
from tokenloom.robot.modalities.images import count_black, prepare
from tokenloom.robot.vision.record import Camera
from tokenloom.robot.vision.resize import Pixels
from tokenloom.storage.records import parse_record, read_record, write_record

log = logging.getLogger(__name__)

VERSION = 1
REPAIR = "Give the run's `tokenloom train` command again, which decodes them."
_RECORD = "frames.json"
_SAMPLED_FRAMES = 2000
_BATCH_FRAMES, _BATCH_BYTES = 32, 1 << 20


@dataclass(frozen=True)
class Track:
    """One camera in all the episodes of one source."""

    camera: Camera
    clips: Sequence[Clip]

    def stamp(self, clip: Clip) -> str:
        return fingerprint([asdict(replace(self.camera, name="")), clip.stamp])[:32]

    @cached_property
    def name(self) -> str:
        return fingerprint(list(map(self.stamp, self.clips)))[:16]

    @property
    def frame_bytes(self) -> int:
        return 3 * math.prod(self.camera.size)

    @property
    def size(self) -> int:
        return self.frame_bytes * sum(clip.count for clip in self.clips)


@dataclass(frozen=True)
class Decoded:
    """A line of NAME.jsonl."""

    first: int
    """The row at which the episode begins."""
    stamp: str
    checksum: str
    black: int
    """How many of its frames are black."""


def fill_cache(folder: Path, tracks: Sequence[Track], sampled: bool) -> list[list[Decoded | None]]:
    """Decode what the cache lacks. Returns the line of each clip of each track.

    If `sampled`, only a few episodes are decoded. The others have no line, and their pixels take no space on the disk.
    """
    _open_folder(folder)
    for track in tracks:
        if not (path := folder / f"{track.name}.pixels").exists() or path.stat().st_size != track.size:
            with path.open("ab") as file:
                file.truncate(track.size)
    lines = {track.name: _intact_lines(folder, track) for track in tracks}
    wanted = {(t.name, c.first): (t, c) for t in tracks for c in (_sample(t.clips) if sampled else t.clips)}
    if jobs := [job for (name, first), job in wanted.items() if first not in lines[name]]:
        _check_room(folder, jobs)
        for track, line in _decode_all(folder, jobs, sum(clip.count for _, clip in wanted.values())):
            lines[track.name][line.first] = line
            with (folder / f"{track.name}.jsonl").open("a", encoding="utf-8") as file:
                file.write(f"\n{json.dumps(asdict(line))}")  # The break comes first, to end a line that a kill tore.
    return [[lines[track.name].get(clip.first) for clip in track.clips] for track in tracks]


def map_pixels(folder: Path, name: str, camera: Camera, rows: int) -> Pixels:
    path, shape = folder / f"{name}.pixels", (rows, *camera.size, 3)
    if not name.isalnum() or not path.is_file() or path.stat().st_size != math.prod(shape):
        raise DamagedError(f"{folder} lacks the frames of the camera {camera.name!r}. {REPAIR}")
    read_record(folder / _RECORD, "frames", VERSION)
    return mapped(path, "u1", 1).reshape(shape)


def checksum(path: Path, frame_bytes: int, first: int, count: int) -> str:
    """The SHA-256 of `count` frames of a pixels file."""
    hashed = hashlib.sha256()
    for frame in _read_frames(path, frame_bytes, first, count):
        hashed.update(frame)
    return hashed.hexdigest()


def read_lines(folder: Path, name: str) -> dict[int, Decoded]:
    """The episodes that have been decoded, by their first rows."""
    path, lines = folder / f"{name}.jsonl", {}
    for text in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError):  # It is blank or torn.
            line = parse_record(json.loads(text), Decoded, path)
            lines[line.first] = line
    return lines


def prune_cache(folder: Path, names: Collection[str]) -> None:
    """Delete the frames of other settings and of older files."""
    for path in [*folder.glob("*.pixels"), *folder.glob("*.jsonl")]:
        if path.stem not in names:
            path.unlink()


def _open_folder(folder: Path) -> None:
    try:
        read_record(folder / _RECORD, "frames", VERSION)
    except DamagedError:
        write_record(folder / _RECORD, "frames", VERSION, {})


def _read_frames(path: Path, frame_bytes: int, first: int, count: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(first * frame_bytes)
        yield from (file.read(frame_bytes) for _ in range(count))


def _intact_lines(folder: Path, track: Track) -> dict[int, Decoded]:
    path = folder / f"{track.name}.pixels"
    lines = read_lines(folder, track.name)
    clips = [clip for clip in track.clips if clip.first in lines]
    with on_all_cores(lambda clip: checksum(path, track.frame_bytes, clip.first, clip.count), clips) as found:
        return {c.first: lines[c.first] for c, own in zip(clips, found, strict=True) if own == lines[c.first].checksum}


def _sample(clips: Sequence[Clip]) -> Sequence[Clip]:
    """Evenly spread episodes, with about `_SAMPLED_FRAMES` in all."""
    count = max(3, round(len(clips) * _SAMPLED_FRAMES / sum(clip.count for clip in clips)))
    return [clips[n] for n in np.unique(np.linspace(0, len(clips) - 1, min(count, len(clips))).round().astype(int))]


def _check_room(folder: Path, jobs: Sequence[tuple[Track, Clip]]) -> None:
    needed = sum(track.frame_bytes * clip.count for track, clip in jobs)
    free = shutil.disk_usage(folder).free
    require(
        needed <= free,
        f"The camera frames need {needed / 1e9:,.1f} GB in {folder}, and its disk has {free / 1e9:,.1f} GB free. "
        "Give an --out on a larger disk, a smaller --vision.size, or fewer --data.cameras.",
    )


def _decode_all(folder: Path, jobs: Sequence[tuple[Track, Clip]], total: int) -> Iterator[tuple[Track, Decoded]]:
    """Yield each clip's line once its pixels are written. Broken clips are refused after the others are done."""
    done = before = total - sum(clip.count for _, clip in jobs)
    log.info("Decoding camera frames." if not done else f"Decoding camera frames. {done:,} are in the cache already.")
    results: list[Decoded | InputError] = []
    earlier = {
        line.stamp: (path, line) for path in folder.glob("*.pixels") for line in read_lines(folder, path.stem).values()
    }
    began, stop = time.monotonic(), Event()
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_freed_memory())
        draw = stack.enter_context(progress_bar("frame", total, done))
        outcomes = stack.enter_context(on_all_cores(lambda job: _write(folder, *job, earlier, stop), jobs))
        stack.callback(stop.set)  # After Ctrl-C, the threads leave their episodes unfinished.
        for (track, clip), outcome in zip(jobs, outcomes, strict=True):
            results.append(outcome)
            if isinstance(outcome, Decoded):
                yield track, outcome
            done += clip.count
            rate = (done - before) / max(time.monotonic() - began, 1e-3)
            draw(done, f"{rate:,.0f} frames/s  {datetime.timedelta(seconds=round((total - done) / rate))} left")
    refuse_broken([clip for _, clip in jobs], results)


def _write(folder: Path, track: Track, clip: Clip, earlier: Mapping[str, tuple[Path, Decoded]], stop: Event) -> Decoded:
    """The file is written and not mapped, so that memory stays small, and a full disk is an error and no crash."""
    frames = _decode(track, clip)
    if found := earlier.get(stamp := track.stamp(clip)):
        place = found[0], track.frame_bytes, found[1].first, clip.count
        if checksum(*place) == found[1].checksum:
            frames = (np.frombuffer(frame, np.uint8) for frame in _read_frames(*place))
    hashed, black = hashlib.sha256(), 0
    with (folder / f"{track.name}.pixels").open("r+b") as file:
        file.seek(clip.first * track.frame_bytes)
        # Each of these calls lets go of the GIL. Once for every frame, threads would spend their time waiting for it.
        while batch := list(islice(frames, min(_BATCH_FRAMES, ceil_div(_BATCH_BYTES, track.frame_bytes)))):
            require(not stop.is_set(), "The decoding was interrupted.")
            pixels = np.stack(batch)
            file.write(pixels.data)
            hashed.update(pixels.data)
            black += count_black(pixels)
    return Decoded(clip.first, stamp, hashed.hexdigest(), black)


def _decode(track: Track, clip: Clip) -> Iterator[Pixels]:
    previous = None
    for frame in clip.footage.frames():
        if frame is not previous:  # A slow camera's frame serves several rows.
            pixels, previous = prepare(track.camera, frame), frame
        yield pixels
