"""Record demonstrations of the mock arm with LeRobot's own writer: python record_arm.py OUT"""

import sys

import numpy as np
from lerobot.datasets import LeRobotDataset
from mock_arm import GOALS, HOME, IMAGE_SHAPE, JOINTS, follow, picture

EPISODES = 40
FRAMES = 40
FPS = 30
SPEED = 1.2  # In degrees a frame.
TREMOR = 0.3  # As in teleoperation, no two chunks are alike. Without it, the policy learns each one as a single token.


def main(out):
    joints = {"dtype": "float32", "shape": (len(JOINTS),), "names": JOINTS}
    camera = {"dtype": "video", "shape": IMAGE_SHAPE, "names": ["height", "width", "channels"]}
    features = {"action": joints, "observation.state": joints, "observation.images.front": camera}
    dataset = LeRobotDataset.create("local/mock-arm", FPS, features=features, root=out, robot_type="so101_follower")
    random = np.random.default_rng(0)
    for episode in range(EPISODES):
        goal = episode % len(GOALS)
        # Episodes start all over the workspace, so that the pose does not give the goal away.
        place = random.dirichlet([0.5, 0.5, 0.5]) @ [HOME, *GOALS]
        command = pose = place + random.uniform(-8, 8, len(JOINTS))
        for _ in range(FRAMES):
            step = np.clip(0.1 * (GOALS[goal] - command), -SPEED, SPEED)
            command = command + step + random.normal(0, TREMOR, len(JOINTS))
            row = {"action": np.float32(command), "observation.state": np.float32(pose)}
            dataset.add_frame(row | {"observation.images.front": picture(goal), "task": "Go to the block."})
            pose = follow(pose, command)
        dataset.save_episode()
    dataset.finalize()


if __name__ == "__main__":
    main(sys.argv[1])
