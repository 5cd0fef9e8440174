"""The settings in an exported folder's config.json. On LeRobot's command line, each is --policy.NAME."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from lerobot.configs import PreTrainedConfig

NO_TRAINING = "LeRobot cannot train this policy. Use tokenloom train, and then tokenloom export --format lerobot."


@PreTrainedConfig.register_subclass("tokenloom")
@dataclass
class TokenloomConfig(PreTrainedConfig):
    """A tokenloom policy. A setting that is None keeps the value that the policy was exported with."""

    action_feature_names: list[str] | None = None
    """The robot's name for each action column, in the policy's order."""
    state_feature_names: list[str] | None = None
    """The robot's name for each state column, in the policy's order."""
    camera_keys: dict[str, str] = field(default_factory=dict)
    """LeRobot's observation key for each of the policy's cameras."""
    fps: float | None = None
    """The control rate that lerobot-rollout must run at. The export gives that of the training data."""

    seed: int | None = None
    """The sampling seed of the first episode. Each later one gets the next number. Default: a random one for each."""
    temperature: float | None = None
    """The sampling temperature of action tokens."""
    samples: int | None = None
    """The chunks that are sampled for each one that is executed, in consensus decoding."""
    execute: int | None = None
    """The frames between two plans in sync mode."""
    smooth: bool | None = None
    """Whether the decoded actions are smoothed."""
    corrected_images: bool | None = None
    """Whether the robot's images are upright and RGB already, though those of the recording were not."""
    limits: dict[str, Any] = field(default_factory=dict)
    """Safety limits, as `tokenloom.load` takes them: {"max_step": [3], "unfamiliar": "stop"}."""
    delay_margin: int = 2
    """In real-time chunking, the frames that are committed beyond LeRobot's estimate of the inference delay."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delay_margin < 1:
            raise ValueError(f"--policy.delay_margin must be at least 1, not {self.delay_margin}.")

    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> None:
        return None

    @property
    def reward_delta_indices(self) -> None:
        return None

    def validate_features(self) -> None:
        """The policy checks each observation itself."""

    def get_optimizer_preset(self) -> NoReturn:
        raise NotImplementedError(NO_TRAINING)

    def get_scheduler_preset(self) -> NoReturn:
        raise NotImplementedError(NO_TRAINING)
