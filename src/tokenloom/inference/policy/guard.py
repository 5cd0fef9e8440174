"""The last check on a command that was planned several frames ago, against the pose of this very frame."""

from collections import Counter

import numpy as np

from tokenloom.actions.kernels.motion import Floats
from tokenloom.inference.policy.interventions import intervene
from tokenloom.robot.safety import Limits


def held_back(limits: Limits, counts: Counter[str], planned: Floats, last: Floats, state: Floats) -> Floats:
    """The `planned` command, within a step of the `last` one that was sent, and within the lead of the pose.

    The result always lies between the two commands. So a failed reading can stop the arm, but never move it.
    """
    robot = limits.robot
    if not limits.enabled or not robot.anchored:
        return planned
    commands = np.array([robot.with_levels(command, command) for command in (planned, last)])
    wanted, sent = np.split(robot.points(commands), 2)
    point, slowed = limits.within(wanted, sent, -limits.steps, limits.steps)
    if (pose := limits.read(state).pose) is not None:
        point, _ = limits.within(point, pose, -limits.leads[0], limits.leads[0])
    move = robot.geometry.between(sent, wanted)[0]
    point, _ = limits.within(point, sent, np.minimum(move, 0), np.maximum(move, 0))
    cells = np.flatnonzero(np.abs(robot.geometry.between(point, wanted)[0]) > 1e-6 * robot.geometry.grid)
    if not len(cells):
        return planned
    names = ", ".join(robot.column_name(robot.geometry.cell_columns[cell]) for cell in cells)
    intervene(counts, "step" if len(slowed) else "lead", names)
    return robot.command(point).clip(*robot.limits)
