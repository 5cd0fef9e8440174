"""Starting, watching and ending real trainers."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

ENDLESS = {"train.steps": 10**6, "validation.every": 50}
TORCHRUN = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "-m", "tokenloom")


@contextlib.contextmanager
def running(log, *arguments, module="tokenloom"):
    """A process in a session of its own, with its output in `log`. Nothing of it outlives the block."""
    with Path(log).open("w") as output:
        command = [sys.executable, "-m", module, *map(str, arguments)]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        process = psutil.Popen(
            command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True, env=environment
        )
    try:
        yield process
    finally:
        kill(family(process))
        process.wait()


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def stall(process, seconds):
    """Suspend a `running` process and its children for a while. The clock goes on."""
    os.killpg(process.pid, signal.SIGSTOP)
    time.sleep(seconds)
    os.killpg(process.pid, signal.SIGCONT)


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.001)


def steps_logged(run):
    path = Path(run, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0
