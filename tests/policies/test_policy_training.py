import json
import shutil

import numpy as np
import pytest
from helpers import contents, flags, metrics, outcome, public_data, saved_steps
from processes import family, kill, running, steps_logged, wait_until
from robots import ENV, demonstration, reaching, tiny_policy, write_episodes

from tokenloom import InputError, evaluate, load, rollout, train
from tokenloom.actions import ActionCodec
from tokenloom.core.toml import to_toml
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.store import Store
from tokenloom.robot.normalize import Normalizer

LEARNING = {
    "model": {"layers": 1, "width": 32, "dropout": 0.0},
    "train": {"steps": 250, "batch_size": 32, "micro_batch_size": 32},
    "robot": {"tolerance": [0.02], "offsets": [[2, 0], [3, 1]]},
    "validation.every": 0,
}


def stored(run, split="train"):
    return RobotDataset(Store.open(run / "data"), split)


@pytest.mark.parametrize("changes", [{}, {"model.kind": "lstm", "robot.order": 2, "robot.anchor": [0, 1]}], ids=str)
def test_a_policy_learns_to_reach(changes, tmp_path):
    train(tiny_policy(tmp_path / "run", reaching(tmp_path / "a.jsonl", 150), LEARNING).override(changes))
    assert rollout(load(tmp_path / "run"), ENV, episodes=20).success_rate >= 0.8
    errors = evaluate(tmp_path / "run").errors
    assert errors["error/vector"] < 0.4 * errors["still/vector"]


def test_the_task_text_steers_it(tmp_path):
    rng = np.random.default_rng(0)
    goals = {"go there": (0.8, 0.8), "run far away": (-0.8, -0.8)}
    episodes = [(*demonstration(rng, goal=goal), task) for _ in range(80) for task, goal in goals.items()]
    train(tiny_policy(tmp_path / "run", write_episodes(tmp_path / "a.jsonl", episodes), LEARNING))
    policy, states = load(tmp_path / "run"), np.array([[0, 0, 0.8, 0.8]] * 2)
    with pytest.raises(InputError, match="several tasks"):
        policy.act(states)
    policy.reset(seed=0)
    there, away = policy.plan({"state": states, "task": ["go there", "run far away"]})[:, -1]
    assert (there > 0.3).all() and (away < -0.3).all()


def test_chunks_stay_in_their_episode_and_only_they_are_scored(episodes, tmp_path):
    train(tiny_policy(tmp_path, episodes, {"data.trim_idle": False, "train.steps": 4}))
    recorded = [json.loads(line) for line in episodes.read_text().splitlines()]
    where = {tuple(state): (e, t) for e, episode in enumerate(recorded) for t, state in enumerate(episode["state"])}
    seen = {}
    for split in ("train", "validation"):
        examples = stored(tmp_path, split)
        for index in range(len(examples)):
            sample, example = examples.sample(index), examples[index]
            number, frame = where[tuple(sample.observation.states[-1])]
            actions, states = recorded[number]["action"], recorded[number]["state"]
            assert seen.setdefault(number, split) == split
            assert sample.observation.states.tolist() == states[max(0, frame - 1) : frame + 1]
            anchor = actions[frame - 1] if frame else states[0][:2]
            decoded = ActionCodec(examples.processor.codec).decode(example.ids[example.scored], current_state=anchor)
            assert np.abs(decoded - (actions + actions[-1:] * 6)[frame : frame + 6]).max() <= 0.01
            assert len(example.ids) - 1 == examples.lengths[index]
    assert sorted(seen.values()) == ["train"] * 11 + ["validation"]


def test_held_out_episodes_shape_neither_the_normalisation_nor_the_codec(policy_run, episodes, tmp_path):
    first = stored(policy_run, "validation").sample(0).observation.states[0].tolist()
    recorded = [json.loads(line) for line in episodes.read_text().splitlines()]
    scales = [50 if each["state"][0] == first else 1 for each in recorded]
    changed = [(np.array(e["state"]) * s, np.array(e["action"]) * s) for e, s in zip(recorded, scales, strict=True)]
    train(tiny_policy(tmp_path / "run", write_episodes(tmp_path / "a.jsonl", changed), {"train.steps": 4}))
    ours, theirs = stored(tmp_path / "run").processor, stored(policy_run).processor
    assert 50 in scales and (ours.statistics, ours.codec.fingerprint) == (theirs.statistics, theirs.codec.fingerprint)


