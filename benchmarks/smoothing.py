"""The error and the roughness of decoded motion, plain and smoothed, on the G1's right arm at 0.01 rad.

python benchmarks/smoothing.py
"""

import numpy as np
from measure import public_data

from tokenloom.actions import ActionCodec, ActionSpace, read_episodes

HORIZON = 30


def at_rest(codec, action):
    (space,) = codec.spaces
    return {"current_state": action} | ({"previous_first_order": np.zeros(7)} if space.needs_previous else {})


def chunks_alone(codec, episode, smooth):
    """Each chunk is encoded from the true frames before it. No difference is taken across a boundary."""
    for start in range(HORIZON, len(episode), HORIZON):
        chunk, boundary = episode[start : start + HORIZON], codec.boundary(episode[:start], current_state=episode[0])
        yield chunk, codec.decode(codec.encode(chunk, **boundary), smooth=smooth, **boundary)


def chunks_joined(codec, episode, smooth):
    """A stream's ids go to `decode`, and each chunk starts from the `boundary` of the one before it."""
    boundary, decoded = at_rest(codec, episode[0]), []
    encoder = codec.encoder(**boundary)
    for chunk in episode.reshape(-1, HORIZON, 7):
        decoded.append(codec.decode(encoder.encode(chunk), smooth=smooth, **boundary))
        boundary = codec.boundary(decoded[-1], current_state=boundary["current_state"])
    yield episode, np.vstack(decoded)


def streamed(codec, episode, smooth):
    boundary, decoded = at_rest(codec, episode[0]), []
    encoder, decoder = codec.encoder(**boundary), codec.decoder(smooth=smooth, **boundary)
    for chunk in episode.reshape(-1, HORIZON, 7):
        decoded += [decoder.push(token) for token in encoder.encode(chunk)]
        decoder.next_chunk()
    yield episode, np.vstack([*decoded, decoder.flush()])


def rms_difference(paths, order):
    return np.sqrt(np.square(np.vstack([np.diff(path, order, axis=0) for path in paths])).mean())


def print_row(name, pairs):
    """Acceleration and jerk are multiples of the demonstrations' own."""
    true, decoded = zip(*pairs, strict=True)
    errors = np.abs(np.vstack(decoded) - np.vstack(true))
    acceleration, jerk = (rms_difference(decoded, order) / rms_difference(true, order) for order in (2, 3))
    print(
        f"| {name} | {np.sqrt(np.square(errors).mean()):.4f} | {errors.max():.4f} | {acceleration:.2f} | {jerk:.2f} |"
    )


def main():
    arms = [episode.actions[:, 7:14] for episode in read_episodes(public_data("robot/g1-lerobot-v21"))]
    episodes = [arm[: len(arm) - len(arm) % HORIZON] for arm in arms]
    print("| Order | Decoding | Smoothed | RMS error | Worst error | RMS acceleration | RMS jerk |")
    print("|---|---|---|---|---|---|---|")
    for order in (1, 2):
        space = ActionSpace.vector(7, tolerance=0.01, order=order)
        # The vocabulary has no effect on the decoded motion, so a small one will do.
        codec = ActionCodec.fit(episodes[:5], space=space, horizon=HORIZON, vocab_size=256, bootstrap_context=True)
        for way, smooth in ((streamed, False), (chunks_alone, True), (chunks_joined, True), (streamed, True)):
            name = f"{order} | {way.__name__.replace('_', ' ')} | {'yes' if smooth else 'no'}"
            print_row(name, [pair for episode in episodes for pair in way(codec, episode, smooth)])


if __name__ == "__main__":
    main()
