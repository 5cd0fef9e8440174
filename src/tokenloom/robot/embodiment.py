"""An embodiment: one robot of a policy, and where its action chunks start and end, in training and acting alike."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tokenloom.actions.geometry.paths import Boundary, Geometry
from tokenloom.actions.kernels.motion import Floats, Integers
from tokenloom.actions.space import ActionSpace, per_column
from tokenloom.core.errors import InputError, require
from tokenloom.robot.config import RobotConfig


@dataclass(frozen=True)
class Robot:
    """An embodiment: a robot's action space, the width of its state, and how the two relate."""

    settings: RobotConfig
    """The resolved settings: they have a name, the data's frame rate if it is known, and state columns as numbers."""
    asked: RobotConfig
    """The settings as the user gave them, for comparison with those of a later run."""
    space: ActionSpace
    state_width: int
    matching: tuple[int, ...]
    """For each action column, the state column that measures the same thing, or -1."""
    action_names: tuple[str, ...] | None = None
    state_names: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        width = self.space.width
        for name in ("low", "high", "max_step", "max_lead"):
            count = len(getattr(self.settings, name))
            require(count in (0, 1, width), f"robot.{name} needs 1 or {width} numbers, not {count}.")
        require(np.all(np.less_equal(*self.limits)), "robot.low cannot be above robot.high.")

    @property
    def name(self) -> str:
        assert self.settings.name is not None
        return self.settings.name

    def column_name(self, column: int) -> str:
        return self.action_names[column] if self.action_names else f"action {column}"

    def state_name(self, column: int) -> str:
        return self.state_names[column] if self.state_names else f"state {column}"

    @cached_property
    def limits(self) -> tuple[Floats, Floats]:
        """The lowest and the highest action, in stored units."""
        low = np.full(self.space.width, -np.inf)
        high = np.full(self.space.width, np.inf)
        low[:], high[:] = self.settings.low or low, self.settings.high or high
        for c in self.space.components:
            if c.kind == "rotation" and len(c.columns) > 3:  # Clipping a quaternion would turn it, by any angle.
                low[list(c.columns)], high[list(c.columns)] = -np.inf, np.inf
        return low, high

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.space, self.settings.fps, None)

    @cached_property
    def anchored(self) -> list[int]:
        """The absolute action columns. Tokens encode steps, so a chunk needs an *anchor* for these to start from."""
        return [i for c in self.space.components if c.mode == "absolute" and c.kind != "level" for i in c.columns]

    @cached_property
    def measured(self) -> list[int]:
        """The anchored columns that the state measures too. A rotation counts only if all of its columns do."""
        found = []
        for c in self.space.components:
            own = [column for column in c.columns if column in self.anchored and self.matching[column] >= 0]
            found += own if c.kind != "rotation" or len(own) == len(c.columns) else []
        return found

    @cached_property
    def anchored_cells(self) -> NDArray[np.bool_]:
        return np.isin(self.geometry.cell_columns, self.anchored)

    @cached_property
    def measured_cells(self) -> NDArray[np.bool_]:
        return np.isin(self.geometry.cell_columns, self.measured)

    @cached_property
    def level_columns(self) -> NDArray[np.bool_]:
        return np.isin(range(self.space.width), [i for c in self.space.components if c.levels for i in c.columns])

    @cached_property
    def scales(self) -> Floats:
        """For each action column, the factor from stored units to physical ones, which for a velocity are per frame."""
        scales = np.ones(self.space.width)
        for c in self.space.components:
            scales[list(c.columns)] = per_column(c, "scale")
            if c.mode == "velocity" and self.settings.fps:
                scales[list(c.columns)] /= self.settings.fps
        return scales

    def readings(self, states: Floats) -> Floats:
        """States (..., S) with each angle replaced by its sine, followed by the angles' cosines and the offsets."""
        angles = np.array(self.settings.angles, int)
        first, second = np.array(self.settings.offsets, int).reshape(-1, 2).T
        radians = states[..., angles]
        rows = np.concatenate([states, np.cos(radians), states[..., first] - states[..., second]], axis=-1)
        rows[..., angles] = np.sin(radians)
        return rows

    def points(self, commands: Floats, name: str = "A command") -> Floats:
        """Commands (N, D) as points (N, P), each by itself: a delta or a velocity becomes the move of one frame."""
        origins = self.geometry.origin[None].repeat(len(commands), axis=0)
        return self.geometry.path(commands, np.arange(len(commands) + 1), origins, [(name, 0)] * len(commands))

    def command(self, point: Floats) -> Floats:
        """The inverse of `points`, from one point (1, P) to one command (D,)."""
        return self.geometry.actions(point, np.arange(2), self.geometry.origin[None])[0]

    def with_pose(self, commands: Floats, states: Floats) -> Floats:
        """Commands (..., D) with the pose that the states (..., S) give in each `measured` column."""
        poses = np.array(commands)
        poses[..., self.measured] = states[..., [self.matching[column] for column in self.measured]]
        return poses

    def with_levels(self, command: Floats, wanted: Floats) -> Floats:
        """A command (D,) with the levels that are nearest to those of another."""
        command = command.copy()
        for c in self.space.components:
            if c.levels:
                distances = np.abs(wanted[list(c.columns), None] - c.levels)
                command[list(c.columns)] = np.array(c.levels)[distances.argmin(axis=1)]
        return command

    @property
    def starts_from_state(self) -> bool:
        """Whether the state gives the anchor of an episode's first chunk."""
        return all(self.matching[column] >= 0 for column in self.anchored)

    def at_rest(self, state: Floats, command: Floats | None) -> Floats:
        """The command that stands in for those before an episode: `command`, or else the pose that the state gives."""
        rest = self.geometry.zero_action.copy()
        if command is not None:
            rest[self.anchored] = command[self.anchored]
        elif self.starts_from_state:
            rest[self.anchored] = state[[self.matching[column] for column in self.anchored]]
        else:
            unmatched = ", ".join(str(column) for column in self.anchored if self.matching[column] < 0)
            raise InputError(
                f"This policy's actions are absolute, and no state columns match its action column(s) {unmatched}, "
                "so it cannot know where to start. Give the robot's present command: reset(command=...), or --command. "
                "If a state column does measure it, train again with robot.anchor."
            )
        return rest

    def boundary(self, commands: Floats, states: Floats) -> Boundary:
        """The boundaries of the next chunks, from the last two commands (count, 2, D) and the states (count, S)."""
        count = len(commands)
        origins = np.tile(self.geometry.origin, (len(commands), 1))
        boundary = self.geometry.boundary_after(commands.reshape(2 * count, -1), 2 * np.arange(count + 1), origins)
        for column, source in enumerate(self.settings.anchor):
            if source != -1:
                boundary["current_state"][:, column] = states[:, int(source)]
        return boundary

    def chunks(self, actions: Floats, states: Floats, frames: Integers, horizon: int) -> tuple[Floats, Boundary]:
        """The action chunks (count, horizon, D) of one episode that begin at `frames`, and their boundaries.

        Past the end of the episode, a chunk is padded with actions that hold the robot still.
        """
        rest = self.at_rest(states[0], None if self.starts_from_state else actions[0])
        places = frames[:, None] + np.arange(-2, horizon)  # The two commands before a chunk give its boundary.
        rows = np.array(actions[places.clip(0, len(actions) - 1)])
        rows[places < 0], rows[places >= len(actions)] = rest, self.holding(actions[-1])
        return rows[:, 2:], self.boundary(rows[:, :2], states[frames])

    def holding(self, command: Floats) -> Floats:
        """The command that keeps the robot where `command` left it."""
        relative = [i for c in self.space.components if c.mode != "absolute" for i in c.columns]
        held = np.array(command)
        held[..., relative] = self.geometry.zero_action[relative]
        return held
