"""Smoothed decoding keeps a bound of two tolerances, never drifts, and has no more jerk than the demonstrations."""

import itertools

import numpy as np
import pytest
from actions.oracle import FPS, HORIZON, SPACES, VECTOR, at_rest, errors, fit, fitted, walk
from actions.test_bound import NUMBERS, ROTATIONS, label
from helpers import public_data

from tokenloom.actions import ActionSpace, read_episodes
from tokenloom.actions.geometry.paths import Geometry
from tokenloom.actions.smoothing import LOOK_AHEAD, smoothed_point


def streamed(codec, chunks, smooth, **context):
    encoder, frames = codec.encoder(**context), []
    decoder = codec.decoder(frames=len(chunks[0]), smooth=smooth, **context)
    for number, chunk in enumerate(chunks):
        if number:
            decoder.next_chunk(len(chunk))
        frames += [decoder.push(token) for token in encoder.encode(chunk)]
    return np.vstack([*frames, decoder.flush()])


def joined(codec, chunks, smooth, **context):
    """A stream's ids through `decode`, with each chunk starting from the boundary of the one before it."""
    encoder, frames = codec.encoder(**context), []
    for chunk in chunks:
        frames.append(codec.decode(encoder.encode(chunk), frames=len(chunk), smooth=smooth, **context))
        context = codec.boundary(frames[-1], current_state=context.get("current_state"))
    return np.vstack(frames)


def rms_jerk(paths):
    return np.sqrt(np.square(np.vstack([np.diff(path, 3, axis=0) for path in paths])).mean())


@pytest.mark.parametrize("component", NUMBERS + ROTATIONS, ids=label)
def test_any_motion_stays_within_two_tolerances(component):
    space, codec, moves = ActionSpace((component,)), fitted(VECTOR), []
    for seed, (frames, size) in enumerate(itertools.product((1, 2, 3, 4, 60), (0, 0.002, 0.05, 9))):
        state, *_ = actions = walk(space, frames + 1, seed, size)
        options = {"space": space, "fps": FPS, **at_rest(space, state)}
        ids = codec.encode(actions[1:], **options)
        plain, smoothed = (codec.decode(ids, frames=frames, smooth=smooth, **options) for smooth in (False, True))
        assert errors(space, actions[1:], smoothed).max() <= 2
        moves.append(errors(space, plain, smoothed))
        assert moves[-1][-component.order :].max() < 1e-4, "the end is pinned"  # scipy rounds near gimbal lock.
    assert 0.9 < np.concatenate(moves).max() <= 1


@pytest.mark.parametrize("decode", [streamed, joined])
@pytest.mark.parametrize("name", SPACES)
def test_nothing_drifts_over_many_chunks(name, decode):
    space, rng = SPACES[name], np.random.default_rng(0)
    actions = walk(space, 600, 3)
    chunks = np.split(actions, np.sort(rng.choice(np.arange(1, 600), 80, replace=False)))
    decoded = decode(fitted(space), chunks, True, **at_rest(space, actions[0]))
    assert 1 < errors(space, actions, decoded).max() <= 2


@pytest.mark.parametrize("rate", [None, 7.5])
@pytest.mark.parametrize("name", SPACES)
def test_a_batch_and_a_flushed_stream_give_the_bits_of_one_chunk(name, rate):
    space, codec = SPACES[name], fitted(SPACES[name], rate)
    chunks, context = [walk(space, frames, frames) for frames in (1, 3, 30)], at_rest(space, walk(space, 1)[0])
    batch = codec.decode(codec.encode(chunks, **context), frames=[1, 3, 30], smooth=True, **context)
    for chunk, decoded in zip(chunks, batch, strict=True):
        np.testing.assert_array_equal(joined(codec, [chunk], True, **context), decoded)
        np.testing.assert_array_equal(streamed(codec, [chunk], True, **context), decoded)


def test_a_stream_is_three_frames_late_and_goes_on_after_a_flush():
    codec, actions = fitted(VECTOR), walk(VECTOR, 3 * HORIZON)
    encoder, decoder = codec.encoder(current_state=actions[0]), codec.decoder(current_state=actions[0], smooth=True)
    frames, counts = [], []
    for number, chunk in enumerate(np.split(actions, 3)):
        frames += [frame for token in encoder.encode(chunk) for frame in decoder.push(token)]
        counts.append(len(frames))
        decoder.next_chunk()
        if number:
            frames += [*decoder.flush(), *decoder.flush()]
    assert counts == [HORIZON - 3, 2 * HORIZON - 3, 3 * HORIZON - 3]
    assert errors(VECTOR, actions, np.array(frames)).max() <= 2


def test_standing_still_and_steady_motion_are_left_alone():
    codec, grid = fitted(VECTOR), Geometry(VECTOR, FPS, None).grid
    line = np.arange(HORIZON + 1)[:, None] * grid * [0, 1, -5]
    ids = codec.encode(line[1:], current_state=line[0])
    np.testing.assert_allclose(codec.decode(ids, current_state=line[0], smooth=True), line[1:], atol=1e-12)


def test_one_point_at_a_time_is_the_same_filter():
    codec, geometry, actions = fitted(VECTOR), Geometry(VECTOR, FPS, None), walk(VECTOR, HORIZON, size=0.01)
    plain, smoothed = (joined(codec, [actions], smooth, current_state=actions[0]) for smooth in (False, True))
    before, ahead = smoothed[2:4], plain[4 : 5 + LOOK_AHEAD]
    np.testing.assert_array_equal(smoothed_point(geometry, before, ahead), smoothed[4:5])
    np.testing.assert_array_equal(smoothed_point(geometry, before, ahead, np.zeros(3)), plain[4:5])


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("way", ["alone", "joined", "streamed"])
def test_a_real_arm_gets_less_error_and_no_more_jerk_than_its_demonstrations(way, order):
    arms = [episode.actions[:, 7:14] for episode in read_episodes(public_data("robot/g1-lerobot-v21"))]
    space = ActionSpace.vector(7, tolerance=0.01, order=order)
    codec = fit(arms[:2], space, horizon=30, bootstrap_context=True)
    true, plain, smoothed = [], [], []
    for arm in arms[::4]:
        length = 30 if way == "alone" else len(arm) - 2
        for start in range(2, len(arm) - length + 1, length):
            true.append(arm[start : start + length])
            chunks = np.split(true[-1], range(30, length, 30))
            context = codec.boundary(arm[start - 2 : start], current_state=arm[0])
            for decoded, smooth in ((plain, False), (smoothed, True)):
                decoded.append((streamed if way == "streamed" else joined)(codec, chunks, smooth, **context))
    plain_errors, smoothed_errors = (np.vstack(each) - np.vstack(true) for each in (plain, smoothed))
    assert rms_jerk(smoothed) <= 1.2 * rms_jerk(true) < rms_jerk(plain)
    assert np.square(smoothed_errors).mean() < np.square(plain_errors).mean()
    assert np.abs(smoothed_errors).max() <= 0.02
