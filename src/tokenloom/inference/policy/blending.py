"""Joining a freely sampled chunk to a prefix that it nearly agrees with.

A network that is forced through a prefix trusts it, as it could trust the demonstrations. It then carries the last
chunk's error on, where a free chunk would correct that from the new observation. So the free chunk is preferred, and
the prefix is forced only when the two go different ways.

A prefix that stands still is not forced. The network would take it for the end of the motion and stand still too, which
makes the next prefix, and so on for ever. The robot is still where the free chunk begins, so that is only postponed.
"""

import numpy as np

from tokenloom.actions.geometry.paths import offsets_of
from tokenloom.actions.kernels.motion import Floats
from tokenloom.inference.policy.consensus import Chunk
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.envelope import Envelope

_FADE = 3  # The frames after the prefix over which its gap to the chunk is closed.
_SHARE = 0.15  # The largest gap that is blended, as a share of a joint's range.
_NEGLIGIBLE = 2.5  # A gap of fewer grid units than this has no direction.


class BlendedChunk:
    """A `Chunk` that begins with `prefix` (K, D), and then fades into `free`. Both start from the point `start`."""

    def __init__(self, robot: Robot, start: Floats, prefix: Floats, free: Chunk, replaced: int) -> None:
        """The prefix takes the place of the first `replaced` frames of `free`."""
        self._robot = robot
        self._start = start
        self._prefix = prefix
        self._free = free
        self._replaced = replaced
        self.horizon = free.horizon
        self.eager = free.eager
        self._end = self._path(prefix)[-1:]
        self._free_end = self._path(np.array(free.frames(replaced)))[-1:] if replaced else start
        self._gap = robot.geometry.between(self._free_end, self._end)

    def agrees(self, max_step: tuple[float, ...], envelope: Envelope) -> bool:
        """Whether the two end at the same levels, not far apart, and not on opposite sides of the start."""
        geometry = self._robot.geometry
        levels = self._robot.level_columns
        last = len(self._prefix) - 1
        if not np.allclose(self._prefix[last, levels], self._free.frames(last + 1)[last][levels]):
            return False
        gap = np.abs(self._gap[0])
        if (gap < _NEGLIGIBLE * geometry.grid).all():
            return True
        own, free = (geometry.between(self._start, end)[0] / geometry.grid for end in (self._end, self._free_end))
        # A gripper may cross its whole range in a step, and must not be opened again once it is committed to close.
        shares = np.where(self._robot.anchored_cells, _SHARE * np.subtract(envelope.high, envelope.low), np.inf)
        most = np.minimum(np.array(max_step)[geometry.cell_columns], shares) + geometry.grid
        return bool(own @ free >= 0 and (gap <= most).all())

    def frames(self, count: int) -> list[Floats]:
        geometry, later = self._robot.geometry, count - len(self._prefix)
        if later <= 0:
            return list(self._prefix[:count])
        weights = np.clip(1 - np.arange(1, later + 1) / (_FADE + 1), 0, 1)[:, None]
        path = self._path(np.array(self._free.frames(self._replaced + later)))
        points = geometry.moved(path[-later:], weights * self._gap)
        return [*self._prefix, *geometry.actions(points, offsets_of([later]), self._end)]

    def _path(self, rows: Floats) -> Floats:
        return self._robot.geometry.path(rows, offsets_of([len(rows)]), self._start)


def only_waits(robot: Robot, start: Floats, prefix: Floats, free: Chunk) -> bool:
    """Whether a prefix stays at the point `start`, and at the levels with which `free` begins."""
    geometry, levels = robot.geometry, robot.level_columns
    moves = geometry.between(start, geometry.path(prefix, offsets_of([len(prefix)]), start))
    is_still = (np.abs(moves) < geometry.grid / 2).all()  # The codec would round these to no motion.
    return bool(is_still and np.allclose(prefix[:, levels], free.frames(1)[0][levels]))
