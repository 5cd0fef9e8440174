"""Episodes come back as they were recorded, and what is left out or changed is noted."""

import json
import shlex
from dataclasses import replace

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from numpy.testing import assert_array_equal

from tokenloom.core.errors import InputError
from tokenloom.robot.observation import read_observation
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.robot.align import align_episode
from tokenloom.sources.robot.episodes import is_robot_data, read_episodes, read_joined_episodes

VALUES = np.arange(12.0).reshape(4, 3)


def read(*paths, actions=(), states=(), split_files=True):
    """The episodes, and the warnings and the quiet notes as two texts."""
    notes, options = Notes(), {"by_content": False, "split_files": split_files}
    episodes = list(read_joined_episodes(list(map(str, paths)), actions, states, None, notes, **options))
    texts = ["\n".join(str(note) for note in notes.summary() if note.warning == loud) for loud in (True, False)]
    return episodes, *texts


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table(content), path)
    elif path.suffix == ".npz":
        np.savez(path, **content)
    elif path.suffix == ".hdf5":
        with h5py.File(path, "w") as file:
            file.update({key: value for key, value in content.items() if key != "attributes"})
            file.get("data", file).attrs.update(content.get("attributes", {}))
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def lerobot(root, names=None, listed=({"episode_index": 0},), info=None, **columns):
    columns = {"action": VALUES, "episode_index": [0] * 4, "frame_index": range(4), "task_index": [0] * 4} | columns
    arrays = {key: np.asarray(value) for key, value in columns.items() if value is not None}
    features = {
        key: {"dtype": str(array.dtype), "shape": array.shape[1:] or [1], "names": names if array.ndim > 1 else None}
        for key, array in arrays.items()
    }
    save(root / "meta/info.json", {"codebase_version": "v3.0", "fps": 10, "features": features} | (info or {}))
    save(root / "meta/episodes.jsonl", "\n".join(map(json.dumps, listed)))
    save(root / "meta/tasks.parquet", {"task_index": [0, 1], "task": ["reach", "lift"]})
    save(root / "data/chunk-000/file-000.parquet", {key: array.tolist() for key, array in arrays.items()})
    return root


@pytest.mark.parametrize("actions", [(), ("x", "y", "z")])
def test_columns_in_another_order_are_aligned_by_name(actions, tmp_path):
    lerobot(tmp_path / "a", ["x", "y", "z"], state=-VALUES)
    lerobot(tmp_path / "b", ["z", "x", "y"], action=VALUES[:, [2, 0, 1]], state=-VALUES[:, [2, 0, 1]])
    (a, b), warnings, _ = read(tmp_path, actions=actions)
    assert_array_equal([b.actions, b.states], [VALUES, -VALUES])
    assert (b.action_names, a.is_corrected, b.is_corrected) == (("x", "y", "z"), False, True)
    assert "1 episode(s) store the action columns in the order (z, x, y)" in warnings


@pytest.mark.parametrize("shift", [1, -1, 2, -2])
def test_the_first_set_by_name_decides_the_order_whatever_the_order_of_their_content(shift, tmp_path):
    lerobot(tmp_path / "a", ["x", "y", "z"])
    lerobot(tmp_path / "b", ["z", "x", "y"], action=VALUES + shift)
    episodes = read_joined_episodes([str(tmp_path)], (), (), None, Notes(), by_content=True, split_files=False)
    assert {episode.action_names for episode in episodes} == {("x", "y", "z")}


def test_other_names_are_reported_and_aligned_among_themselves(tmp_path):
    for folder, names in enumerate(["abc", "xyz", "zyx"]):
        lerobot(tmp_path / str(folder), list(names))
    (_, second, third), warnings, _ = read(tmp_path)
    assert_array_equal([second.actions, third.actions], [VALUES, VALUES[:, ::-1]])
    assert "(x, y, z), but" in warnings and "has (a, b, c)" in warnings


def test_only_a_permutation_of_unique_names_is_aligned(tmp_path):
    (episode,), *_ = read(lerobot(tmp_path, ["x", "y", "z"]))
    assert_array_equal(align_episode(episode, ["y", "z", "x"], ["q"]).actions, VALUES[:, [1, 2, 0]])
    for names in (None, ("x", "y", "z"), ("y", "x"), ("y", "x", "w")):
        assert align_episode(episode, names, None) is episode
    repeated = replace(episode, action_names=("x", "x", "y"))
    assert align_episode(repeated, ("y", "x", "x"), None) is repeated


