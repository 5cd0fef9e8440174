"""The readers on published data sets."""

import numpy as np
import pytest
from helpers import public_data

from tokenloom.sources.robot.episodes import is_robot_data, read_episodes

# Episodes, frames, action columns, state columns, and the rate if the files tell it.
SETS = {
    "g1-lerobot-v21": (100, 35_965, 26, 26, 30),
    "cr5-lerobot-v21": (81, 18_039, 7, 6, 10),
    "cr5-lerobot-v30": (12, 2_733, 7, 6, 10),
    "gr1-lerobot-v20": (5, 2_096, 44, 44, 20),
    "libero-hdf5": (30, 41_742, 7, 10, None),
    "pusht.zarr": (206, 25_650, 2, 5, None),
    "franka-poses-npy": (81, 81_000, 7, None, None),
    "droid-json": (11, 2_547, 7, 7, None),
    "bridge-json": (4, 140, 7, 7, None),
    "so101-csv": (1, 1_500, 18, None, 59),
}
UNUSED = {
    "pusht.zarr": ("keypoint", "n_contacts"),
    "droid-json": ("observation.state.joint_position", "action.joint_position", "action.joint_velocity"),
    "bridge-json": ("continuous_gripper_state",),
}


@pytest.mark.parametrize("name", SETS)
def test_sets_are_read_whole_with_no_settings(name, caplog):
    path = public_data(f"robot/{name}")
    episodes = list(read_episodes(path))
    (shape,) = {(e.actions.shape[1], None if e.states is None else e.states.shape[1], e.fps) for e in episodes}
    assert (len(episodes), sum(len(episode.actions) for episode in episodes), *shape) == SETS[name]
    assert {episode.unused for episode in episodes} == {UNUSED.get(name, ())}
    assert ("WARNING" in caplog.text) == (name in UNUSED)
    assert not any(episode.is_corrected for episode in episodes)
    assert is_robot_data(path)


def test_lerobot_versions_read_equal():
    old, new = (list(read_episodes(public_data(f"robot/cr5-lerobot-{version}"))) for version in ("v21", "v30"))
    for a, b in zip(old[:12], new, strict=True):
        np.testing.assert_equal(vars(a) | {"name": "", "footage": {}}, vars(b) | {"name": "", "footage": {}})


def test_no_text_set_is_robot_data():
    folder = public_data("text")
    assert {is_robot_data(path) for path in [folder, *folder.iterdir()]} == {False}
    assert any(folder.iterdir())
