"""The files with which LeRobot loads a policy, through the plugin `lerobot_policy_tokenloom`. They need no LeRobot.

The policy itself is an ordinary `model/` folder beside them. It normalizes its own inputs and outputs, so LeRobot's
processor pipelines only rename keys and move tensors.
"""

import logging
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.model_folder import ModelFolder
from tokenloom.core.errors import require
from tokenloom.inference.policy.acting import current_processor
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.processor import Processor
from tokenloom.robot.vision.names import short_name
from tokenloom.robot.vision.record import Camera
from tokenloom.storage.records import write_json

log = logging.getLogger(__name__)

MODEL = "model"
"""The subfolder that holds the policy."""

_ONLY_IMAGE = "observation.image"
_IMAGES = "observation.images."
_RENAME_STEP = {"registry_name": "rename_observations_processor", "config": {"rename_map": {}}}
_DEVICE_STEP = {"registry_name": "device_processor", "config": {"device": "cpu"}}
_PIPELINES = {"policy_preprocessor": [_RENAME_STEP, _DEVICE_STEP], "policy_postprocessor": [_DEVICE_STEP]}

PIPELINE_FILES = tuple(f"{name}.json" for name in _PIPELINES)


def write_lerobot_files(folder: Path, model: ModelFolder) -> None:
    """Write LeRobot's config.json and its two processor pipelines, or refuse a policy that LeRobot cannot drive."""
    require(
        model.settings.kind and not model.changed_class,
        "This policy has a network of your own. Code is never stored, so LeRobot could not build it.",
    )
    processor = current_processor(model)
    _check_robots(processor.robots)
    write_json(folder / "config.json", _config(processor))
    for name, steps in _PIPELINES.items():
        write_json(folder / f"{name}.json", {"name": name, "steps": steps})


def _check_robots(robots: tuple[Robot, ...]) -> None:
    require(
        len(robots) == 1,
        f"A LeRobot policy drives one robot, and this one has {len(robots)}: {', '.join(r.name for r in robots)}. "
        "Train a policy on the data of one of them, or use tokenloom serve --robot NAME.",
    )
    robot = robots[0]
    unmatched = [robot.column_name(column) for column in robot.anchored if robot.matching[column] < 0]
    require(
        not unmatched,
        f"This policy's actions are absolute, and no state column measures {', '.join(unmatched)}. So it must be told "
        "where to start, which LeRobot cannot do. Train it with those state columns, and name them in robot.anchor.",
    )
    if robot.action_names is None or (robot.state_width and robot.state_names is None):
        log.warning(
            "The training data did not name its columns. lerobot-eval takes them in order, and lerobot-rollout needs "
            "the robot's name for each, as --policy.action_feature_names and --policy.state_feature_names."
        )


def _config(processor: Processor) -> dict[str, Any]:
    robot = processor.robots[0]
    cameras = processor.vision.cameras if processor.vision else ()
    keys = _camera_keys(cameras)
    inputs = {"observation.state": _feature("STATE", robot.state_width)} if robot.state_width else {}
    # A robot sends frames as they were recorded, and the policy rotates, crops and resizes them.
    inputs |= {keys[camera.name]: _feature("VISUAL", 3, *camera.stored) for camera in cameras}
    return {
        "type": "tokenloom",
        "device": "cpu",
        "push_to_hub": False,
        "input_features": inputs,
        "output_features": {"action": _feature("ACTION", robot.space.width)},
        "action_feature_names": robot.action_names,
        "state_feature_names": robot.state_names,
        "camera_keys": keys,
        "fps": robot.settings.fps,
    }


def _feature(kind: str, *shape: int) -> dict[str, Any]:
    return {"type": kind, "shape": shape}


def _camera_keys(cameras: tuple[Camera, ...]) -> dict[str, str]:
    """LeRobot's key for each camera. Cameras that would share a short name keep their whole names."""
    short_names = [short_name(camera.name) for camera in cameras]
    keys = {}
    for camera, short in zip(cameras, short_names, strict=True):
        if camera.name.startswith(_IMAGES) or camera.name == _ONLY_IMAGE:
            keys[camera.name] = camera.name
        elif not short and len(cameras) == 1:
            keys[camera.name] = _ONLY_IMAGE
        else:
            keys[camera.name] = _IMAGES + (short if short and short_names.count(short) == 1 else camera.name)
    require(len(set(keys.values())) == len(keys), f"LeRobot could not tell the cameras {', '.join(keys)} apart.")
    return keys
