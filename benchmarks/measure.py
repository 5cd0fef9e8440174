"""What the benchmarks share: the public data, and timing a whole process."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_mb: float
    output: str

    def json(self):
        return json.loads(self.output)


def public_data(name):
    if "TOKENLOOM_DATA" not in os.environ:
        sys.exit("Point TOKENLOOM_DATA to the public data sets. docs/benchmarks.md lists them.")
    return Path(os.environ["TOKENLOOM_DATA"], name)


def python(*arguments):
    """Run Python to its end. The memory is the peak of its largest process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {arguments}")
    unit = 1e6 if sys.platform == "darwin" else 1e3
    return Finished(time.perf_counter() - start, usage.ru_maxrss / unit, output)


def tokenloom(*arguments):
    return python("-m", "tokenloom", *arguments)


def timeline(*arguments, env=None):
    """Run Python quietly. Gives each line of its output and its errors, with the seconds since the launch.

    The last line is an empty one, for the end of the process.
    """
    command, start = [sys.executable, "-u", *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment(env)
    ) as process:
        lines = [(time.perf_counter() - start, line) for line in process.stdout]
    if process.returncode:
        sys.exit("".join(line for _, line in lines) + f"Failed: {arguments}")
    return [*lines, (time.perf_counter() - start, "")]


def environment(changes=None):
    """That of a measured process: it can import the benchmarks' modules, and it stays off the network."""
    path = os.pathsep.join(filter(None, [str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"} | (changes or {})
