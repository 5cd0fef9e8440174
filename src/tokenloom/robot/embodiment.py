"""One robot of a policy: where its chunks start and end, by one rule for training and for acting."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenloom.actions.geometry import Geometry
from tokenloom.actions.inputs import Context, context_after
from tokenloom.actions.motion import Floats, Integers
from tokenloom.actions.space import ActionSpace
from tokenloom.core.errors import InputError, require
from tokenloom.robot.config import RobotConfig


@dataclass(frozen=True)
class Robot:
    """`settings` are those that were `asked` for, with a rate if there is one, and numbers for their columns."""

    settings: RobotConfig
    asked: RobotConfig
    space: ActionSpace
    state_width: int
    matching: tuple[int, ...]
    """For each action column, the state column that measures the same thing, or -1."""

    def __post_init__(self) -> None:
        for name in ("low", "high"):
            count = len(getattr(self.settings, name))
            require(
                count in (0, 1, self.space.width), f"robot.{name} needs 1 or {self.space.width} numbers, not {count}."
            )
        require(np.all(np.less_equal(*self.limits)), "robot.low cannot be above robot.high.")

    @property
    def name(self) -> str:
        return self.settings.name or ""

    @property
    def limits(self) -> tuple[Floats, Floats]:
        return np.array(self.settings.low or -np.inf), np.array(self.settings.high or np.inf)

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.space.components, self.settings.fps, None)

    @cached_property
    def anchored(self) -> list[int]:
        """The action columns that say where to be, and so start from an anchor."""
        return [i for c in self.space.components if c.mode == "absolute" and c.kind != "level" for i in c.columns]

    @property
    def starts_from_state(self) -> bool:
        return all(self.matching[column] >= 0 for column in self.anchored)

    def at_rest(self, state: Floats, command: Floats | None) -> Floats:
        """The command that stands for those before an episode: `command`, or else what the state says."""
        rest = self.still.copy()
        if command is not None:
            rest[self.anchored] = command[self.anchored]
        elif self.starts_from_state:
            rest[self.anchored] = state[[self.matching[column] for column in self.anchored]]
        else:
            raise InputError(
                "This policy's actions are absolute, and no state columns match them, so it cannot know where "
                "to start. Give the robot's present command: reset(command=...), or --command."
            )
        return rest

    def context(self, commands: Floats, states: Floats) -> Context:
        """The codec's context, from the last two commands (count, 2, D) and the present states (count, S)."""
        count, geometry = len(commands), self.geometry
        origins = np.tile(geometry.origin, (count, 1))
        path = geometry.path(commands.reshape(2 * count, -1), 2 * np.arange(count + 1), origins)
        context = context_after(self.space, geometry, path[::2].copy(), path[1::2].copy())
        for column, source in enumerate(self.settings.anchor):
            if source != -1:
                context["current_state"][:, column] = states[:, int(source)]
        return context

    def chunks(self, actions: Floats, states: Floats, frames: Integers, horizon: int) -> tuple[Floats, Context]:
        """The chunks of one episode that begin at `frames`. Past its end, the robot holds still."""
        rest = self.at_rest(states[0], None if self.starts_from_state else actions[0])
        places = frames[:, None] + np.arange(-2, horizon)
        rows = np.array(actions[places.clip(0, len(actions) - 1)])
        rows[places < 0], rows[places >= len(actions)] = rest, self.holding(actions[-1])
        return rows[:, 2:], self.context(rows[:, :2], states[frames])

    def holding(self, command: Floats) -> Floats:
        """The command that keeps the robot where `command` left it."""
        relative = [i for c in self.space.components if c.mode != "absolute" for i in c.columns]
        held = np.array(command)
        held[..., relative] = self.still[relative]
        return held

    @cached_property
    def still(self) -> Floats:
        return self.geometry.from_points(self.geometry.origin[None], self.space.width)[0]
