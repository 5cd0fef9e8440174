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
from serving import client, post

from tokenloom import InputError, TextModel, load
from tokenloom.inference.text.batcher import ContinuousBatcher
from tokenloom.serve import server
from tokenloom.serve.config import ServeConfig
from tokenloom.serve.text import routes
from tokenloom.text.fit import byte_tokenizer

MESSAGES = [{"role": "user", "content": "hello"}]
LOGPROB_KEYS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


@pytest.fixture(scope="module")
def model():
    """Its end of text is never the likeliest token."""
    network = random_model("gpt", vocab_size=257, context=64, tied=False)
    with torch.no_grad():
        network.lm_head.weight[128:] = 0
    return TextModel(network, byte_tokenizer(), 64)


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
        "logprobs": 21,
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


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_and_the_echo_of_a_prompt(model, serve, stream):
    options = {"max_tokens": 5, "temperature": 0}
    expected, completions = model.complete("a猫b", **options), client(serve(model)).completions
    for prompt in ("a猫b", list("a猫b".encode()), [list("a猫b".encode())]):
        answer = completions.create(model="toy", prompt=prompt, echo=True, logprobs=2, stream=stream, **options)
        pieces = [each.choices[0] for each in (answer if stream else [answer])]
        joined = {key: [each for piece in pieces for each in getattr(piece.logprobs, key)] for key in LOGPROB_KEYS}
        assert "".join(piece.text for piece in pieces) == "a猫b" + expected.text
        assert joined["tokens"][:5] == ["a", r"bytes:\xe7", r"bytes:\x8c", r"bytes:\xab", "b"]
        assert joined["text_offset"][:6] == [0, 1, 2, 2, 2, 3]
        logprobs, tops = joined["token_logprobs"], joined["top_logprobs"]
        assert logprobs[0] is tops[0] is None and sum(logprobs[1:5]) == pytest.approx(model.score("a", "猫b"), abs=1e-4)
        assert logprobs[5:] == pytest.approx(expected.logprobs, abs=1e-4)
        assert [max(top.values()) for top in tops[5:]] == logprobs[5:] and {len(top) for top in tops[1:]} == {2, 3}


def test_the_end_of_a_text_is_scored_in_a_completion_and_not_in_a_chat(model, serve):
    address = serve(model)
    ended = post(address, json={"prompt": "ab", "logprobs": 0, "logit_bias": {"256": 100}}).json()["choices"][0]
    assert ended["text"] == "" and ended["logprobs"]["tokens"] == ["<|endoftext|>"]
    only_prompt = post(address, json={"prompt": "ab", "logprobs": 0, "echo": True, "max_tokens": 0}).json()
    assert only_prompt["choices"][0]["logprobs"]["tokens"] == ["a", "b"]
    empty = post(address, json={"prompt": "", "logprobs": 0, "echo": True, "max_tokens": 2, "logit_bias": {"97": 100}})
    assert empty.json()["choices"][0]["logprobs"]["text_offset"] == [0, 0, 1]
    chat, options = client(address).chat.completions, {"model": "toy", "messages": MESSAGES, "logprobs": True}
    assert chat.create(**options, logit_bias={"256": 100}).choices[0].logprobs.content == []
    choice = chat.create(**options, top_logprobs=3, max_tokens=6, temperature=0).choices[0]
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == choice.message.content
    assert all(
        len(each.top_logprobs) == 3 and each.top_logprobs[0].logprob == each.logprob for each in choice.logprobs.content
    )


def test_each_sampling_field_is_honoured(model, serve):
    address, usual = serve(model), {"max_tokens": 40, "seed": 2, "temperature": 1.0}

    def text(fields):
        answer = post(address, json={"prompt": "abc"} | usual | fields).json()
        assert "warnings" not in answer
        return answer["choices"][0]["text"]

    for fields in ({"min_p": 0.5}, {"repetition_penalty": 2}, {"frequency_penalty": 2}, {"presence_penalty": -2}):
        assert text({}) != text(fields) == model.generate("abc", **usual, **fields)
    assert text({"repeat_penalty": 2}) == text({"repetition_penalty": 2})
    off = {"logprobs": False, "echo": 0, "logit_bias": [], "tools": [], "best_of": 1, "user": "u", "model": "any"}
    assert text({}) == text({"top_k": 0}) == text({"top_k": -1}) == text(off)


