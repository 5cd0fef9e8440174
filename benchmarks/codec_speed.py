"""How quickly the codec encodes, decodes, masks and fits, on one core.

python benchmarks/codec_speed.py
"""

import statistics
import sys
import time

import numpy as np
from measure import public_data, python

from tokenloom.actions import ActionCodec, ActionSpace, read_episodes

HORIZON, BATCH = 30, 256
ARM = ActionSpace.vector(7, tolerance=0.01)


def arm_episodes():
    return [episode.actions[:, 7:14] for episode in read_episodes(public_data("robot/g1-lerobot-v21"), states=None)]


def microseconds(action, count=1):
    action()  # Compiles, or loads what was compiled.
    times = []
    for _ in range(300 if count == 1 else 15):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return f"{statistics.median(times) / count * 1e6:.0f} µs"


def time_chunks(name, episodes, space):
    def boundary(anchors):
        return {"current_state": anchors} if space.needs_state else {}

    codec = ActionCodec.fit(({"actions": e} | boundary(e[0]) for e in episodes), space=space, horizon=HORIZON)
    windows = np.array([e[s : s + HORIZON + 1] for e in episodes for s in range(0, len(e) - HORIZON, 97)][:BATCH])
    chunks, batch = windows[:, 1:], boundary(windows[:, 0])
    ids = codec.encode(chunks, **batch)
    typical = int(np.argsort([len(row) for row in ids])[BATCH // 2])
    one = boundary(windows[typical, 0])
    grammars = [codec.grammar(size, max_tokens=60, max_step=0.1) for size in (1, BATCH)]
    figures = [
        microseconds(lambda: codec.encode(chunks[typical], **one)),
        microseconds(lambda: codec.encode(chunks, **batch), BATCH),
        microseconds(lambda: codec.decode(ids[typical], **one)),
        microseconds(lambda: codec.decode(ids, **batch), BATCH),
        microseconds(grammars[0].mask),
        microseconds(grammars[1].mask, BATCH),
    ]
    print("|", " | ".join([name, *figures]), "|", flush=True)


def fit(frames):
    """The recorded episodes over and over, each time at another size, so that no chunk repeats."""
    episodes, rng = arm_episodes(), np.random.default_rng(0)

    def records(left=frames):
        while left > 0:
            actions = episodes[rng.integers(len(episodes))][:left] * rng.uniform(0.5, 2, 7)
            left -= len(actions)
            yield {"actions": actions, "current_state": actions[0]}

    ActionCodec.fit(records(), space=ARM, horizon=HORIZON)


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(fit(int(sys.argv[1])))
    print("| Chunk | Encode | in a batch | Decode | in a batch | Mask | in a batch |")
    time_chunks("G1 arm: 7 joints", arm_episodes(), ARM)
    libero = [episode.actions for episode in read_episodes(public_data("robot/libero-hdf5"), states=None)]
    time_chunks("LIBERO: position, rotation, gripper", libero, ActionSpace.preset("libero"))
    for frames in (1_000_000, 10_000_000):
        finished = python(__file__, frames)
        print(f"Fitting {frames:,} frames: {finished.seconds:.0f} s, {finished.peak_mb:.0f} MB")