TASKS = ("reach", "reach", "lift", "lift")
CHANGING_TASKS = {
    "a.csv": "action,task\n1,reach\n2,\n3,lift\n4,\n",
    "a.json": {"action": VALUES.tolist(), "instruction": TASKS, "task": "a category"},
    "a.hdf5": {"action": VALUES, "language_instruction": np.array(TASKS, "S")},
    "a.parquet": {"action": VALUES.tolist(), "prompt": TASKS},
}


@pytest.mark.parametrize("name", ["lerobot", *CHANGING_TASKS])
def test_each_frame_keeps_its_task(name, tmp_path):
    if name == "lerobot":
        lerobot(tmp_path, task_index=[0, 0, 1, 1])
    else:
        save(tmp_path / name, CHANGING_TASKS[name])
    (episode,), warnings, _ = read(tmp_path)
    assert (episode.task, episode.frame_tasks, episode.is_corrected, warnings) == ("reach", TASKS, True, "")


def test_paraphrases_are_not_the_tasks_of_frames(tmp_path):
    (episode,), *_ = read(save(tmp_path / "a.json", {"action": VALUES.tolist(), "texts": ["lift", "raise"]}))
    assert (episode.task, episode.frame_tasks, episode.is_corrected) == ("lift", None, False)


def test_a_reused_index_is_split_and_checked_against_the_metadata(tmp_path):
    listed = [{"episode_index": 0, "length": 2}, {"episode_index": 1, "length": 1}]
    info = {"total_episodes": 2, "total_frames": 3}
    lerobot(tmp_path, None, listed, info, episode_index=[0, 0, 1, 0], frame_index=[0, 1, 0, 0])
    episodes, warnings, _ = read(tmp_path)
    assert [e.actions[:, 0].tolist() for e in episodes] == [[0, 3], [9], [6]]
    assert [e.name.rpartition(", ")[2] for e in episodes] == ["episode 0", "recording 2 of episode 0", "episode 1"]
    assert [e.is_corrected for e in episodes] == [True, True, False]
    for text in ("several recordings", "0 (2 + 1 frames, not 2).", "3 episode(s) are stored", "4 frame(s) are stored"):
        assert text in warnings


def test_a_table_is_split_where_its_frame_index_restarts(tmp_path):
    table = "episode,frame_index,action\n0,0,1\n0,1,2\n0,0,3\n1,0,4\n0,0,5\n"
    episodes, warnings, _ = read(save(tmp_path / "a.csv", table))
    assert [e.actions[:, 0].tolist() for e in episodes] == [[1, 2], [3], [4], [5]]
    assert len({e.name for e in episodes}) == 4 and "2 recording(s) reuse" in warnings


def test_shuffled_rows_are_sorted(tmp_path):
    (episode,), warnings, _ = read(lerobot(tmp_path, action=VALUES[[2, 0, 3, 1]], frame_index=[2, 0, 3, 1]))
    assert_array_equal(episode.actions, VALUES)
    assert "out of order" in warnings


@pytest.mark.parametrize(("fps", "is_reported"), [(30, True), (10.3, False)])
def test_mixed_rates_are_named(fps, is_reported, tmp_path):
    lerobot(tmp_path / "a")
    lerobot(tmp_path / "b", info={"fps": fps})
    episodes, warnings, _ = read(tmp_path)
    assert [episode.fps for episode in episodes] == [10, fps]
    assert (f"at {fps} fps" in warnings and "at 10 fps" in warnings) == is_reported


def test_unused_keys_are_named_with_flags_that_read_them(tmp_path):
    arrays = {"action": VALUES, "base_action": VALUES + 1, "qpos": VALUES + 2, "obs/cube pose": VALUES + 3}
    rest = {"reward": np.zeros(4), "next_obs/qpos": VALUES, "rgb": np.zeros((4, 2, 2, 3)), "calibration": np.eye(9)}
    path = save(tmp_path / "a.hdf5", arrays | rest)
    (episode,), warnings, remarks = read(path)
    assert episode.unused == ("base_action", "obs/cube pose")
    assert "'calibration'" in warnings and "reward" not in warnings and "next_obs/qpos, reward" in remarks
    advice = [shlex.split(line.partition(" --data.")[2]) for line in warnings.splitlines() if "--data." in line]
    (episode,), *_ = read(path, **{flag: value for flag, *value in advice})
    assert_array_equal(np.hstack([episode.actions, episode.states]), np.hstack(list(arrays.values())))
    assert episode.unused == ()


