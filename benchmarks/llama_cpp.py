"""Decoding SmolLM2-135M beside llama.cpp, alone and as a server: python benchmarks/llama_cpp.py [ROUNDS]

llama-bench and llama-server must be on PATH. They read our GGUF export of the same weights, in float32 and in Q8_0.
"""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from jobs import CORES
from measure import tokenloom
from serving import in_parallel, serving
from speed import alternate, job, row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, CLIENTS = 64, 8
NO_END = {"0": -100, "2": -100}  # These are the model's EOS ids.


def llama_bench(file):
    command = ["llama-bench", "-m", file, "-p", "0", "-n", str(NEW_TOKENS), "-t", str(CORES), "-r", "2", "-o", "json"]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))[0]["avg_ts"]


@contextlib.contextmanager
def llama_server(file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = "--port", port, "--threads", CORES, "--parallel", CLIENTS, "--ctx-size", 256 * CLIENTS, "--log-disable"
    with subprocess.Popen(["llama-server", "-m", file, *map(str, flags)], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not is_healthy(port):
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()


def is_healthy(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def served(port):
    """New tokens a second, when each client sends one short prompt at the same time."""
    body = {"max_tokens": NEW_TOKENS, "temperature": 0, "logit_bias": NO_END}
    start = time.perf_counter()
    answers = in_parallel(port, [[body | {"prompt": f"{n} things that a cat can do:"}] for n in range(2, 2 + CLIENTS)])
    seconds = time.perf_counter() - start
    assert [json.loads(answer)["usage"]["completion_tokens"] for _, answer in answers] == [NEW_TOKENS] * CLIENTS
    return CLIENTS * NEW_TOKENS / seconds


def main(rounds):
    version = subprocess.run(["llama-server", "--version"], capture_output=True, text=True)
    print(*(line for line in version.stderr.splitlines() if line.startswith("version")))
    for dtype, int8 in (("float32", False), ("q8_0", True)):
        with tempfile.TemporaryDirectory() as scratch:
            file, name = str(Path(scratch, "model.gguf")), "int8" if int8 else "float32"
            tokenloom("export", MODEL, file, "--format", "gguf", "--dtype", dtype)
            ours = job("ours", "decoding_pretrained", name=MODEL, tokens=NEW_TOKENS, int8=int8)
            mine, theirs = alternate(rounds, ours, partial(llama_bench, file))
            row(f"One text, {name}", mine, f"llama-bench, {dtype}", theirs, "tokens/s")
            with serving(MODEL, *["--int8"] * int8) as (port, _), llama_server(file) as other:
                mine, theirs = alternate(1 + rounds, partial(served, port), partial(served, other))
            row(f"{CLIENTS} clients, {name}", mine[1:], f"llama-server, {dtype}", theirs[1:], "tokens/s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
