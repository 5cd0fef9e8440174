import json
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from helpers import random_model
from processes import running, wait_until

from tokenloom import TextModel
from tokenloom.inference.text.batcher import ContinuousBatcher
from tokenloom.text.fit import byte_tokenizer

MESSAGES = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def model():
    """Its end of text is never the likeliest token."""
    network = random_model("gpt", vocab_size=257, context=64, tied=False)
    with torch.no_grad():
        network.lm_head.weight[128:] = 0
    return TextModel(network, byte_tokenizer(), 64)


def client(address, key="none"):
    return openai.OpenAI(
        base_url=f"http://{address}/v1", api_key=key, max_retries=0, http_client=httpx.Client(trust_env=False)
    )


def post(address, route="completions", **options):
    return httpx.post(f"http://{address}/v1/{route}", trust_env=False, timeout=120, **options)


def load_of(address):
    return httpx.get(f"http://{address}/health", trust_env=False, timeout=120).json()["texts"]


def test_completions_are_the_models_own(model, serve):
    api, options = client(serve(model)), {"max_tokens": 30, "temperature": 0.7, "top_p": 0.9, "seed": 3}
    assert [card.id for card in api.models.list()] == ["toy"] == [api.models.retrieve("toy").id]
    expected = model.generate("abc", **options)
    whole = api.completions.create(model="toy", prompt="abc", **options)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (3, 30, 33)
    *pieces, last = api.completions.create(
        model="toy", prompt="abc", stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(piece.choices[0].text for piece in pieces) == expected and last.usage == whole.usage
    stopped = api.completions.create(model="toy", prompt="abc", stop=[expected[9:12]], **options).choices[0]
    assert (stopped.text, stopped.finish_reason) == (expected[: expected.index(expected[9:12])], "stop")
    several = api.completions.create(model="toy", prompt=["abc", "d"], n=2, **options).choices
    assert [each.text for each in several] == model.generate(["abc", "abc", "d", "d"], **options)


def test_chat(model, serve):
    api, expected = client(serve(model)), model.chat(MESSAGES, max_tokens=200, temperature=0)
    options = {"model": "toy", "messages": MESSAGES, "max_completion_tokens": 200, "temperature": 0}
    assert api.chat.completions.create(**options).choices[0].message.content == expected
    with api.chat.completions.stream(**options) as stream:
        message = stream.until_done().current_completion_snapshot.choices[0].message
    assert (message.role, message.content) == ("assistant", expected)


def test_chats_keep_to_the_limits_and_take_top_k(model, serve):
    address = serve(model, max_prompt_tokens=50, max_new_tokens=20)
    long = [{"role": "user", "content": "a" * 51}]
    for body in ({"max_tokens": 21}, {"max_completion_tokens": 21}, {"messages": long}):
        assert post(address, "chat/completions", json={"messages": MESSAGES} | body).status_code == 400
    answer = post(address, "chat/completions", json={"messages": MESSAGES, "temperature": 2, "top_k": 1, "seed": 0})
    assert answer.json()["choices"][0]["message"]["content"] == model.chat(MESSAGES, max_tokens=20, temperature=0)


def test_clients_share_batches_and_get_their_own_answers(model, serve, monkeypatch):
    address, sizes, step = serve(model, max_batch=4), [], ContinuousBatcher.step
    prompts = [str(n) * (n + 1) for n in range(8)]
    expected = [model.generate(prompt, max_tokens=20 + 9 * len(prompt), temperature=0) for prompt in prompts]
    all_have_asked = threading.Event()

    def step_once_all_have_asked(writer):
        assert all_have_asked.wait(120)
        sizes.append(len(writer.active))
        return step(writer)

    monkeypatch.setattr(ContinuousBatcher, "step", step_once_all_have_asked)

    def ask(prompt):
        return post(address, json={"prompt": prompt, "max_tokens": 20 + 9 * len(prompt), "temperature": 0})

    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(ask, prompts)
        wait_until(lambda: load_of(address) == len(prompts))
        all_have_asked.set()
        assert [answer.json()["choices"][0]["text"] for answer in answers] == expected
    assert max(sizes) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(stream, model, serve):
    address = serve(model, max_batch=1, max_queue=1, max_new_tokens=10**9)
    body = json.dumps({"prompt": "a", "max_tokens": 10**9, "temperature": 0, "n": 2, "stream": stream})
    with socket.create_connection(("127.0.0.1", int(address.split(":")[1]))) as leaver:
        leaver.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: load_of(address) == 2)
        with pytest.raises(openai.RateLimitError):
            client(address).completions.create(model="toy", prompt="a")
    wait_until(lambda: load_of(address) == 0)
    assert post(address, json={"prompt": "a"}).status_code == 200


