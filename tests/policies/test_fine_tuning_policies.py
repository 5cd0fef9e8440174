"""--init on episodes that go beyond those of the first run."""

import re
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from robots import LEARNING, Arm, drive, ramps, tiny_policy, write_episodes

from tokenloom import InputError, TrainConfig, evaluate, load, rollout, train
from tokenloom.data.batches import collate
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.store import Store
from tokenloom.inference.policy.policy import check_task
from tokenloom.robot.normalize import Normalizer

FAST = ramps((0.05, 0.02))
TWO_TASKS = [(*each, task) for task, way in (("go right", 1), ("go left", -1)) for each in ramps((way * 0.01, 0))]


def trained(folder, episodes, changes=None):
    folder.mkdir(exist_ok=True)
    train(
        tiny_policy(folder / "run", write_episodes(folder / "data.jsonl", episodes), LEARNING).override(changes or {})
    )
    return folder / "run"


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("slow"), [(*each, "advance") for each in ramps()])


def reached(run, **options):
    policy = load(run)
    policy.reset(seed=0, **options)
    return drive(policy, Arm([0, 0]), 20)[1][-1], policy.interventions


def test_it_learns_faster_motion_and_a_joint_that_was_still(slow, tmp_path):
    tuned = trained(tmp_path, FAST, {"init": slow, "train.steps": 200})
    assert reached(tuned)[0] == pytest.approx([1, 0.4], rel=0.15)
    before, after = (evaluate(run, tmp_path / "data.jsonl").errors["error/vector"] for run in (slow, tuned))
    assert after < 0.2 * before


def test_a_joint_that_only_jittered_gets_a_tolerance_for_its_new_range(tmp_path):
    rng = np.random.default_rng(0)
    jitter = [tuple(each + rng.normal(0, 1e-5, each.shape) for each in pair) for pair in ramps()]
    first = trained(tmp_path / "first", jitter, {"train.steps": 4})
    tuned = trained(tmp_path, FAST, {"init": first, "train.steps": 4})
    old, new = (load(run)._processor.robots[0].space.components[0].tolerance for run in (first, tuned))
    assert old[0] == new[0] and old[1] < 1e-6 and new[1] == pytest.approx(0.004, rel=0.1)


@pytest.fixture(scope="module")
def two_tasks(slow, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("two"), TWO_TASKS, {"init": slow, "train.steps": 200})


class LeftOrRight(gymnasium.Env):
    """It names the task by its seed, and rewards the distance that the arm has gone that way."""

    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        self.task, self.way = [("go right", 1), ("go left", -1)][seed % 2]
        return {"state": np.zeros(2), "prompt": self.task}, {}

    def step(self, action):
        return {"state": action, "prompt": self.task}, self.way * action[0], False, False, {}


gymnasium.register("LeftOrRight-v0", LeftOrRight, max_episode_steps=20)


@pytest.mark.parametrize("delay", [0, 2])
def test_a_rollout_follows_the_task_of_the_environment_unless_it_is_given_one(two_tasks, caplog, delay):
    policy = load(two_tasks)
    assert min(rollout(policy, "LeftOrRight-v0", episodes=2, delay=delay).scores) > 0.1
    assert "another task" not in caplog.text
    right, left = rollout(policy, "LeftOrRight-v0", episodes=2, delay=delay, task="go right").scores
    assert right > 0.1 > left and "In 1 of 2 episodes the environment names another task" in caplog.text


def test_it_learns_to_follow_the_text_and_flags_another(two_tasks, caplog):
    tuned = two_tasks
    assert reached(tuned, task="go right")[0][0] > 0.15 and reached(tuned, task="go left")[0][0] < -0.15
    assert not reached(tuned, task="advance")[1]["unseen_task"] and "not trained on the task" not in caplog.text
    assert reached(tuned, task="go up")[1]["unseen_task"] == 1 and "not trained on the task 'go up'" in caplog.text
    with pytest.raises(InputError, match=r"Its tasks are .*'advance'"):
        check_task(load(tuned), None)
    strict = load(tuned, limits={"unfamiliar": "stop"})
    check_task(strict, "advance")
    with pytest.raises(InputError, match=r"'Advance' \(the nearest that it knows is 'advance'\)"):
        check_task(strict, "Advance")


