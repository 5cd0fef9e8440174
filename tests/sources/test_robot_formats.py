"""Every format gives back the episodes that were saved in it."""

import json
import shutil
import sys

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zarr
from numpy.testing import assert_array_equal
from robots import tiny_policy

from tokenloom import train
from tokenloom.core.errors import InputError
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.store import Store
from tokenloom.sources.robot.episodes import is_robot_data, read_episodes

# Eleven episodes, so that 10 must sort after 2. The numbers are exact in float32.
ACTIONS = [np.arange(2.0 * (i % 3 + 2)).reshape(-1, 2) / 4 + i for i in range(11)]
STATES = [np.column_stack([-actions, actions[:, 0] + 100]) for actions in ACTIONS]
ENDS = np.cumsum([len(actions) for actions in ACTIONS])
TASKS = ["push", "pull"]


def save_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def save_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def frames(episode, actions=ACTIONS):
    return [
        {"episode_index": episode, "action": action.tolist(), "observation.state": state.tolist()}
        for action, state in zip(actions[episode], STATES[episode], strict=True)
    ]


def lerobot(root, version="v2.1", names=("x", "y"), task_column="task", actions=ACTIONS):
    features = {
        "action": {"dtype": "float32", "shape": [2], "names": names},
        "observation.state": {"dtype": "float32", "shape": [3], "names": None},
        "observation.images.top": {"dtype": "image", "shape": [8, 8, 3]},
        "observation.images.wrist": {"dtype": "video", "shape": [8, 8, 3]},
        **{key: {"dtype": "int64", "shape": [1]} for key in ("episode_index", "task_index", "effort")},
    }
    (root / "meta").mkdir(parents=True)
    (root / "meta/info.json").write_text(json.dumps({"codebase_version": version, "fps": 30, "features": features}))
    more = {"effort": 7, "observation.images.top": {"bytes": b"PNG"}}
    episodes = [[row | more | {"task_index": i % 2} for row in frames(i, actions)] for i in range(11)]
    listed = [{"episode_index": i} for i in range(11)]
    tasks = [{"task_index": i, task_column: task} for i, task in enumerate(TASKS)]
    if version == "v3.0":
        save_parquet(root / "meta/episodes/chunk-000/file-000.parquet", listed)
        save_parquet(root / "meta/tasks.parquet", tasks)
        for i, part in enumerate([episodes[:4], episodes[4:]]):
            save_parquet(root / f"data/chunk-000/file-{i:03}.parquet", [row for rows in part for row in rows])
    else:
        save_lines(root / "meta/episodes.jsonl", listed)
        save_lines(root / "meta/tasks.jsonl", tasks)
        for i, rows in enumerate(episodes):
            save_parquet(root / f"data/chunk-{i // 8:03}/episode_{i:06}.parquet", rows)
    return root


def demos(root, observations, **attributes):
    with h5py.File(root / "demos.hdf5", "w") as file:
        file.create_group("data").attrs.update({key: json.dumps(value) for key, value in attributes.items()})
        file["mask/train"] = [b"demo_0"]
        for i, (actions, states) in enumerate(zip(ACTIONS, STATES, strict=True)):
            demo = file.create_group(f"data/demo_{i}")
            demo["actions"], demo["states"] = actions, np.zeros((len(actions), 40 + i))
            demo["obs/agentview_rgb"] = np.zeros((len(actions), 4, 4, 3), np.uint8)
            for key, columns in observations.items():
                demo[f"obs/{key}"] = states[:, columns]
    return root / "demos.hdf5"


def robomimic(root):
    observations = {"robot0_eef_pos": [0], "robot0_eef_quat": [1], "robot0_gripper_qpos": [2], "object": [0, 1]}
    return demos(root, observations, env_args={"env_kwargs": {"control_freq": 20}})


def libero(root):
    observations = {"ee_states": [0, 1], "gripper_states": [2], "joint_states": [1, 2]}
    return demos(root, observations, problem_info={"language_instruction": "open the drawer"})


def aloha(root):
    for i, (actions, states) in enumerate(zip(ACTIONS, STATES, strict=True)):
        with h5py.File(root / f"episode_{i}.hdf5", "w") as file:
            file["action"], file["observations/qpos"], file["observations/qvel"] = actions, states, 0 * states
            file["observations/images/top"] = np.zeros((len(actions), 200), np.uint8)  # JPEG bytes
    return root