def test_unused_columns_of_a_key_are_named(tmp_path):
    (episode,), warnings, _ = read(lerobot(tmp_path, ["x", "y", "grip"]), actions=["x", "y"])
    assert episode.unused == ("action.2",)
    assert "'action' (columns grip)" in warnings and "--data.actions x y action" in warnings


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", {"action": [[1, 2]], "success": 0}, [False]),
        ("a.json", {"action": [[1, 2]], "info": {"is_success": True}}, [True]),
        ("a.json", {"action": [[1, 2]]}, [None]),
        ("a.csv", "episode,action,next.success\n0,1,false\n0,1,TRUE\n1,1,0\n2,1,\n", [True, False, None]),
        ("a.hdf5", {"action": VALUES, "attributes": {"success": np.False_}}, [False]),
        ("a.npz", {"action": VALUES, "episode_ends": [1, 4], "success": [0, 1]}, [False, True]),
        ("a.npz", {"action": VALUES.reshape(2, 2, 3), "success": [True, False]}, [True, False]),
    ],
)
def test_success(name, content, expected, tmp_path):
    episodes, warnings, _ = read(save(tmp_path / name, content))
    assert ([episode.success for episode in episodes], warnings) == (expected, "")


def test_a_success_flag_is_not_assumed_to_be_an_action(tmp_path):
    (episode,), *_ = read(save(tmp_path / "a.csv", "pan,tilt,is_success\n1,2,1\n"))
    assert (episode.actions.tolist(), episode.success, episode.is_corrected) == ([[1, 2]], True, True)


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({"train": [b"demo_2"], "valid": [b"demo_0"]}, ["validation", "test", "train"]),
        ({"valid": [b"demo_0"]}, ["validation", None, None]),
    ],
)
def test_robomimic_masks(masks, expected, tmp_path):
    demos = {f"data/demo_{i}/actions": VALUES for i in range(3)}
    masks = {f"mask/{key}": value for key, value in (masks | {"better": [b"demo_1"]}).items()}
    episodes, warnings, _ = read(save(tmp_path / "a.hdf5", demos | masks))
    assert [episode.split for episode in episodes] == expected
    assert "mask/better" in warnings and ("in neither" in warnings) == ("test" in expected)


def test_splits_by_name_and_by_path(tmp_path):
    for name in ("set/test/0.npz", "set/train/0.npz", "set/val/0.npz", "other.npz"):
        save(tmp_path / name, {"action": VALUES})

    def splits(*names, **options):
        return [episode.split for episode in read(*(tmp_path / name for name in names), **options)[0]]

    assert splits("set") == ["test", "train", "validation"]
    assert splits("set", split_files=False) == [None] * 3
    assert splits("set/test") == [None]
    assert splits("set", "other.npz") == ["test", "train", "test", "validation"]


NOISE = np.random.default_rng(0).normal(size=(200, 5))
SMOOTH = np.linspace(0, 1, 50)[:, None] + [3, -2, 5]


@pytest.mark.parametrize(
    ("actions", "states"), [(NOISE[:, :3], None), (SMOOTH, None), (NOISE[:20, :3], NOISE[:21]), (SMOOTH, -SMOOTH)]
)
def test_an_array_with_time_last_is_transposed(actions, states, tmp_path):
    arrays = {"actions": actions.T} | ({} if states is None else {"states": states.T})
    (episode,), warnings, _ = read(save(tmp_path / "a.npz", arrays))
    assert_array_equal(episode.actions, actions)
    assert_array_equal(episode.states, None if states is None else states[: len(actions)])
    assert episode.is_corrected and "is transposed" in warnings


