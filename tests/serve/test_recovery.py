"""A failure leaves nothing behind that would change a later answer."""

import httpx
import msgpack
import numpy as np
import pytest
from helpers import random_model
from robots import reaching, tiny_policy

from tokenloom import InputError, TextModel, load, train
from tokenloom.inference.text.decoders import CachedDecoder
from tokenloom.serve.config import ServeConfig
from tokenloom.serve.policy import Connection
from tokenloom.text.fit import byte_tokenizer

STATE = [0.1, 0.2, 0.7, -0.5]


def test_a_prompt_that_failed_is_read_anew(serve, monkeypatch):
    tokenizer = byte_tokenizer()
    model = TextModel(random_model("gpt", vocab_size=tokenizer.vocab_size, context=64), tokenizer, 64)
    url, body = f"http://{serve(model)}/v1/completions", {"prompt": "the red cat", "temperature": 0}
    with httpx.Client(trust_env=False, timeout=60) as client:
        with monkeypatch.context() as patch:
            patch.setattr(CachedDecoder, "_prefill", lambda *_: 1 / 0)
            assert client.post(url, json=body).status_code == 500
        text = client.post(url, json=body).json()["choices"][0]["text"]
    assert text == model.generate("the red cat", temperature=0, max_tokens=16)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recovery")
    train(tiny_policy(folder / "run", reaching(folder / "reach.jsonl")))
    return folder / "run"


def test_a_command_may_follow_the_refusal_that_asks_for_it(run):
    policy = load(run)
    object.__setattr__(policy._processor.robots[0], "matching", (-1, -1))
    answer = Connection(policy, ServeConfig(), policy.execute, policy.execute).answer
    assert "command" in answer(msgpack.packb({"state": STATE}))
    assert isinstance(answer(msgpack.packb({"state": STATE, "command": [0, 0]})), bytes)
    assert "true or false" in answer(msgpack.packb({"state": STATE, "reset": [True]}))


def test_frames_beyond_a_chunk_are_refused(run):
    policy = load(run)
    frames = policy.stream(np.array(STATE))
    policy.act(np.array(STATE))
    with pytest.raises(InputError, match="have been taken"):
        list(frames)
    policy.execute = policy.horizon + 1
    with pytest.raises(InputError, match="execute"):
        policy.plan(np.array(STATE))


@pytest.mark.parametrize("seed", ["a", 1.5, [1, None]])
def test_a_seed_is_an_integer(run, seed):
    with pytest.raises(InputError, match="seed"):
        load(run).reset(seed=seed)
