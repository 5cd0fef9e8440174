"""The compiled arithmetic of paths: integrating, resampling, and rounding onto the grid.

A *point* is a row of floats: one for each number, angle or level, and a unit quaternion (x, y, z, w)
for each rotation. A *step* is a row of whole grid cells: three for a rotation, and one for the rest.
`axes` has a row for each number, angle, level or rotation, and `grid` the size of each cell.

A level is named rather than differenced: its cell is 0 while it stays, and otherwise its new number
plus 1. Every chunk begins at level 0, so that none depends on the levels of another.

A batch of chunks is one array, of which chunk i is rows offsets[i] to offsets[i + 1]. Row i of
`starts` is the point before that chunk.
"""

import math
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Triple = tuple[float, float, float]
Quaternion = tuple[float, float, float, float]

LINEAR, ANGLE, LEFT, RIGHT, LEVEL = range(5)  # LEFT and RIGHT are rotations, by the side of their steps.
KIND, POINT, CELL, ORDER, RELATIVE = range(5)  # The columns of `axes`.
MAX_STEP = 2**34
_MAX_POSITION = 2.0**38  # In cells. Further out, float64 rounding would use up the grid's margin.

jit: Any = njit(cache=True, nogil=True, error_model="numpy")


@jit
def _get(row: Floats, at: int) -> Quaternion:
    return row[at], row[at + 1], row[at + 2], row[at + 3]


@jit
def _put(row: Floats, at: int, q: Quaternion) -> None:
    row[at], row[at + 1], row[at + 2], row[at + 3] = q


@jit
def _multiply(a: Quaternion, b: Quaternion) -> Quaternion:
    x = (a[3] * b[0] + a[0] * b[3]) + (a[1] * b[2] - a[2] * b[1])
    y = (a[3] * b[1] + a[1] * b[3]) + (a[2] * b[0] - a[0] * b[2])
    z = (a[3] * b[2] + a[2] * b[3]) + (a[0] * b[1] - a[1] * b[0])
    w = a[3] * b[3] - a[0] * b[0] - a[1] * b[1] - a[2] * b[2]
    shrink = 1 / math.sqrt(x * x + y * y + z * z + w * w)
    return x * shrink, y * shrink, z * shrink, w * shrink


@jit
def _turn(kind: int, q: Quaternion, by: Quaternion) -> Quaternion:
    return _multiply(by, q) if kind == LEFT else _multiply(q, by)


@jit
def _between(kind: int, start: Quaternion, end: Quaternion) -> Quaternion:
    """The rotation that `_turn`s `start` into `end`."""
    return _turn(kind, (-start[0], -start[1], -start[2], start[3]), end)


@jit
def _exp(x: float, y: float, z: float) -> Quaternion:
    angle = math.sqrt(x * x + y * y + z * z)
    factor = math.sin(angle / 2) / angle if angle > 0 else 0.0
    return x * factor, y * factor, z * factor, math.cos(angle / 2)


@jit
def _log(q: Quaternion) -> Triple:
    """The rotation vector of the shorter way round."""
    sine = math.sqrt(q[0] * q[0] + q[1] * q[1] + q[2] * q[2])
    factor = math.copysign(2 * math.atan2(sine, abs(q[3])) / sine, q[3]) if sine > 0 else 0.0
    return q[0] * factor, q[1] * factor, q[2] * factor


@jit
def _wrap(kind: int, value: float) -> float:
    return value - 2 * math.pi * np.floor(value / (2 * math.pi) + 0.5) if kind == ANGLE else value


@jit
def integrate(axes: Integers, points: Floats, offsets: Integers, starts: Floats) -> None:
    """Turn the deltas among `points` into the path that they add up to, in place."""
    for kind, at, _, _, relative in axes:
        for chunk in range(len(starts) * relative):
            for t in range(offsets[chunk], offsets[chunk + 1]):
                before = starts[chunk] if t == offsets[chunk] else points[t - 1]
                if kind in (LEFT, RIGHT):
                    _put(points[t], at, _turn(kind, _get(before, at), _get(points[t], at)))
                else:
                    points[t, at] += before[at]


@jit
def changes(axes: Integers, before: Floats, after: Floats) -> Floats:
    """The delta that leads from each row of `before` to that of `after`. A level is just its new value."""
    result = after.copy()
    for kind, at, _, _, _ in axes:
        for t in range(len(after)):
            if kind in (LEFT, RIGHT):
                _put(result[t], at, _between(kind, _get(before[t], at), _get(after[t], at)))
            elif kind != LEVEL:
                result[t, at] = _wrap(kind, after[t, at] - before[t, at])
    return result


