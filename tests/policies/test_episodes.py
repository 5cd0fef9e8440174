"""What a policy is trained on: choosing episodes, idle frames, spikes, and sources that disagree."""

import json
import shutil

import numpy as np
import pytest
from robots import LEARNING, Arm, as_episode, drive, lagging, ramps, tiny_policy, write_episodes

from tokenloom import InputError, TrainConfig, load, train
from tokenloom.data.config import DataConfig
from tokenloom.data.robot import sources
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.robot.selection import Selection
from tokenloom.data.robot.table import episode_rows
from tokenloom.data.store import Store

QUICK = {"train.steps": 2, "schedule.warmup_steps": 0}


def store_of(folder, data, changes=None):
    train(tiny_policy(folder / "run", data, QUICK).override(changes or {}))
    return Store.open(folder / "run/data")


def samples(store, split="train"):
    examples = RobotDataset(store, split)
    return [examples.sample(index) for index in range(len(examples))]


def numbered(path, **fields):
    """Twelve episodes, each of which has its number as its second state. Every third has failed."""
    rows = [
        {"state": (states + np.array([0, n])).tolist(), "action": actions.tolist(), "success": n % 3 != 0} | fields
        for n, (states, actions) in enumerate(ramps(count=12, frames=8))
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbers(store, split):
    return sorted({round(sample.observation.states[-1, 1]) for sample in samples(store, split)})


@pytest.mark.parametrize(
    ("changes", "training", "validation"),
    [
        ({"episodes": [1, "3-5"], "validation": 0.0}, [1, 3, 4, 5], []),
        ({"exclude_episodes": ["episode 1", "2-9"], "validation": 0.0}, [0, 10, 11], []),
        ({"episodes": ["0-2"], "validation_episodes": [2, "*11"]}, [0, 1], [2, 11]),
        ({"only_successes": True, "validation_episodes": [1]}, [2, 4, 5, 7, 8, 10, 11], [1]),
    ],
    ids=str,
)
def test_episodes_are_chosen_by_number_name_or_success(changes, training, validation, tmp_path, caplog):
    store = store_of(tmp_path, numbered(tmp_path / "set2.jsonl"), {"data": changes})
    assert (numbers(store, "train"), numbers(store, "validation")) == (training, validation)
    left_out = [row for row in episode_rows(store, 0) if row.left_out]
    assert (
        len(left_out) == 12 - len(training) - len(validation) and f"{len(left_out)} episode(s) are left" in caplog.text
    )


def test_failed_episodes_are_counted(tmp_path, caplog):
    store_of(tmp_path, numbered(tmp_path / "a.jsonl"))
    assert "4 of 12 episode(s) failed" in caplog.text and "--data.only-successes" in caplog.text


@pytest.mark.parametrize(
    ("changes", "fields", "message"),
    [
        ({"exclude_episodes": [12]}, {}, "12, which matches no episode"),
        ({"exclude_episodes": ["0-11"]}, {}, "Every episode .* is left out"),
        ({"validation_episodes": ["a.jsonl"]}, {}, "none is left to train on"),
        ({"only_successes": True}, {"success": None}, "no episode says whether"),
        ({"only_successes": True}, {"success": False}, "they failed"),
    ],
)
def test_a_choice_that_cannot_be_meant_is_refused(changes, fields, message, tmp_path):
    with pytest.raises(InputError, match=message):
        store_of(tmp_path, numbered(tmp_path / "a.jsonl", **fields), {"data": changes})


def test_another_choice_is_other_data(tmp_path):
    store_of(tmp_path, numbered(tmp_path / "a.jsonl"), {"data.validation_episodes": [1]})
    with pytest.raises(InputError, match="the data has changed"):
        store_of(tmp_path, tmp_path / "a.jsonl", {"data.validation_episodes": [2]})


def test_the_masks_of_robomimic_are_the_splits(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "set.hdf5", "w") as file:
        for n, (states, actions) in enumerate(ramps(count=5, frames=8)):
            file[f"data/demo_{n}/states"], file[f"data/demo_{n}/actions"] = states + np.array([0, n]), actions
        file["mask/train"], file["mask/valid"] = (
            np.array(["demo_0", "demo_1"], "S"),
            np.array(["demo_2", "demo_4"], "S"),
        )
    store = store_of(tmp_path, tmp_path / "set.hdf5")
    assert (numbers(store, "train"), numbers(store, "validation")) == ([0, 1], [2, 4])


def test_each_frame_is_trained_with_its_own_task(tmp_path):
    frames = [
        {"episode": n, "state": [t / 10, 0], "action": [(t + 1) / 10, 0], "task": "reach" if t < 4 else "lift"}
        for n in range(3)
        for t in range(8)
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(frame) + "\n" for frame in frames))
    seen = [sample.observation for sample in samples(store_of(tmp_path, tmp_path / "a.jsonl"))]
    assert [each.task for each in seen] == ["reach" if each.states[-1, 0] < 0.35 else "lift" for each in seen]


