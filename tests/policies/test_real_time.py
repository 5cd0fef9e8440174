"""Chunks that go on from committed actions, and planning them while the robot moves."""

import json
import threading
from dataclasses import replace
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from robots import ENV, LEARNING, Arm, ramps, tiny_policy, write_episodes

from tokenloom import AsyncPolicy, InputError, load, rollout, train
from tokenloom.actions import ActionSpace, Component
from tokenloom.inference.policy.action_sampler import ChunkQuery, _DecodingBatch
from tokenloom.inference.policy.blending import BlendedChunk, only_waits
from tokenloom.inference.policy.prefix import encode_prefix, locate_prefix
from tokenloom.robot.observation import Observation

STATE = np.array([0.1, 0.2, 0.7, -0.5])


@pytest.fixture(scope="module")
def either_way(tmp_path_factory):
    """From one pose the demonstrations go either left or right, and then keep their direction."""
    folder = tmp_path_factory.mktemp("either")
    episodes = ramps((0.02, 0.0), 12, 24) + ramps((-0.02, 0.0), 12, 24)
    changes = {"policy": {"horizon": 8, "execute": 4, "history": 1, "temperature": 0.5, "prompt_start": False}}
    config = tiny_policy(folder / "run", write_episodes(folder / "ramps.jsonl", episodes), LEARNING)
    train(config.override(changes | {"train.steps": 200, "robot.tolerance": [0.002]}))
    return folder / "run"


@pytest.mark.parametrize("options", [{}, {"samples": 4}, {"smooth": False}])
@pytest.mark.parametrize("step", [0.02, -0.02])
def test_a_chunk_begins_with_its_prefix_and_goes_on_in_its_direction(either_way, step, options):
    policy, prefix = load(either_way, **options), np.outer([1, 2, 3], [step, 0])
    policy.reset(seed=0)
    chunks = policy.plan(np.zeros((12, 2)), prefix=np.tile(prefix, (12, 1, 1)))
    assert chunks.shape == (12, 8, 2) and (chunks[:, :3] == prefix).all()
    assert np.abs(np.median(np.diff(chunks[:, 2:, 0]), axis=0) - step).max() < 0.006
    assert (chunks[:, -1, 0] * np.sign(step) > 0.08).mean() > 0.9


def test_a_chunk_that_nearly_agrees_with_its_prefix_corrects_it_within_three_frames(either_way):
    policy = load(either_way, smooth=False, limits={"safety": False})
    policy.reset(seed=1)
    free = policy.plan([0.0, 0.0])
    policy.reset(seed=1)
    chunk = policy.plan([0.0, 0.0], prefix=free[:3] * 0.8)
    gap = -0.2 * free[2, 0]
    assert abs(gap) > 0.01 and np.allclose(chunk[2:, 0] - free[2:, 0], gap * np.array([1, 0.75, 0.5, 0.25, 0, 0]))


def test_a_chunk_that_sets_off_the_other_way_is_not_blended_however_near_it_is(either_way):
    policy = load(either_way)
    policy.reset(seed=0)
    chunks = policy.plan(np.zeros((12, 2)), prefix=np.tile([[-0.004, 0.0]], (12, 1, 1)))
    blended = [isinstance(episode.chunk, BlendedChunk) for episode in policy._episodes]
    assert 0 < sum(blended) < 12 and (chunks[blended, -1, 0] < 0).all()


def test_a_prefix_that_stands_still_only_postpones_the_chunk(either_way):
    policy = load(either_way, smooth=False, limits={"safety": False})
    policy.reset(seed=1)
    free = policy.plan([0.0, 0.0])
    policy.reset(seed=1)
    chunk = policy.plan([0.0, 0.0], prefix=np.zeros((4, 2)))
    assert abs(free[3, 0]) > 0.05 and not chunk[:4].any() and np.allclose(chunk[4:], free[:4])


