"""A toy robot: a point that is commanded towards a goal, with demonstrations and an environment."""

import json

import gymnasium
import numpy as np
from helpers import tiny

from tokenloom.actions import Episode

ENV = "robots:Reach-v0"
POLICY = {
    "tokenizer.kind": None,
    "model.context": None,
    "robot.tolerance": [0.01],
    "policy": {"horizon": 6, "execute": 3, "vocab_size": 64},
}
# Enough to learn `ramps`, with automatic tolerances.
LEARNING = {
    "model": {"layers": 1, "width": 32, "dropout": 0.0},
    "train": {"steps": 80, "batch_size": 32, "micro_batch_size": 32},
    "robot.tolerance": [],
    "validation.every": 0,
    "checkpoint.every": 0,
}


def demonstration(rng, frames=14, goal=None):
    """States are (x, y, goal x, goal y), and an action is the place to be next. A given goal is not shown."""
    place, drawn = rng.uniform(-1, 1, (2, 2))
    goal = drawn if goal is None else np.array(goal)
    states, actions = [], []
    for _ in range(frames):
        states.append([*place, *drawn])
        place = place + np.clip(0.4 * (goal - place), -0.15, 0.15)
        actions.append(place)
    return np.array(states), np.array(actions)


def write_episodes(path, episodes):
    """Each is (states, actions), and perhaps a task."""
    keys = "state", "action", "task"
    rows = (
        {k: v.tolist() if hasattr(v, "tolist") else v for k, v in zip(keys, each, strict=False)} for each in episodes
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def reaching(path, count=12):
    rng = np.random.default_rng(0)
    return write_episodes(path, [demonstration(rng) for _ in range(count)])


def tiny_policy(out, data, changes=None):
    return tiny(out, data, POLICY).override(changes or {})


class Reach(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (4,), np.float64)
    action_space = gymnasium.spaces.Box(-9, 9, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.9, 0.9, 4)
        return self.state.copy(), {}

    def step(self, action):
        self.state[:2] = action
        distance = np.linalg.norm(self.state[:2] - self.state[2:])
        return self.state.copy(), -distance, False, False, {"is_success": distance < 0.1}


gymnasium.register("Reach-v0", Reach, max_episode_steps=20)


def ramps(step=(0.01, 0.0), count=10, frames=40, idle=0, seed=0):
    """Episodes in which two joints move at a constant speed, perhaps after waiting. The pose is the last command."""
    rng, episodes = np.random.default_rng(seed), []
    for _ in range(count):
        start = np.array([0 if idle else rng.uniform(-0.1, 0.1), 0])
        path = start + np.maximum(0, np.arange(frames + idle + 1) - idle)[:, None] * step
        episodes.append((path[:-1], path[1:]))
    return episodes


def lagging(rng, frames=60, lag=3, delay=0):
    """A real arm's episode: two joints that trail smooth commands, and a gripper that closes on something at 0.4."""
    time = np.arange(frames)[:, None] / frames
    joints = rng.uniform(-0.3, 0.3, 2) + rng.uniform(0.5, 1, 2) * (1 - np.cos(np.pi * time)) / 2
    actions = np.hstack([joints, np.clip(3 - 5 * time, 0, 1)])
    arm = Arm(actions[0], lag, floor=[-np.inf, -np.inf, 0.4], delay=delay)
    return np.array([arm.move(action) for action in actions]), actions


class Arm:
    """Joints that follow their commands with a delay and a lag, unless they are blocked or meet their `floor`."""

    def __init__(self, pose, lag=0, floor=-np.inf, delay=0):
        self.pose, self.lag, self.floor, self.blocked = np.array(pose, float), lag, floor, False
        self.queue = [self.pose] * delay

    def move(self, command):
        """Returns the pose before the move."""
        self.queue.append(command)
        before, command = self.pose, self.queue.pop(0)
        if not self.blocked:
            self.pose = np.maximum(before + (command - before) / (1 + self.lag), self.floor)
        return before


def drive(policy, arm, frames, chunk=None):
    """The poses and commands of a closed loop: frame by frame, or executing `chunk` frames of each plan unannounced."""
    poses, commands, queue = [], [], []
    for _ in range(frames):
        queue = queue or ([policy.act(arm.pose)] if chunk is None else list(policy.plan(arm.pose)[:chunk]))
        commands.append(queue.pop(0))
        poses.append(arm.move(commands[-1]))
    return np.array(poses), np.array(commands)


def as_episode(actions, states=None, name="episode"):
    return Episode(name, actions, states, fps=None, task="", action_names=None, state_names=None, cameras=())
