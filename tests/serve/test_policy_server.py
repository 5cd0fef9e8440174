import contextlib

import msgpack
import numpy as np
import pytest
from robots import ENV, reaching, tiny_policy
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tokenloom import load, rollout, train

STATE = np.array([0.1, 0.2, 0.7, -0.5], np.float32)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    train(tiny_policy(folder / "run", reaching(folder / "reach.jsonl"), {"policy.temperature": 1.0}))
    return folder / "run"


@pytest.fixture
def dial():
    """Opens a connection, and gives its metadata and a function that asks, on the wire as openpi's client does."""
    with contextlib.ExitStack() as stack:

        def open_connection(address, **options):
            socket = stack.enter_context(connect(f"ws://{address}", proxy=None, open_timeout=120, **options))

            def pack(a):
                return {b"__ndarray__": True, b"data": a.tobytes(), b"dtype": a.dtype.str, b"shape": a.shape}

            def ask(message):
                socket.send(msgpack.packb(message, default=pack) if isinstance(message, dict) else message)
                if isinstance(answer := socket.recv(), str):
                    return answer
                actions = msgpack.unpackb(answer)["actions"]
                return np.frombuffer(actions[b"data"], actions[b"dtype"]).reshape(actions[b"shape"])

            return msgpack.unpackb(socket.recv()), ask

        yield open_connection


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
        assert np.array_equal(first(observation), policy.plan(STATE)[: metadata["action_horizon"]])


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
    _, ask = dial(serve(load(run), max_body_bytes=2000))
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