def table(path, names, fps=10):
    """One episode in which the left joint is positive and the right one negative."""
    sign = {"left": 1, "right": -1, "wrist": 1}
    header = ["time", *(f"{kind}_{name}" for kind in ("action", "state") for name in names)]
    rows = [[t / fps, *(sign[name] * (1 + t / 10) for name in 2 * names)] for t in range(9)]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))
    return str(path)


def test_the_sources_of_a_mixture_and_of_fine_tuning_are_aligned_by_name(tmp_path, caplog):
    usual, swapped = table(tmp_path / "a.csv", ["left", "right"]), table(tmp_path / "b.csv", ["right", "left"])
    mixed = store_of(tmp_path, None, {"data.mix": [{"path": usual}, {"path": swapped}]})
    tuned = store_of(tmp_path / "tuned", swapped, {"init": tmp_path / "run"})
    for sample in samples(mixed) + samples(tuned):
        assert sample.observation.robot == 0 and sample.actions[0, 0] > 0 and sample.observation.states[-1, 0] > 0
    assert caplog.text.count("aligned to: action_left, action_right") == 2


def test_sources_of_one_robot_that_disagree_are_named(tmp_path, caplog):
    paths = table(tmp_path / "a.csv", ["left", "right"]), table(tmp_path / "b.csv", ["left", "wrist"], fps=30)
    store_of(tmp_path, None, {"data.mix": [{"path": path} for path in paths], "robot.name": "arm"})
    assert "recorded at 30 frames a second, but 'arm' acts at 10" in caplog.text
    assert "has the columns action_left, action_wrist" in caplog.text


def test_a_policy_without_states_and_unused_keys_are_warned_of(tmp_path, caplog):
    rows = [{"action": actions.tolist(), "joints": states.tolist()} for states, actions in ramps()]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    store_of(tmp_path, tmp_path / "a.jsonl")
    assert "acts blindly" in caplog.text and "joints" in caplog.text


@pytest.mark.parametrize("noise", [0, 0.001])
def test_a_policy_starts_although_its_demonstrations_waited(noise, tmp_path):
    rng = np.random.default_rng(0)
    episodes = [tuple(each + rng.normal(0, noise, each.shape) for each in pair) for pair in ramps(idle=50)]
    store = store_of(
        tmp_path,
        write_episodes(tmp_path / "a.jsonl", episodes),
        LEARNING | {"robot.anchor": [0, 1], "train.steps": 200},
    )
    assert all(row.frames == 90 and 45 <= row.idle[0] <= 50 and row.idle[1] == 0 for row in episode_rows(store, 0))
    policy = load(tmp_path / "run")
    for seed in range(5):
        policy.reset(seed=seed)
        assert drive(policy, Arm([0, 0]), 30)[1][-1, 0] > 0.15


def test_a_policy_that_would_mostly_wait_is_prompted_to_start(tmp_path):
    data = write_episodes(tmp_path / "a.jsonl", ramps(idle=50))
    store_of(tmp_path, data, LEARNING | {"data.trim_idle": False})
    policy = load(tmp_path / "run")
    assert not policy.prompt_start  # Whoever keeps the idle frames wants the robot to wait.
    for policy.prompt_start in (False, True):
        policy.reset(seed=0)
        poses = np.zeros((10, 2))
        for _ in range(60):
            poses = policy.act(poses)
        assert (poses[:, 0] > 0.1).sum() == 10 * policy.prompt_start


def test_a_policy_can_be_kept_from_stopping(tmp_path):
    store_of(tmp_path, write_episodes(tmp_path / "a.jsonl", ramps(idle=50)), LEARNING | {"data.trim_idle": False})
    policy = load(tmp_path / "run")
    for policy.keep_moving in (False, True):
        policy.reset(seed=0)
        assert (drive(policy, Arm([0, 0]), 60)[1][-1, 0] > 0.1) == policy.keep_moving


def test_an_episode_that_ends_where_another_begins_is_trimmed_there(tmp_path):
    out = np.concatenate([np.linspace(0, 1, 20), np.ones(15)])
    paths = out, 1 - out, 3 * out
    data = write_episodes(tmp_path / "a.jsonl", [(path[:, None], path[:, None]) for path in paths])
    rows = episode_rows(store_of(tmp_path, data, {"data.validation": 0.0}), 0)
    assert [row.idle[1] > 0 for row in rows] == [True, True, False]


