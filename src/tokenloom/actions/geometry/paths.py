"""Conversions between actions in stored units, paths in physical units, and the integer cells that tokens carry.

`kernels/motion.py` defines points, steps, cells and offsets.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenloom.actions.kernels import motion
from tokenloom.actions.kernels.motion import Floats, Integers
from tokenloom.actions.space import ActionSpace, Arm, Component, arms_of, dimensions, per_column
from tokenloom.core.errors import InputError, require

Boundary = dict[str, Floats]
"""What the codec must know of the motion before each chunk, as (chunks, D) arrays: `current_state` if the space has
absolute components, and `previous_first_order` if it has second-order ones."""
Names = Sequence[tuple[str, int]]
"""For error messages: each chunk's name, and the number of its first frame. Without them, chunks are numbered."""

# The grid is this much finer than the tolerance allows, which leaves room for float rounding.
_MARGIN = 1 - 2.0**-10


class _BadValue(Exception):
    """A bad value, raised with its row in a batch and the problem. Callers turn the row into a chunk and a frame."""


@dataclass(frozen=True)
class CodecState:
    """The decoder's state for each chunk of a batch: its present point, and the step that took it there."""

    points: Floats
    steps: Integers

    def copy(self) -> "CodecState":
        return CodecState(self.points.copy(), self.steps.copy())

    @classmethod
    def joined(cls, states: Sequence["CodecState"]) -> "CodecState":
        return cls(np.concatenate([each.points for each in states]), np.concatenate([each.steps for each in states]))

    def row(self, row: int) -> "CodecState":
        return CodecState(self.points[row : row + 1], self.steps[row : row + 1])


