"""The proprioceptive state: joint positions, poses, and any other numbers that the robot or simulator reports."""

import numpy as np

from tokenloom.actions.kernels.motion import Floats
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.normalize import Statistics


def state_readings(robot: Robot, states: Floats) -> Floats:
    """States (..., S) with each angle replaced by its sine, followed by the angles' cosines and the offsets."""
    angles = np.array(robot.settings.angles, int)
    first, second = np.array(robot.settings.offsets, int).reshape(-1, 2).T
    radians = states[..., angles]
    rows = np.concatenate([states, np.cos(radians), states[..., first] - states[..., second]], axis=-1)
    rows[..., angles] = np.sin(radians)
    return rows


class StateEncoder:
    """Turns a history of one robot's states into a row of features for each frame."""

    def __init__(self, robot: Robot, statistics: Statistics) -> None:
        self._robot, self._statistics = robot, statistics
        self.width = 2 * len(statistics.readings.gains) + 1
        gains = np.array(statistics.readings.gains[: robot.state_width])
        self.half_ranges = np.divide(1, gains, out=np.zeros_like(gains), where=gains > 0)
        """Half the range of each state column: the unit of state noise. An angle has its sine's, which is about 1."""

    def __call__(self, states: Floats) -> Floats:
        """(..., history, S) to (..., history, width).

        A row holds the normalized readings, their change since the frame before, and 1 if there is such a frame.
        """
        readings, count = self._statistics.readings(state_readings(self._robot, states)), self.width // 2
        rows = np.zeros((*readings.shape[:-1], self.width))
        rows[..., :count] = readings
        rows[..., 1:, count:-1] = self._statistics.changes(readings[..., 1:, :] - readings[..., :-1, :])
        rows[..., 1:, -1] = 1
        return rows