def test_a_refusal_names_its_limit(model, serve):
    address = serve(model, max_new_tokens=20)
    for fields, said in [
        ({"max_tokens": 21}, "at most 20 (--max-new-tokens)"),
        ({"stop": list("abcdefghijklmnopq")}, "at most 16 items"),
        ({"prompt": [97, 257]}, "integers from 0 to 256"),
        ({"prompt": [[97], []]}, "an empty list"),
        ({"prompt": [97, "a"]}, "a list of token ids"),
        ({"tool_choice": "required"}, "tool_choice is not supported"),
    ]:
        answer = post(address, json={"prompt": "a"} | fields)
        assert answer.status_code == 400 and said in answer.json()["error"]["message"]


def test_long_prompts_are_refused_at_the_first_and_hold_up_nobody(model, serve, monkeypatch):
    address, encode, encoded = serve(model), routes.encode_prompt, []

    def encode_and_ask(tokenizer, text):
        encoded.append(load_of(address))  # The event loop could not answer this if it were the one that tokenizes.
        return encode(tokenizer, text)

    monkeypatch.setattr(routes, "encode_prompt", encode_and_ask)
    answer = post(address, json={"prompt": ["a" * 5000] * 60})
    assert "--max-prompt-tokens" in answer.json()["error"]["message"] and encoded == [0]


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_and_the_log_hear_of_a_cut_prompt_and_of_unknown_fields(model, serve, caplog, stream):
    fields = {"prompt": "a" * 70, "max_tokens": 2, "mirostat": 2, "stream_options": {"x\x1b": 1}, "stream": stream}
    answer = post(serve(model), json=fields | {"user": "ann", "temperature": 0})
    unknown, cut = json.loads(answer.text.removeprefix("data: ").partition("\n")[0])["warnings"]
    assert "'stream_options.x\\x1b', 'mirostat'" in unknown and "70 tokens" in cut and "last 64" in cut
    wait_until(lambda: re.search(r"POST /v1/completions 200 in .*70 prompt and 2 new tokens, user 'ann'", caplog.text))
    assert unknown in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_outlasts_the_shutdown_gets_openais_error_shape(model, monkeypatch, stream):
    monkeypatch.setattr(server, "_GRACE_SECONDS", 0.1)
    config = ServeConfig(port=0, max_new_tokens=10**9)
    with server.listen(config) as listener, ThreadPoolExecutor(2) as pool:
        running_server, address = server.build_server(model, "toy", config), f"127.0.0.1:{listener.getsockname()[1]}"
        pool.submit(running_server.run, [listener])
        try:
            fields = {"prompt": "a", "max_tokens": 10**9, "temperature": 0, "stream": stream}
            answer = pool.submit(post, address, json=fields)
            wait_until(lambda: load_of(address) == 1)
        finally:
            running_server.should_exit = True
        last = answer.result().text.strip().rpartition("\n")[2].removeprefix("data: ")
    assert answer.result().status_code == (200 if stream else 503)
    assert json.loads(last)["error"]["message"] == "The server is shutting down."


def test_allowed_origins_pass_the_preflight_and_can_read_a_refusal(model, serve, caplog):
    address, page = serve(model, api_key="k", allowed_origins=("https://Page.example/",)), "https://page.example"
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    for origin, allowed in ((page, page), ("https://other.example", None)):
        preflight = httpx.options(
            f"http://{address}/v1/completions", headers=asking | {"Origin": origin}, trust_env=False
        )
        assert preflight.headers.get("access-control-allow-origin") == allowed
    for origin, key, status in ((page, "k", 200), (page, "wrong", 401), ("https://other.example", "k", 403)):
        answer = post(address, json={"prompt": "a"}, headers={"Origin": origin, "Authorization": f"Bearer {key}"})
        assert answer.status_code == status and ("access-control-allow-origin" in answer.headers) == (origin == page)
    wait_until(lambda: "/v1/completions 401" in caplog.text)
    with pytest.raises(InputError, match="SCHEME://HOST"):
        ServeConfig(allowed_origins=("page.example",))


def test_flags_for_a_policy_are_named(serve, finished_run, caplog):
    serve(load(finished_run), execute=4, stepwise=True, max_batch=2)
    assert "have no effect: --execute, --stepwise." in caplog.text