class Geometry:
    """The conversions for a space, or for one arm of it, at `fps`. `rate` is the codec's own rate, if it resamples."""

    def __init__(self, space: ActionSpace, fps: float | None, rate: float | None, arm: Arm | None = None) -> None:
        require(fps is None or 0 < fps < math.inf, f"fps must be above 0, not {fps}.")
        require(fps or not rate, "This codec resamples to its own rate, so it needs the data's fps.")
        self.space, self.components, self.fps = space, (arm or space).components, fps
        self.arms = (arm,) if arm else arms_of(space)
        self.speedup = fps / rate if fps and rate else 1.0  # The data's frames in one frame of the codec.
        require(1e-6 <= self.speedup <= 1e6, f"The codec's rate, {rate}, is too far from the data's fps, {fps}.")
        self.points: dict[str, slice] = {}  # Each component's columns in a point.
        self.cells: dict[str, slice] = {}  # Each component's columns in a step.
        self._scales: dict[str, Floats] = {}
        axes: list[tuple[int, ...]] = []
        grid: list[float] = []
        origin: list[float] = []
        for c in self.components:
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
        self.axes = np.array(axes, np.int64)
        self.grid = np.array(grid)
        self.origin = np.array(origin, float)
        self._columns = {c.name: np.array(c.columns) for c in self.components}
        self.cell_columns = [column for c in self.components for column in c.columns[: dimensions(c)]]
        """For each cell, the action column that messages name for it."""
        # The columns of a point that are stored as deltas or velocities.
        widths = np.diff(self.axes[:, motion.POINT], append=len(origin))
        self._relative = np.repeat(self.axes[:, motion.RELATIVE] > 0, widths)

    def _to_points(self, rows: Floats, only: Sequence[Component], zeros_are_rest: bool = False) -> Floats:
        """Convert stored rows to physical units. Components outside `only` are not read, and stay at the origin.

        With `zeros_are_rest`, a rotation that is all zeros means the identity.
        """
        points = self.origin[None].repeat(len(rows), axis=0)
        for c in only:
            values = rows.take(self._columns[c.name], axis=1) * self._scales[c.name]
            if not np.isfinite(values).all():
                row, column = np.argwhere(~np.isfinite(values))[0]
                raise _BadValue(row, f"column {c.columns[column]}: {values[row, column]} is not a finite number")
            if c.kind == "rotation":
                values = _quaternions(c, values, zeros_are_rest)
            elif c.kind == "level":
                values = _level_indices(c, values)
            points[:, self.points[c.name]] = values
        return points

    def _from_points(self, points: Floats) -> Floats:
        """The inverse of `_to_points`. Columns that belong to no component are NaN."""
        rows = np.full((len(points), self.space.width), np.nan)
        for c in self.components:
            values = points[:, self.points[c.name]]
            if c.kind == "rotation":
                from tokenloom.actions.geometry import rotations  # scipy is slow to import.

                values = rotations.from_quaternions(c, values)
            elif c.kind == "level":
                values = np.array(c.levels)[values.astype(np.intp)]
            rows[:, self._columns[c.name]] = values / self._scales[c.name]
        return rows

    @cached_property
    def zero_action(self) -> Floats:
        """The action at the origin: no motion in its relative columns, and no rotation."""
        return self._from_points(self.origin[None])[0]

    def path(self, rows: Floats, offsets: Integers, starts: Floats, names: Names = ()) -> Floats:
        """The path that stored actions describe: for deltas and velocities, their integral."""
        try:
            points = self._to_points(rows, self.components)
        except _BadValue as error:
            raise _located(offsets, names, *error.args) from None
        motion.integrate(self.axes, points, offsets, starts)
        return points

    def actions(self, path: Floats, offsets: Integers, starts: Floats) -> Floats:
        """The inverse of `path`."""
        if self._relative.any():
            path = np.where(self._relative, self.deltas(path, offsets, starts), path)
        return self._from_points(path)

    def deltas(self, path: Floats, offsets: Integers, starts: Floats) -> Floats:
        """The delta that leads to each point from the one before it."""
        before = np.empty_like(path)
        before[1:], before[offsets[:-1]] = path[:-1], starts
        return motion.changes(self.axes, before, path)

    def vectors(self, deltas: Floats) -> Floats:
        """Deltas in physical units, with a column for each cell."""
        return motion.as_vectors(self.axes, len(self.grid), deltas)

    def between(self, starts: Floats, ends: Floats) -> Floats:
        """The vectors (N, cells) from points (N, P) to points (N, P), the shorter way round. One may have one row."""
        count = max(len(starts), len(ends))
        starts, ends = (each if len(each) == count else each.repeat(count, axis=0) for each in (starts, ends))
        return self.vectors(motion.changes(self.axes, starts, ends))

    def moved(self, points: Floats, vectors: Floats) -> Floats:
        """The inverse of `between`: the points (N, P) that `vectors` (N, cells) lead to."""
        return motion.moved(self.axes, points, vectors)

    def steps(self, deltas: Floats) -> Integers:
        """Round the deltas of one frame of the data to steps of one frame of the codec."""
        steps = np.rint(self.vectors(deltas) * self.speedup / self.grid)
        return steps.clip(-motion.MAX_STEP, motion.MAX_STEP).astype(np.int64)

    def initial_state(self, count: int, boundary: Boundary, names: Names = ()) -> CodecState:
        """The decoder's state before each of `count` chunks."""
        anchored = [c for c in self.components if c.mode == "absolute" and c.kind != "level"]
        key = "current_state"
        steps = np.zeros((count, len(self.grid)), np.int64)
        try:
            points = self._to_points(boundary.get(key, np.empty((count, 0))), anchored)
            if second_order := [c for c in self.components if c.order == 2]:
                key = "previous_first_order"
                steps = self.steps(self._to_points(boundary[key], second_order, zeros_are_rest=True))
        except _BadValue as error:
            row, problem = error.args
            raise InputError(f"{names[row][0] if names else f'Chunk {row}'}: {key}, {problem}.") from None
        return CodecState(points, steps)

    def boundary_after(self, rows: Floats, offsets: Integers, starts: Floats, names: Names = ()) -> Boundary:
        """The boundary of the chunk that follows each of these chunks of actions."""
        path = self.path(rows, offsets, starts, names)
        last = offsets[1:] - 1
        boundary = {}
        if self.space.needs_state:
            boundary["current_state"] = self._from_points(path[last])
        if self.space.needs_previous:
            boundary["previous_first_order"] = self._from_points(self.deltas(path, offsets, starts)[last])
        return boundary

    def codec_offsets(self, offsets: Integers) -> Integers:
        """Convert offsets in frames of the data to offsets in frames of the codec."""
        if self.speedup == 1:
            return offsets
        return offsets_of(np.maximum(1, np.ceil(np.diff(offsets) / self.speedup - 1e-9)).astype(np.int64))

    def codec_frames(self, frames: int) -> int:
        """The length, in frames of the codec, of a chunk with this many frames of the data."""
        return int(self.codec_offsets(offsets_of([frames]))[1])

    def quantize(self, path: Floats, offsets: Integers, state: CodecState, names: Names = ()) -> Integers:
        """The cells of each chunk, in frames of the codec. `state` moves to the end of each."""
        coded = self.codec_offsets(offsets)
        if coded is not offsets:
            path = motion.resample(self.axes, path, offsets, state.points, coded)
        cells, row, axis = motion.quantize(self.axes, self.grid, path, coded, state.points, state.steps)
        if row >= 0:
            chunk = chunk_of(coded, row)
            column = self.cell_columns[self.axes[axis, motion.CELL]]
            frame = min(offsets[chunk] + int((row - coded[chunk]) * self.speedup), offsets[chunk + 1] - 1)
            problem = f"column {column}: the value is more than 2^31 tolerances away. Check its units"
            raise _located(offsets, names, frame, problem)
        return cells

    def dequantize(self, cells: Integers, offsets: Integers, state: CodecState) -> Floats:
        """The decoded path, in frames of the data. `state` moves to the end of each chunk."""
        coded, starts = self.codec_offsets(offsets), state.points.copy()
        path = motion.dequantize(self.axes, self.grid, cells, coded, state.points, state.steps)
        return path if coded is offsets else motion.resample(self.axes, path, coded, starts, offsets)

    def errors(self, path: Floats, decoded: Floats) -> dict[str, Floats]:
        """For each component, the distances (frames, columns). A rotation has one column of geodesic angles."""
        gaps, errors = self.between(path, decoded), {}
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


