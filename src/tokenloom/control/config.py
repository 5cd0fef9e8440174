"""Settings of a policy, and of each robot that it drives."""

from dataclasses import dataclass

from tokenloom.core.errors import require, require_integer

Column = int | str  # A state column: its number, counted from 0, or its name.
MAX_HISTORY = 4096


@dataclass(frozen=True)
class RobotConfig:
    """What the columns of robot data mean. State columns are given by name, or by number from 0."""

    name: str | None = None
    """Tells the robots of one policy apart. Default: robot0, robot1, ..."""
    space: str | None = None
    """The action space: a preset or a TOML file. Default: plain absolute numbers."""
    tolerance: tuple[float, ...] = ()
    """For plain numbers: one for all columns, or one for each. Default: from their ranges."""
    order: int | None = None
    """1 codes the steps, and 2 the change of step. Default: as the space says, or 1."""
    fps: float | None = None
    """Frames a second. Default: what the files say."""
    anchor: tuple[Column, ...] = ()
    """The state column from which each action column's chunk starts, or -1. Default: the previous command."""
    angles: tuple[Column, ...] = ()
    """State columns in radians that wrap. The policy sees their sine and cosine."""
    offsets: tuple[tuple[Column, ...], ...] = ()
    """Pairs of state columns whose difference the policy sees, such as an object's x and the hand's."""
    low: tuple[float, ...] = ()
    """The least action that the policy gives: one for all columns, or one for each. Default: no limit."""
    high: tuple[float, ...] = ()
    """The greatest."""

    def __post_init__(self) -> None:
        require(not (self.space and self.tolerance), "robot.tolerance is for plain numbers. A space has its own.")
        require(all(len(pair) == 2 for pair in self.offsets), "robot.offsets must be pairs of state columns.")
        require(self.fps is None or self.fps > 0, "robot.fps must be above 0.")


@dataclass(frozen=True)
class PolicyConfig:
    """How a model of robot data observes and acts."""

    horizon: int | None = None
    """Frames in a chunk. Default: half a second, and at least 16."""
    history: int | None = None
    """Observations that the policy sees, the present one included. Default: 2."""
    vocab_size: int | None = None
    """The codec's ids. Default: 1,024 for each profile."""
    motion_embeddings: bool | None = None
    """Compute each token's embeddings from the motion that it means. Default: true."""
    cursor: bool | None = None
    """Show every position the observation, and how far the chunk has come. Default: true."""
    noise: float | None = None
    """Added to the states in training, as a share of half their range. Default: 0.005."""
    execute: int | None = None
    """Frames of a chunk that are executed before planning again. Default: half of it."""
    temperature: float | None = None
    """Of sampling; 0 is greedy. Default: 0.2."""

    def __post_init__(self) -> None:
        for name in ("horizon", "history", "vocab_size", "execute"):
            if getattr(self, name) is not None:
                require_integer(f"policy.{name}", getattr(self, name))
        require((self.history or 1) <= MAX_HISTORY, f"policy.history may be at most {MAX_HISTORY:,}.")
        require(min(self.noise or 0, self.temperature or 0) >= 0, "policy.noise and temperature cannot be negative.")
        require(
            not self.horizon or (self.execute or 0) <= self.horizon,
            f"policy.execute ({self.execute}) cannot exceed policy.horizon ({self.horizon}).",
        )


# Settings that leave the meaning of a policy's inputs and ids as it is, and so may change under its weights.
FREE = ("noise", "execute", "temperature", "low", "high")
