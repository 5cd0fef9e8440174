"""Presets, spaces in TOML, and spaces that make no sense."""

import numpy as np
import pytest
from actions.oracle import SPACES, at_rest, errors, fit, records, round_trip, walk

from tokenloom.actions import ActionSpace, Component
from tokenloom.actions.presets import PRESETS
from tokenloom.core.errors import InputError

TOML = """
name = "turret"
ignored = [1]

[[components]]
name = "pan"
columns = [0]
kind = "angle"
scale = 0.0174533
tolerance = 0.01

[[components]]
name = "lamp"
columns = [2]
kind = "level"
levels = [0, 255]
"""
ROTATION = {"kind": "rotation", "format": "rotvec"}
# For each robot with a continuous gripper or Euler angles: the tolerance of each column, in stored units.
ROBOTS = {
    "so100": [0.573] * 5 + [1],
    "so101": [0.573] * 5 + [1],
    "so100_normalized": [0.5] * 5 + [1],
    "so101_normalized": [0.5] * 5 + [1],
    "aloha": [0.01] * 14,
    "droid": [0.005] * 3 + [0.02] * 3 + [0.01],
    "droid_joint_velocity": [0.05] * 7 + [0.01],
    "bridge": [0.005] * 3 + [0.02] * 3 + [0],
}
GENERAL = [name for name in PRESETS if name not in ROBOTS]


@pytest.fixture(scope="module")
def every_preset():
    data = [record | {"action_space": name} for name in GENERAL for record in records(ActionSpace.preset(name), 1)]
    return fit(data, None)


@pytest.mark.parametrize("name", GENERAL)
def test_the_general_presets_share_two_profiles_and_keep_the_bound(every_preset, name):
    space = ActionSpace.preset(name)
    width = 7 if name in ("libero", "robosuite") else 6 + ("joints7" in name) + ("gripper" in name)
    assert (space.width, space.needs_state) == (width * (1 + ("dual" in name)), "absolute" in name)
    assert list(every_preset.profiles) == ["eef", "joints"]
    actions = walk(space, 20, 5)
    decoded = round_trip(every_preset, actions, space=name, **at_rest(space, actions[0]))
    assert errors(space, actions, decoded).max() <= 1


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", ROBOTS)
def test_a_robots_preset_has_its_units_and_joins_a_codec_of_all_the_others(every_preset, name, order):
    space = ActionSpace.preset(name, order=order)
    tolerances = [(c.tolerance or 0) / c.scale for c in space.components for _ in c.columns]
    assert tolerances == pytest.approx(ROBOTS[name], rel=1e-3)
    budgets = {c.profile: 64 for c in space.components if c.profile not in every_preset.profiles}
    codec, actions = every_preset.refit(records(space, 1), space=space, vocab_size=budgets), walk(space, 20, 5)
    assert errors(space, actions, round_trip(codec, actions, space=space, **at_rest(space, actions[0]))).max() <= 1


def test_aloha_has_each_gripper_after_its_arm():
    columns = {c.name: c.columns for c in ActionSpace.preset("aloha").components}
    assert (columns["left_gripper"], columns["right_gripper"]) == ((6,), (13,))


def test_libero_is_in_its_controllers_units():
    position, rotation, gripper = ActionSpace.preset("libero").components
    assert (position.scale, rotation.scale, rotation.side, gripper.levels) == (0.05, 0.5, "left", (-1, 1))


def test_changes_to_a_preset_reach_both_arms():
    space = ActionSpace.preset("dual_eef_absolute_gripper", position={"order": 2}, rotation={"format": "6d"})
    assert [(c.order, len(c.columns)) for c in space.components] == [(2, 3), (1, 6), (1, 1)] * 2
    space = ActionSpace.preset("eef_delta_gripper", order=2, rotation={"order": 1})
    assert [c.order for c in space.components] == [2, 1, 1]
    with pytest.raises(InputError, match="Did you mean libero"):
        ActionSpace.preset("libreo")
    with pytest.raises(InputError, match="Did you mean gripper"):
        ActionSpace.preset("libero", griper={})


def test_a_toml_file_is_a_space_and_ignored_columns_are_not_motion(tmp_path):
    (path := tmp_path / "turret.toml").write_text(TOML)
    space = ActionSpace.from_toml(path)
    actions = walk(space, 30) + np.array([0, np.nan, 0])
    codec = fit(actions, str(path), current_state=actions[0])
    decoded = round_trip(codec, actions, current_state=actions[0])
    assert codec.spaces == (space,)
    assert errors(space, actions, decoded).max() <= 1
    assert np.isnan(decoded[:, 1]).all()
    path.write_text(TOML.replace("tolerance", "tolerence"))
    with pytest.raises(InputError, match=r"turret\.toml.*tolerence"):
        ActionSpace.from_toml(path)


@pytest.mark.parametrize("name", SPACES)
def test_a_space_survives_toml(name, tmp_path):
    (path := tmp_path / "space.toml").write_text(SPACES[name].to_toml())
    assert ActionSpace.from_toml(path) == SPACES[name]


def test_a_space_may_be_made_of_numpy_numbers():
    component = Component("it", list(np.arange(2)), mode="delta", tolerance=list(np.float32([0.5, 0.25])))
    codec = fit(np.zeros((3, 3)), ActionSpace((component,), ignored=np.array([2])))
    assert codec.spaces == (ActionSpace((Component("it", (0, 1), mode="delta", tolerance=(0.5, 0.25)),), ignored=(2,)),)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "angel"}, "Did you mean angle"),
        ({"tolerance": None}, "needs a tolerance"),
        ({"tolerance": 0}, "above 0"),
        ({"tolerance": (1, 2)}, "one for each column"),
        ({"scale": np.nan}, "finite"),
        ({"order": 3}, "1 or 2"),
        ({"kind": "level", "levels": (1, 1)}, "different numbers"),
        ({"kind": "level", "levels": (0, 1), "mode": "delta"}, "no mode"),
        ({"kind": "rotation"}, "format"),
        (ROTATION | {"format": "quat_xyzw"}, "4 columns"),
        (ROTATION | {"format": "euler", "axes": "xYz"}, "axes must"),
        (ROTATION | {"format": "euler", "axes": "xyz", "mode": "velocity"}, "must be a rotvec"),
        ({"columns": (0, 2)}, "Column 1 belongs to no component"),
        ({"columns": (0, 0)}, "used 2 times"),
    ],
)
def test_a_senseless_space_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        ActionSpace((Component(**{"name": "it", "columns": (0, 1, 2), "tolerance": 0.1} | settings),))


@pytest.mark.parametrize("spelling", ["quat_xyzw", "6d"])
def test_zeros_are_no_rotation(spelling):
    space = ActionSpace.preset("eef_delta", rotation={"format": spelling})
    with pytest.raises(InputError, match=r"Episode 0, frame 0.*not a rotation"):
        fit(np.zeros((2, space.width)), space)