def replay_buffer(root, version=2):
    group = zarr.open_group(root / "buffer.zarr", mode="w", zarr_format=version)
    group["data/action"], group["data/state"] = np.vstack(ACTIONS), np.vstack(STATES)
    group["meta/episode_ends"] = ENDS
    return root / "buffer.zarr"


def zipped_replay_buffer(root):
    return shutil.make_archive(root / "buffer.zarr", "zip", replay_buffer(root))


def npy_folders(root):
    for i in range(11):
        (root / f"demo{i}").mkdir()
        np.save(root / f"demo{i}/actions.npy", ACTIONS[i])
        np.save(root / f"demo{i}/states.npy", STATES[i])
    return root


def npz_files(root):
    for i in range(11):
        np.savez_compressed(root / f"{i}.npz", actions=ACTIONS[i].astype(np.float32), obs=STATES[i], info=[{}])
    return root


def joined_npz(root):
    np.savez(root / "all.npz", action=np.vstack(ACTIONS), state=np.vstack(STATES), episode_ends=ENDS)
    return root / "all.npz"


def table(root):
    rows = np.vstack([np.insert(np.hstack([ACTIONS[i], STATES[i]]), 0, i, axis=1) for i in range(11)])
    np.savetxt(root / "log.csv", rows, delimiter=",", header="episode,action_0,action_1,state_0,state_1,state_2")
    return root / "log.csv"


def json_files(root):
    for i in range(11):
        states = [*STATES[i].tolist(), [9, 9, 9]]  # with the outcome of the last action
        save_lines(root / f"{i}.json", [{"action": ACTIONS[i].tolist(), "state": states}])
    save_lines(root / "dataset_statistics.json", [{"action": [[0, 0], [1, 1]]}])
    return root


LAYOUTS = {
    "lerobot-v2.0": lambda root: lerobot(root, "v2.0"),
    "lerobot-v2.1": lerobot,
    "lerobot-v3.0": lambda root: lerobot(root, "v3.0"),
    "lerobot-by-glob": lambda root: lerobot(root / "set").parent / "**",
    "zarr-v3": lambda root: replay_buffer(root, 3),
    "json-frames": lambda root: save_lines(root / "a.jsonl", [row for i in range(11) for row in frames(i)]),
    "json-steps": lambda root: save_lines(root / "a.json", [{"episodes": [{"steps": frames(i)} for i in range(11)]}]),
    **{save.__name__: save for save in (robomimic, libero, aloha, replay_buffer, zipped_replay_buffer)},
    **{save.__name__: save for save in (npy_folders, npz_files, joined_npz, table, json_files)},
}


def actions_of(path, **options):
    return [episode.actions.tolist() for episode in read_episodes(path, **options)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_episodes_come_back_in_order(layout, tmp_path):
    path = LAYOUTS[layout](tmp_path)
    assert is_robot_data(path)
    for episode, actions, states in zip(read_episodes(path), ACTIONS, STATES, strict=True):
        assert_array_equal(episode.actions, actions, strict=True)
        assert_array_equal(episode.states, states, strict=True)


@pytest.mark.parametrize("task_column", ["task", "__index_level_0__"])
def test_lerobot_versions_read_equal_without_lerobot(task_column, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lerobot", None)
    old, new = lerobot(tmp_path / "old"), lerobot(tmp_path / "new", "v3.0", task_column=task_column)
    for a, b in zip(read_episodes(old), read_episodes(new), strict=True):
        np.testing.assert_equal(vars(a) | {"name": "", "footage": {}}, vars(b) | {"name": "", "footage": {}})
    assert [(episode.task, episode.fps) for episode in read_episodes(new)][:2] == [("push", 30), ("pull", 30)]
    assert b.cameras == ("observation.images.top", "observation.images.wrist")


@pytest.mark.parametrize("names", [["x", "y"], [["x", "y"]], {"motors": ["x", "y"]}, {"y": 1, "x": 0}], ids=str)
def test_lerobot_column_names_select_columns(names, tmp_path):
    episode = next(read_episodes(lerobot(tmp_path, names=names), actions=["y", "x"]))
    assert episode.action_names == ("y", "x")
    assert_array_equal(episode.actions, ACTIONS[0][:, ::-1])


@pytest.mark.parametrize(("states", "more"), [((), {"observation.state"}), (None, set())])
def test_lerobot_reads_only_the_needed_columns(states, more, tmp_path, monkeypatch):
    read, asked = pyarrow.parquet.ParquetFile.read, set()

    def spy(file, columns=None, **options):
        asked.update(columns or ["everything"])
        return read(file, columns, **options)

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "read", spy)
    assert len(actions_of(lerobot(tmp_path, "v3.0"), states=states)) == 11
    assert asked == {"action", "episode_index", "task_index"} | more


@pytest.mark.parametrize(("save", "keys"), [(aloha, {"action", "qpos"}), (npz_files, {"actions", "obs"})])
def test_stores_read_only_the_needed_arrays(save, keys, tmp_path, monkeypatch):
    path, asked = save(tmp_path), set()
    get, load = h5py.Dataset.__getitem__, np.lib.format.read_array
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda a, i: asked.add(a.name.split("/")[-1]) or get(a, i))
    monkeypatch.setattr(np.lib.format, "read_array", lambda file: asked.add(file.name[:-4]) or load(file))
    assert len(actions_of(path)) == 11
    assert asked == keys


