"""The last check on a command that was planned several frames ago, against the state of this very frame."""

from collections import Counter

import numpy as np

from tokenloom.actions.kernels.motion import Floats
from tokenloom.inference.policy.interventions import intervene
from tokenloom.robot.safety import Limits


class Guard:
    """Stands between the planner and one robot, for one episode. Call `observe` and then `check` at each frame."""

    def __init__(self, limits: Limits, counts: Counter[str]) -> None:
        self._limits, self._robot, self._counts = limits, limits.robot, counts
        self.has_ended = False
        """Whether the episode only waits for the rest of its batch, so that its commands are not executed."""
        self._sent: Floats | None = None  # The last command, unless the arm has been moved since.
        self._state = np.empty(0)
        self._pose: Floats | None = None  # The latest that was believed, as a point.
        self._is_blind = False  # Whether the latest state was a failed reading.

    def observe(self, state: Floats) -> bool:
        """Returns whether someone else has moved the arm, so that what was planned no longer starts from it."""
        reading, strayed = self._limits.read(state), False
        if self._sent is not None and self._pose is not None and reading.pose is not None:
            expected = np.concatenate([self._pose, self._point(self._sent)])
            strayed = bool(len(self._limits.strayed_cells(reading.pose, expected)))
        self._is_blind = reading.has_failed(strayed)
        if self._is_blind:
            return False
        self._state, self._pose = state, reading.pose
        if strayed:
            self._sent = None
        return strayed

    def check(self, planned: Floats) -> Floats:
        """The command to send in place of the `planned` one. A first command was planned from this state already."""
        if self._sent is None or not self._limits.enabled:
            self._sent = planned
        elif self._is_blind:
            self._sent = self._robot.holding(self._sent)
        else:
            self._sent = self._held_back(self._fenced(planned), self._sent)
        return self._sent

    def _fenced(self, planned: Floats) -> Floats:
        """Stop the deltas and velocities that would drive the robot further out of its range."""
        if outward := self._limits.outward_columns(planned, self._state):
            self._intervene("range", ", ".join(map(self._robot.column_name, outward)))
            planned = planned.copy()
            planned[outward] = 0
        return planned

    def _held_back(self, planned: Floats, last: Floats) -> Floats:
        """A command between the two, within the lead of the pose if possible, and always within a step of the last."""
        limits, robot = self._limits, self._robot
        if not robot.anchored:
            return planned
        wanted, sent = self._point(planned), self._point(last)
        point = (
            wanted if self._pose is None else limits.within(wanted, self._pose, -limits.leads[0], limits.leads[0])[0]
        )
        move = robot.geometry.between(sent, wanted)[0]
        point, _ = limits.within(point, sent, np.minimum(move, 0), np.maximum(move, 0))
        point, slowed = limits.within(point, sent, -limits.steps, limits.steps)
        cells = np.flatnonzero(np.abs(robot.geometry.between(point, wanted)[0]) > 1e-6 * robot.geometry.grid)
        if not len(cells):
            return planned
        names = ", ".join(robot.column_name(robot.geometry.cell_columns[cell]) for cell in cells)
        self._intervene("step" if len(slowed) else "lead", names)
        return robot.command(point).clip(*robot.limits)

    def _intervene(self, kind: str, detail: str) -> None:
        if not self.has_ended:
            intervene(self._counts, kind, detail)

    def _point(self, command: Floats) -> Floats:
        """A level may have been clipped on its way out, so the nearest is taken."""
        return self._robot.points(self._robot.with_levels(command, command)[None])
