"""The safety limits of one robot: where its commands may lie, and which states it knows.

They are the envelope of the demonstrations plus a margin, as far as the settings do not say otherwise. They hold no
state: `inference/policy/controller.py` applies them to an episode.
"""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.actions.kernels.motion import ANGLE, LINEAR, Floats
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.envelope import Envelope

_MARGIN = 0.05
_UNFAMILIAR = 0.25  # A state is unfamiliar if it lies this share of a column's range outside that range.
_DEPARTURE = 0.06  # A robot has left a pose when its joints have on average moved by this share of their ranges.
_REMOTE = 1  # An arm does not suddenly get this many times the widest range away, though it may begin there.
_IMPLAUSIBLE = 5  # A pose this many times the widest range away is no pose, but a failed reading.


@dataclass(frozen=True)
class Reading:
    state: Floats
    """If the state is not plausible, the nearest one inside the training data."""
    pose: Floats | None
    """The point (1, P) of the measured pose, or None if no limit depends on one."""
    unfamiliar: str | None
    """Names a column that lies far outside the training data, if any does."""
    is_remote: bool = False
    is_plausible: bool = True

    def has_failed(self, strayed: bool) -> bool:
        """Whether this is no true pose. `strayed` says that no command has sent the arm there."""
        return not self.is_plausible or (strayed and self.is_remote)


