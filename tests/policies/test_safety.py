"""The safety limits, on arms that lag, stick, and are moved by hand, with clients that do not say what they do."""

import json
import shutil

import numpy as np
import pytest
from helpers import flags, public_data
from hypothesis import given, settings
from hypothesis import strategies as st
from robots import ENV, LEARNING, Arm, as_episode, drive, lagging, ramps, tiny_policy, write_episodes
from scipy.spatial.transform import Rotation

from tokenloom import InputError, export, load, train
from tokenloom.actions import ActionSpace, Component, read_episodes
from tokenloom.inference.policy.progress import MAX_DELAY, ProgressEstimator
from tokenloom.robot.config import RobotConfig
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.envelope import fit_envelope, robust_max
from tokenloom.robot.safety import Limits

LEARN = LEARNING | {"policy": {"horizon": 16, "execute": 8}}
UNTRAINED = {"train.steps": 2, "schedule.warmup_steps": 0, "policy.horizon": 8, "policy.execute": 4}
UNTRAINED |= {"data.validation": 0.0, "policy.temperature": 5.0}
AS_SET = {"policy.execute": None}  # A launch that leaves a setting out keeps it.
STEP, TOLERANCE = 0.01, 0.002
SLACK = 1.05 * STEP + 2 * TOLERANCE  # The demonstrated step, which is also the lead, with its margin.
RECORDED = [lagging(np.random.default_rng(seed)) for seed in range(12)]
POSES, COMMANDS = (np.array(each) for each in zip(*RECORDED, strict=True))


def trained(folder, episodes, changes):
    train(tiny_policy(folder / "run", write_episodes(folder / "data.jsonl", episodes), changes))
    return folder / "run"


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("slow"), ramps(), LEARN | {"robot.tolerance": [TOLERANCE]})


@pytest.fixture(scope="module")
def wild(tmp_path_factory):
    """Untrained weights, for an arm with a gripper."""
    return trained(tmp_path_factory.mktemp("wild"), RECORDED, UNTRAINED | {"robot.tolerance": [TOLERANCE]})


@pytest.fixture(scope="module")
def wild_policy(wild):
    return load(wild)


def started(run, **options):
    policy = load(run, **options)
    policy.reset(seed=0)
    return policy


@pytest.mark.parametrize("chunk", [None, 8, 5])
def test_an_arm_that_is_sent_home_unannounced_starts_from_there(slow, chunk, caplog):
    policy = started(slow)
    assert drive(policy, Arm([0, 0]), 27, chunk)[1][-1, 0] > 0.2 and not policy.interventions["restart"]
    _, commands = drive(policy, Arm([-0.05, 0]), 10, chunk)
    assert commands[:, 0] == pytest.approx(-0.05 + STEP * np.arange(1, 11), abs=3 * TOLERANCE)
    assert policy.interventions["restart"] == 1 and "starts again from its pose" in caplog.text


@pytest.mark.parametrize("chunk", [1, 3, 5, 8, 11])
def test_a_client_may_execute_any_part_of_a_chunk(slow, chunk):
    policy = started(slow)
    steps = np.diff(drive(policy, Arm([-0.05, 0]), 25, chunk)[1][:, 0])
    assert steps.min() > 0 and steps.max() <= SLACK
    assert bool(policy.interventions["executed"]) == (chunk != 8)


@pytest.mark.parametrize("lag", [0, 3, 6])
@pytest.mark.parametrize("chunk", [2, 4, 7])
def test_the_pose_of_a_lagging_arm_tells_how_much_was_executed(wild_policy, lag, chunk):
    """Untrained weights move as fast as they may, so to go on from a wrong frame would be a jump."""
    wild_policy.reset(seed=0)
    # It takes three chunks of evidence to overturn both the expected count and the demonstrated lag.
    commands = drive(wild_policy, Arm(POSES[0, 30], lag), 60, chunk)[1][3 * chunk :]
    assert (np.abs(np.diff(commands, axis=0)) <= 1.05 * largest(np.diff(COMMANDS, axis=1)) + 2 * TOLERANCE).all()