@jit
def as_vectors(axes: Integers, width: int, deltas: Floats) -> Floats:
    """Deltas with a column for each cell: rotations as rotation vectors, and levels as zero."""
    result = np.zeros((len(deltas), width))
    for kind, at, cell, _, _ in axes:
        for t in range(len(deltas)):
            if kind in (LEFT, RIGHT):
                result[t, cell], result[t, cell + 1], result[t, cell + 2] = _log(_get(deltas[t], at))
            elif kind != LEVEL:
                result[t, cell] = _wrap(kind, deltas[t, at])
    return result


@jit
def resample(axes: Integers, path: Floats, offsets: Integers, starts: Floats, new_offsets: Integers) -> Floats:
    """Each chunk at another number of evenly spaced frames. Its last point stays exactly as it is."""
    result = np.empty((new_offsets[-1], path.shape[1]))
    for chunk in range(len(starts)):
        old, new = offsets[chunk + 1] - offsets[chunk], new_offsets[chunk + 1] - new_offsets[chunk]
        for frame in range(new):
            later = ((frame + 1) * old - 1) // new  # The first old frame that is not before this one.
            back = ((later + 1) * new - (frame + 1) * old) / new  # How far this one lies before it.
            after, row = path[offsets[chunk] + later], result[new_offsets[chunk] + frame]
            before = path[offsets[chunk] + later - 1] if later else starts[chunk]
            row[:] = after
            for kind, at, _, _, _ in axes:
                if back and kind in (LEFT, RIGHT):
                    x, y, z = _log(_between(kind, _get(after, at), _get(before, at)))
                    _put(row, at, _turn(kind, _get(after, at), _exp(x * back, y * back, z * back)))
                elif back and kind != LEVEL:
                    row[at] = _wrap(kind, row[at] + back * _wrap(kind, before[at] - after[at]))
    return result


@jit
def _move(kind: int, at: int, cell: int, grid: Floats, point: Floats, step: Integers) -> None:
    """Take one step. The encoder and the decoder both move by this, so they agree to the last bit."""
    if kind in (LEFT, RIGHT):
        if step[cell] or step[cell + 1] or step[cell + 2]:
            by = _exp(step[cell] * grid[cell], step[cell + 1] * grid[cell], step[cell + 2] * grid[cell])
            _put(point, at, _turn(kind, _get(point, at), by))
    elif kind == LEVEL:
        point[at] = step[cell] - 1 if step[cell] else point[at]
    else:
        point[at] = _wrap(kind, point[at] + step[cell] * grid[cell])


@jit
def quantize(
    axes: Integers, grid: Floats, path: Floats, offsets: Integers, points: Floats, steps: Integers
) -> tuple[Integers, int, int]:
    """The cells that keep a decoder nearest to `path`, and the row and axis of a value out of range, or -1.

    Each step is aimed from the decoder's own point, so no error builds up. `points` and `steps`
    begin as the decoder's state before each chunk, and end as its state after it.
    """
    cells = np.empty((len(path), len(grid)), np.int64)
    for chunk in range(len(points)):
        point, step = points[chunk], steps[chunk]
        for axis, (kind, at, cell, order, _) in enumerate(axes):
            point[at] *= kind != LEVEL
            for t in range(offsets[chunk], offsets[chunk + 1]):
                if kind in (LEFT, RIGHT):
                    gap, count = _log(_between(kind, _get(point, at), _get(path[t], at))), 3
                elif kind == LEVEL:
                    gap, count = ((path[t, at] + 1) * (path[t, at] != point[at]), 0.0, 0.0), 1
                else:
                    gap, count = (_wrap(kind, path[t, at] - point[at]), 0.0, 0.0), 1
                for i in range(count):
                    whole = np.rint(gap[i] / grid[cell])
                    if not (abs(whole) <= MAX_STEP and abs(path[t, at]) <= _MAX_POSITION * grid[cell]):
                        return cells, t, axis
                    cells[t, cell + i] = int(whole) - (step[cell + i] if order == 2 else 0)
                    step[cell + i] = int(whole)
                _move(kind, at, cell, grid, point, step)
    return cells, -1, -1


@jit
def replay(axes: Integers, grid: Floats, cells: Integers, offsets: Integers, points: Floats, steps: Integers) -> Floats:
    """The path that the cells describe. `points` and `steps` move as in `quantize`."""
    path = np.empty((len(cells), points.shape[1]))
    for chunk in range(len(points)):
        point, step = points[chunk], steps[chunk]
        for kind, at, _, _, _ in axes:
            point[at] *= kind != LEVEL
        for t in range(offsets[chunk], offsets[chunk + 1]):
            for kind, at, cell, order, _ in axes:
                for i in range(cell, cell + (3 if kind in (LEFT, RIGHT) else 1)):
                    step[i] = cells[t, i] + (step[i] if order == 2 else 0)
                _move(kind, at, cell, grid, point, step)
            for at in range(len(point)):
                path[t, at] = point[at]
    return path
