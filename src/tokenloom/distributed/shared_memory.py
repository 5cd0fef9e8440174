"""Memory that the CPU workers of one machine all map, so that exchanging a tensor takes a barrier and one pass.

It is an anonymous file of Linux, which no size of /dev/shm limits, and which a killed run cannot leave behind.
"""

import contextlib
import mmap
import os
from pathlib import Path

import torch
from torch import Tensor

from tokenloom.distributed.collectives import Collectives


def share(collectives: Collectives, numel: int, dtype: torch.dtype) -> list[Tensor] | None:
    """A collective: a new flat tensor for each rank, all of which every rank can read. None if one of them cannot."""
    size, descriptor, place = numel * dtype.itemsize, None, None
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, AttributeError):  # Other systems have no memfd_create.
            descriptor = os.memfd_create("tokenloom")
            stack.callback(os.close, descriptor)
            os.ftruncate(descriptor, size)
            place = _process_namespace()
        everyone = collectives.all_gather((place, f"/proc/{os.getpid()}/fd/{descriptor}"))
        tensors = None
        if place and all(each == place for each, _ in everyone):
            with contextlib.suppress(OSError):
                tensors = [_map(Path(path), size, dtype) for _, path in everyone]
        (failed,) = collectives.any(tensors is None)  # No rank closes its file before all have opened it.
    return None if failed else tensors


def _process_namespace() -> tuple[str, int]:
    """Processes for which this is the same know one another by the same ids."""
    return Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/pid").stat().st_ino


def _map(path: Path, size: int, dtype: torch.dtype) -> Tensor:
    with path.open("r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype)