@pytest.mark.parametrize("chunk", [4, 2, 7])
def test_an_arm_with_a_dead_time_is_not_taken_for_a_client_that_stopped_early(tmp_path, chunk):
    episodes = [lagging(np.random.default_rng(seed), lag=1, delay=3) for seed in range(6)]
    policy = started(trained(tmp_path, episodes, UNTRAINED | {"robot.tolerance": [TOLERANCE]}))
    commands = drive(policy, Arm(episodes[0][0][30], 1, delay=3), 80, chunk)[1][3 * chunk :]
    assert (np.abs(np.diff(commands, axis=0)) <= np.array(policy.limits["robot0"]["max_step"]) + 1e-9).all()
    assert bool(policy.interventions["executed"]) == (chunk != 4)


def largest(values):
    return np.abs(values).max(axis=(0, 1))


@pytest.mark.parametrize("chunk", [None, 8])
def test_a_blocked_arm_winds_nothing_up(slow, chunk):
    policy, arm = started(slow), Arm([0.1, 0])
    arm.blocked = True
    leads = drive(policy, arm, 200, chunk)[1][:, 0] - 0.1
    assert np.ptp(leads[16:]) < 1e-9 and leads[-1] == pytest.approx(SLACK, rel=0.01)  # It presses, and does not hammer.
    assert STEP <= leads.max() <= 1.05 * STEP * (chunk or 1) + 2 * TOLERANCE and policy.interventions["lead"] > 20


@pytest.mark.parametrize("delay", [0, 3])
def test_the_command_of_a_blocked_arm_falls_back_within_a_given_step(slow, delay):
    policy, arm, commands = started(slow, limits={"max_step": [0.008]}), Arm([0.1, 0]), []
    arm.blocked = True
    chunk = policy.plan(arm.pose)
    for _ in range(6):
        commands += list(chunk[:8, 0])
        chunk = policy.plan(arm.pose, prefix=chunk[8 : 8 + delay]) if delay else policy.plan(arm.pose, executed=8)
    assert max(commands) > 0.1 + 3 * SLACK and np.abs(np.diff(commands)).max() <= 0.008 + 1e-9
    assert commands[-8:] == pytest.approx([0.1 + SLACK] * 8, rel=0.01)


def test_a_given_step_does_not_go_on_from_a_command_that_may_not_have_been_sent(slow):
    policy = started(slow, limits={"max_step": [0.008]})
    policy.reset(seed=0, command=[0.3, 0])
    for _ in range(3):
        assert policy.plan([0.1, 0])[0, 0] <= 0.1 + 1.01 * SLACK


def test_the_chunk_after_a_blocked_one_starts_near_the_pose(slow):
    policy = started(slow)
    assert policy.plan([0.1, 0])[7, 0] > 0.1 + 4 * STEP
    policy.observe([0.1, 0])
    [episode] = policy._episodes
    episode.report_executed(8, smooth=True)
    _, commands = episode.next_start(0)
    assert [command[0] for command in commands] == pytest.approx([0.1 + SLACK] * 2, abs=1e-3)


def limits_of(component, states, actions, **settings):
    robot = Robot(RobotConfig(name="arm", **settings), RobotConfig(), ActionSpace((component,)), 1, (0,))
    episodes = [as_episode(actions, states)]
    return Limits(robot, fit_envelope(robot, episodes, 4))


@pytest.mark.parametrize(("state", "outward"), [(9.0, 0.1), (-9.0, -0.1)])
def test_deltas_cannot_drive_a_state_further_out_on_either_side(state, outward):
    steps = np.random.default_rng(0).normal(0, 0.1, (200, 1))
    limits = limits_of(Component("move", (0,), mode="delta", tolerance=0.002), steps.cumsum(axis=0) - steps, steps)
    assert limits.outward_columns(np.array([outward]), np.array([state])) == [0]
    assert limits.outward_columns(np.array([-outward]), np.array([state])) == []
    assert limits.outward_columns(np.array([outward]), np.array([0.0])) == []


def test_a_given_step_and_lead_are_in_stored_units():
    degrees = np.linspace(0, 90, 50)[:, None]
    joint = Component("joint", (0,), scale=np.pi / 180, tolerance=0.002)
    limits = limits_of(joint, degrees, degrees, max_step=(2.0,), max_lead=(5.0,))
    assert (limits.steps[0], limits.leads[0, 0]) == pytest.approx(np.radians([2, 5]))


