"""The numbers that a policy sees: its observations, and the cursor of the chunk that it is writing.

This is the one way in for observations. Camera features would be further columns of `observe`.
"""

from dataclasses import dataclass

import numpy as np

from tokenloom.actions import parse
from tokenloom.actions.coder import Coder
from tokenloom.actions.motion import Floats, Integers
from tokenloom.actions.space import per_column
from tokenloom.robot.embodiment import Robot

_CLIP = 4.0


@dataclass(frozen=True)
class Scaling:
    """Takes the bulk of each column to ±1. A constant column becomes 0, and nothing goes far beyond."""

    centers: tuple[float, ...]
    gains: tuple[float, ...]

    @classmethod
    def of(cls, rows: Floats) -> "Scaling":
        low, high = np.quantile(rows, [0.005, 0.995], axis=0, method="nearest")
        rare = low == high  # Such as a gripper that closes once.
        low, high = np.where(rare, rows.min(axis=0), low), np.where(rare, rows.max(axis=0), high)
        half = np.maximum((high - low) / 2, 1e-3 * np.maximum(high, -low))
        gains = np.divide(1, half, out=np.zeros_like(half), where=high - low > 1e-9)
        return cls(tuple(((low + high) / 2).tolist()), tuple(gains.tolist()))

    def __call__(self, rows: Floats) -> Floats:
        return np.minimum(np.maximum((rows - self.centers) * self.gains, -_CLIP), _CLIP)


@dataclass(frozen=True)
class Statistics:
    """What a robot's training episodes are like."""

    readings: Scaling
    changes: Scaling
    points: Scaling
    max_step: tuple[float, ...]
    max_tokens: int


def readings(robot: Robot, states: Floats) -> Floats:
    """States (..., S) with angles as sines, then their cosines, then the offsets."""
    angles = np.array(robot.settings.angles, int)
    first, second = np.array(robot.settings.offsets, int).reshape(-1, 2).T
    turned = states[..., angles]
    rows = np.concatenate([states, np.cos(turned), states[..., first] - states[..., second]], axis=-1)
    rows[..., angles] = np.sin(turned)
    return rows


class Features:
    """Of one robot."""

    def __init__(self, robot: Robot, statistics: Statistics, coder: Coder) -> None:
        self.robot, self.statistics, self.coder = robot, statistics, coder
        geometry, (arms, dims) = coder.geometry, coder.arms.columns.shape
        arm, dim = np.nonzero(coder.arms.columns >= 0)
        order = np.argsort(coder.arms.columns[arm, dim])
        self._steps = (arm * (parse.STEPS + 2 * dims) + parse.STEPS + dim)[order]  # In a flat cursor, by cell.
        self._totals, self._phases = self._steps + dims, np.eye(dims)
        # Each absolute number: its action column, its place in a point, its cell and its scale.
        plain = [
            (column, geometry.points[c.name].start + i, geometry.cells[c.name].start + i, per_column(c, "scale")[i])
            for c in robot.space.components
            if (c.kind, c.mode) == ("linear", "absolute")
            for i, column in enumerate(c.columns)
        ]
        self._points, self._cells = (np.array([each[i] for each in plain], int) for i in (1, 2))
        # The cursor sees its distance from each state column that matches an action, or is offset from one.
        gaps = [
            (source, at, cell, scale)
            for column, at, cell, scale in plain
            if (own := robot.matching[column]) >= 0
            for source in (own, *(first for first, second in robot.settings.offsets if second == own))
        ]
        self._sources, self._targets, cells = (np.array([each[i] for each in gaps], int) for i in range(3))
        self._gap_scales, self._gap_grid = np.array([each[3] for each in gaps]), geometry.grid[cells]
        self.observation_width = 2 * len(statistics.readings.gains) + 1
        self.cursor_width = 2 * len(geometry.grid) + len(geometry.origin) + len(gaps) + arms * (dims + 3)

    def is_sound(self) -> bool:
        """Whether what a file says of the robot fits together: each column exists, and each list has its length."""
        robot, own, stats, geometry = self.robot, self.robot.settings, self.statistics, self.coder.geometry
        count, states = robot.state_width + len(own.angles) + len(own.offsets), range(robot.state_width)
        widths = (stats.readings, count), (stats.changes, count), (stats.points, len(geometry.origin))
        return (
            all(len(scaling.centers) == len(scaling.gains) == width for scaling, width in widths)
            and all(column in states for columns in (own.angles, *own.offsets) for column in columns)
            and all(column == -1 or column in states for column in (*own.anchor, *robot.matching))
            and len(robot.matching) == len(stats.max_step) == robot.space.width >= len(own.anchor)
            and 0 < stats.max_tokens <= 64 * self.coder.horizon * self.coder.arms.columns.size
        )

    def observe(self, states: Floats) -> Floats:
        """(..., history, S) to the scaled readings, their change since the frame before, and whether there is one."""
        now, width = self.statistics.readings(readings(self.robot, states)), self.observation_width // 2
        seen = np.zeros((*now.shape[:-1], self.observation_width))
        seen[..., :width] = now
        seen[..., 1:, width:-1] = self.statistics.changes(now[..., 1:, :] - now[..., :-1, :])
        seen[..., 1:, -1] = 1
        return seen

    def cursor(self, states: Floats, anchors: Floats, cursors: Integers) -> Floats:
        """For each cursor: the last step, the way come, the place reached, and the next cell. The rest broadcast."""
        flat, dims = cursors.reshape(len(cursors), -1), self.coder.arms.dims
        totals, positions = flat[:, self._totals], cursors[..., parse.POSITION]
        reached = anchors + np.zeros((len(cursors), 1))
        reached[:, self._points] += totals[:, self._cells] * self.coder.geometry.grid[self._cells]
        gaps = (states[..., self._sources] * self._gap_scales - reached[:, self._targets]) / self._gap_grid
        moves = np.arcsinh(np.hstack([flat[:, self._steps], totals, gaps, cursors[..., parse.PENDING]])) / 2
        frames = positions // dims
        progress = [2 * frames / self.coder.horizon - 1, 0.5**frames]
        phases = self._phases[positions % dims].reshape(len(cursors), -1)
        return np.hstack([moves.clip(-_CLIP, _CLIP), self.statistics.points(reached), phases, *progress])
