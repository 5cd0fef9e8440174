"""A mock SO-101 with one camera, as the LeRobot robot type "mock_arm". Only the camera shows which goal to go to."""

import itertools
import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lerobot.robots import Robot, RobotConfig

from tokenloom import Policy

MOTORS = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
JOINTS = [f"{motor}.pos" for motor in MOTORS]
HOME = np.array([0.0, -90.0, 80.0, 50.0, -20.0, 10.0])
GOALS = HOME + np.array([[40, 50, -45, -20, 30, 35], [-40, 30, -60, 25, -30, 20]])
IMAGE_SHAPE = (48, 64, 3)
FOLLOWING = 0.5  # The share of the way to its command that a joint moves in one frame.


def picture(goal):
    """A red block on the left for the first goal, and on the right for the second."""
    image = np.full(IMAGE_SHAPE, 90, np.uint8)
    left = 8 + 32 * goal
    image[16:32, left : left + 16] = (230, 30, 30)
    return image


def follow(pose, command):
    return pose + FOLLOWING * (command - pose)


def slow_down_one_plan(seconds):
    """Make the third plan after the robot connects take much longer than those that LeRobot has timed."""
    plan, calls = Policy.plan, itertools.count(1)

    def slow_plan(*arguments, **options):
        if next(calls) == 3:
            time.sleep(seconds)
        return plan(*arguments, **options)

    Policy.plan = slow_plan


@RobotConfig.register_subclass("mock_arm")
@dataclass(kw_only=True)
class MockArmConfig(RobotConfig):
    log: Path
    """The JSON file that gets the commands and the last pose, if the arm is ever connected."""
    goal: int = 0
    reverse: bool = False
    """List the joints in the opposite order to the recording's."""
    prefix: str = ""
    """Put this before each joint's name."""
    slow_plan: float = 0.0
    """The seconds by which one plan is delayed."""


class MockArm(Robot):
    config_class = MockArmConfig
    name = "mock_arm"
    supports_position_hold = True

    def __init__(self, config):
        super().__init__(config)
        self.config = config
        self.joints = [config.prefix + joint for joint in JOINTS]
        self.pose = HOME.copy()
        self.commands = []
        self.connected = False

    @property
    def action_features(self):
        return dict.fromkeys(reversed(self.joints) if self.config.reverse else self.joints, float)

    @property
    def observation_features(self):
        return self.action_features | {"front": IMAGE_SHAPE}

    @property
    def is_connected(self):
        return self.connected

    @property
    def is_calibrated(self):
        return True

    def connect(self, calibrate=True):
        self.connected = True
        if self.config.slow_plan:
            slow_down_one_plan(self.config.slow_plan)

    def calibrate(self):
        pass

    def configure(self):
        pass

    def get_observation(self):
        return dict(zip(self.joints, self.pose.tolist(), strict=True)) | {"front": picture(self.config.goal)}

    def send_action(self, action):
        self.commands.append([action[joint] for joint in self.joints])
        self.pose = follow(self.pose, np.array(self.commands[-1]))
        return action

    def disconnect(self):
        self.connected = False
        places = {"home": HOME, "goal": GOALS[self.config.goal], "pose": self.pose}
        record = {name: place.tolist() for name, place in places.items()}
        self.config.log.write_text(json.dumps(record | {"commands": self.commands}))