@settings(max_examples=25)
@given(
    seed=st.integers(0, 999),
    lag=st.sampled_from([0, 1, 3, 8]),
    events=st.lists(st.tuples(st.sampled_from(["free", "blocked", "home"]), st.integers(1, 25)), max_size=4),
    chunk=st.sampled_from([None, 1, 3, 4, 8]),
    smooth=st.booleans(),
)
def test_no_command_of_untrained_weights_leaves_the_limits(wild_policy, seed, lag, events, chunk, smooth):
    low, high = COMMANDS.min(axis=(0, 1)), COMMANDS.max(axis=(0, 1))
    margin, arm = 0.05 * (high - low) + TOLERANCE + 1e-9, Arm(POSES[seed % 12, seed % 60], lag)
    # A chunk's later frames may lead the pose that it was planned at as far as they did in the demonstrations.
    leads = np.maximum.accumulate([largest(COMMANDS[:, k:] - POSES[:, : 60 - k]) for k in range(chunk or 1)])
    wild_policy.smooth = smooth
    wild_policy.reset(seed=seed)
    for event, frames in [("free", 10), *events]:
        arm.blocked, arm.pose = event == "blocked", POSES[frames % 12, 0] if event == "home" else arm.pose
        poses, commands = drive(wild_policy, arm, frames, chunk)
        assert (commands >= low - margin).all() and (commands <= high + margin).all()
        ages = np.arange(frames) % (chunk or 1)
        assert (np.abs(commands - poses[np.arange(frames) - ages]) <= 1.05 * leads[ages] + 2 * TOLERANCE).all()


def test_a_gripper_can_still_squeeze(tmp_path):
    policy = started(trained(tmp_path, RECORDED, LEARN | {"train.steps": 150, "robot.tolerance": [0.02]}))
    poses, commands = drive(policy, Arm(POSES[0, 0], 3, floor=[-np.inf, -np.inf, 0.4]), 70)
    assert poses[-1, 2] == 0.4 and commands[-1, 2] < 0.1


def test_an_absurd_state_is_flagged_and_not_followed(slow, caplog):
    policy = started(slow)
    assert np.abs(policy.plan([1e6, 0])).max() < 0.55 and "state 0 is 1e+06" in caplog.text
    policy.reset(seed=0)
    arm = Arm([0.1, 0])
    last = drive(policy, arm, 3)[1][-1]
    assert np.array_equal(policy.act([-1e6, 0]), last)
    assert 0 < policy.act(arm.pose)[0] - last[0] <= SLACK and policy.interventions["implausible_state"] == 2


@pytest.mark.parametrize("chunk", [None, 8])
@pytest.mark.parametrize("glitch", [1e6, 12, -1])
def test_a_failed_reading_holds_the_last_command(slow, chunk, glitch):
    policy, arm = started(slow), Arm([0, 0])
    last = drive(policy, arm, 16, chunk)[1][-1]
    held = policy.plan([glitch, 0]) if chunk else policy.act([glitch, 0])
    assert (held == last).all() and 0 < drive(policy, arm, 1, chunk)[1][0, 0] - last[0] <= SLACK
    policy.reset(command=[0.1, 0])
    assert policy.act([1e6, 0]).tolist() == [0.1, 0]


def test_acting_after_a_plan_checks_the_lead_again(slow):
    policy = started(slow)
    policy.plan([0, 0], expected=0)
    assert max(policy.act([0, 0])[0] for _ in range(8)) <= SLACK


