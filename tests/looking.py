"""A toy robot that must look: the point of `robots.py`, whose goal only a camera shows."""

import gymnasium
import numpy as np
from robots import Reach, demonstration, tiny_policy

ENV = "looking:Look-v0"
HEIGHT, WIDTH = 48, 64
CAMERAS = {"data.cameras": "all", "vision": {"size": 24, "keypoints": 8}}


def view(goal, height=HEIGHT, width=WIDTH):
    """A red dot at the goal, on a blue ground."""
    rows, columns = ((np.arange(size) + 0.5) / size * 2.6 - 1.3 for size in (height, width))
    dot = np.hypot(columns - goal[0], rows[:, None] - goal[1]) < 0.22
    return np.where(dot[..., None], (240, 30, 30), (40, 60, 120)).astype(np.uint8)


def write_views(path, count=8, keys=("images/top",), seed=0):
    """An .npz file in which each camera shows the goal, and the state is only the point's place."""
    rng = np.random.default_rng(seed)
    states, actions = map(np.array, zip(*(demonstration(rng, 10) for _ in range(count)), strict=True))
    frames = np.array([[view(state[2:]) for state in episode] for episode in states])
    np.savez(path, state=states[..., :2], action=actions, **dict.fromkeys(keys, frames))
    return path


def seeing(out, data, changes=None):
    return tiny_policy(out, data, CAMERAS).override(changes or {})


class Look(Reach):
    def reset(self, *, seed=None, options=None):
        state, info = super().reset(seed=seed)
        return self._observe(state), info

    def step(self, action):
        state, *rest = super().step(action)
        return self._observe(state), *rest

    def _observe(self, state):
        return {"agent_pos": state[:2], "pixels": view(state[2:])}


gymnasium.register("Look-v0", Look, max_episode_steps=20)