def test_waiting_is_trimmed_at_the_start_pose_and_kept_at_the_goal(tmp_path):
    out, wait = np.linspace(0, 1, 20), np.ones(15)
    paths = np.concatenate([0 * wait, out, wait]), np.concatenate([out, wait, out[::-1], 0 * wait]), 0 * wait
    data = write_episodes(tmp_path / "a.jsonl", [(np.c_[path, path], np.c_[path, path]) for path in paths])
    store = store_of(tmp_path, data, {"data.validation": 0.0})
    assert [row.idle for row in episode_rows(store, 0)] == [(12, 0), (0, 15), (0, 0)]
    assert len(samples(store)) == sum(map(len, paths)) - 27
    kept = store_of(tmp_path / "all", data, {"data.validation": 0.0, "data.trim_idle": False})
    assert len(samples(kept)) == sum(map(len, paths))


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize(("key", "frames"), [(1, [20]), (1, [0]), (1, [20, 21]), (0, [59])], ids=str)
def test_a_spike_is_named_and_lifts_no_limit(key, frames, clip, tmp_path, caplog):
    episodes = [lagging(np.random.default_rng(seed)) for seed in range(4)]
    changes = {"data.validation": 0.0, "robot.tolerance": [], "data.clip_spikes": clip}
    clean = store_of(tmp_path / "clean", write_episodes(tmp_path / "a.jsonl", episodes), changes)
    assert "have a spike" not in caplog.text
    episodes[2][key][frames, 1] = 65
    store = store_of(tmp_path, write_episodes(tmp_path / "b.jsonl", episodes), changes)
    assert f"{len(frames)} frame(s) have a spike, such as frame {frames[0]} of" in caplog.text
    ours, theirs = (RobotDataset(each, "train").processor for each in (store, clean))
    assert ours.statistics[0].max_step == pytest.approx(theirs.statistics[0].max_step, rel=1)
    assert ours.envelopes[0].high == pytest.approx(theirs.envelopes[0].high, abs=0.01)
    assert ours.envelopes[0].state_high == pytest.approx(theirs.envelopes[0].state_high, abs=0.01)
    assert (RobotDataset(store, "train").sources[0].frames.max() == 65) != clip


def test_a_quaternion_that_changes_sign_has_no_spike(tmp_path):
    episodes = [(np.c_[np.cos(states[:, :1]), np.sin(states[:, :1])], actions) for states, actions in ramps()]
    episodes[3][0][30] *= -1
    assert not any(
        row.spikes for row in episode_rows(store_of(tmp_path, write_episodes(tmp_path / "a.jsonl", episodes)), 0)
    )


def test_a_button_is_no_spike(tmp_path):
    episodes = ramps()
    for _, actions in episodes:
        actions[20, 1] = 1
    store = store_of(tmp_path, write_episodes(tmp_path / "a.jsonl", episodes), {"data.clip_spikes": True})
    assert max(sample.actions[0, 1] for sample in samples(store)) == 1


@pytest.mark.parametrize("is_corrected", [True, False])
def test_a_released_run_keeps_its_store_if_its_files_were_misread(is_corrected, version_1, monkeypatch, caplog):
    read = sources.read_joined_episodes

    def shifted(*arguments, **options):
        for episode in read(*arguments, **options):
            yield sources.replace(episode, actions=episode.actions + 1, is_corrected=is_corrected)

    monkeypatch.setattr(sources, "read_joined_episodes", shifted)
    before = Store.open(shutil.copytree("policy/data", version_1 / "before"))
    config = TrainConfig.from_toml("policy/config.toml").override({"workers": 1, "device": "cpu"})
    if is_corrected:
        assert train(config).finished and "goes on with the episodes that it stored" in caplog.text
    else:
        with pytest.raises(InputError, match="the data has changed"):
            train(config)
    assert Store.open(version_1 / "policy/data").record == before.record
    assert sorted(row.split for row in episode_rows(before, 0)) == ["train"] * 3 + ["validation"]


def test_a_share_beside_validation_episodes_is_named_as_unused(tmp_path, caplog):
    store_of(tmp_path, numbered(tmp_path / "a.jsonl"), {"data.validation": 0.5, "data.validation_episodes": [1]})
    assert "data.validation is not used" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [
        ("run_a", ["rerun_a", "run_ab"]),
        ("run_a*", ["rerun_a"]),
        ("*run_a", ["run_ab"]),
        ("/run_a", ["rerun_a", "run_ab"]),
    ],
)
def test_a_part_of_a_name_is_whole_words(pattern, kept):
    episodes = [as_episode(np.zeros((2, 1)), name=f"data/{name}") for name in ("run_a", "rerun_a", "run_ab")]
    used = Selection(DataConfig(exclude_episodes=(pattern,))).apply(episodes, [])
    assert [episode.name.removeprefix("data/") for episode in used] == kept
