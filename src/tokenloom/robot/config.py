"""Settings of a policy, and of each robot that it drives."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal

from tokenloom.core.errors import require, require_integer
from tokenloom.core.resume_rules import OnResume, by_content, fixed, free, on_resume, permanent

Column = int | str  # A state column: its number, counted from 0, or its name.
_MAX_HISTORY = 4096
_MAX_SAMPLES = 1024


@dataclass(frozen=True)
class RobotConfig:
    """The robot's embodiment: what the columns of its data mean. State columns are given by name, or by number
    from 0."""

    name: str | None = permanent(None)
    """The name that tells this robot from the others of a policy. Default: robot0, robot1, ..."""
    space: str | None = by_content(None)
    """The robot's action space: a preset or a TOML file. Default: each column is a plain absolute number."""
    tolerance: tuple[float, ...] = permanent(())
    """The largest error of the action codec when there is no robot.space, in stored units: one for all action columns,
    or one for each. Default: chosen from their ranges."""
    order: int | None = permanent(None)
    """The order of the action codec: 1 encodes each step, and 2 the change between steps. Default: as the action space
    says, or 1."""
    fps: float | None = permanent(None)
    """The control rate of the data, in frames a second. Default: what the files say."""
    anchor: tuple[Column, ...] = permanent(())
    """For each action column, the state column that its chunks start from, or -1 for none. Default: chunks start from
    the previous command."""
    angles: tuple[Column, ...] = permanent(())
    """The state columns that are angles in radians and wrap around. The policy sees their sine and cosine."""
    offsets: tuple[tuple[Column, ...], ...] = permanent(())
    """Pairs of state columns whose difference the policy also sees, such as an object's x and the hand's x."""
    low: tuple[float, ...] = free((), automatic=True)
    """The lower limit of the policy's actions, in stored units: one for all action columns, or one for each. It holds
    whatever the other limits say. Default: the demonstrated range and its margin."""
    high: tuple[float, ...] = free((), automatic=True)
    """The upper limit of the policy's actions, in stored units: one for all action columns, or one for each. It holds
    whatever the other limits say. Default: the demonstrated range and its margin."""
    margin: float | None = free(None, automatic=True)
    """How far the policy may go beyond the demonstrated range, step and lead, as a fraction of each. Default: 0.05."""
    max_step: tuple[float, ...] = free((), automatic=True)
    """The largest change of an absolute action from one frame to the next, in stored units: one for all action columns,
    or one for each. Default: the demonstrated step and its margin."""
    max_lead: tuple[float, ...] = free((), automatic=True)
    """The largest distance of an absolute action from the measured pose, in stored units: one for all action columns,
    or one for each. Default: the demonstrated lead and its margin."""
    unfamiliar: Literal["warn", "stop"] | None = free(None, automatic=True)
    """What a state far outside the training data, or an unseen task, leads to: a warning, or an error in place of an
    action. Default: warn."""
    safety: bool | None = free(None, automatic=True)
    """Keep the policy within the demonstrated range, step and lead, and continuous with the arm. If false, only
    robot.low and robot.high hold. Default: true."""

    def __post_init__(self) -> None:
        require(not (self.space and self.tolerance), "robot.tolerance is for plain numbers. A space has its own.")
        require(all(len(pair) == 2 for pair in self.offsets), "robot.offsets must be pairs of state columns.")
        require(self.fps is None or self.fps > 0, "robot.fps must be above 0.")
        require((self.margin or 0) >= 0, "robot.margin cannot be negative.")
        require(
            min((*self.max_step, *self.max_lead), default=0) >= 0, "robot.max_step and max_lead cannot be negative."
        )


@dataclass(frozen=True)
class PolicyConfig:
    """How a robot policy observes and acts."""

    horizon: int | None = permanent(None, automatic=True)
    """The action horizon: the frames in one action chunk. Default: half a second, and at least 16."""
    history: int | None = permanent(None, automatic=True)
    """The observation history: how many observations the policy sees, the present one included. Default: 2."""
    vocab_size: int | None = permanent(None, automatic=True)
    """The vocabulary size of the action codec. Default: 1,024 for each kind of arm."""
    motion_embeddings: bool | None = permanent(None, automatic=True)
    """Compute each action token's embedding from the motion that it stands for. Default: true."""
    cursor: bool | None = permanent(None, automatic=True)
    """Condition every action token on the observation and on the motion decoded so far. Default: true."""
    noise: float | None = fixed(None, automatic=True)
    """State noise for data augmentation in training, as a fraction of half of each column's range. Default: 0.005."""
    execute: int | None = free(None, automatic=True)
    """The frames of an action chunk that are executed before the policy plans again. Default: half of
    policy.horizon."""
    temperature: float | None = free(None, automatic=True)
    """The sampling temperature of action tokens. 0 is greedy decoding. Default: 0.8 for a robot with more than four
    action columns, which would stand still at a low one, and otherwise 0.2."""
    prompt_start: bool | None = free(None, automatic=True)
    """Until the robot has left its start pose, follow each chunk with the one of several samples that goes furthest.
    Turn it off if the robot must wait for a cue. Default: as data.trim_idle."""
    keep_moving: bool | None = free(None, automatic=True)
    """Whenever the robot has nearly stopped, follow with the one of several samples that goes furthest. It suits a task
    that is ended from outside on success, and whose demonstrations may stop just short of that. Default: false."""
    samples: int | None = free(None, automatic=True)
    """Consensus decoding: sample this many chunks, and act on the mean of the half that agree best. It suits a
    temperature of 1. Default: 1."""
    smooth: bool | None = free(None, automatic=True)
    """Smooth the decoded actions, also across the boundaries of chunks. Default: true."""

    def __post_init__(self) -> None:
        for name in ("horizon", "history", "vocab_size", "execute", "samples"):
            if getattr(self, name) is not None:
                require_integer(f"policy.{name}", getattr(self, name))
        require((self.history or 1) <= _MAX_HISTORY, f"policy.history may be at most {_MAX_HISTORY:,}.")
        require((self.samples or 1) <= _MAX_SAMPLES, f"policy.samples may be at most {_MAX_SAMPLES:,}.")
        require(min(self.noise or 0, self.temperature or 0) >= 0, "policy.noise and temperature cannot be negative.")
        require(
            not self.horizon or (self.execute or 0) <= self.horizon,
            f"policy.execute ({self.execute}) cannot exceed policy.horizon ({self.horizon}).",
        )


def source_robots(own: Sequence[RobotConfig | None], shared: RobotConfig) -> list[RobotConfig]:
    """The robot of each source: its `own` if it has one, with the `shared` section's limits where it sets none.

    Limits for each column describe one robot, so they are shared only if no source has that section as its robot.
    """
    limits = {name: getattr(shared, name) for name in changeable(RobotConfig)}
    limits = {name: value for name, value in limits.items() if all(own) or not isinstance(value, tuple)}
    return [
        replace(robot, **{name: value for name, value in limits.items() if getattr(robot, name) in (None, ())})
        if robot
        else shared
        for robot in own
    ]


def changeable(settings: type) -> list[str]:
    return [field.name for field in fields(settings) if may_change(settings, field.name)]


def may_change(settings: type, name: str) -> bool:
    """Whether a robot or policy setting leaves the meaning of a policy's inputs and ids as it is."""
    return on_resume(settings, name) in (OnResume.FREE, OnResume.FIXED)
