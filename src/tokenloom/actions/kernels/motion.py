"""Kernels for paths: integration, resampling, quantization onto the grid, and smoothing.

- A *point* is a row of floats: one for each number, angle or level, and a unit quaternion (x, y, z, w) for each
  rotation. A *path* is a point for each frame.
- A *step* is the move from one point to the next, in whole grid units: three integers for a rotation, and one for
  anything else. `grid` holds the size of each unit.
- A *cell* is one integer that the tokens carry: a step's value in first order, or its change in second order.
- `axes` has a row for each number, angle, level or rotation, with the columns KIND, POINT, CELL, ORDER and RELATIVE.

A level, such as a gripper's, is not differenced. Its cell is 0 while it stays, and otherwise its new index plus 1.
Every chunk begins at level 0, so that no chunk depends on the levels of another.

A ragged batch of chunks is one array, in which chunk i is the rows offsets[i] to offsets[i + 1]. Row i of `starts`
is the point before that chunk.
"""

import math

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.jit import compiler

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Triple = tuple[float, float, float]
Quaternion = tuple[float, float, float, float]

LINEAR, ANGLE, LEFT, RIGHT, LEVEL = range(5)  # LEFT and RIGHT are rotations, by the side of their steps.
KIND, POINT, CELL, ORDER, RELATIVE = range(5)  # The columns of `axes`.
MAX_STEP = 2**34
_MAX_POSITION = 2.0**38  # In grid units. Further out, float64 rounding would use up the grid's margin.

jit = compiler()


@jit
def _quaternion_at(row: Floats, at: int) -> Quaternion:
    return row[at], row[at + 1], row[at + 2], row[at + 3]


@jit
def _set_quaternion(row: Floats, at: int, q: Quaternion) -> None:
    row[at], row[at + 1], row[at + 2], row[at + 3] = q


@jit
def _multiply(a: Quaternion, b: Quaternion) -> Quaternion:
    """The Hamilton product, normalized again so that rounding errors cannot build up along a path."""
    x = (a[3] * b[0] + a[0] * b[3]) + (a[1] * b[2] - a[2] * b[1])
    y = (a[3] * b[1] + a[1] * b[3]) + (a[2] * b[0] - a[0] * b[2])
    z = (a[3] * b[2] + a[2] * b[3]) + (a[0] * b[1] - a[1] * b[0])
    w = a[3] * b[3] - a[0] * b[0] - a[1] * b[1] - a[2] * b[2]
    shrink = 1 / math.sqrt(x * x + y * y + z * z + w * w)
    return x * shrink, y * shrink, z * shrink, w * shrink


@jit
def _compose(kind: int, q: Quaternion, by: Quaternion) -> Quaternion:
    """Rotate `q` by `by`: in the world frame for LEFT, and in the body frame for RIGHT."""
    return _multiply(by, q) if kind == LEFT else _multiply(q, by)


@jit
def _between(kind: int, start: Quaternion, end: Quaternion) -> Quaternion:
    """The relative rotation that, composed with `start`, gives `end`."""
    return _compose(kind, (-start[0], -start[1], -start[2], start[3]), end)


@jit
def _exp(x: float, y: float, z: float) -> Quaternion:
    """The exponential map, from a rotation vector to a unit quaternion."""
    angle = math.sqrt(x * x + y * y + z * z)
    factor = math.sin(angle / 2) / angle if angle > 0 else 0.0
    return x * factor, y * factor, z * factor, math.cos(angle / 2)


@jit
def _log(q: Quaternion) -> Triple:
    """The logarithmic map, from a unit quaternion to the rotation vector of the shorter way round."""
    sine = math.sqrt(q[0] * q[0] + q[1] * q[1] + q[2] * q[2])
    factor = math.copysign(2 * math.atan2(sine, abs(q[3])) / sine, q[3]) if sine > 0 else 0.0
    return q[0] * factor, q[1] * factor, q[2] * factor


