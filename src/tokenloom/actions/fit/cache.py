"""The single pass over the data, which checks each episode, notes anomalies, and caches its paths on disk.

Fitting needs many passes, while the data may be an iterator and larger than memory. So each profile gets a file of
*blocks*. A block holds many *pieces* of episodes of one arm, as plain arrays of paths in physical units.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tokenloom.actions.fit.episodes import CheckedEpisode
from tokenloom.actions.geometry.paths import Boundary, CodecState, Geometry, chunk_of, offsets_of
from tokenloom.actions.kernels.motion import Floats, Integers
from tokenloom.actions.report import ConstantColumns, Jump
from tokenloom.actions.space import ActionSpace, arms_of
from tokenloom.core.errors import InputError

_BLOCK_NUMBERS = 1 << 18
_MAX_BUFFERS = 16  # Each space at each frame rate has a buffer. This bounds their memory.
_MAX_JUMPS = 20
_JUMP_FACTOR = 10  # A jump is this many times its column's 99th percentile of steps, and at least as many grid units.


@dataclass(frozen=True)
class Block:
    """A ragged batch of pieces of episodes, all of one arm of one space, at one frame rate."""

    geometry: Geometry  # It covers that arm alone.
    episodes: Integers  # For each piece, the number of its episode within the profile.
    offsets: Integers
    path: Floats
    starts: Floats
    steps: Integers  # For each piece, the step before it.

    def chunks(self, pieces: Integers, firsts: Integers, horizon: int) -> tuple[Floats, Integers, CodecState]:
        """The paths, offsets and starting states of the chunks that begin at these frames of these pieces."""
        geometry = self.geometry
        rows = self.offsets[pieces] + firsts
        inside = (firsts > 0)[:, None]
        offsets = offsets_of(np.minimum(horizon, self.offsets[pieces + 1] - rows))
        points = np.where(inside, self.path[rows - 1], self.starts[pieces])
        steps = self.steps[pieces]
        if geometry.space.needs_previous:
            deltas = geometry.deltas(self.path, self.offsets, self.starts)[rows - 1]
            steps = np.where(inside, geometry.steps(deltas), steps)
        frames = np.arange(offsets[-1]) + np.repeat(rows - offsets[:-1], np.diff(offsets))
        return self.path.take(frames, axis=0), offsets, CodecState(points, steps)


class ProfileFile:
    """The cache file of one profile."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.blocks: list[tuple[Geometry, int]] = []  # Each block's geometry, and its position in the file.
        self.episodes = self.frames = 0
        self.bootstrap_frames = 0  # Those of `frames` that only supply a boundary.

    def append(self, block: Block) -> None:
        with self._path.open("ab") as file:
            self.blocks.append((block.geometry, file.tell()))
            for array in (block.episodes, block.offsets, block.path, block.starts, block.steps):
                np.save(file, array, allow_pickle=False)

    def read(self, first: int = 0, stride: int = 1) -> Iterator[Block]:
        """Every `stride`-th block, from block `first`."""
        with self._path.open("rb") as file:
            for geometry, place in self.blocks[first::stride]:
                file.seek(place)
                yield Block(geometry, *(np.load(file, allow_pickle=False) for _ in range(5)))


@dataclass(frozen=True)
class _Piece:
    """An episode, or a part of a long one, that has not been written yet."""

    name: str
    first: int  # The frame of its episode that it begins at.
    numbers: dict[str, int]  # Its episode's number in each profile.
    rows: Floats
    boundary: Boundary


@dataclass
class _Buffer:
    """The pieces of one space at one frame rate, which will make the next block of each of these arms."""

    geometry: Geometry
    arm_geometries: list[Geometry]
    pieces: list[_Piece] = field(default_factory=list)
    size: int = 0  # The numbers in all pieces.