@pytest.mark.parametrize("frames", [2, 5])
def test_the_tokens_before_a_prefix_s_last_frame_take_one_pass_and_give_the_same_logits(policy_run, frames):
    policy = load(policy_run)
    sampler, (coder,), (robot,) = policy._sampler, policy._processor.coders, policy._processor.robots
    rest = robot.at_rest(STATE, None)
    start = robot.geometry.initial_state(1, robot.boundary(np.array([[rest, rest]]), STATE[None]), [("", 0)])
    prefix = encode_prefix(coder, start, rest + np.random.default_rng(0).normal(0, 0.2, (frames, 2)))
    query = ChunkQuery(Observation(0, STATE[None], None), start, np.random.default_rng(0), prefix)
    at_once = _DecodingBatch(sampler, [query], 0)
    in_steps = _DecodingBatch(sampler, [replace(query, prefix=replace(prefix, tokens=prefix.tokens[:0]))], 0)
    for token in prefix.tokens:
        in_steps._logits()
        in_steps._tokens = token[None]
        in_steps._advance(token[None], [0])
    assert np.allclose(at_once._logits(), in_steps._logits(), atol=1e-4)
    assert len(at_once.frames[0]) == frames - 1 and np.array_equal(at_once.frames, in_steps.frames)


def test_a_forced_chunk_does_not_depend_on_the_other_prefixes_of_its_batch(policy_run, monkeypatch):
    monkeypatch.setattr(BlendedChunk, "agrees", lambda *_: False)
    policy = load(policy_run, temperature=1.0, limits={"safety": False})
    prefixes = STATE[:2] + np.random.default_rng(0).normal(0, 0.2, (3, 4, 2)) * [[[0.1]], [[1]], [[9]]]
    policy.reset(seed=[0, 1, 2])
    together = policy.plan(np.tile(STATE, (3, 1)), prefix=prefixes)
    for row in range(3):
        policy.reset(seed=[row])
        assert np.allclose(policy.plan(STATE, prefix=prefixes[row]), together[row])


def test_an_empty_prefix_changes_nothing(policy_run):
    chunks = []
    for prefix in (None, [], np.empty((0, 2))):
        policy = load(policy_run, temperature=1.0)
        policy.reset(seed=1)
        chunks.append(policy.plan(STATE, prefix=prefix))
    assert np.array_equal(chunks[0], chunks[1]) and np.array_equal(chunks[0], chunks[2])


def test_a_prefix_from_the_last_chunk_tells_how_much_of_that_was_executed(either_way):
    chunks = []
    for executed in (2, None):
        policy = load(either_way)
        policy.reset(seed=3)
        first = policy.plan([0.0, 0.0])
        # The pose lags so far that it would suggest another count.
        chunks.append(policy.plan([0.0, 0.0], executed, prefix=first[2:5].astype(np.float32)))
        assert np.array_equal(policy._episodes[0]._earlier[-1], first[1])
    assert np.array_equal(*chunks)


def test_a_prefix_is_located_nearest_to_where_it_is_expected():
    commands = np.array([[0.0], [1], [1], [1], [1], [2]])
    assert [locate_prefix(commands, np.ones((2, 1)), expected) for expected in (0, 2, 5)] == [1, 2, 3]
    assert (
        locate_prefix(commands, np.full((3, 1), 2.0), 0) == 5
        and locate_prefix(commands, np.full((1, 1), 7.0), 0) is None
    )


def test_the_limits_hold_after_a_prefix_that_is_too_fast(either_way):
    policy = load(either_way)
    (limits,) = policy.limits.values()
    policy.reset(seed=0)
    chunk = policy.plan([0.0, 0.0], prefix=[[0.0, 0.0], [-0.03, 0.0], [0.05, 0.0]])
    assert chunk[2, 0] == 0.05 and np.abs(np.diff(chunk[2:, 0])).max() <= limits["max_step"][0] + 1e-12


@pytest.mark.parametrize(
    ("prefix", "message"),
    [
        (np.zeros(2), r"must be \(frames, 2\)"),
        (np.zeros((1, 2, 2)), r"must be \(frames, 2\)"),
        (np.zeros((2, 3)), r"must be \(frames, 2\)"),
        (np.zeros((6, 2)), "leaves nothing of a chunk of 6"),
        ([[0, np.nan]], "not finite"),
        ([[0, 500]], "too far from the measured pose"),
        ("go", "array of numbers"),
    ],
)
def test_a_wrong_prefix_is_refused_and_leaves_no_trace(policy_run, prefix, message):
    policy = load(policy_run)
    with pytest.raises(InputError, match=message):
        policy.plan(STATE, prefix=prefix)
    assert not policy._episodes