@jit
def _wrap(kind: int, value: float) -> float:
    """Wrap an angle into [-π, π). Any other kind of value is left as it is."""
    return value - 2 * math.pi * np.floor(value / (2 * math.pi) + 0.5) if kind == ANGLE else value


@jit
def _clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@jit
def integrate(axes: Integers, points: Floats, offsets: Integers, starts: Floats) -> None:
    """Turn the deltas among `points` into the path that they add up to, in place."""
    for kind, at, _, _, relative in axes:
        if not relative:
            continue
        for chunk in range(len(starts)):
            for t in range(offsets[chunk], offsets[chunk + 1]):
                before = starts[chunk] if t == offsets[chunk] else points[t - 1]
                if kind in (LEFT, RIGHT):
                    reached = _compose(kind, _quaternion_at(before, at), _quaternion_at(points[t], at))
                    _set_quaternion(points[t], at, reached)
                else:
                    points[t, at] += before[at]


@jit
def changes(axes: Integers, before: Floats, after: Floats) -> Floats:
    """The delta that leads from each row of `before` to that of `after`. A level is just its new value."""
    result = after.copy()
    for kind, at, _, _, _ in axes:
        for t in range(len(after)):
            if kind in (LEFT, RIGHT):
                turn = _between(kind, _quaternion_at(before[t], at), _quaternion_at(after[t], at))
                _set_quaternion(result[t], at, turn)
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
                result[t, cell], result[t, cell + 1], result[t, cell + 2] = _log(_quaternion_at(deltas[t], at))
            elif kind != LEVEL:
                result[t, cell] = _wrap(kind, deltas[t, at])
    return result


@jit
def moved(axes: Integers, points: Floats, vectors: Floats) -> Floats:
    """Each point after the move in its row of `vectors`, which are as `as_vectors` gives them. Levels stay."""
    result = points.copy()
    for kind, at, cell, _, _ in axes:
        for t in range(len(points)):
            if kind in (LEFT, RIGHT):
                by = _exp(vectors[t, cell], vectors[t, cell + 1], vectors[t, cell + 2])
                _set_quaternion(result[t], at, _compose(kind, _quaternion_at(points[t], at), by))
            elif kind != LEVEL:
                result[t, at] = _wrap(kind, points[t, at] + vectors[t, cell])
    return result


@jit
def resample(axes: Integers, path: Floats, offsets: Integers, starts: Floats, new_offsets: Integers) -> Floats:
    """Interpolate each chunk to another number of frames (slerp for rotations). Its last point stays exact."""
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
                    x, y, z = _log(_between(kind, _quaternion_at(after, at), _quaternion_at(before, at)))
                    turn = _exp(x * back, y * back, z * back)
                    _set_quaternion(row, at, _compose(kind, _quaternion_at(after, at), turn))
                elif back and kind != LEVEL:
                    row[at] = _wrap(kind, row[at] + back * _wrap(kind, before[at] - after[at]))
    return result


@jit
def _apply_step(kind: int, at: int, cell: int, grid: Floats, point: Floats, step: Integers) -> None:
    """Move `point` by one step. The encoder and the decoder share this, so they agree to the last bit."""
    if kind in (LEFT, RIGHT):
        if step[cell] or step[cell + 1] or step[cell + 2]:
            by = _exp(step[cell] * grid[cell], step[cell + 1] * grid[cell], step[cell + 2] * grid[cell])
            _set_quaternion(point, at, _compose(kind, _quaternion_at(point, at), by))
    elif kind == LEVEL:
        point[at] = step[cell] - 1 if step[cell] else point[at]
    else:
        point[at] = _wrap(kind, point[at] + step[cell] * grid[cell])


