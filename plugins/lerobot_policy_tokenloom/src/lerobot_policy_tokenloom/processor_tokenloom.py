"""LeRobot's processor pipelines. The policy works in the robot's own units, so they hold no normalizer."""

from typing import Any

from lerobot.processor import load_pretrained_policy_processors

from lerobot_policy_tokenloom.configuration_tokenloom import NO_TRAINING, TokenloomConfig


def make_tokenloom_pre_post_processors(config: TokenloomConfig, dataset_stats: Any = None) -> tuple[Any, Any]:
    """The pipelines of the folder that the config was loaded from."""
    if config.pretrained_path is None:
        raise NotImplementedError(NO_TRAINING)
    return load_pretrained_policy_processors(config.pretrained_path, revision=config.pretrained_revision)
