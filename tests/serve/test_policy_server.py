import shutil

import numpy as np
import pytest
from looking import seeing, view, write_views
from robots import ENV, ramps, reaching, tiny_policy, write_episodes
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tokenloom import TrainConfig, load, rollout, train

STATE = np.array([0.1, 0.2, 0.7, -0.5], np.float32)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    train(tiny_policy(folder / "run", reaching(folder / "reach.jsonl"), {"policy.temperature": 1.0}))
    return folder / "run"


def test_each_connection_has_its_own_episode(run, serve, dial):
    address, policy = serve(load(run)), load(run)
    (metadata, first), (_, second) = dial(address), dial(address)
    policy.reset(seed=5)
    for _ in range(3):
        second({"state": -STATE})
        observation = {
            "observation/state": STATE,
            "observation/image": np.zeros((8, 8, 3), np.uint8),
            "prompt": "go",
            "seed": 5,
        }
        assert np.array_equal(first(observation), policy.plan(STATE, frames=metadata["action_horizon"]))
    assert metadata["action_horizon"] == policy.execute
    _, third = dial(address)
    for _ in range(2):  # A client that says how many frames it takes may take more than are expected.
        assert len(third({"state": STATE, "seed": 5, "executed": 25})) == metadata["answer_frames"] == 50
    last = first(observation)  # One that goes on from a prefix needs frames beyond it, whatever it sent before.
    assert len(first({"state": STATE, "prefix": last[1:]})) == 50


def test_a_stepwise_rollout_scores_as_in_process(run, serve, dial):
    _, ask = dial(serve(load(run), stepwise=True))

    class Remote:
        def reset(self, seed):
            self.first = {"reset": True, "seed": seed}

        def act(self, states):
            first, self.first = self.first, {}
            return ask({"state": states} | first)[0]

    assert rollout(Remote(), ENV, episodes=12) == rollout(load(run), ENV, episodes=12)


def test_a_bad_observation_is_an_error_and_never_motion(run, serve, dial):
    _, ask = dial(serve(load(run), max_body_bytes=2000, execute=3))
    objects = {b"__ndarray__": True, b"data": bytes(32), b"dtype": "O", b"shape": [4]}
    huge = objects | {b"dtype": "<f8", b"shape": [10**12]}
    bad = [
        "text",
        b"\xc1",
        b"\x01",
        {},
        {"state": STATE[:3]},
        {"state": STATE * np.nan},
        {"state": objects},
        {"state": huge},
    ]
    for message in [*bad, {"state": STATE, "seed": {}}, {"state": STATE, "executed": -1, "reset": True}]:
        assert isinstance(answer := ask(message), str) and "Traceback" not in answer and "failed" not in answer
    assert ask({"state": STATE}).shape == (3, 2)
    with pytest.raises(ConnectionClosed):
        ask(bytes(3000))


def test_the_key_the_origin_and_the_number_of_connections(run, serve, dial):
    address, key = (
        serve(load(run), api_key="sesame", max_queue=1),
        {"additional_headers": {"Authorization": "Api-Key sesame"}},
    )
    for options in ({}, key | {"origin": "https://page.example"}):
        with pytest.raises(InvalidStatus):
            dial(address, **options)
    assert dial(address, **key)[0]["robots"] == ["robot0"]
    with pytest.raises(InvalidStatus):
        dial(address, **key)


@pytest.fixture(scope="module")
def ramp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ramp")
    changes = {"train": {"steps": 60, "batch_size": 32}, "model.dropout": 0.0, "robot.tolerance": [0.002]}
    changes |= {"policy.horizon": 16, "policy.execute": 8, "validation.every": 0, "checkpoint.every": 0}
    train(tiny_policy(folder / "run", write_episodes(folder / "ramps.jsonl", ramps()), changes))
    return folder / "run"


@pytest.mark.parametrize(("horizon", "execute"), [(5, None), (8, None), (10, None), (25, None), (50, None), (70, 70)])
def test_a_client_of_any_horizon_moves_without_a_jump_also_after_a_silent_reset(ramp, horizon, execute, serve, dial):
    _, ask = dial(serve(load(ramp), execute=execute))
    for start in (0.05, -0.05):
        path = [np.array([start, 0])]
        for _ in range(3):
            answer = ask({"state": path[-1]})
            path += [answer[frame] for frame in range(horizon)]  # As openpi's ActionChunkBroker does.
        assert np.abs(np.diff(path, axis=0)).max() < 0.015 and path[-1][0] > start + 0.1


def test_a_released_policy_answers_with_as_many_frames_as_it_did(version_1, serve, dial):
    shutil.rmtree("policy/data")
    train(TrainConfig.from_toml("policy/config.toml").override({"workers": 1, "device": "cpu"}))
    metadata, ask = dial(serve(load("policy")))
    assert len(ask({"state": STATE})) == metadata["action_horizon"] == 3


def test_a_message_has_a_limit_on_its_states(run, serve, dial):
    _, ask = dial(serve(load(run)))
    assert "the limit is 64" in ask({"state": np.zeros((50_000, 4))})
    assert ask({"state": np.zeros((64, 4))}).shape == (50, 64, 2)


def test_an_answer_begins_with_the_prefix_of_its_message(run, serve, dial):
    address, prefix = serve(load(run)), STATE[:2] + np.array([[0.02, 0], [0.04, 0], [0.06, 0]])
    assert np.array_equal(dial(address)[1]({"state": STATE, "prefix": prefix})[:3], prefix)
    both = np.stack([prefix, -prefix], axis=1)
    assert np.array_equal(dial(address)[1]({"state": np.stack([STATE, -STATE]), "prefix": both})[:3], both)
    for bad in ("text", 3, prefix[:, :1], prefix * np.nan):
        assert "prefix" in dial(address)[1]({"state": STATE, "prefix": bad})
    assert "--stepwise" in dial(serve(load(run), stepwise=True))[1]({"state": STATE, "prefix": prefix})


def test_a_camera_policy_takes_images_and_names_a_missing_one(serve, dial, tmp_path):
    train(seeing(tmp_path / "run", write_views(tmp_path / "views.npz"), {"policy.temperature": 1.0}))
    policy, frame = load(tmp_path / "run"), view((0.5, 0.5))
    metadata, ask = dial(serve(load(tmp_path / "run", cameras={"top": "observation/image_2"}), max_body_bytes=1000))
    assert metadata["cameras"]["images/top"]["recorded"] == [48, 64]
    assert "needs the camera 'images/top'" in ask({"observation/state": STATE[:2]})
    policy.reset(seed=5)
    expected = policy.plan({"state": STATE[:2], "pixels": frame}, frames=metadata["action_horizon"])
    floats = frame.transpose(2, 0, 1).astype(np.float32) / 255
    assert np.array_equal(ask({"observation/state": STATE[:2], "observation/image_2": floats, "seed": 5}), expected)
