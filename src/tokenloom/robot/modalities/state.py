"""The proprioceptive state: joint positions, poses, and any other numbers that the robot or simulator reports."""

import numpy as np

from tokenloom.actions.kernels.motion import Floats
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.statistics import Statistics


class StateEncoder:
    """Turns a history of one robot's states into a row of features for each frame."""

    def __init__(self, robot: Robot, statistics: Statistics) -> None:
        self._robot, self._statistics = robot, statistics
        self.width = 2 * len(statistics.readings.gains) + 1
        self.half_ranges = statistics.readings.extent()[1][: robot.state_width]
        """Half the range of each state column: the unit of state noise. An angle has its sine's, which is about 1."""

    def __call__(self, states: Floats, hidden: bool = False) -> Floats:
        """(..., history, S) to (..., history, width).

        A row holds the normalized readings, their change since the frame before, and 1 if there is such a frame.
        A `hidden` state is zeros, and then -1.
        """
        rows = np.zeros((*states.shape[:-1], self.width))
        if hidden:
            rows[..., -1] = -1
            return rows
        readings = self._statistics.readings(self._robot.readings(states))
        count = self.width // 2
        rows[..., :count] = readings
        rows[..., 1:, count:-1] = self._statistics.changes(readings[..., 1:, :] - readings[..., :-1, :])
        rows[..., 1:, -1] = 1
        return rows