@pytest.mark.parametrize("order", [1, 2])
def test_forced_tokens_decode_to_the_prefix_with_two_arms_deltas_and_grippers(order, tmp_path):
    components = []
    for arm, first in (("left", 0), ("right", 3)):
        components.append(
            Component(f"{arm}_move", (first, first + 1), mode="delta", tolerance=0.01, arm=arm, order=order)
        )
        components.append(Component(f"{arm}_grip", (first + 2,), kind="level", levels=(0.0, 0.3), arm=arm))
    (tmp_path / "space.toml").write_text(ActionSpace(tuple(components), name="pair").to_toml())
    rng = np.random.default_rng(0)
    actions = rng.normal(0, 0.03, (6, 14, 6))
    actions[..., [2, 5]] = 0.3 * (actions[..., [2, 5]] > 0)
    data = write_episodes(tmp_path / "pair.jsonl", [(rng.normal(size=(14, 3)), each) for each in actions])
    changes = {"robot.space": str(tmp_path / "space.toml"), "policy.vocab_size": 200, "policy.temperature": 1.0}
    train(tiny_policy(tmp_path / "run", data, changes))
    policy = load(tmp_path / "run", limits={"safety": False})
    for frames in range(1, 6):
        policy.reset(seed=frames)
        prefix = actions[frames, :frames] * [9, 1, 1, 1, 1, 1]  # Such steps need escapes.
        assert np.allclose(policy.plan(np.zeros(3), prefix=prefix.astype(np.float32))[:frames], prefix)
        decoded = np.array(policy._episodes[0].chunk.frames(frames))
        assert np.abs(np.cumsum(decoded - prefix, axis=0)).max() <= 0.01 + 1e-6
    # A prefix that moves, or closes a gripper which the free chunk would open again, does more than wait.
    (robot,), free = policy._processor.robots, SimpleNamespace(frames=lambda count: [np.zeros(6)] * count)
    rows = [[0, 0, 0, 0, 0, 0], [0, 0, 0, 0.1, 0, 0], [0, 0, 0, 0, 0, 0.3]]
    waits = [only_waits(robot, robot.geometry.origin[None], np.array([rows[0], row], float), free) for row in rows]
    assert waits == [True, False, False]


@pytest.mark.parametrize("delay", [1, 3, 4])
def test_asynchronous_actions_are_those_of_plans_with_prefixes(either_way, delay):
    runner, policy, arm, pose = AsyncPolicy(load(either_way), delay), load(either_way), Arm([0, 0]), np.zeros(2)
    runner.reset(seed=2)
    poses, commands = [], []
    for _ in range(16):
        pose[:] = arm.pose  # One buffer serves every observation.
        commands.append(runner.act(pose))
        poses.append(arm.move(commands[-1]))
    policy.reset(seed=2)
    chunk, expected = policy.plan(poses[0], frames=4 + delay), []
    for frame in (4, 8, 12):
        expected += list(chunk[:4])
        chunk = policy.plan(poses[frame], 4, frames=4 + delay, prefix=chunk[4:])
    assert np.array_equal(commands, expected + list(chunk[:4]))
    assert abs(commands[-1][0]) > 0.2


def test_the_robot_moves_on_while_a_chunk_is_planned_and_waits_if_that_is_late(either_way):
    runner, arm, release = AsyncPolicy(load(either_way), 3), Arm([0, 0]), threading.Event()
    policy, plan = runner._policy, runner._policy.plan
    for _ in range(4):
        arm.move(runner.act(arm.pose))

    def stalled(*arguments, **options):
        assert release.wait(60)
        return plan(*arguments, **options)

    policy.plan = stalled
    for _ in range(3):
        arm.move(runner.act(arm.pose))
    assert runner.late == 0
    result = runner._next.result
    runner._next.result = lambda: (release.set(), result())[1]
    runner.act(arm.pose)
    assert runner.late == 1


