"""Chunk after chunk, and token after token."""

import numpy as np
import pytest
from actions.oracle import DELTA, HORIZON, SPACES, VECTOR, at_rest, errors, fitted, round_trip, walk

from tokenloom.actions import ActionSpace
from tokenloom.core.errors import InputError


@pytest.mark.parametrize("rate", [None, 7.5, 50])
@pytest.mark.parametrize("name", ["libero", "dual", "two profiles"])
def test_a_stream_equals_decode_and_gives_frames_early(name, rate):
    space = SPACES[name]
    codec, actions = fitted(space, rate), walk(space, HORIZON, 9, 0.1)
    context = at_rest(space, actions[0])
    ids, decoder = codec.encode(actions, **context), codec.decoder(**context)
    frames, done = zip(*((decoder.push(token), decoder.done) for token in ids), strict=True)
    np.testing.assert_array_equal(np.vstack(frames), codec.decode(ids, **context))
    assert done == (False,) * (len(ids) - 1) + (True,)
    assert sum(map(len, frames[: len(ids) * 2 // 3])) >= HORIZON // 3


def test_a_frame_comes_with_the_token_that_completes_it():
    codec = fitted(DELTA)
    frame = codec.encode([[5.0, -7.0, 9.0]])
    decoder = codec.decoder()
    assert [len(decoder.push(token)) for token in frame * 2] == ([0] * (len(frame) - 1) + [1]) * 2


@pytest.mark.parametrize("rate", [None, 7.5])
@pytest.mark.parametrize("name", SPACES)
def test_the_bound_holds_over_an_episode(name, rate):
    space, lengths = SPACES[name], [12, 1, 5, 30, 12] * 3
    codec, actions = fitted(space, rate), walk(space, sum(lengths), 8, 0.01)
    context, ends, frames = at_rest(space, actions[0]), np.cumsum(lengths), []
    encoder, decoder = codec.encoder(**context), codec.decoder(**context)
    for chunk in np.split(actions, ends[:-1]):
        if decoder.done:
            decoder.next_chunk(len(chunk))
        frames += [decoder.push(token) for token in encoder.encode(chunk)]
    assert errors(space, actions, np.vstack(frames))[ends - 1 if rate else slice(None)].max() <= 1


def test_a_refusal_leaves_a_stream_as_it_was():
    codec, actions = fitted(DELTA), walk(DELTA, HORIZON)
    encoder, decoder = codec.encoder(), codec.decoder()
    with pytest.raises(InputError, match="frame 1, column 2"):
        encoder.encode([[0.333, 0.333, 0.333], [0, 0, 1e30]])
    first, *rest = ids = encoder.encode(actions)
    assert ids == codec.encode(actions)
    frames = [decoder.push(first)]
    with pytest.raises(InputError, match="token 1, the id 999"):
        decoder.push(999)
    with pytest.raises(InputError, match="not complete"):
        decoder.next_chunk()
    np.testing.assert_array_equal(np.vstack([*frames, *map(decoder.push, rest)]), codec.decode(ids))
    with pytest.raises(InputError, match="after the end"):
        decoder.push(first)


@pytest.mark.parametrize("executed", [1, 2, 7])
@pytest.mark.parametrize(
    "space",
    [
        *(SPACES[name].with_order(2) for name in SPACES),
        ActionSpace.preset("eef_absolute", order=2, rotation={"format": "quat_wxyz", "side": "right"}),
    ],
)
def test_the_boundary_continues_a_chunk_exactly(space, executed):
    codec, actions = fitted(space), walk(space, HORIZON, 3, 0.2)
    context = at_rest(space, actions[0])
    decoded, stream = round_trip(codec, actions, **context), codec.encoder(**context)
    boundary = codec.boundary(decoded[:executed], current_state=context.get("current_state"))
    assert boundary.keys() == context.keys()
    stream.encode(decoded[:executed])
    assert codec.encode(decoded[executed:], **boundary) == stream.encode(decoded[executed:])


def test_the_boundaries_of_a_ragged_batch():
    chunks, states = [walk(VECTOR, 1), walk(VECTOR, 4)], np.eye(3)[:2]
    boundary = fitted(VECTOR.with_order(2)).boundary(chunks, current_state=states)
    np.testing.assert_allclose(boundary["current_state"], [chunks[0][0], chunks[1][3]])
    np.testing.assert_allclose(
        boundary["previous_first_order"], [chunks[0][0] - states[0], chunks[1][3] - chunks[1][2]]
    )
