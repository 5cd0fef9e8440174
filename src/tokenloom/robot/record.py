"""The resolved settings of a policy, and a summary of a stored one. Reading them imports neither PyTorch nor numba."""

from dataclasses import asdict, dataclass

from tokenloom.robot.config import PolicyConfig, RobotConfig
from tokenloom.robot.vision.record import Vision


@dataclass(frozen=True)
class PolicySettings:
    """A `PolicyConfig`, which describes the fields, with every default filled in."""

    horizon: int
    history: int
    vocab_size: int
    motion_embeddings: bool
    cursor: bool
    noise: float
    execute: int
    temperature: float
    # An older policy was stored without these, and acts as it did.
    prompt_start: bool = False
    keep_moving: bool = False
    samples: int = 1
    smooth: bool = False

    def __post_init__(self) -> None:
        PolicyConfig(**asdict(self))  # This checks each value's range.


@dataclass(frozen=True)
class RobotSummary:
    settings: RobotConfig


@dataclass(frozen=True)
class PolicySummary:
    """A schema for `parse_record`: the outline of the "policy" entry of model.json or store.json."""

    settings: PolicySettings
    robots: tuple[RobotSummary, ...]
    codec: str
    """The codec's fingerprint."""
    vision: Vision | None = None
