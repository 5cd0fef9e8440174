"""LeRobot's policy type "tokenloom". Importing this package registers it, and LeRobot finds the other modules."""

from lerobot_policy_tokenloom.configuration_tokenloom import TokenloomConfig

__all__ = ["TokenloomConfig"]
