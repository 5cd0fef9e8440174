"""Conversions between actions in stored units, paths in physical units, and the integer cells that tokens carry.

`kernels/motion.py` defines points, steps, cells and offsets.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenloom.actions.kernels import motion
from tokenloom.actions.kernels.motion import Floats, Integers
from tokenloom.actions.space import Component, dimensions, per_column
from tokenloom.core.errors import InputError, require

# The grid is this much finer than the tolerance allows, which leaves room for float rounding.
_MARGIN = 1 - 2.0**-10


class BadValue(InputError):
    """A bad value in one row of a batch. The caller, who knows the episode and frame, adds them to the message."""

    def __init__(self, row: int | np.integer, problem: str) -> None:
        super().__init__(problem)
        self.row = int(row)


@dataclass(frozen=True)
class CodecState:
    """The decoder's state for each chunk of a batch: its present point, and the step that took it there."""

    points: Floats
    steps: Integers

    def copy(self) -> "CodecState":
        return CodecState(self.points.copy(), self.steps.copy())

    def row(self, row: int) -> "CodecState":
        return CodecState(self.points[row : row + 1], self.steps[row : row + 1])


class Geometry:
    """The conversions for some components at one frame rate. `rate` is the codec's own rate, if it resamples."""

    def __init__(self, components: Sequence[Component], fps: float | None, rate: float | None) -> None:
        require(fps is None or 0 < fps < math.inf, f"fps must be above 0, not {fps}.")
        require(fps or not rate, "This codec resamples to its own rate, so it needs the data's fps.")
        self.components, self.fps = tuple(components), fps
        self.speedup = fps / rate if fps and rate else 1.0  # The data's frames in one frame of the codec.
        require(1e-6 <= self.speedup <= 1e6, f"The codec's rate, {rate}, is too far from the data's fps, {fps}.")
        self.points: dict[str, slice] = {}  # Each component's columns in a point.
        self.cells: dict[str, slice] = {}  # Each component's columns in a step.
        self._scales: dict[str, Floats] = {}
        axes: list[tuple[int, ...]] = []
        grid: list[float] = []
        origin: list[float] = []
        for c in components:
            require(fps or c.mode != "velocity", f"Component {c.name!r} is a velocity, so fps is needed.")
            self._scales[c.name] = np.array(per_column(c, "scale")) / (fps if fps and c.mode == "velocity" else 1)
            at, cell, relative = len(origin), len(grid), c.mode != "absolute"
            if c.kind == "rotation":  # The grid is √3 finer, as a cube's corner is √3 half-sides from its centre.
                axes.append((motion.LEFT if c.side == "left" else motion.RIGHT, at, cell, c.order, relative))
                grid += [2 * _MARGIN * per_column(c, "tolerance")[0] / math.sqrt(3)] * 3
                origin += [0, 0, 0, 1]
            else:
                kind = {"linear": motion.LINEAR, "angle": motion.ANGLE, "level": motion.LEVEL}[c.kind]
                axes += [(kind, at + i, cell + i, c.order, relative) for i in range(dimensions(c))]
                grid += [1.0 if c.levels else 2 * _MARGIN * tolerance for tolerance in per_column(c, "tolerance")]
                origin += [0] * dimensions(c)
            self.points[c.name], self.cells[c.name] = slice(at, len(origin)), slice(cell, len(grid))
        self.axes, self.grid, self.origin = np.array(axes, np.int64), np.array(grid), np.array(origin, float)
        self._columns = {c.name: np.array(c.columns) for c in components}
        self.relative = np.zeros(len(origin), bool)  # The columns of a point that are stored as deltas or velocities.
        for c in components:
            self.relative[self.points[c.name]] = c.mode != "absolute"

    def to_points(self, rows: Floats, only: Sequence[Component] | None = None, zeros_are_rest: bool = False) -> Floats:
        """Convert stored rows to physical units. Components outside `only` are not read, and stay at the origin.

        With `zeros_are_rest`, a rotation that is all zeros means the identity.
        """
        points = np.empty((len(rows), len(self.origin)))
        points[:] = self.origin
        for c in self.components if only is None else only:
            values = rows.take(self._columns[c.name], axis=1) * self._scales[c.name]
            if not np.isfinite(values).all():
                row, column = np.argwhere(~np.isfinite(values))[0]
                raise BadValue(row, f"column {c.columns[column]}: {values[row, column]} is not a finite number")
            if c.kind == "rotation":
                values = _quaternions(c, values, zeros_are_rest)
            elif c.kind == "level":
                values = _level_indices(c, values)
            points[:, self.points[c.name]] = values
        return points

    def from_points(self, points: Floats, width: int) -> Floats:
        """The inverse of `to_points`. Columns that belong to no component are NaN."""
        rows = np.full((len(points), width), np.nan)
        for c in self.components:
            values = points[:, self.points[c.name]]
            if c.kind == "rotation":
                from tokenloom.actions.geometry import rotations  # scipy is slow to import.

                values = rotations.from_quaternions(c, values)
            elif c.kind == "level":
                values = np.array(c.levels)[values.astype(np.intp)]
            rows[:, self._columns[c.name]] = values / self._scales[c.name]
        return rows

    def path(self, rows: Floats, offsets: Integers, starts: Floats) -> Floats:
        """The path that stored actions describe: for deltas and velocities, their integral."""
        points = self.to_points(rows)
        motion.integrate(self.axes, points, offsets, starts)
        return points

    def actions(self, path: Floats, offsets: Integers, starts: Floats, width: int) -> Floats:
        """The inverse of `path`."""
        if self.relative.any():
            path = np.where(self.relative, self.deltas(path, offsets, starts), path)
        return self.from_points(path, width)

    def deltas(self, path: Floats, offsets: Integers, starts: Floats) -> Floats:
        """The delta that leads to each point from the one before it."""
        before = np.empty_like(path)
        before[1:], before[offsets[:-1]] = path[:-1], starts
        return motion.changes(self.axes, before, path)

    def vectors(self, deltas: Floats) -> Floats:
        """Deltas in physical units, with a column for each cell."""
        return motion.as_vectors(self.axes, len(self.grid), deltas)

    def state(self, points: Floats, deltas: Floats | None) -> CodecState:
        """The state at these points, reached by these deltas in one frame of the data."""
        if deltas is None:
            return CodecState(points, np.zeros((len(points), len(self.grid)), np.int64))
        steps = np.rint(self.vectors(deltas) * self.speedup / self.grid)
        return CodecState(points, steps.clip(-motion.MAX_STEP, motion.MAX_STEP).astype(np.int64))

    def codec_offsets(self, offsets: Integers) -> Integers:
        """Convert offsets in frames of the data to offsets in frames of the codec."""
        if self.speedup == 1:
            return offsets
        return offsets_of(np.maximum(1, np.ceil(np.diff(offsets) / self.speedup - 1e-9)).astype(np.int64))

    def codec_frames(self, frames: int) -> int:
        """The length, in frames of the codec, of a chunk with this many frames of the data."""
        return int(self.codec_offsets(offsets_of([frames]))[1])

    def quantize(self, path: Floats, offsets: Integers, state: CodecState) -> Integers:
        """The cells of each chunk, in frames of the codec. `state` moves to the end of each."""
        coded = self.codec_offsets(offsets)
        if coded is not offsets:
            path = motion.resample(self.axes, path, offsets, state.points, coded)
        cells, row, axis = motion.quantize(self.axes, self.grid, path, coded, state.points, state.steps)
        if row >= 0:
            chunk, at = np.searchsorted(coded, row, side="right") - 1, self.axes[axis, motion.POINT]
            c = next(c for c in self.components if at < self.points[c.name].stop)
            frame = min(offsets[chunk] + int((row - coded[chunk]) * self.speedup), offsets[chunk + 1] - 1)
            column = c.columns[at - self.points[c.name].start]
            raise BadValue(frame, f"column {column}: the value is more than 2^31 tolerances away. Check its units")
        return cells

    def dequantize(self, cells: Integers, offsets: Integers, state: CodecState) -> Floats:
        """The decoded path, in frames of the data. `state` moves to the end of each chunk."""
        coded, starts = self.codec_offsets(offsets), state.points.copy()
        path = motion.dequantize(self.axes, self.grid, cells, coded, state.points, state.steps)
        return path if coded is offsets else motion.resample(self.axes, path, coded, starts, offsets)

    def errors(self, path: Floats, decoded: Floats) -> dict[str, Floats]:
        """For each component, the distances (frames, columns). A rotation has one column of geodesic angles."""
        gaps, errors = self.vectors(motion.changes(self.axes, path, decoded)), {}
        for c in self.components:
            gap = gaps[:, self.cells[c.name]]
            if c.kind == "level":
                true, ours = (np.array(c.levels)[p[:, self.points[c.name]].astype(np.intp)] for p in (path, decoded))
                gap = true - ours
            errors[c.name] = np.linalg.norm(gap, axis=1, keepdims=True) if c.kind == "rotation" else np.abs(gap)
        return errors