@jit
def quantize(
    axes: Integers, grid: Floats, path: Floats, offsets: Integers, points: Floats, steps: Integers
) -> tuple[Integers, int, int]:
    """The cells that keep a decoder nearest to `path`, then the row and axis of a value out of range, or -1 and -1.

    This is closed-loop quantization, as in DPCM: each step is aimed from the decoder's own point, so no error builds
    up. `points` and `steps` begin as the decoder's state before each chunk, and end as its state after it.
    """
    cells = np.empty((len(path), len(grid)), np.int64)
    for chunk in range(len(points)):
        point, step = points[chunk], steps[chunk]
        for axis, (kind, at, cell, order, _) in enumerate(axes):
            point[at] *= kind != LEVEL  # Every chunk begins at level 0.
            for t in range(offsets[chunk], offsets[chunk + 1]):
                if kind in (LEFT, RIGHT):
                    gap, count = _log(_between(kind, _quaternion_at(point, at), _quaternion_at(path[t], at))), 3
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
                _apply_step(kind, at, cell, grid, point, step)
    return cells, -1, -1


@jit
def dequantize(
    axes: Integers, grid: Floats, cells: Integers, offsets: Integers, points: Floats, steps: Integers
) -> Floats:
    """The path that the cells describe. `points` and `steps` are updated as in `quantize`."""
    path = np.empty((len(cells), points.shape[1]))
    for chunk in range(len(points)):
        point, step = points[chunk], steps[chunk]
        for kind, at, _, _, _ in axes:
            point[at] *= kind != LEVEL  # Every chunk begins at level 0.
        for t in range(offsets[chunk], offsets[chunk + 1]):
            for kind, at, cell, order, _ in axes:
                for i in range(cell, cell + (3 if kind in (LEFT, RIGHT) else 1)):
                    step[i] = cells[t, i] + (step[i] if order == 2 else 0)
                _apply_step(kind, at, cell, grid, point, step)
            for at in range(len(point)):
                path[t, at] = point[at]
    return path


@jit
def smooth(axes: Integers, filters: Floats, slack: Floats, points: Floats, first: int, stop: int, end: bool) -> None:
    """Smooth points[first:stop] in place. Those before them are smoothed already, and at least one must be there.

    With `end`, the path ends with `points`, and its last frames are pinned. `smoothing.py` describes the filters.
    """
    window = filters.shape[1] - 1
    for t in range(first, stop):
        before, ahead = min(t, 2), min(len(points) - t, window)
        for axis in range(len(axes)):
            kind, at, cell = axes[axis, KIND], axes[axis, POINT], axes[axis, CELL]
            # A stream learns of the end only once a window is cut short, so no earlier window may depend on it.
            pinned = axes[axis, ORDER] if end and ahead < window else 0
            x = y = z = 0.0
            if kind in (LEFT, RIGHT):
                here = _quaternion_at(points[t], at)
                for i in range(before + ahead):
                    weight = filters[before, ahead, pinned, i]
                    gap = _log(_between(kind, here, _quaternion_at(points[t - before + i], at)))
                    x, y, z = x + weight * gap[0], y + weight * gap[1], z + weight * gap[2]
                if x or y or z:
                    by = _exp(_clip(x, slack[cell]), _clip(y, slack[cell + 1]), _clip(z, slack[cell + 2]))
                    _set_quaternion(points[t], at, _compose(kind, here, by))
            elif kind != LEVEL:
                for i in range(before + ahead):
                    x += filters[before, ahead, pinned, i] * _wrap(kind, points[t - before + i, at] - points[t, at])
                points[t, at] = _wrap(kind, points[t, at] + _clip(x, slack[cell]))


@jit
def smooth_chunks(
    axes: Integers, filters: Floats, slack: Floats, path: Floats, offsets: Integers, starts: Floats
) -> Floats:
    """Each chunk of a ragged batch after `smooth`, from its start to its end."""
    result = np.empty_like(path)
    for chunk in range(len(starts)):
        points = np.concatenate((starts[chunk : chunk + 1], path[offsets[chunk] : offsets[chunk + 1]]))
        smooth(axes, filters, slack, points, 1, len(points), True)
        for t in range(1, len(points)):
            for at in range(points.shape[1]):
                result[offsets[chunk] + t - 1, at] = points[t, at]
    return result
