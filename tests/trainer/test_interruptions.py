"""Signals and kills, sent to the real command."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest
from chaos import SETTINGS, chaos
from helpers import flags, outcome, saved_steps, tiny
from processes import ENDLESS, TORCHRUN, alive, family, kill, running, steps_logged, wait_until
from torch.utils.data._utils import signal_handling

from tokenloom import train
from tokenloom.distributed.signals import stop_requests


@pytest.mark.parametrize(
    ("number", "target"), [(signal.SIGTERM, "helper"), (signal.SIGUSR1, "launcher"), (signal.SIGINT, "group")]
)
def test_a_signal_finishes_the_step_saves_and_says_how_to_go_on(tmp_path, corpus, number, target):
    run, log = tmp_path / "run", tmp_path / "log"
    with running(log, *flags(run, corpus, ENDLESS | {"workers": 2, "loader.workers": 1})) as process:
        wait_until(lambda: steps_logged(run) >= 3)
        everyone = family(process)
        helper = next(
            each for each in everyone if "tokenloom.distributed.launch" in each.cmdline() and each.ppid() == process.pid
        )
        os.kill({"helper": helper.pid, "launcher": process.pid, "group": -process.pid}[target], number)
        assert process.wait(60) == 0
        wait_until(lambda: not any(map(alive, everyone)), 20)
    assert f"To go on, run: tokenloom train --out {run}" in log.read_text() and "Traceback" not in log.read_text()
    train(tiny(tmp_path / "unbroken", corpus, ENDLESS | {"stop_at": steps_logged(run)}))
    assert outcome(run) == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, *(pytest.param(n, marks=pytest.mark.slow) for n in (signal.SIGUSR1, signal.SIGINT))]
)
def test_a_signal_to_processes_that_are_starting_is_a_clean_stop(tmp_path, corpus, command, monkeypatch, number):
    class Signalled(subprocess.Popen):
        def __init__(self, arguments, **options):
            super().__init__(arguments, **options)
            if "tokenloom.distributed.launch" in arguments:
                self.send_signal(number)

    def signalled_loader():
        set_handlers()  # PyTorch's own, which end the process on SIGTERM.
        os.kill(os.getpid(), number)

    set_handlers = signal_handling._set_worker_signal_handlers
    monkeypatch.setattr(subprocess, "Popen", Signalled)
    monkeypatch.setattr(signal_handling, "_set_worker_signal_handlers", signalled_loader)
    changes = {"workers": 2, "loader.workers": 1, "unfinished_exit_code": 75}
    status, _, err = command(*flags(tmp_path / "run", corpus, changes))
    assert (status, saved_steps(tmp_path / "run")) == (75, [1]), err


def test_the_exit_code_tells_an_unfinished_run_from_a_finished_one(tmp_path, corpus, command):
    def status(changes):
        return command(*flags(tmp_path / "run", corpus, {"unfinished_exit_code": 75} | changes))[0]

    assert status({"unfinished_exit_code": 256}) == 2 and not (tmp_path / "run").exists()
    assert status({"stop_at": 1, "unfinished_exit_code": None}) == 0
    assert [status({"stop_at": 1}), status({"stop_at": 2}), status({"stop_after_minutes": 1e-9})] == [75, 75, 75]
    assert [status({}), status({})] == [0, 0]


def test_a_second_ctrl_c_leaves_at_once(tmp_path, corpus):
    def press_twice(context):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(tiny(tmp_path / "run", corpus), callbacks=[press_twice])
    assert saved_steps(tmp_path / "run") == [] and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_repeated_sigterm_still_saves():
    with stop_requests() as requested:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    assert requested.is_set()


@pytest.mark.slow
def test_a_few_random_kills(tmp_path):
    assert chaos(tmp_path, kills=5, seed=1, settings=SETTINGS | {"train.steps": 40}).total() == 5


def node(port, number, *arguments):
    """The arguments of torchrun for one of two machines, both of which are this one."""
    timing = f"is_host={int(number == 0)},keep_alive_interval=1,last_call_timeout=1"
    rendezvous = (
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        f"127.0.0.1:{port}",
        "--rdzv-id",
        "test",
        "--rdzv-conf",
        timing,
    )
    return "--nnodes", 2, "--local-addr", "127.0.0.1", "--max-restarts", 5, *rendezvous, "-m", "tokenloom", *arguments


@pytest.mark.slow
def test_two_torchrun_nodes_survive_the_death_of_one(tmp_path, corpus, port, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # Or torchrun lets no node in a second time.
    run, changes = (
        tmp_path / "run",
        {"train.steps": 150, "checkpoint.every": 5, "validation.every": 50, "workers": None},
    )
    command, torchrun = flags(run, corpus, changes), "torch.distributed.run"
    with running(tmp_path / "0.log", *node(port, 0, *command), module=torchrun) as first:
        with running(tmp_path / "1.log", *node(port, 1, *command), module=torchrun) as second:
            wait_until(lambda: steps_logged(run) >= 12)
            (survivor,) = first.children()
            survivor.suspend()  # Or a quick machine could finish the run before the orphan ends.
            everyone = family(second)
            kill(everyone[:1])  # The agent alone: its worker must not stay behind.
            wait_until(lambda: not any(map(alive, everyone)), 20)
            with contextlib.suppress(psutil.NoSuchProcess):  # Its agent may have ended it by now.
                survivor.resume()
        assert steps_logged(run) < 150
        with running(tmp_path / "2.log", *node(port, 1, *command), module=torchrun) as again:
            assert (first.wait(180), again.wait(60)) == (0, 0), (tmp_path / "0.log").read_text()
    train(tiny(tmp_path / "one", corpus, changes | {"workers": 1}))
    assert outcome(run) == outcome(tmp_path / "one")
    logs = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert logs.count("Tokenizing") == 1 and "Workers: 2" in logs and "Resuming from step" in logs


@pytest.mark.slow
def test_torchrun_restarts_a_killed_worker(tmp_path, corpus):
    run, changes = tmp_path / "run", {"train.steps": 100, "checkpoint.every": 5, "validation.every": 50}
    torchrun = "--max-restarts", 2, *TORCHRUN
    with running(tmp_path / "log", *torchrun, *flags(run, corpus, changes), module="torch.distributed.run") as agent:
        wait_until(lambda: steps_logged(run) >= 12)
        kill(agent.children()[:1])
        assert agent.wait(120) == 0, (tmp_path / "log").read_text()
    train(tiny(tmp_path / "one", corpus, changes))
    assert outcome(run) == outcome(tmp_path / "one") and "Resuming from step" in (tmp_path / "log").read_text()


def test_workers_with_different_settings_are_refused(tmp_path, corpus, port, monkeypatch):
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2, "RANK": 0}.items():
        monkeypatch.setenv(name, str(value))
    with running(tmp_path / "0.log", *flags(tmp_path / "run", corpus)) as first:
        monkeypatch.setenv("RANK", "1")
        with running(tmp_path / "1.log", *flags(tmp_path / "run", corpus, {"train.seed": 1})) as second:
            assert (first.wait(90), second.wait(30)) == (2, 2)
    assert "different settings: train.seed: 0 -> 1" in (tmp_path / "1.log").read_text()
