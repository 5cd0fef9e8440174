"""The bound on published data sets, chunk by chunk and over whole episodes."""

import json

import numpy as np
import pytest
from actions.oracle import as_rotation, at_rest, distance, errors, path, round_trip, steps
from helpers import public_data

from tokenloom.actions import ActionCodec, ActionSpace, Component, read_episodes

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
    "droid-json": ActionSpace.preset("droid"),
    "bridge-json": ActionSpace.preset("bridge"),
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


def json_records(name):
    return [json.loads(file.read_text()) for file in sorted(public_data(f"robot/{name}").rglob("*.json"))]


def test_droids_euler_angles_wrap_where_its_orientation_does_not_jump():
    episodes = [episode.actions for episode in read_episodes(public_data("robot/droid-json"))]
    assert max(np.abs(np.diff(actions[:, 3])).max() for actions in episodes) > 6
    assert max(steps(SETS["droid-json"], actions, actions[0])[3] for actions in episodes) < 0.5


def test_droids_joint_velocities_scale_to_the_commanded_move():
    space, records = ActionSpace.preset("droid_joint_velocity"), json_records("droid-json")
    keys = (
        "action.joint_velocity",
        "action.gripper_position",
        "action.joint_position",
        "observation.state.joint_position",
    )
    velocity, gripper, commanded, measured = (np.concatenate([record[key] for record in records]) for key in keys)
    # The state is read a moment before the command is computed, so the two agree only roughly.
    assert np.median((commanded - measured)[velocity > 0.1] / velocity[velocity > 0.1]) == pytest.approx(
        space.components[0].scale, rel=0.3
    )
    actions = np.column_stack([velocity, gripper])
    codec = ActionCodec.fit(actions, space=space, vocab_size=128, current_state=actions[0])
    assert errors(space, actions, round_trip(codec, actions, current_state=actions[0])).max() <= 1


def test_the_relabelled_bridge_sample_turns_in_the_body_frame():
    rotation = ActionSpace.preset("bridge", rotation={"side": "right"}).components[1]
    for record in json_records("bridge-json"):
        measured = as_rotation(rotation, np.array(record["state"])[:, 3:6])
        assert distance(rotation, measured[0] * path(rotation, record["action"]), measured[1:]).max() < 1e-9


def test_an_so101s_measured_angles_are_in_the_presets_units():
    (episode,) = read_episodes(public_data("robot/so101-csv"))
    space, radians, measured = ActionSpace.preset("so101"), episode.actions[:, :2], episode.actions[:, 12:]
    # The arm lags its targets, which are in radians, but its first two joints sweep the same range.
    assert np.ptp(path(space.components[0], measured), axis=0)[:2] == pytest.approx(np.ptp(radians, axis=0), rel=0.1)
    codec = ActionCodec.fit(measured, space=space, vocab_size=128, current_state=measured[0])
    assert errors(space, measured, round_trip(codec, measured, current_state=measured[0])).max() <= 1