def test_deltas_can_stop_and_a_clipped_level_stays_usable(tmp_path):
    rng, episodes = np.random.default_rng(0), []
    for _ in range(6):
        moves = rng.uniform(0.005, 0.01, (40, 1))
        episodes.append((moves.cumsum(axis=0) - moves, np.c_[moves, np.where(np.arange(40) < 20, -1, 1)]))
    move = Component("move", (0,), mode="delta", tolerance=0.0005)
    (tmp_path / "space.toml").write_text(
        ActionSpace((move, Component("grip", (1,), "level", levels=(-1, 1)))).to_toml()
    )
    run = trained(tmp_path, episodes, UNTRAINED | {"robot.space": str(tmp_path / "space.toml"), "robot.tolerance": []})
    policy, pose = started(run, limits={"low": -0.3, "high": 0.3}), 0.0
    assert not policy.plan([0], frames=12)[8:, 0].any()
    for _ in range(150):
        move, grip = policy.act([pose])
        pose += move
        assert abs(grip) == 0.3
    assert 0.3 < pose < 0.37


def test_an_arm_outside_the_range_is_led_back_and_not_thrown(slow):
    policy = started(slow)
    poses, commands = drive(policy, Arm([0.1, 0.5]), 150)
    assert np.abs(commands - poses).max() <= SLACK and (np.diff(commands[:, 1]) <= 2 * TOLERANCE).all()
    assert abs(commands[-1, 1]) <= TOLERANCE and policy.interventions["unfamiliar_state"] > 100


def test_an_unfamiliar_state_or_task_can_stop_it(slow):
    policy = started(slow, limits={"unfamiliar": "stop"})
    expected = policy.act([0, 0])
    policy.reset(seed=0)
    for observation, message in (([3, 0], "state 0 is 3"), ({"state": [0, 0], "task": "jump"}, "task 'jump'")):
        with pytest.raises(InputError, match=message):
            policy.act(observation)
    assert np.array_equal(policy.act([0, 0]), expected)
    with pytest.raises(InputError, match="not where it was sent"):
        policy.act([0.3, 0])


def test_a_policy_says_what_its_limits_are(slow):
    limits = load(slow, limits={"high": [0.3, 9], "max_lead": [0.5]}).limits["robot0"]
    assert limits["actions"] == ["action 0", "action 1"] and limits["max_lead"] == [0.5, 0.5]
    assert limits["high"] == pytest.approx([0.3, TOLERANCE], rel=0.01)
    assert limits["max_step"] == pytest.approx([SLACK, 2 * TOLERANCE], rel=0.01)


def test_a_familiar_episode_has_no_intervention(slow):
    policy = started(slow)
    assert drive(policy, Arm([0, 0]), 30)[1][-1, 0] == pytest.approx(0.3, abs=0.02) and not policy.interventions


def test_interventions_are_logged_ever_more_rarely(slow, caplog):
    policy = started(slow, limits={"high": 0.0})
    drive(policy, Arm([0, 0]), 120)
    assert policy.interventions["low_high"] >= 100 and caplog.text.count("robot.high (action 0") == 3


@pytest.mark.parametrize(("limit", "value"), [("max_step", 0.004), ("max_lead", 0.003)])
def test_the_step_and_the_lead_are_settings(slow, limit, value):
    poses, commands = drive(started(slow, limits={limit: [value]}), Arm([0, 0]), 20)
    assert np.abs(commands - poses).max() == pytest.approx(value)
    assert np.abs(started(slow, limits={"max_lead": [value]}).plan([0, 0])).max() == pytest.approx(value)


def test_the_margin_is_a_setting(wild):
    def furthest(**limits):
        return drive(started(wild, limits=limits), Arm(POSES[0, 0]), 200)[1][:, 2].max()

    assert furthest(margin=0) <= 1 + TOLERANCE < furthest() <= 1.05 + TOLERANCE < furthest(margin=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limits": {"hihg": [1]}}, "Did you mean high"),
        ({"limits": {"tolerance": [1]}}, "no limit 'tolerance'"),
        ({"limits": {"max_lead": [1, 2, 3]}}, "needs 1 or 2 numbers"),
        ({"limits": {"margin": -1}}, "cannot be negative"),
        ({"robot": "other"}, "no robot 'other'"),
        ({"execute": 17}, "cannot exceed"),
    ],
)
def test_a_mistaken_limit_is_refused(slow, options, message):
    with pytest.raises(InputError, match=message):
        load(slow, **options)


def test_a_text_model_takes_no_limits(finished_run):
    with pytest.raises(InputError, match="takes no limits"):
        load(finished_run, limits={"high": [1]})


