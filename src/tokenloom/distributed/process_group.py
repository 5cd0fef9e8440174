"""Joining the workers into a `torch.distributed` process group: gloo on CPUs, NCCL on GPUs."""

import contextlib
import datetime
import os
import sys
import time
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from tokenloom.distributed.collectives import Collectives, reporting_lost_workers
from tokenloom.distributed.watchdog import Watchdog, abort_collectives, minutes_to_start

# The watchdog ends a wait. The backend's own limit must outlast the preparing of data, and a suspended job.
_TIMEOUT = datetime.timedelta(days=14)
_JOIN_TIMEOUT = datetime.timedelta(minutes=1)


@contextlib.contextmanager
def local_group(
    rendezvous: Path, rank: int, world_size: int, device: torch.device, watchdog: Watchdog
) -> Iterator[Collectives]:
    """Workers on one machine. They meet in a file, and listen on the loopback interface alone."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    # Rank 0 joins last, so it need not wait long. It would otherwise hang if a worker died just now.
    timeout = _TIMEOUT if rank else _JOIN_TIMEOUT
    with _environment(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback):
        _join(dist.FileStore(str(rendezvous), world_size), rank, world_size, device, timeout)
        with _destroying(), _watched(watchdog) as collectives:
            yield collectives


@contextlib.contextmanager
def torchrun_group(device: torch.device, minutes: float | None) -> Iterator[Collectives]:
    """Workers that torchrun started, or the group that the caller has already made."""
    with contextlib.ExitStack() as stack:
        host_group = None
        if dist.is_initialized():
            host_group = stack.enter_context(_side_group())
        else:
            Watchdog(minutes_to_start(minutes)).wait(partial(_join_torchrun, device))
            stack.enter_context(_destroying())
        yield stack.enter_context(_watched(Watchdog(minutes, host_group=host_group), host_group))


@contextlib.contextmanager
def _side_group() -> Iterator[dist.ProcessGroup]:
    """A gloo group beside the caller's, which may have NCCL alone and so take no CPU tensors."""
    with reporting_lost_workers():  # Until all have come, PyTorch's default timeout applies.
        group = dist.new_group(backend="gloo")
    group.set_timeout(_TIMEOUT)
    try:
        yield group
    finally:
        dist.destroy_process_group(group)


def _join_torchrun(device: torch.device) -> None:
    with reporting_lost_workers():
        store, rank, world_size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(_name_this_attempt(store, rank, world_size), store)
    _join(store, rank, world_size, device, _TIMEOUT)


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


def _join(store: dist.Store, rank: int, world_size: int, device: torch.device, timeout: datetime.timedelta) -> None:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    hook = sys.excepthook  # PyTorch wraps it, and would leave it wrapped.
    with reporting_lost_workers():
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    sys.excepthook = hook
    dist.group.WORLD.set_timeout(_TIMEOUT)  # type: ignore[union-attr]


@contextlib.contextmanager
def _destroying() -> Iterator[None]:
    try:
        yield
    except BaseException:
        abort_collectives()  # NCCL's orderly shutdown would wait for a rank that is dead or frozen.
        raise
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _watched(watchdog: Watchdog, host_group: dist.ProcessGroup | None = None) -> Iterator[Collectives]:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    with watchdog.beating(dist.group.WORLD.get_group_store(), rank, world_size):  # type: ignore[union-attr]
        yield Collectives(rank, world_size, watchdog, host_group)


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