class Limits:
    """Bounds are vectors in physical units, with a number for each cell of the codec."""

    def __init__(self, robot: Robot, envelope: Envelope) -> None:
        self.robot = robot
        self.envelope = envelope
        settings = robot.settings
        geometry = robot.geometry
        self.enabled = settings.safety is not False
        margin = _MARGIN if settings.margin is None else settings.margin
        tolerance = geometry.grid / 2

        self._center = np.array([envelope.center])
        room = margin * np.subtract(envelope.high, envelope.low) + tolerance
        # A delta or a velocity may always be 0, even if the demonstrations never stopped.
        rest = np.where(robot.anchored_cells, envelope.low, geometry.between(self._center, geometry.origin[None])[0])
        self._low = np.minimum(envelope.low - room, rest)
        self._high = np.maximum(envelope.high + room, rest)

        # Decoding and smoothing may each be off by a tolerance.
        steps, leads = ((1 + margin) * np.array(each) + 2 * tolerance for each in (envelope.steps, envelope.leads))
        straying = np.minimum(leads[0], 3 * steps + np.abs(envelope.offsets))
        self.straying = np.where(robot.measured_cells, straying, np.inf)
        """An arm that moves this far from all that it was told has been moved by someone else."""
        if settings.max_step:
            steps = self._in_cells(settings.max_step)
        if settings.max_lead:
            leads = np.broadcast_to(self._in_cells(settings.max_lead), leads.shape)
        self.steps = np.where(robot.anchored_cells, steps, np.inf)
        self.leads = np.where(robot.measured_cells, leads, np.inf)

        low, high = self._state_range = np.array(envelope.state_low), np.array(envelope.state_high)
        spans = high - low
        self._fence = low - margin * spans, high + margin * spans
        # A column that hardly moves is measured against the others, since its own range is only noise.
        self._scales = np.maximum(spans, 0.1 * np.median(spans) if len(spans) else 0) + 1e-3 * np.abs(high) + 1e-9
        self._pose_columns = [robot.matching[column] for column in robot.measured]
        self._driven = [(column, state) for column, state in enumerate(envelope.drives) if state >= 0]
        moved = [*self._pose_columns, *(state for _, state in self._driven)] or range(robot.state_width)
        self._moving = [column for column in moved if spans[column] > self._scales[column] / 2]

    def looking_ahead(self) -> "Limits":
        """These limits for planning frames whose lead is checked again when they are due.

        A `robot.max_lead` is then counted from where the arm may have got to by each frame, as the demonstrated one is.
        """
        limits, leads = copy.copy(self), np.array(self.envelope.leads)
        if self.robot.settings.max_lead:
            limits.leads = self.leads + (leads - leads[0])
        return limits

    def within_range(self, point: Floats) -> tuple[Floats, NDArray[np.intp]]:
        """The nearest point (1, P) inside the range, and the cells that had to move."""
        return self.within(point, self._center, self._low, self._high)

    def within(self, point: Floats, origin: Floats, low: Floats, high: Floats) -> tuple[Floats, NDArray[np.intp]]:
        """The nearest point (1, P) whose vector from `origin` lies within bounds, and the cells that had to move."""
        vector = self.robot.geometry.between(origin, point)
        bounded = np.minimum(np.maximum(vector, low), high)
        cells = np.flatnonzero(np.abs(bounded - vector)[0] > 1e-9 * self.robot.geometry.grid)
        if not len(cells):
            return point, cells
        # The move begins at the point, so that it keeps its levels, and its bits in the cells that stay.
        target = self.robot.geometry.moved(origin, bounded)
        return self.robot.geometry.moved(point, self.robot.geometry.between(point, target)), cells

    def strayed_cells(self, pose: Floats, expected: Floats) -> NDArray[np.intp]:
        """The cells in which a pose (1, P) lies well beyond all the points (N, P) that the arm was at or sent to."""
        vectors = self.robot.geometry.between(pose, expected)
        return np.flatnonzero(np.maximum(vectors.min(axis=0), -vectors.max(axis=0)) > self.straying)

    def pressing(self, earlier: Floats | None, pose: Floats, command: Floats) -> Floats:
        """For each cell, the direction in which a command has its full lead over a pose that has not moved, or 0."""
        geometry, lead = self.robot.geometry, self.leads[0]
        if earlier is None:
            return np.zeros(len(lead))
        gap = geometry.between(pose, self.robot.points(command[None]))[0]
        moved = geometry.between(earlier, pose)[0]
        return np.sign(gap) * ((np.abs(gap) > 0.9 * lead) & (np.abs(moved) < 0.25 * lead))

    def describe(self) -> dict[str, Any]:
        """The names of the columns, and each action column's limits in stored units, or None where it has none."""
        robot, geometry = self.robot, self.robot.geometry
        low, high = (each.copy() for each in robot.limits)
        step, lead = np.full((2, robot.space.width), np.inf)
        for kind, point, cell, _, _ in geometry.axes:
            if self.enabled and kind in (LINEAR, ANGLE):
                column = geometry.cell_columns[cell]
                unit = robot.scales[column]
                step[column], lead[column] = self.steps[cell] / abs(unit), self.leads[0, cell] / abs(unit)
                if kind == LINEAR:
                    ends = (self._center[0, point] + np.array([self._low[cell], self._high[cell]])) / unit
                    low[column], high[column] = np.sort(ends).clip(low[column], high[column])
        limits = {"low": low, "high": high, "max_step": step, "max_lead": lead}
        return {
            "actions": list(map(robot.column_name, range(robot.space.width))),
            "states": list(map(robot.state_name, range(robot.state_width))),
            **{name: [n if math.isfinite(n) else None for n in values.tolist()] for name, values in limits.items()},
        }

    def outward_columns(self, command: Floats, state: Floats) -> list[int]:
        """The deltas and velocities of a command that would drive a state column further out of its range."""
        low, high = self._fence
        return [
            column
            for column, driven in self._driven
            if (state[driven] > high[driven] and command[column] > 0)
            or (state[driven] < low[driven] and command[column] < 0)
        ]

    def read(self, state: Floats) -> Reading:
        """Judge a state. One whose pose is not valid, such as a quaternion of zeros, is refused."""
        low, high = self._state_range
        nearest = state.clip(low, high)
        outside, unfamiliar = np.abs(state - nearest), None
        if len(columns := np.flatnonzero(outside > _UNFAMILIAR * self._scales)):
            column = int(columns[(outside / self._scales)[columns].argmax()])
            span = f"{low[column]:.4g} to {high[column]:.4g}"
            unfamiliar = f"{self.robot.state_name(column)} is {state[column]:.4g}, where that spans {span}"
        if not self.enabled or not self.robot.measured:
            return Reading(state, None, unfamiliar)
        ranges_away = outside[self._pose_columns].max() / self._scales[self._pose_columns].max()
        state = nearest if ranges_away > _IMPLAUSIBLE else state
        pose = self.robot.with_pose(self.robot.geometry.zero_action, state)
        point = self.robot.points(pose[None], "The observation's pose")
        return Reading(state, point, unfamiliar, ranges_away > _REMOTE, ranges_away <= _IMPLAUSIBLE)

    def has_left(self, home: Floats, state: Floats) -> bool:
        """Whether the robot has moved away from a state. That is taken for granted if no column could show it."""
        shares = (np.abs(state - home) / self._scales)[self._moving]
        return not len(shares) or bool(shares.mean() > _DEPARTURE)

    def _in_cells(self, values: tuple[float, ...]) -> Floats:
        return np.abs(np.array(values) * self.robot.scales)[self.robot.geometry.cell_columns]