def test_bad_requests_get_openais_error_shape(model, serve):
    address = serve(model, max_body_bytes=5000, max_prompt_tokens=50, max_new_tokens=20)
    bodies = [{}, {"prompt": 1}, {"prompt": []}, {"prompt": "a" * 51}, {"prompt": "a" * 4000}, {"prompt": "\ud800"}]
    options = {
        "max_tokens": 21,
        "temperature": -1,
        "top_p": 0,
        "n": 100,
        "stop": [""],
        "seed": "x",
        "logprobs": 3,
        "tools": [{}],
    }
    bodies += [{"prompt": "a", name: value} for name, value in options.items()]
    chats = [
        [],
        [{}],
        [{"role": "wizard", "content": "a"}],
        [{"role": "user", "content": {"a": 1}}],
        [{"role": "user", "tool_calls": 5}],
    ]
    cases = [("completions", json.dumps(body), 400) for body in bodies]
    cases += [("chat/completions", json.dumps({"messages": messages}), 400) for messages in chats]
    cases += [("completions", raw, 400) for raw in (b"{", b"\xff", b"[" * 4000, b'{"prompt": "a", "temperature": NaN}')]
    cases += [
        ("completions", b" " * 5001, 413),
        ("completions", iter([b" " * 3000] * 2), 413),
        ("nothing", b"", 404),
        ("models", b"", 405),
    ]
    for route, content, status in cases:
        answer = post(address, route, content=content)
        assert answer.status_code == status, content
        assert answer.json()["error"].keys() == {"message", "type", "param", "code"} and "Traceback" not in answer.text


def test_a_failing_model_tells_the_client_nothing_and_the_server_goes_on(model, serve, monkeypatch):
    address = serve(model)
    with monkeypatch.context() as patch:
        patch.setattr(ContinuousBatcher, "step", lambda _: {}["secret"])
        answer = post(address, json={"prompt": "a"})
    assert answer.status_code == 500 and "secret" not in answer.text
    assert post(address, json={"prompt": "a"}).status_code == 200


def test_the_key_the_host_and_the_origin(model, serve):
    address, key = serve(model, api_key="sesame"), {"Authorization": "Bearer sesame"}
    with pytest.raises(openai.AuthenticationError):
        client(address, "wrong").models.list()
    assert client(address, "sesame").models.list().data and load_of(address) == 0
    for header, value, status in [
        ("Host", "localhost:1", 200),
        ("Host", "localhost.example", 403),
        ("Origin", "http://localhost:3000", 200),
        ("Origin", "https://page.example", 403),
        ("Origin", "null", 403),
    ]:
        assert post(address, json={"prompt": "a"}, headers=key | {header: value}).status_code == status


def test_an_open_address_needs_a_key(command, monkeypatch):
    monkeypatch.delenv("TOKENLOOM_API_KEY", raising=False)
    status, _, error = command("serve", "no-such-model", "--host", "0.0.0.0")
    assert status == 2 and "needs a key" in error


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_the_command_serves_and_shuts_down_cleanly(stop, finished_run, tmp_path):
    log = tmp_path / "log"
    with running(log, "serve", finished_run, "--port", "0") as process:
        wait_until(lambda: "/v1" in log.read_text())
        assert post(re.search(r"http://(.*)/v1", log.read_text())[1], json={"prompt": "the"}).json()["model"] == "run"
        process.send_signal(stop)
        assert process.wait(30) == 0
    assert "Traceback" not in log.read_text()
