"""The cameras' part in writing a robot store.

The pixels lie in the frame cache beside the store, since a store is written whole or not at all, and decoding must go
on after an interruption. The store has the name of each camera's pixels, and a file N.images with their checksums. So
its fingerprint changes when any pixel does, and not when a video is only copied.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenloom.core.errors import require
from tokenloom.core.settings import to_dict
from tokenloom.data.robot.cameras.cache import Decoded, Track, fill_cache
from tokenloom.data.robot.cameras.choice import available_keys, choose_keys, is_all, probe_cameras
from tokenloom.data.robot.cameras.clips import Outline, clips_of
from tokenloom.data.robot.sources import Source
from tokenloom.data.store import Store
from tokenloom.robot.vision.config import VisionConfig
from tokenloom.robot.vision.fit import fit_vision, with_camera_settings
from tokenloom.robot.vision.names import matching_keys
from tokenloom.robot.vision.record import SAME_ASPECT, Camera, Vision
from tokenloom.sources.io.walk import name_paths
from tokenloom.storage.run_folder import FRAMES

_Recorded = Sequence[Sequence[Outline]]  # The episodes of each source.

_NAMED_EPISODES = 5


class CameraWriter:
    """`known` is the vision of the policy that training starts from. If `dry`, only a sample is decoded.

    A run that `resumes` needs every checksum even so, to tell whether its data has changed.
    """

    def __init__(self, config: VisionConfig, known: Vision | None, dry: bool, resumes: bool) -> None:
        self._config, self._known, self._dry, self._resumes = config, known, dry, resumes

    def is_current(self, store: Store, sources: Sequence[Source], recorded: _Recorded) -> bool:
        """This opens no video, unless the cache lacks some of its frames."""
        if self._known:
            vision = with_camera_settings(self._known, self._config)
        elif store.settings:  # It is prepared a second time.
            vision, _ = self.choose(sources, recorded)
        else:
            return False
        keys = [_keys(source, own, vision.names) for source, own in zip(sources, recorded, strict=True)]
        tracks = _tracks(vision, recorded, keys)
        if to_dict(vision) != store.record["policy"].get("vision") or _names(tracks) != store.record.get("pixels"):
            return False
        lines = _decode(store.frames, tracks, self._dry)
        stored = [(store.folder / f"{number}.images").read_text(encoding="utf-8") for number in range(len(lines))]
        return self._dry or stored == list(map(_checksums, lines))

    def choose(self, sources: Sequence[Source], recorded: _Recorded) -> tuple[Vision, list[list[Track]]]:
        """Choose and check the cameras of each source. The first source gives a new policy's cameras their names."""
        vision, keys = None, []
        for source, episodes in zip(sources, recorded, strict=True):
            known = vision or self._known
            chosen = _keys(source, episodes, known.names if known else ())
            sizes = probe_cameras(episodes, chosen, not known and is_all(source.config.cameras), source.notes)
            if unused := [key for key in available_keys(episodes) if key not in chosen]:
                source.notes.warn(f"camera(s) are not used: {', '.join(unused)}.", len(unused))
            keys.append(list(sizes))
            vision = vision or fit_vision(self._config, self._named(sizes), self._known)
            _note_differences(source, (known or vision).cameras, sizes)
        assert vision
        return vision, _tracks(vision, recorded, keys)

    def write(self, folder: Path, sources: Sequence[Source], tracks: list[list[Track]]) -> dict[str, Any]:
        """Fill the cache beside the store in `folder`. Returns the entries for the store's record."""
        lines = _decode(folder.with_name(FRAMES), tracks, self._dry and not self._resumes)
        for number, source in enumerate(sources):
            (folder / f"{number}.images").write_text(_checksums(lines[number]), encoding="utf-8", newline="\n")
            for track, own in zip(tracks[number], lines[number], strict=True):
                _note_black(source, track, own)
        return {"pixels": _names(tracks)}

    def _named(self, sizes: dict[str, tuple[int, int]]) -> dict[str, tuple[int, int]]:
        """A known camera keeps its name, unless its key in the new data is another name altogether."""
        if self._known is None:
            return sizes
        pairs = zip(self._known.names, sizes, strict=True)
        return {name if matching_keys(name, [key]) else key: sizes[key] for name, key in pairs}


def _keys(source: Source, episodes: Sequence[Outline], names: Sequence[str]) -> list[str]:
    where = name_paths(source.config.paths)
    require(
        names or source.config.cameras,
        f"Another source of data.mix has cameras, and {where} names none. Set data.cameras for all.",
    )
    return choose_keys(where, available_keys(episodes), source.config.cameras, names)


def _tracks(vision: Vision, recorded: _Recorded, keys: list[list[str]]) -> list[list[Track]]:
    return [
        [Track(camera, clips_of(episodes, key)) for camera, key in zip(vision.cameras, own, strict=True)]
        for episodes, own in zip(recorded, keys, strict=True)
    ]


def _names(tracks: list[list[Track]]) -> list[list[str]]:
    return [[track.name for track in own] for own in tracks]


def _decode(cache: Path, tracks: list[list[Track]], sampled: bool) -> list[list[list[Decoded | None]]]:
    """The lines of the cache by source, camera and episode."""
    lines = iter(fill_cache(cache, [track for own in tracks for track in own], sampled))
    return [[next(lines) for _ in own] for own in tracks]


def _checksums(lines: list[list[Decoded | None]]) -> str:
    """A line for each episode of a source, with a checksum for each camera."""
    episodes = zip(*lines, strict=True)
    return "".join(" ".join(line.checksum if line else "-" for line in cameras) + "\n" for cameras in episodes)


def _note_differences(source: Source, cameras: Sequence[Camera], sizes: dict[str, tuple[int, int]]) -> None:
    """Say where a source's cameras are not those that the policy has already."""
    for camera, (key, (height, width)) in zip(cameras, sizes.items(), strict=True):
        if not matching_keys(camera.name, [key]):
            source.notes.warn(f"camera, {key!r}, is taken for the policy's {camera.name!r}.")
        if not math.isclose(height / width, camera.stored[0] / camera.stored[1], rel_tol=SAME_ASPECT):
            shape = "{}x{}".format(*camera.stored)
            source.notes.warn(f"camera, {key!r}, is {height}x{width}, and is stretched to the policy's, of {shape}.")


def _note_black(source: Source, track: Track, lines: list[Decoded | None]) -> None:
    black = [(clip, line.black) for clip, line in zip(track.clips, lines, strict=True) if line and line.black]
    named = "".join(f"\n  {c.episode.name}: {count:,} of {c.count:,} frames" for c, count in black[:_NAMED_EPISODES])
    source.notes.warn(
        f"episode(s) have black frames in the camera {track.clips[0].key!r}, and are trained on all the same. "
        f"--data.exclude-episodes or --data.cameras leaves them out.{named}",
        len(black),
    )