@pytest.mark.parametrize(
    ("version", "file", "absent"), [("v2.1", "episode_000002", [2]), ("v3.0", "file-000", [0, 1, 2, 3])]
)
def test_absent_episodes_are_reported_and_the_rest_are_read(version, file, absent, tmp_path, caplog):
    (lerobot(tmp_path, version) / f"data/chunk-000/{file}.parquet").unlink()
    assert actions_of(tmp_path) == [ACTIONS[i].tolist() for i in range(11) if i not in absent]
    assert f"listed in meta/ but absent: {', '.join(map(str, absent))}." in caplog.text


def test_unlisted_episodes_are_left_out(tmp_path, caplog):
    save_lines(lerobot(tmp_path) / "meta/episodes.jsonl", [{"episode_index": i} for i in range(10)])
    assert len(actions_of(tmp_path)) == 10
    assert "not listed in meta/: 10." in caplog.text


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_is_located(value, tmp_path):
    actions = [array.copy() for array in ACTIONS]
    actions[5][2, 1] = value
    with pytest.raises(InputError, match=f"episode 5, frame 2, column y of 'action': .* found {value}"):
        actions_of(lerobot(tmp_path, "v3.0", actions=actions))


def test_another_lerobot_version_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"'v1\.6'.*v2\.0, v2\.1, v3\.0"):
        actions_of(lerobot(tmp_path, "v1.6"))


def test_hdf5_rate_task_and_cameras(tmp_path):
    assert next(read_episodes(robomimic(tmp_path))).fps == 20
    episode = next(read_episodes(libero(tmp_path)))
    assert (episode.task, episode.fps, episode.cameras) == ("open the drawer", None, ("obs/agentview_rgb",))
    assert next(read_episodes(aloha(tmp_path) / "episode_*")).cameras == ("observations/images/top",)


@pytest.mark.parametrize("suffix", ["npz", "hdf5", "zarr"])
@pytest.mark.parametrize("ends", [{}, {"episode_ends": [1, 2]}])
def test_a_task_and_a_rate_may_be_arrays_without_axes(tmp_path, caplog, suffix, ends):
    arrays, path = {"action": ACTIONS[0], "task": "püsh", "fps": 20, **ends}, tmp_path / f"a.{suffix}"
    if suffix == "npz":
        np.savez(path, **arrays)
    elif suffix == "zarr":
        group = zarr.open_group(path)
        for key, value in arrays.items():
            group.create_array(key, shape=np.shape(value), dtype=str if key == "task" else float)[...] = value
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    was_misread = suffix != "zarr"  # The first release lost both, except in zarr, which gives plain scalars.
    assert {(each.task, each.fps, each.is_corrected) for each in read_episodes(path)} == {("püsh", 20, was_misread)}
    assert "frame rate" not in caplog.text


