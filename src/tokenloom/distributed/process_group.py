"""Joining the workers into a `torch.distributed` process group: gloo on CPUs, NCCL on GPUs."""

import contextlib
import datetime
import os
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tokenloom.distributed.collectives import Collectives, connected

# Others wait this long while worker 0 prepares the data. A worker that dies is noticed at once.
_TIMEOUT = datetime.timedelta(days=1)


@contextlib.contextmanager
def local_team(rendezvous: Path, rank: int, size: int, device: torch.device) -> Iterator[Collectives]:
    """Workers on one machine. They meet in a file, and listen on the loopback interface alone."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback),
        _joined(dist.FileStore(str(rendezvous), size), rank, size, device) as collectives,
    ):
        yield collectives


@contextlib.contextmanager
def torchrun_team(device: torch.device) -> Iterator[Collectives]:
    """Workers that torchrun started, or the group that the caller has already made."""
    if dist.is_initialized():
        yield Collectives(dist.get_rank(), dist.get_world_size())
        return
    with connected():
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(_name_this_attempt(store, rank, size), store)
    with _joined(store, rank, size, device) as collectives:
        yield collectives


def _name_this_attempt(store: dist.Store, rank: int, size: int) -> str:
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
    for other in range(1, size):
        while not store.check([f"{name}/heard/{other}"]):
            store.set(f"tokenloom/answer/{store.get(f'tokenloom/asks/{other}').decode()}", name)
            time.sleep(0.005)
    return name


@contextlib.contextmanager
def _joined(store: dist.Store, rank: int, size: int, device: torch.device) -> Iterator[Collectives]:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    hook = sys.excepthook  # PyTorch wraps it, and would leave it wrapped.
    with connected():
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    try:
        yield Collectives(rank, size)
    finally:
        sys.excepthook = hook
        dist.destroy_process_group()
