"""Meta-World's pick-place as a Gymnasium environment in which only two cameras show the puck and the goal.

    MUJOCO_GL=osmesa PYTHONPATH=examples tokenloom rollout RUN --env metaworld_cameras:PickPlace-v0

An observation is {"agent_pos": the hand's x, y, z and opening, "pixels": {"front": frame, "side": frame}}, where a
frame is (96, 96, 3) uint8 RGB. The physics, the reward and the test of success are Meta-World's own, and a seed gives
the same puck position and goal as it does in Meta-World/MT1. `record_metaworld.py --cameras` records demonstrations.
"""

import atexit
from functools import cache
from typing import ClassVar

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces
from metaworld.asset_path_utils import full_V3_path_for

SIZE = 96
FIELD_OF_VIEW = 25  # In degrees, from the top of a picture to its bottom.

# Meta-World's own fixed cameras show the whole table, where the puck is two or three pixels wide. These two are filled
# by the workspace, and stand at a right angle, so that each measures the depth that the other cannot. The front one
# looks down steeply, because the table's rim would otherwise hide a low goal.
CAMERAS = {
    "front": {"lookat": (0, 0.74, 0.13), "distance": 1.15, "azimuth": -90, "elevation": -50},
    "side": {"lookat": (0, 0.74, 0.13), "distance": 1.15, "azimuth": 180, "elevation": -25},
}
FILM_CAMERA = {"lookat": (0, 0.68, 0.19), "distance": 1.7, "azimuth": -140, "elevation": -22}
FILM_HEIGHT, FILM_WIDTH = 240, 208
MARGIN = 8  # Pixels around each of the policy's views in a film.

# These parts of the robot are outside the policy's views, yet hold more than half of the scene's triangles.
UNSEEN_BODIES = ["pedestal", "right_arm_base_link", "right_l0", "head", "right_l1"]
HIDDEN_GROUP = 4  # MuJoCo draws only the geom groups 0 to 2.


@cache
def shared_renderer(height, width):
    """The renderer of one picture size, which all environments share.

    An OpenGL context takes longer to make than an environment, and closing one can free the textures of another.
    Sharing works because episodes differ only in their MjData, which also holds the goal marker's position.
    """
    model = mujoco.MjModel.from_xml_path(full_V3_path_for("sawyer_xyz/sawyer_pick_place_v3.xml"))
    model.vis.global_.fovy = FIELD_OF_VIEW
    # Multisampling, shadows and reflections make software rendering about ten times slower.
    model.vis.quality.offsamples = 0
    model.vis.quality.shadowsize = 0
    if (height, width) == (SIZE, SIZE):
        for name in UNSEEN_BODIES:
            model.geom_group[model.geom_bodyid == model.body(name).id] = HIDDEN_GROUP
    renderer = mujoco.Renderer(model, height, width)
    renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
    renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
    atexit.register(renderer.close)  # It must close before Python unloads the OpenGL bindings.
    return renderer


def photograph(data, placement, height=SIZE, width=SIZE):
    """A (height, width, 3) RGB picture of the simulator's `data`, from a free camera with the given attributes."""
    camera = mujoco.MjvCamera()
    for name, value in placement.items():
        setattr(camera, name, value)
    renderer = shared_renderer(height, width)
    renderer.update_scene(data, camera)
    return renderer.render()


class PickPlace(gymnasium.Env):
    """One puck position and one goal, which the constructor's seed draws. As in Meta-World, `reset` keeps them."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 80}

    def __init__(self, seed=None, render_mode=None, terminate_on_success=True):
        self.simulator = gymnasium.make(
            "Meta-World/MT1", env_name="pick-place-v3", num_goals=1, seed=seed, disable_env_checker=True
        )
        self.render_mode = render_mode
        self.terminate_on_success = terminate_on_success
        self.full_state = None  # Meta-World's own observation, with the puck and the goal, for a scripted expert.
        self.action_space = self.simulator.action_space
        frames = {name: spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8) for name in CAMERAS}
        hand = spaces.Box(-np.inf, np.inf, (4,), np.float64)
        self.observation_space = spaces.Dict({"agent_pos": hand, "pixels": spaces.Dict(frames)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.full_state, info = self.simulator.reset(seed=seed, options=options)
        return self._observe(), info

    def step(self, action):
        self.full_state, reward, _, truncated, info = self.simulator.step(action)
        terminated = self.terminate_on_success and bool(info["success"])
        return self._observe(), reward, terminated, truncated, info

    def render(self):
        """A wider view of the scene, with the policy's two views beside it."""
        scene = photograph(self.simulator.unwrapped.data, FILM_CAMERA, FILM_HEIGHT, FILM_WIDTH)
        views = [np.pad(view, [(MARGIN, MARGIN), (MARGIN, MARGIN), (0, 0)]) for view in self._pixels().values()]
        column = np.vstack(views)
        padding = (FILM_HEIGHT - len(column)) // 2
        return np.hstack([scene, np.pad(column, [(padding, padding), (0, 0), (0, 0)])])

    def close(self):
        self.simulator.close()

    def _observe(self):
        return {"agent_pos": self.full_state[:4].copy(), "pixels": self._pixels()}

    def _pixels(self):
        return {name: photograph(self.simulator.unwrapped.data, placement) for name, placement in CAMERAS.items()}


gymnasium.register("PickPlace-v0", PickPlace, max_episode_steps=200)