@pytest.mark.parametrize(
    ("arrays", "is_doubtful"),
    [
        ({"actions": NOISE.T, "time": np.arange(5)}, False),
        ({"actions": NOISE[:, 0] + np.linspace(0, 0.1, 3)[:, None]}, False),
        ({"actions": NOISE[:40].T}, True),
    ],
)
def test_a_short_and_wide_episode_is_read_as_stored(arrays, is_doubtful, tmp_path):
    (episode,), warnings, _ = read(save(tmp_path / "a.npz", arrays))
    assert_array_equal(episode.actions, arrays["actions"])
    assert ("(columns, frames)" in warnings, episode.is_corrected) == (is_doubtful, False)


@pytest.mark.parametrize(
    "names", [("ep{}/action", "ep{}/robot_state"), ("{}_actions", "{}_obs"), ("actions/{}", "states/{}")]
)
@pytest.mark.parametrize("header", ["", "0,1\n", "x,y\n"])
def test_tables_of_actions_and_states_are_paired(names, header, tmp_path):
    for i in range(2):
        save(tmp_path / f"{names[0].format(i)}.csv", f"{header}{i}.5,2\n3,4\n")
        save(tmp_path / f"{names[1].format(i)}.csv", f"{header}{i}.25,6\n7,8\n")
    episodes, warnings, _ = read(tmp_path)
    assert [e.actions.tolist() for e in episodes] == [[[i + 0.5, 2], [3, 4]] for i in range(2)]
    assert [e.states.tolist() for e in episodes] == [[[i + 0.25, 6], [7, 8]] for i in range(2)]
    assert episodes[0].state_names == (("x", "y") if "x" in header else None)
    assert is_robot_data(tmp_path) and not warnings


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"0/state.csv": "x\n1\n2\n3\n"}, "'state' has 3 frames, but there are 1 actions"),
        ({"0/state.csv": "episode,x\n0,1\n1,2\n"}, "do not hold the same episodes"),
        ({"0/state.csv": "x\n1\n", "1/action.csv": "x\n1\n"}, r"1.action\.csv has nothing, but .* has state"),
    ],
)
def test_pairs_that_disagree_are_refused(files, message, tmp_path):
    for name, content in ({"0/action.csv": "x\n1\n"} | files).items():
        save(tmp_path / name, content)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_bare_parquet(tmp_path):
    columns = {"action": VALUES.tolist(), "observation.state": (-VALUES).tolist(), "episode_index": [0, 0, 0, 1]}
    episodes, *_ = read(save(tmp_path / "a.parquet", columns))
    assert_array_equal(np.vstack([np.hstack([e.actions, e.states]) for e in episodes]), np.hstack([VALUES, -VALUES]))
    assert len(episodes) == 2 and is_robot_data(tmp_path)


@pytest.mark.parametrize(
    "columns", [{"text": ["a"]}, {"sentence": ["a"], "action": [1]}, {"text": ["a"], "action_ids": [[1, 2]]}]
)
def test_text_in_parquet_stays_text(columns, tmp_path):
    assert not is_robot_data(save(tmp_path / "a.parquet", columns))


def test_a_parquet_index_beside_episodes_is_skipped(tmp_path):
    save(tmp_path / "index.parquet", {"size": [1], "weight": [2]})
    (episode,), warnings, _ = read(save(tmp_path / "a.csv", "pan,tilt\n3,4\n").parent)
    assert episode.actions.tolist() == [[3, 4]] and "index.parquet" in warnings


def test_openpi_droid_states_are_found_in_data_and_from_a_client(tmp_path):
    lerobot(tmp_path, action=None, gripper_position=[9.0] * 4, joint_position=-VALUES, actions=VALUES)
    (episode,), warnings, _ = read(tmp_path)
    assert_array_equal(episode.states, np.column_stack([-VALUES, [9] * 4]))
    assert episode.is_corrected and not warnings
    sent = {"observation/gripper_position": [9], "observation/joint_position": -VALUES[0]}
    assert_array_equal(read_observation(sent, sees=False).states, episode.states[0])


def test_a_log_of_joint_positions_alone_holds_actions(tmp_path):
    (episode,), *_ = read(save(tmp_path / "a.csv", "joint_position,gripper_position\n1,2\n"))
    assert (episode.actions.tolist(), episode.states, episode.is_corrected) == ([[1, 2]], None, False)


def libero(path, attributes, lag=1):
    joints = np.arange(5.0)[:, None]  # Before each action, and after the last.
    demo = {"actions": VALUES, "states": np.hstack([joints[:4] / 20, joints[:4]])}
    demo |= {f"obs/{key}_states": joints[lag : lag + 4] for key in ("ee", "gripper", "joint")}
    return save(path / "a.hdf5", {f"data/demo_0/{k}": v for k, v in demo.items()} | {"attributes": attributes})