def test_scaling_is_safe_for_constant_columns_and_outliers():
    usual = np.random.default_rng(0).uniform(-1, 1, 1000)
    rows = np.column_stack([np.full(1000, 3.0), 3 + 1e-7 * usual, np.append(usual[1:], 1000)])
    scaling = Normalizer.fit(rows)
    assert np.abs(scaling(rows + 1e-4)[:, :2]).max() < 0.1
    assert scaling(rows)[:-1, 2].std() > 0.5 and np.abs(scaling(rows)).max() <= 4


@pytest.mark.parametrize("kind", ["gpt", "lstm"])
def test_resizing_and_resuming_give_the_same_bytes(kind, episodes, tmp_path):
    changes = {"model.kind": kind, "rollout": {"env": ENV, "episodes": 12, "max_steps": 4}}
    train(tiny_policy(tmp_path / "whole", episodes, changes))
    for workers, stop in ((2, 5), (1, 6), (3, None)):
        train(tiny_policy(tmp_path / "broken", episodes, changes | {"workers": workers, "stop_at": stop}))
        shutil.rmtree(tmp_path / "broken/data") if stop == 6 else None
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_a_killed_run_ends_with_the_same_bytes(episodes, tmp_path):
    changes = {"train.steps": 60, "checkpoint.every": 2, "validation.every": 30}
    train(tiny_policy(tmp_path / "whole", episodes, changes))
    run = tmp_path / "killed"
    (tmp_path / "a.toml").write_text(to_toml(tiny_policy(run, episodes, changes | {"workers": 2})))
    with running(tmp_path / "log", "train", tmp_path / "a.toml") as process:
        wait_until(lambda: steps_logged(run) >= 9)
        kill(family(process))
    assert 0 < max(saved_steps(run)) < 60
    train(tiny_policy(run, episodes, changes))
    assert outcome(run) == outcome(tmp_path / "whole")


def test_rollouts_choose_the_best_checkpoint(episodes, tmp_path, command):
    changes = {"validation.every": 2, "checkpoint": {"keep": 1, "deploy": "best:rollout_score:max"}}
    train(tiny_policy(tmp_path, episodes, changes | {"rollout": {"env": ENV, "episodes": 3, "seed": 7}}))
    best = max((line for line in metrics(tmp_path) if "rollout_score" in line), key=lambda line: line["rollout_score"])
    assert json.loads(command("inspect", tmp_path, "--json")[1])["step"] == best["step"]
    _, out, _ = command("rollout", tmp_path, "--env", ENV, "--episodes", 3, "--seed", 7, "--json")
    assert json.loads(out)["score"] == best["rollout_score"]


def test_two_robots_train_one_policy(episodes, tmp_path):
    rng = np.random.default_rng(0)
    arm = [(rng.normal(size=(9, 3)), np.c_[rng.normal(0, 0.01, (9, 6)), np.arange(9) > 4]) for _ in range(4)]
    mix = [
        {"path": str(episodes), "robot": {"tolerance": [0.01]}},
        {
            "path": str(write_episodes(tmp_path / "arm.jsonl", arm)),
            "robot": {"space": "eef_delta_gripper", "name": "arm"},
        },
    ]
    train(tiny_policy(tmp_path / "run", None, {"data.mix": mix, "policy.vocab_size": 128}))
    policy = load(tmp_path / "run")
    assert policy.robots == ["robot0", "arm"] and policy.act(np.zeros(4)).shape == (2,)
    policy.reset(robot="arm")
    chunk = policy.plan(np.zeros(3))
    assert chunk.shape == (6, 7) and set(chunk[:, 6]) <= {0, 1}
    assert {"val_error/arm.rotation", "val_error/robot0.vector"} <= metrics(tmp_path / "run")[-1].keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy.horizon": 5}, "policy.horizon"),
        ({"robot.tolerance": [0.5]}, "robot.tolerance"),
        ({"robot.angles": [1]}, "robot.angles"),
    ],
)
@pytest.mark.parametrize("start", [None, "init", "resume_from"])
def test_weights_keep_the_meaning_of_their_ids(changes, message, start, policy_run, episodes, tmp_path):
    shutil.copytree(policy_run, tmp_path / "run")
    before = contents(tmp_path / "run")
    origin = {start: tmp_path / "run", "out": tmp_path / "new", "train.steps": 12} if start else {}
    with pytest.raises(InputError, match=message):
        train(tiny_policy(tmp_path / "run", episodes, changes | origin))
    assert contents(tmp_path / "run") == before


