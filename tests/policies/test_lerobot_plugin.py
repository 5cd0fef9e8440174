"""The plugin's handling of LeRobot's action queue, with stand-ins for LeRobot and for the clock.

`make lerobot-check` tries it with LeRobot itself.
"""

import importlib
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT
from robots import ramps, tiny_policy, write_episodes

from tokenloom import InputError, export, train

PACKAGE = "lerobot_policy_tokenloom"
FPS, HORIZON, MAX_STEP = 30, 16, 0.01
LEFT_OVER = 10  # LeRobot cuts or pads the queue to this many frames.
FAILED_READING = np.array([4.0, 0.0])  # About two ranges outside the demonstrations.


@dataclass
class PreTrainedConfig:
    device: str = "cpu"

    def __post_init__(self):
        pass

    @classmethod
    def register_subclass(cls, name):
        return lambda subclass: subclass

    def _save_pretrained(self, folder):
        (folder / "config.json").write_text("{}")


class PreTrainedPolicy:
    def __init__(self, config):
        self.config = config


class Engine:
    """LeRobot's RTC engine on one thread, with an arm that is always where it was sent. Time passes only in `tick`."""

    def __init__(self, policy, **_):
        self.plugin, self.queue, self.sent, self.task = policy, [], [np.zeros(2, np.float32)], ""
        self.frame, self.is_cleared = 0, False

    def get_action(self, obs_frame):
        return self.queue.pop(0) if self.queue else None

    def tick(self, frames):
        for _ in range(frames):
            self.frame += 1
            if (action := self.get_action(None)) is None:
                self.clear()
            else:
                self.sent.append(action.numpy())

    def clear(self):
        """Hold the arm, and discard the queue and any chunk that is being planned."""
        self.queue, self.is_cleared = [], True

    def plan(self, *durations, reading=None):
        """Request a chunk. The policy's plans take these many frames, and further ones no time."""
        if self.is_cleared:
            self.plugin.drop_queued_actions()
        self.is_cleared, before, remaining = False, len(self.sent), iter(durations)
        left_over = torch.stack((self.queue + self.queue[-1:] * LEFT_OVER)[:LEFT_OVER]) if self.queue else None
        plan = self.plugin.policy.plan

        def slow_plan(*arguments, **options):
            self.tick(next(remaining, 0))
            return plan(*arguments, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.plugin.policy, "plan", slow_plan)
            observation = batch(self.sent[-1] if reading is None else reading, self.task)
            (chunk,) = self.plugin.predict_action_chunk(observation, int(bool(self.queue)), left_over)
        assert len(chunk) == HORIZON
        if not self.is_cleared:
            self.queue = list(chunk[len(self.sent) - before :])
        return chunk.numpy()

    @property
    def largest_step(self):
        return np.abs(np.diff(self.sent, axis=0)).max()


