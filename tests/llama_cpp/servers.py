"""The real llama-server and Ollama, on free loopback ports, with their homes in a temporary folder."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import psutil
from processes import family, kill

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    folders = os.pathsep.join(filter(None, [os.environ.get("LLAMA_BIN"), os.environ.get("PATH")]))
    if found := shutil.which(name, path=folders):
        return found
    sys.exit(
        f"{name} is neither on PATH nor in LLAMA_BIN. Install the two programs apart, as in one environment Ollama "
        "loads llama.cpp's ggml library and crashes:\n"
        "  micromamba create -y -p ~/llama -c conda-forge llama.cpp\n"
        "  micromamba create -y -p ~/ollama -c conda-forge ollama\n"
        "  make gguf-check LLAMA_BIN=$HOME/llama/bin:$HOME/ollama/bin"
    )


class Server:
    def __init__(self, home):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.home = home
        # None of the user's own settings for these programs is passed on.
        self.environment = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        self.environment |= {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
        self.environment |= {"OLLAMA_HOST": f"127.0.0.1:{self.port}", "OLLAMA_MAX_LOADED_MODELS": "1"}

    def ask(self, route, **body):
        data = json.dumps(body).encode() if body else None
        url = f"http://127.0.0.1:{self.port}{route}"
        try:
            with _OPENER.open(
                urllib.request.Request(url, data, {"Content-Type": "application/json"}), None, 300
            ) as reply:
                return json.loads(reply.read().decode(errors="replace"))
        except urllib.error.HTTPError as error:
            raise OSError(f"{route} answered {error.code}: {error.read().decode(errors='replace')}") from None

    @contextlib.contextmanager
    def running(self, command, health_route):
        log = self.home / f"{self.port}.log"
        with log.open("w") as output:
            process = psutil.Popen(list(map(str, command)), stdout=output, stderr=output, env=self.environment)
        try:
            deadline = time.monotonic() + 120
            while not self._answers(health_route):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise OSError(f"{command[0]} did not start:\n{log.read_text(errors='replace')[-2000:]}")
                time.sleep(0.05)
            yield self
        finally:
            kill(family(process))
            process.wait()

    def _answers(self, route):
        with contextlib.suppress(OSError):
            return bool(self.ask(route))
        return False


def llama_server(gguf, home):
    """Its KV cache is float32, as ours is. By default it is float16."""
    server = Server(home)
    command = [program("llama-server"), "--model", gguf, "--host", "127.0.0.1", "--port", server.port, "--offline"]
    command += ["--threads", 1, "--parallel", 1, "--ctx-size", 512, "--gpu-layers", 0, "--reasoning-format", "none"]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    return server.running(command, "/health")


def ollama_server(home):
    return Server(home).running([program("ollama"), "serve"], "/api/version")


def ollama_create(server, name, modelfile):
    command = [program("ollama"), "create", name, "-f", modelfile]
    result = subprocess.run(command, env=server.environment, capture_output=True, text=True, timeout=300)
    if result.returncode:
        raise OSError(f"ollama create failed: {result.stderr[-1000:]}")