def test_changed_episodes_are_refused_and_a_new_run_can_start_from_the_weights(policy_run, tmp_path):
    shutil.copytree(policy_run, tmp_path / "run")
    other = reaching(tmp_path / "other.jsonl", 13)
    with pytest.raises(InputError, match="the data has changed"):
        train(tiny_policy(tmp_path / "run", other))
    train(tiny_policy(tmp_path / "new", other, {"init": policy_run, "policy.temperature": 0.7}))
    assert stored(tmp_path / "new").processor.codec.fingerprint == stored(policy_run).processor.codec.fingerprint
    assert load(tmp_path / "new").temperature == 0.7


def test_a_policy_refuses_another_codec(policy_run, tmp_path):
    shutil.copytree(policy_run / "checkpoints/step-00000008/model", tmp_path / "model")
    codec = ActionCodec.load(tmp_path / "model")
    assert load(tmp_path / "model").act(np.zeros(4)).shape == (2,)
    codec.refit(np.ones((9, 2)), current_state=np.zeros(2)).save(tmp_path / "model", overwrite=True)
    with pytest.raises(InputError, match="codec"):
        load(tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"robot.angles": [9]}, "no state column 9"),
        ({"robot.anchor": [0]}, "for each of 2 actions"),
        ({"robot.space": "libero"}, "2 action columns"),
        ({"robot.low": [1, 2, 3]}, "robot.low"),
        ({"model.context": 2}, "longest chunk"),
        ({"tokenizer.kind": "byte"}, "no tokenizer settings"),
        ({"rollout.env": "Nowhere-v0"}, "Nowhere"),
    ],
)
def test_mistakes_are_named_before_any_step(changes, message, episodes, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tiny_policy(tmp_path, episodes, changes))
    assert not saved_steps(tmp_path) and not steps_logged(tmp_path)


def test_each_verb_takes_its_own_kind_of_model(policy_run, finished_run, corpus, episodes, tmp_path, command):
    assert "robot policy" in command("generate", policy_run)[2]
    assert "text model" in command("rollout", finished_run, "--env", ENV)[2]
    assert "for robot data" in command(*flags(tmp_path, corpus, {"rollout.env": ENV}))[2]
    whole = json.loads(command("eval", policy_run, "--data.path", episodes, "--json")[1])
    assert whole["tokens"] == sum(Store.open(policy_run / "data").count(s, "tokens") for s in ("train", "validation"))


def test_a_lerobot_folder_needs_no_other_setting(tmp_path, command, caplog):
    data = public_data("robot/cr5-lerobot-v30")
    assert command("train", "--data.path", data, "--out", tmp_path, "--stop-at", 1, "--workers", 1)[0] == 0
    assert "are not used. --data.cameras all trains on them" in caplog.text
    policy = load(tmp_path)
    policy.reset(command=np.zeros(7))
    assert policy.act({"observation.state": np.zeros(6)}).shape == (7,)


def test_one_robot_cannot_have_two_descriptions(episodes, tmp_path):
    mix = [{"path": str(episodes), "robot": {"name": "arm", "tolerance": [size]}} for size in (0.01, 0.02)]
    with pytest.raises(InputError, match="'arm' different settings"):
        train(tiny_policy(tmp_path, None, {"data.mix": mix}))
