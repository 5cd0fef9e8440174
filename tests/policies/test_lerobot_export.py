"""The folder that LeRobot loads. `make lerobot-check` tries it with LeRobot itself."""

import json
import runpy
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT
from robots import ramps, tiny_policy, write_episodes

from tokenloom import InputError, export, load, train
from tokenloom.cli.main import run as run_command

JOINTS = ["shoulder_pan.pos", "gripper.pos"]
PLUGIN = ROOT / "plugins/lerobot_policy_tokenloom/src/lerobot_policy_tokenloom"
BRIEF = {"train.steps": 3}


def exported_config(run, out):
    export(run, out, format="lerobot")
    return json.loads((out / "config.json").read_text())


def test_the_command_writes_lerobots_files_beside_the_ordinary_export(policy_run, tmp_path):
    assert run_command(["export", str(policy_run), str(tmp_path / "out"), "--format", "lerobot"]) == 0
    export(policy_run, tmp_path / "plain")
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"config.json", "policy_preprocessor.json", "policy_postprocessor.json", "model"}
    for path in (tmp_path / "plain").iterdir():
        assert (tmp_path / "out/model" / path.name).read_bytes() == path.read_bytes()
    assert load(tmp_path / "out").limits == load(policy_run).limits


def test_unnamed_columns_are_given_no_names(policy_run, tmp_path, caplog):
    config = exported_config(policy_run, tmp_path / "out")
    assert config["input_features"] == {"observation.state": {"type": "STATE", "shape": [4]}}
    assert config["output_features"] == {"action": {"type": "ACTION", "shape": [2]}}
    assert config["action_feature_names"] is None and "did not name its columns" in caplog.text


def test_joints_keep_their_names_and_their_order(tmp_path):
    (tmp_path / "data/meta").mkdir(parents=True)
    (tmp_path / "data/data").mkdir()
    names = {"action": JOINTS, "observation.state": JOINTS[::-1]}
    features = {key: {"dtype": "float64", "shape": [2], "names": own} for key, own in names.items()}
    info = {"codebase_version": "v2.1", "fps": 30, "features": features}
    (tmp_path / "data/meta/info.json").write_text(json.dumps(info))
    for index, (states, actions) in enumerate(ramps((0.01, 0.02), count=4)):
        columns = {"action": actions.tolist(), "observation.state": states[:, ::-1].tolist()}
        table = pa.table(columns | {"episode_index": [index] * len(actions)})
        pq.write_table(table, tmp_path / f"data/data/episode_{index:06d}.parquet")
    train(tiny_policy(tmp_path / "run", tmp_path / "data", BRIEF))
    config = exported_config(tmp_path / "run", tmp_path / "out")
    assert (config["action_feature_names"], config["state_feature_names"], config["fps"]) == (JOINTS, JOINTS[::-1], 30)


@pytest.mark.parametrize(
    "keys",
    [
        {"img": "observation.image"},
        {"wrist_image": "observation.images.wrist", "observation.images.top_rgb": "observation.images.top_rgb"},
    ],
)
def test_cameras_have_lerobots_keys_and_the_size_that_the_robot_sends(tmp_path, keys):
    states, actions = map(np.array, zip(*ramps((0.01, 0.02), count=4, frames=10), strict=True))
    frames = np.random.default_rng(0).integers(0, 256, (4, 10, 24, 32, 3), np.uint8)
    np.savez(tmp_path / "data.npz", state=states, action=actions, **dict.fromkeys(keys, frames))
    seeing = {"data.cameras": "all", "vision.size": [16], "vision.rotate": [90]}
    train(tiny_policy(tmp_path / "run", tmp_path / "data.npz", BRIEF | seeing))
    config = exported_config(tmp_path / "run", tmp_path / "out")
    assert config["camera_keys"] == keys
    assert all(config["input_features"][key] == {"type": "VISUAL", "shape": [3, 24, 32]} for key in keys.values())


def test_the_limits_are_those_that_the_run_has_now(policy_run, episodes, tmp_path):
    shutil.copytree(policy_run, tmp_path / "run")
    train(tiny_policy(tmp_path / "run", episodes, {"robot.max_step": [0.03]}))
    export(tmp_path / "run", tmp_path / "out", format="lerobot")
    assert load(tmp_path / "out/model").limits["robot0"]["max_step"] == pytest.approx([0.03, 0.03])


def test_a_text_model_and_an_unknown_format_are_refused(finished_run, tmp_path):
    with pytest.raises(InputError, match="not a robot policy"):
        export(finished_run, tmp_path / "out", format="lerobot")
    with pytest.raises(InputError, match="format is"):
        export(finished_run, tmp_path / "out", format="onnx")
    assert not any(tmp_path.iterdir())


def test_a_policy_that_must_be_told_where_to_start_is_refused(tmp_path):
    unrelated = [(np.random.default_rng(0).normal(5, 1, (len(actions), 3)), actions) for _, actions in ramps()]
    train(tiny_policy(tmp_path / "run", write_episodes(tmp_path / "data.jsonl", unrelated), BRIEF))
    with pytest.raises(InputError, match="where to start"):
        export(tmp_path / "run", tmp_path / "out", format="lerobot")
    assert not (tmp_path / "out").exists()


def test_a_policy_of_several_robots_is_refused(episodes, tmp_path):
    other = write_episodes(tmp_path / "other.jsonl", ramps((0.01, 0.02)))
    mix = [{"path": str(path), "robot": {"name": path.stem, "tolerance": [0.01]}} for path in (episodes, other)]
    train(tiny_policy(tmp_path / "run", episodes, BRIEF | {"data.path": None, "data.mix": mix, "robot.tolerance": []}))
    with pytest.raises(InputError, match="drives one robot"):
        export(tmp_path / "run", tmp_path / "out", format="lerobot")


def test_the_plugin_matches_joints_by_name():
    joints = runpy.run_path(PLUGIN / "joints.py")
    assert joints["state_columns"](JOINTS, ["base.vel", *JOINTS[::-1]]) == [2, 1]
    joints["check_actions"](JOINTS, JOINTS)
    joints["check_renaming"]("action", ["left_pan.pos", "gripper.pos"], JOINTS)
    for function, *arguments in [
        ("state_columns", JOINTS, ["shoulder_pan.pos", "elbow_flex.pos"]),
        ("state_columns", None, JOINTS),
        ("check_actions", JOINTS, JOINTS[::-1]),
        ("check_actions", None, JOINTS),
        ("check_renaming", "action", JOINTS[::-1], JOINTS),
        ("check_renaming", "action", ["a", "a"], JOINTS),
        ("check_renaming", "action", JOINTS[:1], JOINTS),
    ]:
        with pytest.raises(InputError, match="_feature_names"):
            joints[function](*arguments)
