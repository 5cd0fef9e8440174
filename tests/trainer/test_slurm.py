"""examples/slurm.sh, with the real torchrun on two nodes that are both this machine, and stand-ins for Slurm."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, flags, outcome, saved_steps, tiny
from processes import ENDLESS, TORCHRUN, family, kill, running, steps_logged, wait_until

from tokenloom import train

pytestmark = pytest.mark.slow

# It starts a task for each node, passes SIGUSR1 on to them, and exits with their highest status.
SRUN = f"""#!{sys.executable}
import os, signal, subprocess, sys
tasks = [subprocess.Popen(sys.argv[sys.argv.index("torchrun") :]) for _ in range(int(os.environ["SLURM_NNODES"]))]
signal.signal(signal.SIGUSR1, lambda number, _: [task.send_signal(number) for task in tasks])
sys.exit(max([task.wait() for task in tasks]))
"""
SCONTROL = """#!/bin/sh
case "$2" in hostnames) echo 127.0.0.1;; job) echo "$JOB";; *) echo "scontrol $*";; esac
"""


@pytest.fixture
def sbatch(tmp_path, port):
    """A function that starts the script with the arguments of `flags`, and what scontrol is to show of the job."""
    for name, text in {"srun": SRUN, "scontrol": SCONTROL}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "SLURM_NNODES": "2",
        "SLURM_JOB_ID": "77",
        "MASTER_PORT": str(port),
        "PET_LOCAL_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    jobs = []

    def submit(arguments, job="JobState=RUNNING PreemptTime=None"):
        with (tmp_path / "log").open("w") as log:
            command = [ROOT / "examples/slurm.sh", *arguments[1:]]
            jobs.append(psutil.Popen(command, env=environment | {"JOB": job}, stdout=log, stderr=subprocess.STDOUT))
        return jobs[-1]

    yield submit
    for job in jobs:
        kill(family(job))
        job.wait()


def test_at_the_time_limit_the_job_saves_and_is_requeued_until_it_is_finished(tmp_path, corpus, sbatch):
    run, changes = tmp_path / "run", {"train.steps": 300, "validation.every": 0}
    job = sbatch(flags(run, corpus, changes))
    wait_until(lambda: steps_logged(run) >= 3)
    (srun,) = job.children()
    slow = srun.children()[0].children()[0]
    slow.suspend()
    job.send_signal(signal.SIGUSR1)
    with pytest.raises(psutil.TimeoutExpired):  # Left to itself, torchrun would kill its workers after 30 s.
        job.wait(35)
    slow.resume()
    assert job.wait(60) == 1 and "scontrol requeue 77" in (tmp_path / "log").read_text()
    assert saved_steps(run) == [steps_logged(run)] and steps_logged(run) < 300

    assert sbatch(flags(run, corpus, changes)).wait(180) == 0 and "requeue" not in (tmp_path / "log").read_text()
    train(tiny(tmp_path / "unbroken", corpus, changes))
    assert outcome(run) == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("shown", "requeued"),
    [
        ("JobState=RUNNING PreemptTime=2026-01-02T03:04:05", True),
        ("JobState=COMPLETING PreemptTime=2026-01-02T03:04:05", False),
        ("JobState=RUNNING PreemptTime=None", False),
    ],
)
def test_after_sigterm_the_job_saves_and_is_requeued_only_in_a_grace_time(tmp_path, corpus, sbatch, shown, requeued):
    job = sbatch(flags(tmp_path / "run", corpus, ENDLESS), shown)
    wait_until(lambda: steps_logged(tmp_path / "run") >= 3)
    for process in [job, *job.children()[0].children()]:
        process.terminate()
    assert job.wait(60) == 1 and ("scontrol requeue 77" in (tmp_path / "log").read_text()) == requeued
    assert saved_steps(tmp_path / "run")[-1] == steps_logged(tmp_path / "run")


def test_torchrun_turns_the_unfinished_exit_code_into_1(tmp_path, corpus):
    arguments = flags(tmp_path / "run", corpus, {"stop_at": 3, "unfinished_exit_code": 75})
    with running(tmp_path / "log", *TORCHRUN, *arguments, module="torch.distributed.run") as agent:
        assert agent.wait(120) == 1
    assert "exitcode: 75" in (tmp_path / "log").read_text() and saved_steps(tmp_path / "run") == [3]
