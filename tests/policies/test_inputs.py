"""What a policy is shown and taught, against numbers that are worked out here.

Training and acting share this code, so that they agree says nothing about whether it is right.
"""

from dataclasses import replace

import numpy as np
import pytest

from tokenloom.actions import ActionSpace
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.store import Store
from tokenloom.robot.config import RobotConfig
from tokenloom.robot.embodiment import Robot

PLAIN = ActionSpace.vector(2, mode="absolute", tolerance=0.01)


def robot(space=PLAIN, matching=(0, 1), **settings):
    return Robot(RobotConfig(**settings), RobotConfig(**settings), space, 3, matching)


@pytest.fixture(scope="module")
def examples(policy_run):
    return RobotDataset(Store.open(policy_run / "data"), "train")


def test_past_an_episodes_end_deltas_stop_and_the_gripper_stays():
    arm = robot(ActionSpace.preset("eef_delta_gripper"), (-1,) * 7)
    actions = np.array([[0.01] * 6 + [0], [0.02] * 6 + [1]])
    chunks, _ = arm.chunks(actions, np.zeros((2, 3)), np.array([0]), 4)
    assert chunks[0].tolist() == [*actions.tolist(), *[[0] * 6 + [1]] * 2]


def test_a_chunk_starts_from_its_anchor_column_or_else_the_previous_command():
    actions, states = np.array([[1.0, 2], [3, 4], [5, 6]]), np.array([[10.0, 20, 30], [11, 21, 31], [12, 22, 32]])
    _, boundary = robot(anchor=(2, -1)).chunks(actions, states, np.arange(3), 2)
    assert boundary["current_state"].tolist() == [[30, 20], [31, 2], [32, 4]]


def test_angles_are_read_as_sine_and_cosine_and_offsets_as_differences():
    states = np.array([[5, np.pi / 6, 2], [5, np.pi / 6 - 2 * np.pi, 2]])
    seen = robot(angles=(1,), offsets=((0, 2),)).readings(states)
    assert seen == pytest.approx(np.array([[5, 0.5, 2, 0.75**0.5, 3]] * 2))


def test_an_observation_holds_its_change_since_the_frame_before(examples):
    statistics, encode = examples.processor.statistics[0], examples.processor.state_encoders[0]
    states = np.array([[0.1, 0.2, 0.5, 0.5], [0.15, 0.1, 0.5, 0.5]])
    before, now = statistics.readings(states)
    change = statistics.changes(now - before)
    assert change[0] > 0.1 and change[1] < -0.1
    assert encode(states) == pytest.approx(np.array([[*before, 0, 0, 0, 0, 0], [*now, *change, 1]]))


def test_noise_is_a_share_of_half_the_range_and_some_examples_lose_their_history(examples):
    noisy, clean = replace(examples, noise=0.05), examples[5]
    np.random.seed(0)
    drawn = [noisy[5] for _ in range(200)]
    whole = [each for each in drawn if len(each.ids) == len(clean.ids)]
    assert 8 <= len(drawn) - len(whole) <= 35
    assert all(np.array_equal(each.ids[each.scored], clean.ids[clean.scored]) for each in drawn)
    present = clean.scored.argmax() - 1  # Column 0 of its row only says that it has an observation.
    errors = [(each.features["observations"] - clean.features["observations"])[present, 1:5] for each in whole]
    assert np.std(errors, axis=0) == pytest.approx([0.05] * 4, rel=0.2)