def test_a_refused_observation_stops_an_asynchronous_policy_within_its_delay(either_way):
    runner = AsyncPolicy(load(either_way, limits={"unfamiliar": "stop"}), 2)
    for wrong, message in (([np.nan, 0.0], "not finite"), ([[0.0, 0.0]] * 2, "had the shape"), ("go", "numbers")):
        runner.act([0.0, 0.0])
        with pytest.raises(InputError, match=message):
            runner.act(wrong)
    runner.reset()
    first = runner.act([0.0, 0.0])
    assert np.array_equal(runner.act([90.0, 0.0]), first)  # A failed reading holds the arm.
    with pytest.raises(InputError, match="far outside"):
        for _ in range(3):
            runner.act([0.0, 0.0])
    assert np.abs(runner.act([0.0, 0.0])).max() < 0.07
    with pytest.raises(InputError, match="executes 4 of 8, which allows 4"):
        AsyncPolicy(load(either_way), 5)
    with pytest.raises(InputError, match="Set execute below the horizon, 8"):
        AsyncPolicy(load(either_way, execute=8))


@pytest.mark.parametrize("limits", [{}, {"max_lead": 0.03}])
def test_a_blocked_arm_winds_nothing_up_and_a_free_one_keeps_its_speed(either_way, limits):
    policy, arm = load(either_way, limits=limits), Arm([0, 0])
    runner, (own,) = AsyncPolicy(policy), policy.limits.values()
    runner.reset(seed=2)
    poses, commands = [], []
    for frame in range(30):
        arm.blocked = 12 <= frame < 24
        commands.append(runner.act(arm.pose))
        poses.append(arm.move(commands[-1]))
    assert np.abs(np.subtract(commands, poses))[:, 0].max() <= own["max_lead"][0] + 1e-9
    assert np.abs(np.diff(commands, axis=0))[:, 0].max() <= own["max_step"][0] + 1e-9
    assert abs(poses[12][0]) > 0.2 and policy.interventions["lead"]


@pytest.mark.parametrize("failed", [90.0, 2.0])
def test_a_failed_reading_holds_a_blocked_arm_and_throws_it_nowhere(either_way, failed):
    runner, arm, commands = AsyncPolicy(load(either_way, limits={"max_lead": 0.03})), Arm([0, 0]), []
    runner.reset(seed=2)
    for frame in range(20):
        arm.blocked = frame >= 8
        commands.append(runner.act([failed * np.sign(arm.pose[0]), 0] if frame >= 15 else arm.pose))
        arm.move(commands[-1])
    assert abs(commands[14][0]) > 0.1 and (np.array(commands[15:]) == commands[14]).all()


def test_an_arm_that_was_held_catches_up_within_the_step_limit(either_way):
    policy = load(either_way, limits={"max_step": 0.025, "max_lead": 0.2})
    runner, arm, commands = AsyncPolicy(policy), Arm([0, 0]), []
    runner.reset(seed=2)
    for frame in range(16):
        commands.append(runner.act([90.0, 0.0] if frame in (9, 10) else arm.pose))
        arm.move(commands[-1])
    steps = np.abs(np.diff(commands, axis=0))[:, 0]
    assert steps[9] == 0 and steps[10:].max() == pytest.approx(0.025)


@pytest.mark.parametrize("pushed", range(16, 20))
def test_an_arm_that_is_pushed_back_is_not_pulled_to_where_it_was(either_way, pushed):
    policy, arm = load(either_way), Arm([0, 0])
    runner, (own,) = AsyncPolicy(policy), policy.limits.values()
    runner.reset(seed=2)
    for frame in range(28):
        if frame == pushed:
            assert abs(arm.pose[0]) > 0.25
            arm.pose = 0.1 * arm.pose
        command = runner.act(arm.pose)
        assert abs(command[0] - arm.pose[0]) <= own["max_lead"][0] + 1e-9
        arm.move(command)
    assert policy.interventions["restart"] == 1


def test_deltas_stop_at_the_edge_of_the_range_in_the_frame_that_sees_it(tmp_path):
    space = ActionSpace((Component("move", (0,), mode="delta", tolerance=0.002),), name="slider")
    (tmp_path / "space.toml").write_text(space.to_toml())
    steps = np.random.default_rng(0).uniform(0.02, 0.04, (8, 30, 1))
    data = write_episodes(tmp_path / "slide.jsonl", [(each.cumsum(axis=0) - each, each) for each in steps])
    train(tiny_policy(tmp_path / "run", data, {"robot.space": str(tmp_path / "space.toml"), "train.steps": 40}))
    policy, state = load(tmp_path / "run"), np.zeros(1)
    runner, edge = AsyncPolicy(policy), policy._sampler.limits[0]._fence[1]
    runner.reset(seed=0)
    for _ in range(80):
        step = runner.act(state)
        assert state <= edge or step <= 0
        state = state + step
    assert state > edge