def offsets_of(lengths: Sequence[int] | Integers) -> Integers:
    """The offsets of a ragged batch: 0, and then the running sum of the lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def ragged_range(counts: Integers) -> tuple[Integers, Integers]:
    """Each i repeated counts[i] times, and beside it 0, 1, 2, ...: [2, 1] gives [0, 0, 1] and [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - offsets_of(counts)[owners]


def _quaternions(component: Component, values: Floats, zeros_are_rest: bool) -> Floats:
    from tokenloom.actions.geometry.rotations import degenerate, from_quaternions, to_quaternions

    if zeros_are_rest:
        values[~values.any(axis=1)] = from_quaternions(component, np.array([[0.0, 0, 0, 1]]))
    if (bad := degenerate(component, values)).any():
        raise BadValue(bad.argmax(), f"columns {list(component.columns)}: {values[bad.argmax()]} is not a rotation")
    return to_quaternions(component, values)


def _level_indices(component: Component, values: Floats) -> Floats:
    """The index of the level that is nearest to each value. A value that is far from all of them is refused."""
    levels = np.array(component.levels)
    distances = np.abs(values[..., None] - levels)
    slack = np.diff(np.sort(levels)).min() / 4 if component.tolerance is None else per_column(component, "tolerance")
    if (far := distances.min(axis=-1) > slack).any():
        row, column = np.argwhere(far)[0]
        raise BadValue(
            row,
            f"column {component.columns[column]}: {values[row, column]:g} is far from each of the levels "
            f"{list(component.levels)}. Correct the levels, or make a continuous gripper linear",
        )
    return distances.argmin(axis=-1).astype(np.float64)
