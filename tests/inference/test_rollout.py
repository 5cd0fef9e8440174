import importlib
import json
import runpy
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

from tokenloom.actions import read_episodes
from tokenloom.core.errors import InputError
from tokenloom.inference.policy.rollout import Outcome, groups, rollout, run_group, summarize

LINE = "TokenloomLine-v0"
PICK_PLACE = {"env_name": "pick-place-v3", "num_goals": 1}


class Line(gymnasium.Env):
    """Walk from 0 to a goal at seed + 1. The reward is minus the distance."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    action_space = Box(-1, 1, (1,))
    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, report="is_success", stop=True, wrap=lambda state: state, blind=False, render_mode=None):
        self.report, self.stop, self.wrap, self.blind, self.render_mode = report, stop, wrap, blind, render_mode

    def reset(self, seed=None, options=None):
        self.state = np.array([0.0, seed + 1])
        return self.wrap(self.state), {}

    def step(self, action):
        assert action in self.action_space
        self.state[0] += action[0]
        distance = abs(self.state[1] - self.state[0])
        return self.wrap(self.state), -distance, self.stop and distance == 0, False, {self.report: distance == 0}

    def render(self):
        return None if self.blind else np.full((15, 15, 3), 40 * self.state[0], np.uint8)


gymnasium.register(LINE, Line, max_episode_steps=5)
gymnasium.register("TokenloomEndless-v0", Line)


class Scripted:
    def __init__(self, rule=lambda state: [7.0]):
        self.rule, self.resets, self.seen = rule, [], []

    def reset(self, **options):
        self.resets.append(options)

    def act(self, states):
        self.seen.append(states)
        return np.array([self.rule(state) for state in states])


def test_scores_and_standard_errors():
    policy = Scripted()
    result = rollout(policy, LINE, episodes=12, task="walk")
    assert result.scores == (0, 0, 0, 0, 0, -1, -2, -3, -4, -5, -6, -7)
    assert (result.episodes, result.score, result.success_rate) == (12, -28 / 12, 5 / 12)
    assert result.score_error == pytest.approx(((140 - 28**2 / 12) / 11 / 12) ** 0.5)
    assert result.success_error == pytest.approx((5 / 12 * 7 / 12 / 11) ** 0.5)
    assert policy.resets == [{"seed": list(range(10)), "task": "walk"}, {"seed": [10, 11], "task": "walk"}]


def test_groups_run_in_any_order_give_the_same_rollout():
    outcomes = [each for seeds in groups(2, 23)[::-1] for each in run_group(Scripted(), LINE, seeds)]
    assert summarize(outcomes) == rollout(Scripted(), LINE, episodes=23, seed=2)


def test_finished_rows_repeat_their_last_observation():
    policy = Scripted()
    assert run_group(policy, LINE, [0, 2]) == [Outcome(0, 0, True, 1), Outcome(2, 0, True, 3)]
    assert np.array(policy.seen)[:, :, 0].tolist() == [[0, 0], [1, 1], [1, 2]]


def test_an_episode_that_ends_in_a_state_of_nan_repeats_the_one_before():
    policy, options = Scripted(), {"wrap": lambda state: state * (np.nan if state[0] == state[1] else 1)}
    assert run_group(policy, LINE, [0, 2], options) == [Outcome(0, 0, True, 1), Outcome(2, 0, True, 3)]
    assert np.array(policy.seen)[:, :, 0].tolist() == [[0, 0], [0, 1], [0, 2]]


def test_each_episode_may_have_a_task_of_its_own():
    policy = Scripted()
    rollout(policy, LINE, episodes=12, seed=5, task=list("abcdefghijkl"))
    assert ["".join(each["task"]) for each in policy.resets] == ["abcdefghij", "kl"]


def test_success_and_best_reward_count_at_any_step():
    assert run_group(Scripted(), LINE, [1], {"stop": False, "report": "success"}) == [Outcome(1, 0, True, 5)]


def test_undefined_figures_are_none():
    result = rollout(Scripted(), LINE, episodes=1, options={"report": "other"})
    assert (result.score_error, result.success_rate, result.success_error) == (None, None, None)
    assert summarize([Outcome(0, 1, True, 1), Outcome(1, 0, None, 1)]).success_rate == 0.5


@pytest.mark.parametrize("env", [LINE, "TokenloomLine", f"json:{LINE}", "TokenloomEndless-v0"])
def test_max_steps_replaces_the_time_limit(env):
    assert run_group(Scripted(), env, [20], max_steps=8)[0].steps == 8


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"pixels": np.zeros((4, 4, 3)), "state": state},
        lambda state: {"achieved_goal": state[:1], "desired_goal": state[1:], "observation": state[:1]},
        lambda state: {"state": np.zeros(2), "desired_goal": state[1:], "observation": state[:1]},
        lambda state: {"state": np.zeros(2), "observation.state": state},
        lambda state: {"state": np.zeros(2), "obs.ee_states": state[:1], "obs.gripper_states": state[1:]},
        lambda state: {"state": state.astype(object)},
        lambda state: {"state": state.tolist()},
    ],
)
def test_dictionary_observations(wrap):
    policy = Scripted()
    run_group(policy, LINE, [3], {"wrap": wrap})
    assert policy.seen[1].tolist() == [[1, 4]]


def test_discrete_actions_are_rounded():
    balance = Scripted(lambda state: [0.8 if state[2] + state[3] > 0 else -3])
    assert run_group(balance, "CartPole-v1", [0], max_steps=60)[0].steps == 60


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "TokenloomLime-v0"}, "Did you mean"),
        ({"env": "absent_package/Thing-v0"}, "MODULE:absent_package/Thing-v0"),
        ({"env": "absent_package:Thing-v0"}, "No module named.*PYTHONPATH"),
        ({"env": Line()}, "give its id"),
        ({"policy": "runs/arm"}, "such as `load` gives"),
        ({"env": "TokenloomEndless-v0"}, "--max-steps"),
        ({"options": {"colour": 1}}, "unexpected keyword argument 'colour'"),
        ({"options": {"seed": 1}}, "--seed"),
        ({"options": {"wrap": lambda state: {"odd": state}}}, "keys odd"),
        ({"options": {"wrap": lambda state: {"state": "far"}}}, "not an array of numbers"),
        ({"options": {"wrap": lambda state: np.zeros((4, 4, 3))}}, "images"),
        ({"policy": Scripted(lambda state: [0, 0])}, "gives 2 numbers.*takes 1"),
        ({"policy": Scripted(lambda state: [np.nan])}, "not finite"),
        ({"episodes": 0}, "episodes must"),
        ({"seed": -1}, "seed must"),
        ({"max_steps": 0}, "max_steps must"),
    ],
)
def test_mistakes(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        rollout(**{"policy": Scripted(), "env": LINE, **arguments})
    assert not list(tmp_path.iterdir())


def test_command(command, monkeypatch):
    policy, loaded = Scripted(), {}
    policy.interventions = {}
    loading = importlib.import_module("tokenloom.tasks.trained.load")
    monkeypatch.setattr(loading, "load_policy", lambda model, **given: loaded.update(given) or policy)
    base = ["rollout", "model", "--env", LINE, "--episodes", 2, "--seed", 4]
    status, out, _ = command(*base, "--json", "--temperature", 0, "--command", 1, -2, "--options", '{"stop": false}')
    assert status == 0
    assert json.loads(out).items() >= {"score": -0.5, "success_rate": 0.5, "episodes": 2}.items()
    assert (loaded["temperature"], policy.resets) == (0, [{"seed": [4, 5], "command": (1, -2)}])
    assert "success rate" in command(*base)[1]
    status, _, error = command(*base, "--options", "stop=false")
    assert status == 2 and "JSON object" in error


@pytest.mark.parametrize(
    ("env", "options", "width"),
    [
        ("gym_pusht/PushT-v0", {}, 2),
        ("Meta-World/MT1", PICK_PLACE, 4),
        ("Meta-World/goal_observable", {"env_name": "pick-place-v3"}, 4),
    ],
)
def test_a_real_episode_depends_on_its_seed_alone(env, options, width):
    together, alone = (Scripted(lambda state: state[-width:]) for _ in range(2))
    outcomes = run_group(together, env, [0, 1], options, 5)
    assert run_group(alone, env, [1], options, 5) == outcomes[1:]
    assert np.array_equal(np.array(together.seen)[:, 1:], alone.seen)
    assert (together.seen[0][0, -3:] != together.seen[0][1, -3:]).all()


def test_recorded_demonstrations_replay_to_success(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["record", str(tmp_path / "out"), "2"])
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples/record_metaworld.py"), run_name="__main__")
    first, second = read_episodes(tmp_path / "out")
    assert (second.fps, second.task, second.state_names[-1]) == (80, script["TASK"], "goal_z")
    assert (first.states[0, -3:] != second.states[0, -3:]).all()
    assert np.abs(second.actions).max() == 1
    actions = iter(second.actions)
    replay = Scripted(lambda state: next(actions))
    (outcome,) = run_group(replay, script["ENV"], [script["FIRST_SEED"] + 1], PICK_PLACE, len(second.actions))
    assert outcome.success
    np.testing.assert_allclose(np.concatenate(replay.seen), second.states, atol=1e-6)
