"""Joining the workers into a `torch.distributed` process group: gloo on CPUs, NCCL on GPUs."""

import contextlib
import datetime
import os
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from tokenloom.distributed.collectives import Collectives, reporting_lost_workers

# Others wait this long while worker 0 prepares the data. A worker that dies is noticed at once.
_TIMEOUT = datetime.timedelta(days=1)
_JOIN_TIMEOUT = datetime.timedelta(minutes=1)


@contextlib.contextmanager
def local_group(rendezvous: Path, rank: int, world_size: int, device: torch.device) -> Iterator[Collectives]:
    """Workers on one machine. They meet in a file, and listen on the loopback interface alone."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    # Rank 0 joins last, so it need not wait long. It would otherwise hang if a worker died just now.
    timeout = _TIMEOUT if rank else _JOIN_TIMEOUT
    with (
        _environment(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback),
        _joined(dist.FileStore(str(rendezvous), world_size), rank, world_size, device, timeout) as collectives,
    ):
        yield collectives


@contextlib.contextmanager
def torchrun_group(device: torch.device) -> Iterator[Collectives]:
    """Workers that torchrun started, or the group that the caller has already made."""
    if dist.is_initialized():
        yield Collectives(dist.get_rank(), dist.get_world_size())
        return
    with reporting_lost_workers():
        store, rank, world_size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(_name_this_attempt(store, rank, world_size), store)
    with _joined(store, rank, world_size, device, _TIMEOUT) as collectives:
        yield collectives


def _name_this_attempt(store: dist.Store, rank: int, world_size: int) -> str:
    """A name that all living workers share, and that no earlier attempt has used.

    torchrun may keep its store over a restart, with the addresses of dead workers in it, and its
    count of restarts can differ between machines. So each worker asks under a new random key.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"tokenloom/asks/{rank}", name)
        name = store.get(f"tokenloom/answer/{name}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    for other in range(1, world_size):
        while not store.check([f"{name}/heard/{other}"]):
            store.set(f"tokenloom/answer/{store.get(f'tokenloom/asks/{other}').decode()}", name)
            time.sleep(0.005)
    return name


@contextlib.contextmanager
def _joined(
    store: dist.Store, rank: int, world_size: int, device: torch.device, timeout: datetime.timedelta
) -> Iterator[Collectives]:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    hook = sys.excepthook  # PyTorch wraps it, and would leave it wrapped.
    with reporting_lost_workers():
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    try:
        dist.group.WORLD.set_timeout(_TIMEOUT)  # type: ignore[union-attr]
        yield Collectives(rank, world_size)
    finally:
        sys.excepthook = hook
        dist.destroy_process_group()


def abort_collectives() -> None:
    """Make this rank's pending collectives fail, from another thread. NCCL would wait for a dead rank forever."""
    if dist.group.WORLD is not None:
        dist.group.WORLD.abort()


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