def test_a_prefix_that_is_left_over_from_the_last_episode_is_refused(either_way):
    policy = load(either_way)
    left_over = policy.plan([0.4, 0.0])[:2]
    policy.reset()
    with pytest.raises(InputError, match="too far from the measured pose"):
        policy.plan([0.0, 0.0], prefix=left_over)


def test_a_refusal_in_the_last_frames_of_an_episode_is_logged(either_way, caplog):
    runner = AsyncPolicy(load(either_way, limits={"unfamiliar": "stop"}))
    runner.act([0.0, 0.0])
    runner.act([90.0, 0.0])
    runner.reset()
    assert "The last episode ended before this was raised: The state is far outside" in caplog.text


def test_the_original_policy_is_not_touched_by_a_plan_in_flight(either_way):
    policy = load(either_way)
    runner = AsyncPolicy(policy)
    for _ in range(5):
        runner.act([0.0, 0.0])
    runner._next.result()
    assert policy._episodes == [] and runner._policy._episodes


def test_a_rollout_can_simulate_a_delay(policy_run, command):
    scores = []
    for flags in ([], ["--delay", 2], ["--delay", 2, "--no-prefixes"]):
        status, out, _ = command("rollout", policy_run, "--env", ENV, "--episodes", 3, "--json", *flags)
        assert status == 0
        scores.append(tuple(json.loads(out)["scores"]))
    assert len(set(scores)) == 3 and scores[1] == rollout(AsyncPolicy(load(policy_run), 2), ENV, episodes=3).scores


class EndsBySeed(gymnasium.Env):
    """An arm that follows its commands. An episode with an odd seed ends after three steps, in a strange state."""

    observation_space = action_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 3 if seed % 2 else 12
        return np.zeros(2), {}

    def step(self, action):
        self.left -= 1
        return np.array(action) if self.left else self.last, 0.0, not self.left, False, {}


gymnasium.register("EndsBySeed-v0", EndsBySeed, max_episode_steps=12)


@pytest.mark.parametrize("delay", [0, 3])
@pytest.mark.parametrize("last", [0.05, 90.0])
def test_an_episode_that_has_ended_is_neither_counted_nor_refused(either_way, monkeypatch, delay, last):
    monkeypatch.setattr(EndsBySeed, "last", np.array([last, 0]), raising=False)
    counts = []
    for batches in ([(0, 2)], [(0, 1), (1, 1)]):
        policy = load(either_way, limits={"unfamiliar": "stop", "max_lead": 0.05})
        for seed, episodes in batches:
            rollout(policy, "EndsBySeed-v0", seed=seed, episodes=episodes, delay=delay)
        counts.append(policy.interventions)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("delay", [0, 3])
def test_after_a_rollout_the_limits_count_and_refuse_again(either_way, monkeypatch, delay):
    monkeypatch.setattr(EndsBySeed, "last", np.array([0.05, 0]), raising=False)
    policy = load(either_way, limits={"unfamiliar": "stop"})
    actor = AsyncPolicy(policy, delay) if delay else policy
    rollout(actor, "EndsBySeed-v0", episodes=1)
    with pytest.raises(InputError, match="far outside"):
        for _ in range(delay + 2):  # The planner's refusal comes at a later call.
            actor.act([[90.0, 0.0]])
    assert policy.interventions["unfamiliar_state"]


def test_after_a_rollout_the_policy_keeps_its_task(either_way, monkeypatch):
    monkeypatch.setattr(EndsBySeed, "last", np.array([0.05, 0]), raising=False)
    policy = load(either_way)
    rollout(policy, "EndsBySeed-v0", episodes=1, task="go left")
    policy.act([[0.05, 0.0]])
    assert policy._episodes[0].task == "go left"


def test_warming_up_runs_the_kernel_that_forces_a_prefix(policy_run, monkeypatch):
    calls = []
    monkeypatch.setattr("tokenloom.inference.policy.prefix._keep_agreeing", lambda *_: calls.append(1))
    monkeypatch.setattr(BlendedChunk, "agrees", lambda *_: True)
    AsyncPolicy(load(policy_run))
    assert calls
