"""Shapes, batches, the codec rate, token counts, and ids that are no chunk."""

import numpy as np
import pytest
from actions.oracle import (
    DELTA,
    HORIZON,
    SPACES,
    VECTOR,
    at_rest,
    errors,
    fit,
    fitted,
    records,
    round_trip,
    steps,
    walk,
)

from tokenloom.actions import ActionSpace
from tokenloom.core.errors import InputError


@pytest.mark.parametrize("name", SPACES)
def test_a_ragged_batch_equals_its_chunks(name):
    space, lengths = SPACES[name], [12, 1, 31, 5]
    codec, chunks = fitted(space), [walk(space, frames, frames) for frames in lengths]
    context = at_rest(space, np.array([chunk[-1] for chunk in chunks]))
    batch = codec.encode(chunks, **context)
    for chunk, ids, decoded in zip(chunks, batch, codec.decode(batch, frames=lengths, **context), strict=True):
        assert ids == codec.encode(chunk, **at_rest(space, chunk[-1]))
        assert {type(token) for token in ids} == {int}
        np.testing.assert_array_equal(decoded, round_trip(codec, chunk, **at_rest(space, chunk[-1])))


@pytest.mark.parametrize("rate", [3, 7.5, 20, 50])
@pytest.mark.parametrize("name", ["libero", "dual", "two profiles"])
def test_a_codec_rate_keeps_the_shape_and_the_last_frame(name, rate):
    space = SPACES[name]
    for frames in (1, 2, 3, 7, 11, 12, 13, 20, 41):
        actions = walk(space, frames + 1, frames, 0.2)
        decoded = round_trip(fitted(space, rate), actions[1:], **at_rest(space, actions[0]))
        assert errors(space, actions[1:], decoded)[-1] <= 1


def test_a_lower_rate_follows_smooth_motion_in_fewer_tokens():
    actions = np.outer(np.arange(1, 101), [0.05, -0.03, 0.011])
    full, thin = (fitted(VECTOR, rate).encode(actions, current_state=np.zeros(3)) for rate in (None, 3))
    assert len(thin) < len(full)
    assert errors(VECTOR, actions, fitted(VECTOR, 3).decode(thin, frames=100, current_state=np.zeros(3))).max() <= 1


@pytest.mark.parametrize("rate", [None, 7.5])
@pytest.mark.parametrize("name", SPACES)
def test_max_tokens_bounds_every_encoding(name, rate):
    space = SPACES[name]
    codec = fitted(space, rate)
    for seed, size in enumerate([0, 0.01, 0.05, 0.17, 0.3, 5, 1e4] * 2):
        state, *_ = actions = walk(space, 1 + (HORIZON if seed % 2 else 1), seed, size)
        frames, limit = len(actions) - 1, steps(space, actions[1:], state)
        count = len(codec.encode(actions[1:], **at_rest(space, state)))
        assert count <= codec.max_tokens(frames, max_step=limit) <= codec.max_tokens(frames)


def test_max_tokens_is_reached():
    actions = np.resize([[1e8], [-1e8]], (HORIZON, 1)) * np.ones(3)
    assert len(fitted(DELTA).encode(actions)) == fitted(DELTA).max_tokens()


def test_merging_pays_and_stillness_is_one_token():
    assert len(fitted(DELTA).encode(np.zeros((HORIZON, 3)))) == 1
    assert len(fitted(DELTA).encode(walk(DELTA, 100, 99))) < 0.7 * 300


@pytest.mark.parametrize(
    "damage",
    [
        lambda ids: [],
        lambda ids: ids[:-1],
        lambda ids: ids + ids[-1:],
        lambda ids: [-1, *ids],
        lambda ids: [128, *ids[1:]],
        lambda ids: [2**70, *ids[1:]],
        lambda ids: [float(token) for token in ids],
        lambda ids: "tokens",
        lambda ids: None,
        lambda ids: [ids, ids[:-1]],
        lambda ids: [16, *ids],  # A sign without digits,
        lambda ids: [3, *ids],  # digits without a sign,
        lambda ids: [0, 3, 16, *ids],  # a leading zero,
        lambda ids: [*[15] * 40, 16, *ids],  # and too many digits.
    ],
)
def test_malformed_ids_raise(damage):
    codec = fitted(DELTA)
    with pytest.raises(InputError, match="token"):
        codec.decode(damage(codec.encode(walk(DELTA, HORIZON))))


@pytest.mark.parametrize("frames", [1, 11, 25])
def test_another_length_is_not_taken_for_the_horizon(frames):
    codec = fitted(DELTA)
    with pytest.raises(InputError, match="`frames`"):
        codec.decode(codec.encode(np.zeros((frames, 3))))


@pytest.mark.parametrize(
    ("actions", "options", "message"),
    [
        (np.zeros((0, 3)), {}, "empty"),
        (np.zeros(3), {}, r"needs \(frames, 3\)"),
        ([np.zeros((2, 3)), np.zeros((2, 4))], {}, "Chunk 1 has the shape"),
        ([np.zeros((2, 3)), [[0, 0, 0], [0, 0, np.inf]]], {}, "Chunk 1, frame 1, column 2"),
        (np.zeros((2, 3)), {"current_state": None}, "needs current_state"),
        (np.zeros((2, 3)), {"current_state": [0, np.nan, 0]}, "current_state, column 1"),
        (np.zeros((2, 3)), {"previous_first_order": np.zeros(3)}, "takes no previous_first_order"),
        (np.zeros((2, 7)), {"space": "libero"}, "no profile 'eef'"),
        (np.zeros((2, 4)), {"space": ActionSpace.vector(4, tolerance=1, profile="vector3")}, "does not fit"),
    ],
)
def test_encode_refuses(actions, options, message):
    with pytest.raises(InputError, match=message):
        fitted(VECTOR).encode(actions, **{"current_state": np.zeros(3)} | options)


def test_a_rate_that_is_absurd_for_the_data_is_refused():
    with pytest.raises(InputError, match="too far from the data's fps"):
        fitted(DELTA, 3).encode(np.zeros((2, 3)), fps=1e-12)


def test_token_features_say_what_each_id_means():
    codec = fit(records(DELTA), DELTA, horizon=1)
    features = codec.token_features()
    assert (len(features), features.dtype, np.isfinite(features).all()) == (128, np.float32, True)
    whole = [token for token in range(18, 128) if features[token, 18]]  # As long as a frame.
    assert len(whole) > 5
    for token in whole:
        np.testing.assert_allclose(np.sinh(features[token, :3]) * 0.02, codec.decode([token])[0], rtol=0.01)