def chunk_of(offsets: Integers, row: int) -> int:
    """The chunk of a ragged batch that holds this row."""
    return int(np.searchsorted(offsets, row, side="right")) - 1


def ragged_range(counts: Integers) -> tuple[Integers, Integers]:
    """Each i repeated counts[i] times, and beside it 0, 1, 2, ...: [2, 1] gives [0, 0, 1] and [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - offsets_of(counts)[owners]


def _located(offsets: Integers, names: Names, row: int, problem: str) -> InputError:
    """The error for a problem in one row of a ragged batch, with the row's chunk and frame."""
    chunk = chunk_of(offsets, row)
    name, first = names[chunk] if names else (f"Chunk {chunk}", 0)
    return InputError(f"{name}, frame {first + row - offsets[chunk]}, {problem}.")


def _quaternions(component: Component, values: Floats, zeros_are_rest: bool) -> Floats:
    from tokenloom.actions.geometry.rotations import degenerate, from_quaternions, to_quaternions

    if zeros_are_rest:
        values[~values.any(axis=1)] = from_quaternions(component, np.array([[0.0, 0, 0, 1]]))
    if (bad := degenerate(component, values)).any():
        raise _BadValue(bad.argmax(), f"columns {list(component.columns)}: {values[bad.argmax()]} is not a rotation")
    return to_quaternions(component, values)


def _level_indices(component: Component, values: Floats) -> Floats:
    """The index of the level that is nearest to each value. A value that is far from all of them is refused."""
    levels = np.array(component.levels)
    distances = np.abs(values[..., None] - levels)
    slack = np.diff(np.sort(levels)).min() / 4 if component.tolerance is None else per_column(component, "tolerance")
    if (far := distances.min(axis=-1) > slack).any():
        row, column = np.argwhere(far)[0]
        problem = f"{values[row, column]:g} is far from each of the levels {list(component.levels)}"
        advice = "Correct the levels, or make a continuous gripper linear"
        raise _BadValue(row, f"column {component.columns[column]}: {problem}. {advice}")
    return distances.argmin(axis=-1).astype(np.float64)
