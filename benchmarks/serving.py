"""The server on loopback: how it scales with clients, how it bears bad requests, and a policy through it.

python benchmarks/serving.py [PUSHT_RUN]
"""

import contextlib
import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import psutil
from measure import public_data, tokenloom
from websockets.sync.client import connect

NEW_TOKENS = 56
GOOD = {"prompt": "ROMEO:\n", "max_tokens": NEW_TOKENS, "temperature": 0.8}
BAD = [
    {"prompt": 5},
    {"max_tokens": 10**9},
    {"temperature": -1},
    {"prompt": "a" * 50_000},
    {"stop": [""]},
    {"prompt": "猫"},
]


@contextlib.contextmanager
def serving(run, *flags):
    command = [sys.executable, "-m", "tokenloom", "serve", run, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r":(\d+)", server.stderr.readline())[1])
            threading.Thread(target=server.stderr.read, daemon=True).start()  # The log would fill the pipe.
            yield port, psutil.Process(server.pid)
        finally:
            server.terminate()


def post(port, bodies):
    """The status and the body of each answer, over one connection."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for body in bodies:
            connection.request("POST", "/v1/completions", body if isinstance(body, bytes) else json.dumps(body))
            answer = connection.getresponse()
            yield answer.status, answer.read()


def in_parallel(port, shares):
    with ThreadPoolExecutor(len(shares)) as pool:
        return [answer for answers in pool.map(lambda bodies: list(post(port, bodies)), shares) for answer in answers]


def speed(port, clients):
    start = time.perf_counter()
    answers = in_parallel(port, [[GOOD] * (48 // clients + 10)] * clients)
    return sum(json.loads(body)["usage"]["completion_tokens"] for _, body in answers) / (time.perf_counter() - start)


def text(run):
    shape = "--tokenizer.kind", "char", "--model.context", 64, "--train.steps", 30
    tokenloom("train", "--data.path", public_data("text/shakespeare.txt"), "--out", run, *shape)
    with serving(run) as (port, server):
        pairs = [(speed(port, 1), speed(port, 8)) for _ in range(7)]
        one, eight, ratio = map(statistics.median, (*zip(*pairs, strict=True), [b / a for a, b in pairs]))
        print(f"One client: {one:,.0f} tokens/s. Eight: {eight:,.0f} tokens/s, {ratio:.2f} times as many.", flush=True)
        rng, statuses, sizes = random.Random(0), Counter(), []
        bodies = [
            *(GOOD | bad for bad in BAD),
            b"{",
            b"\xff" * 99,
            b"[" * 9999,
            *[GOOD] * 6,
            *[GOOD | {"stream": True}] * 3,
        ]
        for _ in range(4):
            statuses.update(status for status, _ in in_parallel(port, [rng.choices(bodies, k=125) for _ in range(4)]))
            sizes.append(round(server.memory_info().rss / 1e6))
        print(f"2,000 mixed requests: {dict(statuses)}. Memory after each 500: {sizes} MB.")


class Remote:
    """A connection for each environment."""

    def __init__(self, port, stack):
        self.port, self.stack = port, stack

    def reset(self, seed):
        self.stack.close()
        self.sockets = [self.stack.enter_context(connect(f"ws://127.0.0.1:{self.port}", proxy=None)) for _ in seed]
        self.seeds, self.queues = seed, [[] for _ in seed]
        for socket in self.sockets:
            socket.recv()

    def act(self, states):
        for socket, seed, state, queue in zip(self.sockets, self.seeds, states, self.queues, strict=True):
            if not queue:
                socket.send(msgpack.packb({"state": state.tolist(), "seed": [seed]}))
                actions = msgpack.unpackb(socket.recv())["actions"]
                queue += list(np.frombuffer(actions[b"data"]).reshape(actions[b"shape"]))
        return [queue.pop(0) for queue in self.queues]


def policy(run):
    from tokenloom import load, rollout

    def score(name, actor):
        result = rollout(actor, "gym_pusht/PushT-v0", episodes=40, seed=100_000)
        print(f"{name}: {result.score:.3f} ± {result.score_error:.3f}", flush=True)

    score("In process", load(run))
    for flags in (["--stepwise"], []):
        with serving(run, *flags) as (port, _), contextlib.ExitStack() as stack:
            score(f"Served {flags}", Remote(port, stack))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        policy(sys.argv[1]) if sys.argv[1:] else text(scratch)
