"""Real worker processes, with this one as worker 0."""

import math
import os
import signal

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from helpers import metrics, outcome, tiny

from tokenloom import Example, InputError, TokenloomError, train
from tokenloom.distributed.collectives import Collectives


@pytest.fixture
def new_children():
    """A function that lists this process's children, without any that earlier tests have left running."""
    earlier = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - earlier


@pytest.mark.parametrize(
    ("kind", "optimizer", "packing", "workers"),
    [
        ("gpt", "muon", "windows", [2, 1, 3]),
        ("gpt", "adamw", "documents", [4, 2, 1]),
        ("lstm", "muon", "documents", [1, 3, 2]),
        ("lstm", "adamw", "windows", [2, 1, 4]),
    ],
)
def test_any_number_of_workers_gives_the_same_bytes(tmp_path, corpus, kind, optimizer, packing, workers, new_children):
    """With dropout, and three micro-batches a step, so that a fourth worker has none."""
    changes = {"model.kind": kind, "optimizer.kind": optimizer, "data.packing": packing, "validation.every": 2}
    train(tiny(tmp_path / "one", corpus, changes))
    for count, stop_at in zip(workers, [3, 5, None], strict=True):
        context = train(tiny(tmp_path / "many", corpus, changes | {"workers": count, "stop_at": stop_at}))
        assert context.world_size == count
        assert (len(context.optimizer.state) < len(list(context.model.parameters()))) == (count > 1)
    assert outcome(tmp_path / "many") == outcome(tmp_path / "one")
    assert not new_children()


def test_idle_workers_unscored_examples_own_parts_and_a_bad_step(tmp_path):
    def objective(model, batch):
        loss = F.cross_entropy(model(batch.inputs)[0].flatten(0, 1), batch.targets.flatten(), reduction="sum")
        return loss * (math.nan if model.training and batch.indices == [4] else 1), (batch.targets >= 0).sum()

    rows = [np.arange(length) % 12 for length in (3, 16, 5, 9, 2, 7, 4)]
    own = {"examples": [Example(rows[0], [False] * 3), *rows[1:5]], "validation_examples": rows, "objective": objective}
    own["optimizer"] = lambda model: torch.optim.Adam(model.parameters())
    changes = {"model.vocab_size": 12, "train.batch_size": 2, "train.micro_batch_size": 1, "train.steps": 6}
    for workers in (1, 3):
        train(tiny(tmp_path / str(workers), changes=changes | {"workers": workers, "validation.tokens": 999}), **own)
    assert outcome(tmp_path / "3") == outcome(tmp_path / "1")
    lines = metrics(tmp_path / "3")
    assert sum("skipped" in line for line in lines) == 2 and math.isfinite(lines[-1]["val_loss"])
    assert lines[-1]["val_tokens"] == sum(len(row) - 1 for row in rows)


def test_float_sums_keep_the_data_order_and_workers_listen_on_loopback_only(
    tmp_path, corpus, finished_run, new_children
):
    addresses = set()

    def look(context):
        for process in [psutil.Process(), *new_children()]:
            addresses.update(c.laddr.ip for c in process.net_connections("tcp") if c.status == "LISTEN")

    train(tiny(tmp_path / "run", corpus, {"train.exact": False, "workers": 2}), callbacks=[look])
    for key in ("loss", "grad_norm"):
        ours, exact = ([line[key] for line in metrics(run)] for run in (tmp_path / "run", finished_run))
        assert ours == pytest.approx(exact, rel=1e-3)
    assert addresses == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, r"(?s)Worker 1 failed.*ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), 9), "killed by SIGKILL. If memory ran out"),
        pytest.param(lambda: os.kill(os.getpid(), signal.SIGALRM), "killed by SIGALRM. Run", marks=pytest.mark.slow),
        pytest.param(lambda: os._exit(2), "Worker 1 exited with status 2. Run", marks=pytest.mark.slow),
        pytest.param(lambda: torch.empty(1 << 60), "^Worker 1 failed: Out of memory on cpu.*$", marks=pytest.mark.slow),
    ],
)
def test_a_helpers_death_is_raised_with_its_real_cause(tmp_path, corpus, fault, message, new_children):
    leader = os.getpid()

    def objective(model, batch):
        return model(batch.inputs)[0].sum(), 1 if os.getpid() == leader else fault()

    with pytest.raises(TokenloomError, match=message):
        train(tiny(tmp_path / "run", corpus, {"workers": 2}), objective=objective)
    assert not new_children()


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
def test_a_lack_of_memory_in_a_collective_is_not_a_lost_worker(monkeypatch, error):
    def all_reduce(tensor, group):
        raise error

    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    with pytest.raises(RuntimeError) as raised:
        Collectives(0, 2).barrier()
    assert raised.value is error


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
@pytest.mark.parametrize("part", ["objective", "optimizer"])
def test_a_lack_of_memory_is_one_line(tmp_path, corpus, part, allocate):
    """No address space is that large, so nothing is allocated."""
    with pytest.raises(TokenloomError, match=r"^Out of memory on cpu.*$"):
        train(tiny(tmp_path / "run", corpus), **{part: lambda *_: allocate(1 << 60)})


def test_a_killed_loader_process_is_one_line(tmp_path, corpus, new_children):
    def kill_loader(context):
        if context.step == 2:
            new_children().pop().kill()

    with pytest.raises(TokenloomError, match=r"^A loader process was killed by SIGKILL.*--loader.workers.*$"):
        train(tiny(tmp_path / "run", corpus, {"loader.workers": 1, "train.steps": 1000}), callbacks=[kill_loader])
    assert not new_children()


def test_an_error_in_a_loader_process_is_the_same_as_without_one(tmp_path):
    def message(workers):
        config = tiny(tmp_path / str(workers), changes={"model.vocab_size": 4, "loader.workers": workers})
        with pytest.raises(InputError) as raised:
            train(config, examples=[[1, 2, 9]] * 9)
        return str(raised.value)

    assert message(1) == message(0)


def test_workers_check_that_they_have_the_same_data(tmp_path):
    class Local:
        fingerprint = property(lambda self: os.getpid())

        def __len__(self):
            return 9

    with pytest.raises(InputError, match="Workers 0 and 1 have different data"):
        train(tiny(tmp_path / "run", changes={"model.vocab_size": 4, "workers": 2}), examples=Local())