class EpisodeCache:
    """Reads the episodes into a file for each profile, and keeps the statistics for the report."""

    def __init__(self, episodes: Iterable[CheckedEpisode], folder: Path, rate: float | None) -> None:
        self.files: dict[str, ProfileFile] = {}
        self.rates: dict[ActionSpace, set[float | None]] = {}
        self.episodes = self.frames = self.bootstrap_frames = self.jump_count = 0
        self.bootstrapped = False
        self.jumps: list[Jump] = []
        self._ranges: dict[ActionSpace, Floats] = {}
        self._buffers: dict[tuple[ActionSpace, float | None, tuple[str, ...]], _Buffer] = {}
        for episode in episodes:
            self._add(episode, folder, rate)
        self._flush_all()

    def constant_columns(self) -> Iterator[ConstantColumns]:
        for space, (low, high) in self._ranges.items():
            if columns := tuple(c for c in np.flatnonzero(low == high).tolist() if c not in space.ignored):
                yield ConstantColumns(space.name, columns)

    def _buffer(self, episode: CheckedEpisode, profiles: tuple[str, ...], rate: float | None) -> _Buffer:
        space, fps = episode.space, episode.fps
        key = space, fps, profiles
        if key not in self._buffers:
            if len(self._buffers) >= _MAX_BUFFERS:
                self._flush_all()
            try:
                arm_geometries = [Geometry(space, fps, rate, arm) for arm in arms_of(space) if arm.profile in profiles]
            except InputError as error:
                raise InputError(f"{episode.name}: {error}") from None
            self._buffers[key] = _Buffer(Geometry(space, fps, rate), arm_geometries)
            self.rates.setdefault(space, set()).add(fps)
        return self._buffers[key]

    def _add(self, episode: CheckedEpisode, folder: Path, rate: float | None) -> None:
        """Count an episode, and buffer it. The profiles that begin at the same frame share a buffer."""
        begins = {c.profile: episode.bootstrap.get(c.profile, 0) for c in episode.space.components}
        frames, numbers = len(episode.actions), {}
        for name, begin in begins.items():
            if name not in self.files:
                self.files[name] = ProfileFile(folder / f"{len(self.files)}.blocks")
            file = self.files[name]
            numbers[name] = file.episodes
            file.episodes, file.frames = file.episodes + 1, file.frames + frames
            file.bootstrap_frames += begin
        self.episodes, self.frames = self.episodes + 1, self.frames + frames
        self.bootstrap_frames += max(begins.values())
        self.bootstrapped |= bool(episode.bootstrap)
        for begin in sorted(set(begins.values())):
            profiles = tuple(name for name in begins if begins[name] == begin)
            self._add_pieces(episode, begin, numbers, self._buffer(episode, profiles, rate))

    def _add_pieces(self, episode: CheckedEpisode, begin: int, numbers: dict[str, int], buffer: _Buffer) -> None:
        """A long episode is cut into pieces. Each takes its boundary from the two frames before it, if it has them."""
        actions = episode.actions
        size = max(1024, _BLOCK_NUMBERS // episode.space.width)
        for first in range(begin, len(actions), size):
            boundary, geometry = episode.boundary, buffer.geometry
            if first >= 2:
                before = np.array(actions[first - 2 : first], np.float64)
                names = [(episode.name, first - 2)]
                boundary = geometry.boundary_after(before, offsets_of([2]), geometry.origin[None], names)
            # A copy, as the source may fill the same array again.
            rows = np.array(actions[first : first + size], np.float64)
            buffer.pieces.append(_Piece(episode.name, first, numbers, rows, boundary))
            buffer.size += rows.size
            if buffer.size >= _BLOCK_NUMBERS:
                self._flush(buffer)

    def _flush_all(self) -> None:
        for buffer in self._buffers.values():
            if buffer.pieces:
                self._flush(buffer)
        self._buffers.clear()

    def _flush(self, buffer: _Buffer) -> None:
        pieces, buffer.pieces, buffer.size = buffer.pieces, [], 0
        rows = np.concatenate([p.rows for p in pieces])
        offsets = offsets_of([len(p.rows) for p in pieces])
        boundary = {key: np.concatenate([p.boundary[key] for p in pieces]) for key in pieces[0].boundary}
        names = [(piece.name, piece.first) for piece in pieces]
        for geometry in buffer.arm_geometries:
            (arm,) = geometry.arms
            state = geometry.initial_state(len(pieces), boundary, names)
            path = geometry.path(rows, offsets, state.points, names)
            geometry.quantize(path, offsets, state.copy(), names)  # Only to refuse a value out of range now.
            episodes = np.array([p.numbers[arm.profile] for p in pieces])
            self.files[arm.profile].append(Block(geometry, episodes, offsets, path, state.points, state.steps))
            self._find_jumps(geometry, geometry.deltas(path, offsets, state.points), offsets, pieces)
        low, high = self._ranges.get(buffer.geometry.space, rows[[0, 0]])
        self._ranges[buffer.geometry.space] = np.array([np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))])

    def _find_jumps(self, geometry: Geometry, deltas: Floats, offsets: Integers, pieces: list[_Piece]) -> None:
        sizes = np.abs(geometry.vectors(deltas))
        usual = np.maximum(np.quantile(sizes, 0.99, axis=0, method="lower"), geometry.grid)
        found = np.argwhere(sizes > _JUMP_FACTOR * usual)
        for row, cell in found[: _MAX_JUMPS - len(self.jumps)].tolist():
            number = chunk_of(offsets, row)
            frame = pieces[number].first + row - int(offsets[number])
            self.jumps.append(Jump(pieces[number].name, frame, geometry.cell_columns[cell], float(sizes[row, cell])))
        self.jump_count += len(found)
