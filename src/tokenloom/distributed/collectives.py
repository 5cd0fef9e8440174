"""Every collective operation of a run. All ranks must call each one together."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tokenloom.core.errors import WorkerLost

T = TypeVar("T")


@dataclass(frozen=True)
class Collectives:
    """One rank's handle on the process group. A single worker needs no group, and its collectives do nothing."""

    rank: int = 0
    world_size: int = 1

    def merge_disjoint(self, slots: Tensor) -> list[Any]:
        """All-reduce a tensor in which each entry is non-zero on at most one rank, and copy it to the host.

        Adding zeros is exact, so every worker gets the same bits whatever the order of the sum.
        """
        if self.world_size > 1:
            with reporting_lost_workers():
                dist.all_reduce(slots)
        return slots.tolist()

    def any(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any worker. Clocks and signals differ between them, but decisions must not."""
        return [
            bool(flag) for flag in (self.merge_disjoint(torch.tensor(flags).int()) if self.world_size > 1 else flags)
        ]

    def barrier(self) -> None:
        self.any(False)

    def reduce_to_owners(self, shards: Sequence[Tensor]) -> None:
        """Leave on rank i the sum of shards[i] over all ranks. Its other shards are then undefined."""
        self._for_each_owner(dist.reduce, shards)

    def broadcast_from_owners(self, shards: Sequence[Tensor]) -> None:
        """Overwrite shards[i] everywhere with that of rank i."""
        self._for_each_owner(dist.broadcast, shards)

    def all_gather(self, value: T) -> list[T]:
        """A small Python value from each worker, by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with reporting_lost_workers():
                dist.all_gather_object(values, value)
        return values

    def gather(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Gather the CPU tensors of all workers on rank 0. The other ranks get their own back."""
        layouts = self.all_gather([(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()])
        with reporting_lost_workers():
            if self.rank:
                for tensor in tensors.values():
                    dist.send(tensor, 0)
                return tensors
            tensors = dict(tensors)
            for rank, layout in enumerate(layouts[1:], start=1):
                for name, shape, dtype in layout:
                    tensors[name] = torch.empty(shape, dtype=dtype)
                    dist.recv(tensors[name], rank)  # It is sent right after the all-gather, so the wait is short.
        return tensors

    def _for_each_owner(self, collective: Any, shards: Sequence[Tensor]) -> None:
        if self.world_size > 1:
            with reporting_lost_workers():
                for work in [collective(s, owner, async_op=True) for owner, s in enumerate(shards) if s.numel()]:
                    work.wait()


@contextlib.contextmanager
def reporting_lost_workers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = re.sub(r"^\[.*?\] ", "", str(error)).split(". ")[0]  # Without gloo's source line and advice.
        raise WorkerLost(f"Lost contact with another worker: {cause}. Run the same command to resume.") from error
