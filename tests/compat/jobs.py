"""Run jobs in a subprocess that imports one side's code: the release's, or this checkout's."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

WORKER = Path(__file__).resolve().with_name("worker.py")
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "MPLBACKEND": "agg",
    # The thread count changes the last bit of some logits. Numba sets it for the whole process when its pool starts,
    # so without both limits a case's results would depend on the cases before it.
    "NUMBA_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "SDL_AUDIODRIVER": "dummy",
    "SDL_VIDEODRIVER": "dummy",
}


class Job(NamedTuple):
    """One of the worker's actions, and the name of the case or example to apply it to."""

    action: str
    name: str

    def folder(self, root):
        return root / self.action / re.sub(r"[^\w.-]", "-", self.name)


class Folders(NamedTuple):
    """Where a job finds the release's files and the release's runs, and where it writes."""

    source: Path
    cache: Path
    out: Path


def run_jobs(jobs, python_path, source, cache, out_root):
    """Yield (job, error or None, seconds) for each job. The first entry of `python_path` holds tokenloom.

    One worker takes all the jobs, because importing PyTorch takes longer than most of them. If it dies, its job
    fails and a new worker takes the rest.
    """
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, python_path))}
    pending = list(jobs)
    while pending:
        command = [sys.executable, WORKER, python_path[0], source, cache, out_root, json.dumps(pending)]
        started = time.monotonic()
        with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as worker:
            for line in worker.stdout:
                yield pending.pop(0), json.loads(line)["error"], time.monotonic() - started
                started = time.monotonic()
        if pending:
            yield pending.pop(0), f"The worker exited with status {worker.returncode}.", time.monotonic() - started