def test_settings_given_to_a_finished_run_apply(slow, tmp_path, command):
    run = shutil.copytree(slow, tmp_path / "run")
    changes = ["--robot.high", 0.05, "--policy.temperature", 0.7, "--policy.execute", 2, "--policy.smooth", "false"]
    assert command("train", "--out", run, *changes)[0] == 0
    train(tiny_policy(run, slow.parent / "data.jsonl", LEARN | {"robot.tolerance": [TOLERANCE]}).override(AS_SET))
    export(run, tmp_path / "exported")
    (tmp_path / "latest").symlink_to(run / "checkpoints/step-00000080")
    for path in (run, tmp_path / "latest", run / "checkpoints/step-00000080/model", tmp_path / "exported"):
        policy = load(path)
        assert (policy.temperature, policy.execute, policy.smooth) == (0.7, 2, False)
        assert drive(policy, Arm([0, 0]), 30)[1].max() == 0.05


def test_each_robot_of_a_finished_run_gets_its_own_limits(episodes, tmp_path):
    mix = [{"path": str(episodes)}, {"path": str(write_episodes(tmp_path / "b.jsonl", RECORDED))}]
    train(tiny_policy(tmp_path / "run", None, UNTRAINED | {"data.mix": mix, "policy.vocab_size": 128}))
    mix[1]["robot"] = {"tolerance": [0.01], "high": [-0.1]}
    train(tiny_policy(tmp_path / "run", None, UNTRAINED | {"data.mix": mix, "policy.vocab_size": 128}))
    assert started(tmp_path / "run").plan(POSES[0, 0]).max() == -0.1
    assert started(tmp_path / "run").plan([0.5, 0.5, 0, 0]).min() > 0
    assert started(tmp_path / "run", robot="robot0", limits={"high": [0.2]}).plan([0.5, 0.5, 0, 0]).max() == 0.2


def test_shared_limits_reach_sources_with_a_robot_of_their_own(slow, tmp_path):
    mix = [{"path": str(slow.parent / "data.jsonl"), "robot": {"name": "arm"}}]
    train(tiny_policy(tmp_path, None, UNTRAINED | {"data.mix": mix, "robot.high": [0.05]}))
    assert started(tmp_path).plan([0.2, 0]).max() == 0.05


def test_fine_tuning_keeps_the_limits_but_not_the_decision_to_have_none(slow, tmp_path, caplog):
    data, changes = slow.parent / "data.jsonl", {"robot.safety": False, "robot.high": [0.3]}
    train(tiny_policy(tmp_path / "first", data, UNTRAINED | changes))
    assert started(tmp_path / "first").act([-50, 0])[0] < -49 and "safety limits of robot0 are off" in caplog.text
    train(tiny_policy(tmp_path / "tuned", data, UNTRAINED | {"init": tmp_path / "first"}))
    assert started(tmp_path / "tuned").act([-50, 0])[0] > -1 and started(tmp_path / "tuned").act([0.4, 0])[0] == 0.3


def test_rollout_takes_the_limits_and_counts_what_they_did(policy_run, command):
    base = ["rollout", policy_run, "--env", ENV, "--episodes", 2, "--json", "--policy.execute", 2]
    pinned = json.loads(command(*base, "--robot.low", 5, "--robot.high", 5)[1])
    assert pinned["score"] < -5 < json.loads(command(*base)[1])["score"] and pinned["interventions"]["low_high"] == 40


def test_a_released_policy_is_limited_as_far_as_its_statistics_allow(version_1):
    recorded = np.array([json.loads(line)["action"] for line in (version_1 / "reach.jsonl").read_text().splitlines()])
    policy = started(version_1 / "policy", temperature=5.0)
    assert not policy.smooth
    commands = np.array([policy.act([0.1, 0.2, 0.5, -0.5]) for _ in range(600)])
    assert np.abs(commands).max() < 1.4 * np.abs(recorded).max() and policy.interventions["range"]
    assert np.abs(policy.act([1e6, 0, 0, 0])).max() < 1.4 * np.abs(recorded).max()
    policy.reset(seed=0)
    policy.plan([0.4, 0.4, 0.5, -0.5])
    assert np.abs(policy.plan([-0.6, -0.6, 0.5, -0.5])[0] + 0.6).max() < 0.2


