"""Episodes staged on disk, a file for each profile, so that fitting can replay a source that it reads once.

A file is a run of *blocks*: many pieces of episodes of one arm, as plain arrays of physical paths.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokenloom.actions.geometry import Geometry, State, offsets_of
from tokenloom.actions.motion import Floats, Integers
from tokenloom.actions.space import ActionSpace, Arm


@dataclass(frozen=True, eq=False)
class Lane:
    """One arm of one space, at one frame rate."""

    space: ActionSpace
    arm: Arm
    geometry: Geometry


@dataclass(frozen=True)
class Block:
    lane: Lane
    episodes: Integers  # By piece: its episode's number within the profile.
    offsets: Integers
    path: Floats
    starts: Floats
    steps: Integers  # By piece: the step before it.

    def chunks(self, pieces: Integers, firsts: Integers, horizon: int) -> tuple[Floats, Integers, State]:
        """The paths, offsets and starting states of the chunks that begin at these frames of these pieces."""
        geometry, rows, inside = self.lane.geometry, self.offsets[pieces] + firsts, (firsts > 0)[:, None]
        offsets = offsets_of(np.minimum(horizon, self.offsets[pieces + 1] - rows))
        points = np.where(inside, self.path[rows - 1], self.starts[pieces])
        steps = self.steps[pieces]
        if self.lane.space.needs_previous:
            deltas = geometry.deltas(self.path, self.offsets, self.starts)[rows - 1]
            steps = np.where(inside, geometry.state(points, deltas).steps, steps)
        frames = np.arange(offsets[-1]) + np.repeat(rows - offsets[:-1], np.diff(offsets))
        return self.path.take(frames, axis=0), offsets, State(points, steps)


class Spool:
    """The blocks of one profile."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.blocks: list[tuple[Lane, int]] = []  # With the place of each in the file.
        self.episodes = self.frames = 0

    def append(self, block: Block) -> None:
        with self._path.open("ab") as file:
            self.blocks.append((block.lane, file.tell()))
            for array in (block.episodes, block.offsets, block.path, block.starts, block.steps):
                np.save(file, array, allow_pickle=False)

    def replay(self, first: int = 0, stride: int = 1) -> Iterator[Block]:
        with self._path.open("rb") as file:
            for lane, place in self.blocks[first::stride]:
                file.seek(place)
                yield Block(lane, *(np.load(file, allow_pickle=False) for _ in range(5)))
