"""What openpi's example clients do differently from the recordings that a policy is trained on."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from tokenloom.robot.vision.client import find_images, turned
from tokenloom.serve.config import ServeConfig

log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=ServeConfig)

# LIBERO's HDF5 files hold frames as the simulator renders them, upside down. openpi's client turns them by 180°, as do
# its LeRobot data sets, whose cameras have other names.
_LIBERO_CAMERAS = frozenset({"obs/agentview_rgb", "obs/eye_in_hand_rgb"})
_LIBERO_CLIENT_KEYS = frozenset({"observation/image", "observation/wrist_image"})
_DROID_CLIENT_KEYS = frozenset({"observation/exterior_image_1_left", "observation/joint_position"})
_DROID_CLIENT_FRAMES = 10


class ClientAdapter:
    """Brings the messages of one connection into the form that the policy was trained on."""

    def __init__(self, cameras: list[str], config: ServeConfig) -> None:
        self._cameras = cameras
        self._config = config
        self._warned = set[str]()

    def adapt(self, observation: dict[str, Any], frames: int) -> dict[str, Any]:
        """The observation with its task, and with its images as they were recorded. Its answer has `frames` frames."""
        if observation.keys() >= _DROID_CLIENT_KEYS and frames != _DROID_CLIENT_FRAMES:
            self._warn(
                f"openpi's DROID client fails unless an answer has {_DROID_CLIENT_FRAMES} frames, and these have "
                f"{frames}. If this is that client, serve with --answer-frames {_DROID_CLIENT_FRAMES} --execute 8."
            )
        if self._config.task is not None and observation.get("task", observation.get("prompt")) is None:
            observation = observation | {"task": self._config.task}
        if self._cameras and self._is_turned(observation):
            # A nested image gets a dotted key at the end of the message, which takes the place of the nested one.
            observation = observation | {key: turned(image, key) for key, image in find_images(observation).items()}
        return observation

    def _is_turned(self, observation: dict[str, Any]) -> bool:
        if self._config.turned_images is not None:
            return self._config.turned_images
        if not (_is_libero(self._cameras) and observation.keys() >= _LIBERO_CLIENT_KEYS):
            return False
        self._warn(
            "The client has the keys of openpi's LIBERO example, which turns images by 180°. They are turned back, to "
            "match LIBERO's HDF5 files. Give --turned-images true to confirm that, or false to leave them as they come."
        )
        return True

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)


def without_automatic_turn(model: object, config: Config) -> Config:
    """The settings for a user who has described the client's images, which are then turned only if that is asked."""
    if config.turned_images is not None:
        return config
    if _is_libero(getattr(model, "cameras", ())):
        log.warning(
            "With --cameras or --corrected-images, images are not turned back by 180°. openpi's LIBERO client needs "
            "neither flag. With --cameras, it needs --turned-images true."
        )
    return replace(config, turned_images=False)


def _is_libero(cameras: Iterable[str]) -> bool:
    return not _LIBERO_CAMERAS.isdisjoint(cameras)