def test_velocities_stay_in_their_range_and_do_not_drive_the_pose_out_of_its_own(tmp_path):
    episodes = [(poses[:-1, :2], 10 * np.diff(poses[:, :2], axis=0)) for poses in POSES]
    (tmp_path / "space.toml").write_text('[[components]]\nname="v"\ncolumns=[0,1]\nmode="velocity"\ntolerance=0.001')
    space = {"robot.space": str(tmp_path / "space.toml"), "robot.tolerance": [], "robot.fps": 10}
    policy, pose = started(trained(tmp_path, episodes, UNTRAINED | space)), POSES[0, 0, :2]
    fastest = max(actions.max() for _, actions in episodes)
    for _ in range(400):
        action = policy.act(pose)
        pose = pose + action / 10
        assert (
            -0.1 * fastest < action.min() and action.max() < 1.1 * fastest and pose.max() < POSES[..., :2].max() + 0.1
        )
    assert pose.min() > POSES[..., :2].max(axis=(0, 1)).min()


def test_a_rotation_is_limited_by_its_angle_wherever_its_numbers_wrap(tmp_path):
    def episode(seed):
        time = np.arange(31)[:, None]
        turns = Rotation.from_rotvec(0.01 * time * np.random.default_rng(seed).uniform(-1, 1, 3))
        poses = np.hstack(
            [0.01 * time * [1, 1, 1], (turns * Rotation.from_euler("x", np.pi)).as_euler("xyz"), time / 30]
        )
        return poses[:-1], poses[1:]

    run = trained(tmp_path, map(episode, range(8)), UNTRAINED | {"robot.space": "droid", "robot.tolerance": []})
    arm = Arm(episode(0)[0][0])
    poses, commands = (Rotation.from_euler("xyz", each[:, 3:6]) for each in drive(started(run), arm, 300))
    assert 0.02 < (commands * poses.inv()).magnitude().max() < 0.07
    assert 0.2 < (commands * poses[0].inv()).magnitude().max() < 0.6


def test_new_policies_move_smoothly_across_chunks(tmp_path):
    run = trained(tmp_path, RECORDED, LEARN | {"train.steps": 100, "policy.execute": 3, "robot.tolerance": [0.01]})

    def jerk(**options):
        commands = drive(started(run, **options), Arm(POSES[0, 0], 3), 50)[1][:, :2]
        assert np.ptp(commands, axis=0).min() > 0.2
        return np.sqrt(np.square(np.diff(commands, 3, axis=0)).mean())

    assert jerk() < 0.3 * jerk(smooth=False)


def test_a_glitch_in_one_episode_lifts_no_limit_but_a_rare_motion_does():
    usual = np.tile([1.0, 0.0, 0.1], (20, 1))
    usual[3], usual[4, 2] = (50, 50, 5), 5
    assert robust_max(usual).tolist() == [1, 50, 5]


def test_text_data_takes_no_episode_settings(corpus, tmp_path, command):
    assert (
        "data.only_successes are for robot data" in command(*flags(tmp_path, corpus, {"data.only_successes": True}))[2]
    )


@pytest.mark.parametrize(("executed", "least"), [(8, 0.9), (5, 0.8)])
def test_the_executed_frames_of_a_real_arm_are_found_to_within_one(executed, least):
    episodes = list(read_episodes(public_data("robot/g1-lerobot-v21")))[::10]
    robot = Robot(RobotConfig("g1"), RobotConfig(), ActionSpace.vector(26, tolerance=0.002), 26, tuple(range(26)))
    limits, found = Limits(robot, fit_envelope(robot, episodes, 16)), []
    for episode in episodes:
        estimator, commands, poses = ProgressEstimator(limits), episode.actions, episode.states[:, None]
        for frame in range(MAX_DELAY, len(commands) - 16, executed):
            chunk = commands[frame - MAX_DELAY : frame + 16]
            found.append(estimator.executed(poses[frame], chunk, poses[frame + executed], expected=8))
    assert (np.abs(np.array(found) - executed) <= 1).mean() > least