def test_libero_actions_get_the_observation_before_them(tmp_path):
    path = libero(tmp_path, {"bddl_file_name": "a.bddl"})
    (episode,), _, remarks = read(path, states=["obs/joint_states", "states.1"])
    assert_array_equal(episode.actions, VALUES[1:])
    assert episode.states.tolist() == [[1, 1], [2, 2], [3, 3]]
    assert episode.is_corrected and "LIBERO" in remarks


@pytest.mark.parametrize(
    ("attributes", "lag", "states"),
    [({}, 0, ()), ({"bddl_file_name": "a.bddl"}, 0, ()), ({"bddl_file_name": "a.bddl"}, 1, ["states.1"])],
)
def test_replays_of_libero_and_its_simulator_states_are_not_shifted(attributes, lag, states, tmp_path):
    (episode,), *_ = read(libero(tmp_path, attributes, lag), states=states)
    assert (episode.states[:, 0].tolist(), episode.is_corrected) == ([0, 1, 2, 3], False)


@pytest.mark.parametrize("pattern", ["", "**"])
def test_files_without_a_reader_are_counted(tmp_path, pattern):
    save(tmp_path / "a.npz", {"action": VALUES})
    lerobot(tmp_path / "set")
    for name in ("b.pkl", "c.pkl", "README.md", "stats.json", "a.mp4", "set/own.bin"):
        save(tmp_path / name, "x")
    episodes, warnings, remarks = read(tmp_path / pattern)
    assert (len(episodes), warnings) == (2, "2 file(s) are skipped for their type: .pkl.")
    assert "2 file(s) describe the data set" in remarks and "1 image or video file(s)" in remarks


def test_what_lies_beside_a_folders_arrays_is_counted(tmp_path):
    for name in ("states.csv", "more/states.csv", "force.pkl"):
        save(tmp_path / name, "1,2")
    np.save(tmp_path / "actions.npy", VALUES)
    warnings = read(tmp_path)[1]
    assert "2 file(s) or folder(s) beside actions.npy" in warnings and "for their type: .pkl" in warnings


def test_lists_beside_the_wrapped_frames_are_counted(tmp_path):
    content = {"frames": [{"action": [1, 2]}] * 3, "forces": [[1, 2]] * 3, "tags": []}
    assert read(save(tmp_path / "a.json", content))[1] == "1 JSON object(s) have the key 'forces', which is not used."


def test_hdf5_links_are_counted(tmp_path):
    with h5py.File(save(tmp_path / "a.hdf5", {"action": VALUES}), "a") as file:
        file["state"], file["qpos"] = file["action"], h5py.SoftLink("/action")
        file["force"] = h5py.ExternalLink("absent.h5", "/force")
    assert "3 key(s) are HDF5 links, which are not followed: 'force', 'qpos', 'state'." in read(tmp_path)[1]


def test_state_tables_that_differ_only_by_a_number_are_counted(tmp_path):
    for name in ("action", "arm1_state", "arm2_state"):
        save(tmp_path / f"{name}.csv", "x,y\n1,2\n3,4\n")
    assert "1 table(s) of states are not used" in read(tmp_path)[1]
    (tmp_path / "arm2_state.csv").rename(tmp_path / "right_state.csv")  # As the warning advises.
    (episode,), warnings, _ = read(tmp_path)
    assert episode.states.shape == (2, 4) and not warnings


def test_the_paths_may_come_from_a_glob_that_matches_none(tmp_path):
    save(tmp_path / "a.npz", {"action": VALUES})
    assert len(list(read_episodes(tmp_path.glob("*.npz")))) == 1
    with pytest.raises(InputError, match="is empty"):
        next(read_episodes(sorted(tmp_path.glob("*.hdf5"))))


def test_an_unused_signal_with_one_more_row_is_offered_as_a_state(tmp_path):
    path = save(tmp_path / "a.npz", {"action": VALUES, "force": np.ones((5, 2))})
    (episode,), warnings, _ = read(path)
    assert episode.unused == ("force",) and warnings.endswith("--data.states force")
    assert read(path, states=["force"])[0][0].states.shape == (4, 2)