def test_a_pickled_object_in_an_npz_file_is_named_and_not_loaded(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", action=ACTIONS[0], settings={"task": "push"})
    assert [episode.task for episode in read_episodes(tmp_path / "a.npz")] == [""]
    assert "not trained on: settings" in caplog.text


def test_keys_are_chosen_by_name_place_or_glob(tmp_path):
    episode = next(read_episodes(libero(tmp_path), actions=["actions.1", "obs/gripper*"], states="obs.joint_states"))
    assert_array_equal(episode.actions, np.column_stack([ACTIONS[0][:, 1], STATES[0][:, 2]]))
    assert_array_equal(episode.states, STATES[0][:, 1:])
    assert episode.action_names == ("actions.1", "obs/gripper_states")


@pytest.mark.parametrize("options", [{}, {"actions": ["typo"]}, {"actions": ["left"], "states": ["typo"]}], ids=str)
def test_unknown_keys_list_what_is_there(options, tmp_path):
    np.savez(tmp_path / "a.npz", left=np.ones((4, 2)), right=np.ones((4, 3)))
    with pytest.raises(InputError, match=r"Choose with --data\.\w+ from:\n  left: \(4, 2\)\n  right: \(4, 3\)"):
        actions_of(tmp_path, **options)


def test_a_bare_array_is_one_episode_or_a_stack(tmp_path):
    stack = np.arange(24.0).reshape(2, 4, 3)
    np.save(tmp_path / "a.npy", stack)
    np.save(tmp_path / "obstacle.npy", stack[0])
    assert actions_of(tmp_path) == [*stack.tolist(), stack[0].tolist()]


def test_a_file_of_states_is_not_an_episode_of_actions(tmp_path, caplog):
    for name, value in {"actions": 1, "states": 2, "forces": 3}.items():
        np.save(tmp_path / f"demo_0_{name}.npy", np.full((1, 2), value))
    assert actions_of(tmp_path) == [[[1, 1]]]
    assert "2 file(s) without actions are skipped" in caplog.text


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"action": np.ones((4, 2)), "state": np.ones((6, 2))}, "'state' has 6 frames, but there are 4 actions"),
        ({"action": np.ones((0, 2))}, "has no frames"),
        ({"action": np.ones((4, 2), complex)}, "not a real number"),
        ({"action": np.array([[1], [2, 3]], object)}, "pickled"),
        ({"action": np.ones((4, 2)), "episode_ends": [2, 5]}, "episode_ends must rise"),
    ],
)
def test_broken_arrays_are_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        actions_of(tmp_path)


def test_episodes_of_different_widths_are_refused(tmp_path):
    for width in (2, 3):
        np.savez(tmp_path / f"{width}.npz", action=np.ones((4, width)))
    with pytest.raises(InputError, match=r"3\.npz has action \(3 columns\), but .*2\.npz has action \(2 columns\)"):
        actions_of(tmp_path)


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (lerobot, "data/chunk-000/episode_000003.parquet"),
        (aloha, "episode_3.hdf5"),
        (npz_files, "3.npz"),
        (npy_folders, "demo3/actions.npy"),
        (replay_buffer, "buffer.zarr/data/action/0.0"),
    ],
)
def test_a_file_that_is_cut_short_is_named(save, name, tmp_path):
    save(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    culprit = name.removesuffix("/actions.npy").removesuffix("/data/action/0.0")
    with pytest.raises(InputError, match=f"{culprit}.*damaged"):
        actions_of(tmp_path)


@pytest.mark.parametrize(("save", "module"), [(robomimic, "h5py"), (replay_buffer, "zarr")])
def test_a_missing_library_names_the_extra(save, module, tmp_path, monkeypatch):
    path = save(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"needs {module}.*\[robot\]"):
        actions_of(path)


@pytest.mark.parametrize(("name", "message"), [("nowhere", "does not exist"), ("", "holds no robot data")])
def test_a_path_without_episodes(name, message, tmp_path):
    assert not is_robot_data(tmp_path / name)
    with pytest.raises(InputError, match=message):
        actions_of(tmp_path / name)


def test_a_data_sets_own_statistics_are_not_believed(tmp_path):
    root = lerobot(tmp_path / "set")
    wrong = {"min": [-999] * 3, "max": [999] * 3, "q01": [-999] * 3, "q99": [999] * 3, "mean": [0] * 3, "std": [9] * 3}
    (root / "meta/stats.json").write_text(json.dumps({"observation.state": wrong}))
    train(tiny_policy(tmp_path / "run", root, {"data.validation": 0.0, "stop_at": 1}))
    scaled = RobotDataset(Store.open(tmp_path / "run/data"), "train").processor.statistics[0].readings
    states = np.vstack(STATES)
    assert scaled(np.array([states.min(axis=0), states.max(axis=0)])) == pytest.approx(np.array([[-1] * 3, [1] * 3]))
