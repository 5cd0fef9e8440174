"""A toy robot: a point that is commanded towards a goal, with demonstrations and an environment."""

import json

import gymnasium
import numpy as np
from helpers import tiny

ENV = "robots:Reach-v0"
POLICY = {
    "tokenizer.kind": None,
    "model.context": None,
    "robot.tolerance": [0.01],
    "policy": {"horizon": 6, "execute": 3, "vocab_size": 64},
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
