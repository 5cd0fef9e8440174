import tracemalloc

import av
import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from PIL import Image, ImageSequence

from tokenloom.core.errors import InputError
from tokenloom.inference.policy.rollout import rollout
from tokenloom.inference.policy.video import record_video

FADE = "TokenloomFade-v0"


class Fade(gymnasium.Env):
    """An episode lasts seed + 1 steps, and each step makes its picture brighter."""

    action_space = observation_space = Box(-1, 1, (1,))
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, blind=False, render_mode=None):
        self.blind, self.render_mode = blind, render_mode

    def reset(self, seed=None, options=None):
        self.steps, self.length = 0, seed + 1
        return np.zeros(1), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1), self.steps, self.steps == self.length, False, {}

    def render(self):
        return None if self.blind else np.full((15, 15, 3), 40 * self.steps, np.uint8)


gymnasium.register(FADE, Fade, max_episode_steps=5)


class Idle:
    def __init__(self, width=1):
        self.width = width

    def reset(self, seed):
        pass

    def act(self, states):
        return np.zeros((len(states), self.width))


class Slides:
    """Stands in for an environment, and renders the given frames in turn."""

    def __init__(self, frames, fps):
        self.render, self.metadata = iter(frames).__next__, {"render_fps": fps}


def record(path, frames, steps, fps=10):
    with record_video(path, [Slides(frames, fps)]) as record_step:
        for step in range(1, steps + 1):
            record_step(step, {0: steps} if step == steps else {})


def read(path):
    """The (frames, height, width, 3) pixels and the frame rate. A GIF is read by another library than wrote it."""
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            frames = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
            return np.array(frames, int), 1000 / gif.info["duration"]
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.array(frames, int), container.streams.video[0].average_rate


@pytest.fixture(params=["a.gif", "a.mp4"])
def path(request, tmp_path):
    return tmp_path / request.param


def test_videos_show_the_first_episodes_to_their_ends(path):
    assert rollout(Idle(), FADE, episodes=11, video=path) == rollout(Idle(), FADE, episodes=11)
    frames, fps = read(path)
    height, tolerance = (15, 0) if path.suffix == ".gif" else (16, 4)
    assert (frames.shape[:3], fps) == ((5, height, 60), 10)
    assert frames[-1, 7, 7::15, 0] == pytest.approx([40, 80, 120, 160], abs=tolerance)


def test_colours_are_kept_when_a_picture_returns(path):
    colours = [(200, 30, 90), (10, 180, 240), (200, 30, 90), (200, 30, 90), (250, 250, 10)]
    record(path, [np.full((16, 16, 3), colour, np.uint8) for colour in colours], 4)
    assert np.abs(read(path)[0] - np.reshape(colours, (-1, 1, 1, 3))).max() <= (0 if path.suffix == ".gif" else 6)


@pytest.mark.parametrize(
    "size, gif_size, mp4_size",
    [((31, 47), (31, 47), (32, 48)), ((101, 2561), (50, 1280), (50, 1280)), ((1, 4000), (1, 1280), (2, 1280))],
)
def test_odd_and_wide_frames(path, size, gif_size, mp4_size):
    record(path, [np.zeros((*size, 4), np.uint8)] * 2, 1)
    assert read(path)[0].shape[1:3] == (gif_size if path.suffix == ".gif" else mp4_size)


def test_a_fast_environment_skips_frames_and_plays_in_real_time(path):
    record(path, (np.full((16, 16, 3), 20 * n, np.uint8) for n in range(9)), 10, fps=80)
    frames, fps = read(path)
    assert (len(frames), fps) == (4, 20)  # Steps 0, 4 and 8, and the last.


def test_frames_are_streamed(path):
    record(path, [np.zeros((8, 8, 3), np.uint8)] * 2, 1)  # Imports are not measured.
    tracemalloc.start()
    record(path, (np.full((200, 200, 3), n, np.uint8) for n in range(201)), 200)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * 200 * 200 * 3


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"video": "out.txt"}, ".gif or .mp4"),
        ({"video": "out.gif", "options": {"blind": True}}, "cannot render"),
        ({"video": "out.gif", "policy": Idle(width=2)}, "gives 2 numbers"),
        ({"video": "out.mp4", "policy": Idle(width=2)}, "gives 2 numbers"),
    ],
)
def test_mistakes_leave_no_file(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        rollout(**{"policy": Idle(), "env": FADE, **arguments})
    assert not list(tmp_path.iterdir())
