"""Without `max_step`, sampled motion is bounded by the usual steps of the fitted data."""

import math

import numpy as np
import pytest
from actions.oracle import DELTA, HORIZON, SPACES, VECTOR, at_rest, fit, fitted, records, sample, steps
from actions.test_grammar import context_of, grammar_of, largest_steps
from stored import FIXTURES, MOTION

from tokenloom.actions import ActionCodec, ActionSpace


def sampled_steps(codec, **options):
    """By column, the largest step of a model that picks evenly among the ids that are allowed."""
    return largest_steps(codec, codec.decode(sample(grammar_of(codec, 100, **options)), **context_of(codec)))


def allows(codec, actions, **context):
    grammar = codec.grammar(frames=len(actions), previous_first_order=context.get("previous_first_order"))
    for token in codec.encode(actions, **context):
        if not grammar.mask()[0, token]:
            return False
        grammar.advance([token])
    return grammar.done.all()


@pytest.mark.parametrize("rate", [None, 7.5, 50])
@pytest.mark.parametrize("name", SPACES)
def test_the_data_is_allowed_and_a_random_model_stays_near_its_speed(name, rate):
    space, codec = SPACES[name], fitted(SPACES[name], rate)
    seen = np.max([steps(space, record["actions"], record["actions"][0]) for record in records(space)], 0)
    assert all(allows(codec, **record) for record in records(space))
    assert sampled_steps(codec).max() <= 6 * seen.max()


def test_an_infinite_max_step_is_no_bound():
    assert sampled_steps(fitted(VECTOR), max_step=math.inf).max() > 100


@pytest.mark.parametrize("episodes", [1, 2, 20])
@pytest.mark.parametrize("space", [VECTOR, DELTA])
def test_one_spike_does_not_lift_the_limit(space, episodes):
    data = records(space, episodes)
    data[0]["actions"][20] += 3
    codec = fit(data, space)
    assert sampled_steps(codec).max() < 0.3
    assert not allows(codec, **data[0])


def test_a_gripper_that_snaps_shut_once_in_each_long_episode_is_allowed():
    data = records(VECTOR, 3, 3000)
    for record in data:
        record["actions"][:, 2] = np.arange(3000) >= 1500
    codec, actions = fit(data), data[0]["actions"]
    assert allows(codec, actions[1495:1505], current_state=actions[1494])
    assert sampled_steps(codec)[:2].max() < 0.4


def test_a_dimension_that_the_data_never_used_may_move():
    codec, space = fitted(SPACES["six of seven"]), ActionSpace.preset("joints7_delta_gripper")
    chunks = codec.decode(sample(codec.grammar(100, space=space)), space=space)
    assert 0.1 < np.abs(chunks)[..., 6].max() < 0.3


def test_the_limits_survive_saving_and_a_refit_of_another_profile(tmp_path):
    codec, libero = fitted(VECTOR), SPACES["libero"]
    codec.refit(records(libero), space=libero, vocab_size={"eef": 64}).save(tmp_path)
    loaded = ActionCodec.load(tmp_path)
    assert set(codec.report.step_limits) < set(loaded.report.step_limits)
    mask = loaded.grammar(space=VECTOR).mask()
    np.testing.assert_array_equal(mask[:, : codec.vocab_size], codec.grammar().mask())


@pytest.mark.parametrize(("vocab_size", "bound"), [(20, 2.6), (128, 0.5)])
def test_without_a_report_the_vocabulary_gives_a_bound(vocab_size, bound, tmp_path):
    fit(records(VECTOR), vocab_size=vocab_size).save(tmp_path)
    (tmp_path / "codec-report.json").unlink()
    codec = ActionCodec.load(tmp_path)
    assert sampled_steps(codec).max() <= bound
    assert all(allows(codec, **record) for record in records(VECTOR))


def test_a_codec_of_the_first_release_is_bounded_and_allows_its_data():
    codec = ActionCodec.load(FIXTURES / "version-1/codec")
    assert sampled_steps(codec)[:3].max() <= 128 * 0.01
    assert allows(codec, MOTION[:HORIZON], **at_rest(codec.spaces[0], MOTION[0]))
