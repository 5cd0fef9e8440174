"""The bound on published data sets, chunk by chunk and over whole episodes."""

import numpy as np
import pytest
from actions.oracle import at_rest, errors
from helpers import public_data

from tokenloom.actions import ActionCodec, ActionSpace, Component, read_episodes

EULER = {"format": "euler", "axes": "xyz"}
CR5 = ActionSpace.preset("joints6_delta_gripper", joints={"mode": "velocity"})
SETS = {
    "g1-lerobot-v21": ActionSpace(
        (
            *ActionSpace.preset("dual_joints7_absolute").components,
            Component("hands", range(14, 26), tolerance=0.01, profile="hands"),
        )
    ),
    "cr5-lerobot-v21": CR5,
    "cr5-lerobot-v30": CR5.with_order(2),
    "gr1-lerobot-v20": ActionSpace.vector(44, tolerance=0.01),
    "libero-hdf5": ActionSpace.preset("libero", order=2),
    "pusht.zarr": ActionSpace.vector(2, tolerance=3),
    "franka-poses-npy": ActionSpace.preset("eef_absolute", position={"scale": 0.01}, rotation={"format": "quat_wxyz"}),
    "droid-json": ActionSpace.preset(
        "eef_absolute_gripper", rotation=EULER, gripper={"kind": "linear", "tolerance": 0.02}
    ),
    "bridge-json": ActionSpace.preset("eef_delta_gripper", rotation=EULER),
    "so101-csv": ActionSpace(
        (
            Component("radians", range(12), tolerance=0.01),
            Component("degrees", range(12, 18), "angle", tolerance=0.01, scale=np.pi / 180),
        )
    ),
}


def test_every_set_has_a_space():
    assert {path.name for path in public_data("robot").iterdir()} == set(SETS)


@pytest.mark.parametrize("name", SETS)
def test_every_frame_keeps_the_bound(name):
    space, episodes = SETS[name], list(read_episodes(public_data(f"robot/{name}")))
    codec = ActionCodec.fit(episodes[:2], space=space, horizon=16, vocab_size=192)
    for episode in episodes:
        actions, context = episode.actions, at_rest(space, episode.actions[0])
        chunks = np.split(actions, range(16, len(actions), 16))
        encoder = codec.encoder(**context)
        decoded = codec.decode(codec.encode(actions, **context), frames=len(actions), **context)
        assert errors(space, actions, decoded, episode.fps).max() <= 1
        if episode is episodes[-1]:
            decoder, frames = codec.decoder(frames=len(chunks[0]), **context), []
            for number, chunk in enumerate(chunks):
                if number:
                    decoder.next_chunk(len(chunk))
                frames += [decoder.push(token) for token in encoder.encode(chunk)]
            assert errors(space, actions, np.vstack(frames), episode.fps).max() <= 1
    assert max(e.worst_in_tolerances for p in codec.measure(episodes).profiles for e in p.errors) <= 1