def test_widening_undoes_nothing(slow, tmp_path):
    """The new run's processor and weights give the old examples the old logits."""
    episodes = [(*each, "advance") for each in ramps()] + [(*each, "hurry") for each in FAST]
    tuned = trained(tmp_path, episodes, {"init": slow, "train.steps": 4, "optimizer.lr": 1e-12})
    old, new = RobotDataset(Store.open(slow / "data"), "train"), RobotDataset(Store.open(slow / "data"), "train")
    vars(new).update(sources=old.sources, processor=load(tuned)._processor)
    assert new.processor.vocab_size > old.processor.vocab_size and new.processor.statistics != old.processor.statistics
    batches = [collate(examples, [0, 17, 200]) for examples in (old, new)]
    logits = [
        load(run)._sampler.network(b.inputs, **b.features)[0] for run, b in zip((slow, tuned), batches, strict=True)
    ]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    assert reached(tuned, task="advance")[0] == pytest.approx(reached(slow)[0], abs=0.01)


def test_a_widened_normalizer_keeps_its_old_values_and_tells_the_new_ones_apart():
    old_rows = np.linspace([-1, 0, -1e-3], [1, 0, 1e-3], 50)
    new_rows = np.linspace([0, 0, 0], [10, 3, 1], 50)
    old = Normalizer.fit(old_rows)
    new = old.widened(Normalizer.fit(new_rows))
    assert np.array_equal(new(old_rows)[:, :2], old(old_rows)[:, :2]) and old.widened(old) == old
    assert (np.diff(new(new_rows), axis=0) > 0.01).all()


def test_a_fine_tune_resumes_to_the_same_bytes(slow, tmp_path):
    whole = trained(tmp_path / "whole", TWO_TASKS + FAST, {"init": slow, "train.steps": 8})
    broken = trained(tmp_path, TWO_TASKS + FAST, {"init": slow, "train.steps": 8, "stop_at": 3})
    shutil.rmtree(broken / "data")
    trained(tmp_path, TWO_TASKS + FAST, {"init": slow, "train.steps": 8})
    weights = "checkpoints/step-00000008/model/model.safetensors"
    assert (whole / weights).read_bytes() == (broken / weights).read_bytes()


def test_a_grown_set_names_the_cause_and_both_ways_on_work(slow, tmp_path, command):
    run, grown = shutil.copytree(slow, tmp_path / "run"), write_episodes(tmp_path / "grown.jsonl", ramps() + FAST)
    with pytest.raises(InputError, match="the data has changed") as refusal:
        train(tiny_policy(run, grown, LEARNING))
    checkpoint = re.search(r"--init (\S+) --out NEW_FOLDER", str(refusal.value))[1]
    for way, steps in (("--init", 4), ("--resume-from", 84)):
        out = tmp_path / way.strip("-")
        if way == "--init":
            assert command("train", "--data.path", grown, way, checkpoint, "--out", out, "--train.steps", steps)[0] == 0
        else:
            train(tiny_policy(out, grown, LEARNING).override({"resume_from": checkpoint, "train.steps": steps}))
        assert load(out)._processor.envelopes[0].state_high[0] > 1.9


def test_a_released_policy_can_be_fine_tuned(version_1):
    changes = {"init": "policy", "data.path": "reach.jsonl", "train.steps": 2, "workers": 1}
    train(TrainConfig(out="tuned").override(changes))
    policy = load("tuned")
    assert policy.smooth and policy._processor.statistics[0].envelope and policy.plan([0, 0, 0, 0]).shape == (6, 2)
