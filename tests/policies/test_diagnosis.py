"""The diagnosis: what in the data contradicts an action space, and the space that it suggests."""

import math

import numpy as np
import pytest
from helpers import public_data
from scipy.spatial.transform import Rotation

from tokenloom.actions import ActionSpace
from tokenloom.actions.fit.tolerances import plain_space
from tokenloom.robot.config import PolicyConfig, RobotConfig
from tokenloom.robot.diagnose import diagnose, short_toml
from tokenloom.robot.fit import fit_processor
from tokenloom.sources.robot.episodes import Episode, read_episodes

FRAMES = 80


def wander(rng, width, size=0.3):
    """A smooth path with one more row than an episode has frames."""
    phases = np.linspace(0, 1, FRAMES + 1)[:, None] * rng.uniform(3, 9, width) + rng.uniform(0, 7, width)
    return size * np.sin(phases)


def switch(low, high):
    return np.where(np.arange(FRAMES) < 30, low, high)[:, None]


def recorded(make, names=None, count=10):
    """Episodes from `make(rng)`, which gives the actions and perhaps the states."""
    rng, episodes = np.random.default_rng(0), []
    for number in range(count):
        made = make(rng)
        actions, states = made if isinstance(made, tuple) else (made, np.empty((FRAMES, 0)))
        episodes.append(Episode(str(number), actions[:FRAMES], states[:FRAMES], None, "", names, None, ()))
    return episodes


def suggestion(episodes, space=None, fps=None):
    """The findings, and the suggested component of each column. The suggestion must itself pass."""
    found = diagnose(episodes, space or plain_space(iter(episodes), (), None, ""), fps)
    if found.space is None:
        return found.findings, None
    assert diagnose(episodes, found.space, fps).findings == []
    return " ".join(found.findings), {column: c for c in found.space.components for column in c.columns}


def positions(rng):
    path = wander(rng, 3) + 0.5
    return path[1:], path


def deltas(rng, gain=1):
    path = wander(rng, 3)
    return np.hstack([np.diff(path, axis=0) * gain, switch(-1, 1)]), path


def circle(rng):
    angles = 0.1 * np.arange(FRAMES + 1) + rng.uniform(0, 7)
    path = np.column_stack([np.cos(angles), np.sin(angles)])
    return path[1:], path


def steady(rng):
    path = rng.uniform(-0.1, 0.1) + 0.01 * np.arange(FRAMES + 1)[:, None] * [1, 0]
    return path[1:], path


def homing(rng):
    path = rng.uniform(-1, 1, 2) * 0.9 ** np.arange(FRAMES + 1)[:, None]
    return path[1:], path


def lagging(rng):
    path = np.sin(0.1 * np.arange(FRAMES + 4)[:, None] + rng.uniform(0, 7) + [0, math.pi / 2])
    return path[4:], path


def jittering(rng):
    return np.hstack([wander(rng, 3), rng.normal(0, 1e-4, (FRAMES + 1, 1))])


def spiked(rng, make=positions):
    actions, states = make(rng)
    actions = actions.copy()
    if rng.random() < 0.3:
        actions[40, 0] += 2 * math.pi
    return actions, states


def pose(rng, convert):
    """A hand that points down, where Euler angles wrap and a rotation vector flips."""
    turned = Rotation.from_rotvec(wander(rng, 3)) * Rotation.from_euler("xyz", [math.pi, 0, 0.8])
    return np.hstack([wander(rng, 3) + 0.4, convert(turned)])


@pytest.mark.parametrize(
    "make", [positions, circle, steady, homing, lagging, jittering, spiked, lambda rng: wander(rng, 7, 170)]
)
def test_plain_positions_raise_no_alarm(make):
    assert suggestion(recorded(make)) == ([], None)


@pytest.mark.parametrize(("turn", "start"), [(2 * math.pi, -math.pi), (360, -180), (360, 0)])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_an_angle_that_wraps(turn, start, noise):
    def make(rng):
        return (turn * (wander(rng, 1, 0.008) + noise * 0.1 * rng.normal(size=(FRAMES + 1, 1)))) % turn + start

    text, parts = suggestion(recorded(make))
    assert "column 0" in text and ("degrees" if turn == 360 else "radians") in text
    assert (parts[0].kind, parts[0].mode) == ("angle", "absolute")
    assert parts[0].scale == pytest.approx(2 * math.pi / turn) and parts[0].tolerance <= 0.01


@pytest.mark.parametrize(
    ("convert", "expected"),
    [
        (lambda turned: turned.as_euler("xyz"), "euler"),
        (lambda turned: turned.as_euler("xyz", degrees=True), "euler"),
        (lambda turned: turned.as_rotvec(), "rotvec"),
        (lambda turned: turned.as_quat(scalar_first=True), "quat_wxyz"),
    ],
)
def test_orientations(convert, expected):
    _, parts = suggestion(recorded(lambda rng: pose(rng, convert)))
    assert (parts[0].kind, parts[3].format, parts[3].columns[0]) == ("linear", expected, 3)