def batch(state, task=""):
    return {"observation.state": torch.tensor(state)[None], "task": [task]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An export that is hardly trained, so that no two of its chunks are alike."""
    folder = tmp_path_factory.mktemp("plugin")
    data = write_episodes(folder / "ramps.jsonl", ramps((0.02, 0.02), 4) + ramps((-0.02, -0.02), 4))
    policy = {"horizon": HORIZON, "execute": 8, "history": 1, "temperature": 1.0, "samples": 1, "prompt_start": False}
    train(tiny_policy(folder / "run", data, {"train.steps": 3, "robot.tolerance": [0.002], "policy": policy}))
    export(folder / "run", folder / "out", format="lerobot")
    return folder / "out"


@pytest.fixture
def start(folder, monkeypatch):
    """A function that loads the plugin's policy and makes its engine, as lerobot-rollout does."""
    context = SimpleNamespace(create_inference_engine=Engine)
    modules = {
        "lerobot.configs": SimpleNamespace(PreTrainedConfig=PreTrainedConfig),
        "lerobot.policies": SimpleNamespace(PreTrainedPolicy=PreTrainedPolicy),
        "lerobot.policies.chunk": SimpleNamespace(ChunkPolicySpec=None, ExecutionMode=None),
        "lerobot.rollout.context": context,
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.syspath_prepend(ROOT / "plugins" / PACKAGE / "src")
    modeling, joints = importlib.import_module(f"{PACKAGE}.modeling_tokenloom"), ["x.pos", "y.pos"]

    def start(task="", **limits):
        names = {"action_feature_names": joints, "state_feature_names": joints}
        config = modeling.TokenloomConfig(seed=0, limits={"max_step": [MAX_STEP]} | limits, **names)
        robot = {"ordered_action_keys": joints, "dataset_features": {"observation.state": {"names": joints}}}
        plugin = modeling.TokenloomPolicy(config, folder)
        engine = context.create_inference_engine(policy=plugin, fps=FPS, task=task, **robot)
        monkeypatch.setattr(modeling, "time", SimpleNamespace(monotonic=lambda: engine.frame / FPS))
        return engine

    yield start
    for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
        del sys.modules[name]


def running(engine, executed):
    """The engine, after that many frames of its first chunk."""
    engine.plan()
    engine.tick(executed)
    return engine


def test_a_plan_that_is_on_time_commits_the_delay_and_the_margin(start, caplog):
    engine = running(start(), 2)
    queued, chunk = np.array(engine.queue), engine.plan(1)
    assert np.array_equal(chunk[:3], queued[:3]) and not np.array_equal(chunk[3], queued[3])
    assert "Planning again" not in caplog.text


@pytest.mark.parametrize("executed", [0, 2, 11])
def test_a_late_plan_is_repeated_after_the_whole_queue_and_none_of_its_padding(start, executed, caplog):
    engine = running(start(), executed)
    queued, chunk = np.array(engine.queue[: HORIZON - 1]), engine.plan(4)
    assert np.array_equal(chunk[: len(queued)], queued) and "Planning again" in caplog.text
    assert not np.array_equal(chunk[len(queued)], queued[-1])


@pytest.mark.parametrize("durations", [(12,), (4, 9)])
def test_a_delay_beyond_the_left_over_frames_is_committed_too(start, durations):
    engine = running(start(), 1)
    before, chunk = len(engine.sent), engine.plan(*durations)
    assert not engine.is_cleared and np.array_equal(engine.sent[before:], chunk[: sum(durations)])


def test_a_late_plan_is_repeated_even_if_the_reading_has_failed(start):
    """The queue is far from that reading, so the policy would refuse it if it did not know it for its own."""
    engine = running(start(), 2)
    queued, chunk = np.array(engine.queue), engine.plan(4, reading=FAILED_READING)
    assert np.array_equal(chunk[: len(queued)], queued) and np.allclose(chunk[len(queued) :], queued[-1])


def test_the_whole_queue_is_still_known_after_lerobot_has_rejected_a_chunk(start):
    engine = running(start(), 1)
    queue = list(engine.queue)
    engine.plan()
    engine.queue = queue  # As when the task changes during a plan, on a robot that cannot hold.
    engine.tick(1)
    queued, chunk = np.array(engine.queue), engine.plan(4)
    assert np.array_equal(chunk[: len(queued)], queued)


@pytest.mark.parametrize("executed", [0, 8, 14])
def test_after_a_dry_queue_the_arm_goes_on_from_its_last_command(start, executed):
    engine = running(start(), executed)
    engine.plan(HORIZON + 1)
    assert engine.is_cleared
    engine.plan(reading=engine.sent[-1] + 2 * MAX_STEP)  # The arm is not quite there.
    engine.tick(HORIZON)
    assert engine.largest_step < MAX_STEP + 1e-6


@pytest.mark.parametrize("executed", [0, 8, 14])
def test_after_a_dry_queue_a_failed_reading_holds_the_arm(start, executed):
    engine = running(start(), executed)
    engine.plan(HORIZON + 1)
    assert np.allclose(engine.plan(reading=FAILED_READING), engine.sent[-1], atol=1e-6)
    assert engine.plugin.policy.interventions["implausible_state"] == 1


def test_an_arm_that_was_moved_during_a_hold_stops_the_policy(start):
    engine = running(start(unfamiliar="stop"), 8)
    engine.plan(HORIZON + 1)
    with pytest.raises(InputError, match="not where it was sent"):
        engine.plan(reading=np.array([0.7, 0.7]))


@pytest.mark.parametrize(("frames", "task"), [(0, ""), (2, ""), (7, ""), (7, "Another task.")])
def test_after_a_queue_is_cleared_in_mid_chunk_the_arm_goes_on_from_its_last_command(start, frames, task):
    engine = running(start(), 4)
    engine.plan()
    engine.tick(frames)
    engine.clear()
    engine.task = task
    assert np.allclose(engine.plan(reading=FAILED_READING), engine.sent[-1], atol=1e-6)


def test_in_sync_mode_dropping_the_queue_plans_once_in_the_next_frame(start):
    plugin, state, counts = start().plugin, np.zeros(2), []
    for frame in range(6):
        if frame == 3:
            plugin.drop_queued_actions()
        (action,) = plugin.select_action(batch(state)).numpy()
        assert np.abs(action - state).max() < MAX_STEP + 1e-6
        state = action
        counts.append(plugin.policy._episodes[0].chunk_count)
    assert counts == [1, 1, 1, 2, 2, 2]


def test_a_saved_policy_has_all_the_files_of_the_export(start, folder, tmp_path):
    start().plugin._save_pretrained(tmp_path)
    saved, exported = ({path.relative_to(each) for path in each.rglob("*")} for each in (tmp_path, folder))
    assert saved == exported


def test_an_unknown_task_is_refused_before_the_robot_is_connected(start):
    with pytest.raises(InputError, match="not trained on the task 'Juggle"):
        start(task="Juggle.", unfamiliar="stop")
