"""Workers that freeze or hang, and ones that are only slow or suspended."""

import contextlib
import os
import signal
import threading
import time

import psutil
import pytest
from helpers import flags, outcome, tiny
from processes import ENDLESS, TORCHRUN, alive, family, running, steps_logged, wait_until

from tokenloom import TokenloomError, train
from tokenloom.core.errors import WorkerStalled
from tokenloom.distributed.watchdog import Watchdog
from tokenloom.tasks.objectives import next_token

IMPATIENT = {"workers": 2, "worker_timeout_minutes": 0.03}


class Store(dict):
    """The part of `torch.distributed.Store` that heartbeats use. Its host freezes when `running` is cleared."""

    def __init__(self):
        self.running = threading.Event()
        self.running.set()

    def set(self, key, value):
        self.running.wait()
        self[key] = value

    def check(self, keys):
        return all(key in self for key in keys)

    def multi_get(self, keys):
        return [self[key] for key in keys]


@pytest.fixture
def never(monkeypatch):
    """A collective that does not end until it is aborted."""
    aborted = threading.Event()
    monkeypatch.setattr("tokenloom.distributed.watchdog.abort_collectives", lambda group: aborted.set())
    yield lambda: aborted.wait(60)
    assert aborted.is_set()


@pytest.mark.parametrize(
    ("fault", "blamed"),
    [("frozen", "worker 2"), ("stuck", "worker 2"), ("network", "a worker, or the network"), ("store", "a worker, or")],
)
def test_the_timeout_names_the_worker_if_that_can_be_known(caplog, never, fault, blamed):
    store, watchdogs = Store(), [Watchdog(0.01), Watchdog(0.01), Watchdog(0.01)]
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as last:
        stack.enter_context(watchdogs[1]._doing("waiting"))
        stack.enter_context(watchdogs[2]._doing({"frozen": "unbounded", "stuck": "bounded"}.get(fault, "waiting")))
        for rank, watchdog in enumerate(watchdogs):
            (last if rank == 2 else stack).enter_context(watchdog.beating(store, rank, 3))
        if fault == "frozen":
            last.close()
        if fault == "store":
            store.running.clear()
        with pytest.raises(WorkerStalled, match=f"Timed out: {blamed}.* 0.01 min.*--worker-timeout-minutes"):
            watchdogs[0].wait(never)
        store.running.set()
    assert caplog.text.count(f"Waiting: {blamed}") == 1 and "Still waiting" not in caplog.text


def test_work_outside_a_step_has_no_time_limit(caplog):
    store, waiting, busy = Store(), Watchdog(0.01), Watchdog(0.01)

    def outlast_the_timeout():
        wait_until(lambda: "Still waiting for worker 1" in caplog.text, 30)
        time.sleep(0.3)
        return "done"

    with waiting.beating(store, 0, 2), busy.beating(store, 1, 2):
        assert waiting.wait(outlast_the_timeout) == "done"


def test_a_frozen_worker_ends_the_run_and_the_caller_can_resume_it(tmp_path, corpus, finished_run, caplog):
    earlier = set(psutil.Process().children())

    def freeze(context):
        if context.step == 5:
            (worker,) = set(psutil.Process().children()) - earlier
            worker.suspend()

    with pytest.raises(TokenloomError, match="Timed out: worker 1 made no progress"):
        train(tiny(tmp_path / "run", corpus, IMPATIENT), callbacks=[freeze])
    assert "Waiting: worker 1" in caplog.text and set(psutil.Process().children()) == earlier
    train(tiny(tmp_path / "run", corpus))
    assert outcome(tmp_path / "run") == outcome(finished_run)


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_worker_that_hangs_in_a_micro_batch_ends_the_run(tmp_path, corpus, rank, training):
    leader = os.getpid()

    def objective(model, batch):
        if model.training == training and (os.getpid() == leader) == (rank == 0):
            time.sleep(120)
            raise AssertionError("Nobody ended the wait.")
        return next_token(model, batch)

    with pytest.raises(TokenloomError, match=f"Timed out: worker {rank} made no progress"):
        train(tiny(tmp_path / "run", corpus, IMPATIENT), objective=objective)


@pytest.mark.slow
def test_a_callback_may_outlast_the_timeout(tmp_path, corpus, finished_run):
    train(tiny(tmp_path / "run", corpus, IMPATIENT), callbacks=[lambda context: time.sleep(5 * (context.step == 2))])
    assert outcome(tmp_path / "run") == outcome(finished_run)


@contextlib.contextmanager
def training(tmp_path, corpus, launcher, changes):
    """The command on two workers, after its first steps."""
    arguments = flags(tmp_path / "run", corpus, ENDLESS | {"workers": 2} | changes)
    module, before = ("torch.distributed.run", TORCHRUN) if launcher == "torchrun" else ("tokenloom", ())
    with running(tmp_path / "log", *before, *arguments, module=module) as process:
        wait_until(lambda: steps_logged(tmp_path / "run") >= 3)
        yield process


def worker(process, rank):
    """Under torchrun any rank, and of local workers only rank 1."""
    children = [each for each in process.children() if each.cmdline() != process.cmdline()]  # A loader is a fork.
    return next(each for each in children if each.environ().get("RANK", "1") == str(rank))


@pytest.mark.parametrize("launcher", ["local", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_a_second_ctrl_c_leaves_though_a_worker_is_frozen(tmp_path, corpus, launcher):
    with training(tmp_path, corpus, launcher, {}) as process:
        leader, frozen = process if launcher == "local" else worker(process, 0), worker(process, 1)
        frozen.suspend()
        time.sleep(1)  # The other comes to a collective, and waits there.
        os.killpg(process.pid, signal.SIGINT)
        wait_until(lambda: "A second Ctrl-C" in (tmp_path / "log").read_text(), 20)
        os.killpg(process.pid, signal.SIGINT)
        wait_until(lambda: not alive(leader), 20)
        assert "Interrupted." in (tmp_path / "log").read_text()
        if launcher == "local":
            assert process.wait() == 130 and not alive(frozen)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_under_torchrun_a_frozen_worker_is_named(tmp_path, corpus, rank):
    with training(tmp_path, corpus, "torchrun", IMPATIENT) as process:
        other = worker(process, 1 - rank)
        worker(process, rank).suspend()
        wait_until(lambda: not alive(other), 60)
    assert f"error: Timed out: worker {rank} made no progress" in (tmp_path / "log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_frozen_loader_process_ends_the_run(tmp_path, corpus, rank):
    with training(tmp_path, corpus, "local", IMPATIENT | {"loader.workers": 1}) as process:
        everyone, owner = family(process), worker(process, 1) if rank else process
        next(each for each in owner.children() if each.cmdline() == owner.cmdline()).suspend()
        assert process.wait(90) == 1
        wait_until(lambda: not any(map(alive, everyone)), 20)
    assert f"error: Timed out: worker {rank} made no progress" in (tmp_path / "log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["local", "torchrun"])
def test_a_job_that_is_suspended_for_longer_than_the_timeout_goes_on(tmp_path, corpus, launcher):
    with training(tmp_path, corpus, launcher, {"worker_timeout_minutes": 0.05}) as process:
        everyone = family(process)
        for each in everyone:
            each.suspend()
            time.sleep(0.2)  # The others come to a collective, and wait there.
        time.sleep(5)
        steps = steps_logged(tmp_path / "run")
        for each in reversed(everyone):
            each.resume()
            time.sleep(0.2)
        wait_until(lambda: steps_logged(tmp_path / "run") > steps + 20, 60)
