"""Smoothing of decoded paths, which move in whole grid units and so are staircases.

This is a Whittaker smoother with a receding horizon. A frame is the first of the path that minimizes

    the squared distance from the decoded path + WEIGHT * the squared second differences

over the next few frames, given the two frames before it. So it needs only `LOOK_AHEAD` frames that are not yet due,
and it goes on across the boundaries of chunks. No frame moves by more than one tolerance.

Where a path ends, its last frame is *pinned*: it stays as it was decoded. In second order the last two are. A smoothed
chunk thus has the same boundary and the same sum of deltas as a plain one, and nothing drifts from chunk to chunk.
"""

import itertools
from functools import cache

import numpy as np

from tokenloom.actions.geometry.paths import Geometry
from tokenloom.actions.kernels import motion
from tokenloom.actions.kernels.motion import Floats, Integers

LOOK_AHEAD = 3
_WEIGHT = 4.0


def smoothed_point(geometry: Geometry, before: Floats, ahead: Floats, slack: Floats | None = None) -> Floats:
    """The point (1, P) that stands in for the first of the decoded points `ahead` (1 + at most LOOK_AHEAD, P).

    `before` (2, P) are the smoothed points that precede it. No cell moves by more than its `slack`, which by default
    is half a grid unit: one tolerance. Levels do not move.
    """
    slack = geometry.grid / 2 if slack is None else np.full(len(geometry.grid), slack, np.float64)
    points = np.concatenate([before, ahead], dtype=np.float64)
    first = len(before)
    motion.smooth(geometry.axes, _filters(), slack, points, first, first + 1, False)
    return points[first : first + 1]


def smoothed_chunks(geometry: Geometry, path: Floats, offsets: Integers, starts: Floats) -> Floats:
    """A ragged batch of decoded paths, each smoothed on its own from the point before it."""
    return motion.smooth_chunks(geometry.axes, _filters(), geometry.grid / 2, path, offsets, starts)


class StreamSmoother:
    """Smooths a path that arrives in pieces, `LOOK_AHEAD` frames late."""

    def __init__(self, geometry: Geometry, start: Floats) -> None:
        self._geometry = geometry
        self._before, self._held = start.copy(), start[:0]

    def push(self, decoded: Floats, *, end: bool = False) -> Floats:
        """The last point that was given, followed by those that are now due. At the `end`, all are due."""
        points = np.concatenate([self._before, self._held, decoded])
        first = len(self._before)
        stop = len(points) if end else max(first, len(points) - LOOK_AHEAD)
        motion.smooth(self._geometry.axes, _filters(), self._geometry.grid / 2, points, first, stop, end)
        self._before, self._held = points[:stop][-2:], points[stop:]
        return points[first - 1 : stop]


@cache
def _filters() -> Floats:
    """The weights of `_filter` for every window, indexed by its arguments and padded with zeros."""
    filters = np.zeros((3, LOOK_AHEAD + 2, 3, LOOK_AHEAD + 3))
    for before, ahead, pinned in itertools.product((1, 2), range(1, LOOK_AHEAD + 2), range(3)):
        if pinned < ahead:  # Otherwise the frame itself is pinned, and weights of zero leave it where it is.
            filters[before, ahead, pinned, : before + ahead] = _filter(before, ahead, pinned)
    return filters


def _filter(before: int, ahead: int, pinned: int) -> Floats:
    """The solution is linear. These are its first frame's weights on the frames `before` it and those `ahead`.

    With one frame before it, as at the start of a chunk, nothing is assumed of the velocity there.
    """
    identity = np.eye(before + ahead)
    free = slice(before, before + ahead - pinned)
    second_differences = np.diff(identity, 2, axis=0)
    normal_equations = identity.copy()  # The rows of the frames that are fixed stay as they are.
    normal_equations[free] += _WEIGHT * (second_differences.T @ second_differences)[free]
    return np.linalg.inv(normal_equations)[before]