def test_deltas_and_a_gripper_in_spite_of_a_spike():
    text, parts = suggestion(recorded(lambda rng: spiked(rng, deltas)))
    assert "columns 0-2 look like deltas" in text and "column 3 takes only the values -1 and 1" in text
    assert (parts[0].mode, parts[3].levels) == ("delta", (-1, 1))
    assert max(parts[0].tolerance) < 0.005


@pytest.mark.parametrize(("gain", "fps", "mode"), [(20, 20, "velocity"), (20, None, "delta"), (1, 20, "delta")])
def test_the_state_tells_per_second_from_per_frame_whatever_the_name(gain, fps, mode):
    text, parts = suggestion(recorded(lambda rng: deltas(rng, gain), ("a_vel", "b_vel", "c_vel", "hand")), fps=fps)
    assert "a_vel, b_vel, c_vel" in text and parts[0].mode == mode
    frame = gain if mode == "delta" else 1
    assert 0.0005 < parts[0].tolerance[0] / frame < 0.005


def test_relative_actions_without_a_state():
    def joystick(rng):
        return wander(rng, 2) * (np.arange(FRAMES + 1) % 20 < 12)[:, None]

    assert suggestion(recorded(joystick))[1][0].mode == "delta"
    assert suggestion(recorded(lambda rng: rng.normal(size=(FRAMES, 2))))[1][0].mode == "delta"
    named = recorded(lambda rng: wander(rng, 2), ("wheel_vel", "level"))
    assert [part.mode for _, part in sorted(suggestion(named, fps=10)[1].items())] == ["velocity", "absolute"]


def test_a_delta_space_on_absolute_data():
    text, parts = suggestion(recorded(positions), ActionSpace.vector(3, "delta", tolerance=0.01))
    assert "look like absolute positions" in text and parts[0].mode == "absolute"


@pytest.mark.parametrize(
    ("preset", "sizes", "scale"),
    [("joints6_absolute", [90] * 6, math.pi / 180), ("eef_absolute", [500] * 3 + [1] * 3, 0.001)],
)
def test_other_units_under_a_preset(preset, sizes, scale):
    space = ActionSpace.preset(preset)
    assert suggestion(recorded(lambda rng: wander(rng, 6, 1)), space) == ([], None)
    _, parts = suggestion(recorded(lambda rng: wander(rng, 6, 1) * sizes), space)
    assert (parts[0].scale, parts[0].tolerance) == (pytest.approx(scale), space.components[0].tolerance)


def test_radians_in_a_space_of_degrees():
    space = ActionSpace.preset("joints6_absolute", joints={"scale": math.pi / 180})
    text, parts = suggestion(recorded(lambda rng: wander(rng, 6, 1)), space)
    assert "look like radians" in text and parts[0].scale == 1


@pytest.mark.parametrize(
    ("gripper", "levels"),
    [(switch(-1, 1), (-1, 1)), (switch(0, 0.04), (0, 0.04)), (np.linspace(0, 0.08, FRAMES)[:, None], ())],
)
def test_levels_that_do_not_fit(gripper, levels):
    episodes = recorded(lambda rng: np.hstack([wander(rng, 6)[1:], gripper]))
    text, parts = suggestion(episodes, ActionSpace.preset("joints6_absolute_gripper"))
    assert "the levels 0, 1" in text and (parts[6].levels, parts[6].slot) == (levels, 7)


def test_a_third_value_outside_the_sample_rules_out_levels():
    episodes = recorded(lambda rng: switch(0.0, 1.0)) * 3000
    assert suggestion(episodes)[1][0].levels == (0, 1)
    episodes[1] = recorded(lambda rng: switch(0.0, 0.5))[0]
    assert suggestion(episodes) == ([], None)


def test_the_suggested_file_is_short_and_can_be_fitted(tmp_path):
    episodes = recorded(deltas)
    space = diagnose(episodes, plain_space(iter(episodes), (), None, ""), None).space
    (tmp_path / "space.toml").write_text(short_toml(space))
    assert "columns = [0, 1, 2]\n" in short_toml(space) and "order" not in short_toml(space)
    robot = RobotConfig("arm", str(tmp_path / "space.toml"))
    assert fit_processor([(robot, episodes)], PolicyConfig(vocab_size=64)).robots[0].space == space


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cr5-lerobot-v21", {0: "velocity", 4: "velocity", 6: "level"}),
        ("libero-hdf5", {0: "delta", 5: "delta", 6: "level"}),
        ("bridge-json", {0: "delta", 3: "delta", 6: "level"}),
        ("droid-json", {0: "absolute", 3: "euler", 6: "absolute"}),
        ("franka-poses-npy", {0: "absolute", 3: "quat_wxyz"}),
        ("g1-lerobot-v21", {}),
        ("pusht.zarr", {}),
    ],
)
def test_public_sets(name, expected):
    episodes = list(read_episodes(public_data(f"robot/{name}")))
    _, parts = suggestion(episodes, fps=episodes[0].fps)
    found = {column: "level" if part.levels else part.format or part.mode for column, part in (parts or {}).items()}
    assert bool(found) == bool(expected) and expected.items() <= found.items()
