"""Smoothing of decoded paths, which move in whole grid units and so are staircases.

This is a Whittaker smoother with a receding horizon. A frame is the first of the path that minimizes

    the squared distance from the decoded path + WEIGHT * the squared second differences

over the next few frames, given the two frames before it. So it needs only `LOOK_AHEAD` frames that are not yet due,
and it goes on across the boundaries of chunks.
"""

from functools import cache

import numpy as np

from tokenloom.actions.geometry.paths import Geometry
from tokenloom.actions.kernels.motion import Floats

LOOK_AHEAD = 3
_WEIGHT = 2.0


def smoothed_point(geometry: Geometry, before: Floats, ahead: Floats, slack: Floats | None = None) -> Floats:
    """The point (1, P) that stands in for the first of the decoded points `ahead` (1 + at most LOOK_AHEAD, P).

    `before` (2, P) are the smoothed points that precede it. No cell moves by more than its `slack`, which by default
    is half a grid unit: one tolerance. Levels do not move.
    """
    slack = geometry.grid / 2 if slack is None else slack
    shift = _filter(len(ahead)) @ geometry.between(ahead[:1], np.concatenate([before, ahead]))
    return geometry.moved(ahead[:1], np.minimum(np.maximum(shift, -slack), slack)[None])


@cache
def _filter(count: int) -> Floats:
    """The solution is linear. These are its first frame's weights on the two frames before and the `count` ahead."""
    second_differences = np.diff(np.eye(count + 2), 2, axis=0)
    fixed, free = second_differences[:, :2], second_differences[:, 2:]
    inputs = np.hstack([-_WEIGHT * free.T @ fixed, np.eye(count)])
    return np.linalg.solve(np.eye(count) + _WEIGHT * free.T @ free, inputs)[0]
