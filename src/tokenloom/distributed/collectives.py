"""Every collective operation of a run. All ranks must call each one together."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tokenloom.core.errors import WorkerLost
from tokenloom.core.resources import is_out_of_memory
from tokenloom.distributed.watchdog import Watchdog

T = TypeVar("T")


@dataclass(frozen=True)
class Collectives:
    """One rank's handle on the process group. A single worker needs no group, and its collectives do nothing."""

    rank: int = 0
    world_size: int = 1
    watchdog: Watchdog = field(default_factory=Watchdog)

    def merge_disjoint(self, slots: Tensor) -> list[Any]:
        """All-reduce a tensor in which each entry is non-zero on at most one rank, and copy it to the host.

        Adding zeros is exact, so every worker gets the same bits whatever the order of the sum.
        """
        if self.world_size > 1:
            self._run(partial(dist.all_reduce, slots), slots.device)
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
            self._run(partial(dist.all_gather_object, values, value))
        return values

    def gather(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Gather the CPU tensors of all workers on rank 0. The other ranks get their own back."""
        layouts = self.all_gather([(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()])
        if self.rank:
            for tensor in tensors.values():
                self._run(partial(dist.send, tensor, 0))
            return tensors
        tensors = dict(tensors)
        for rank, layout in enumerate(layouts[1:], start=1):
            for name, shape, dtype in layout:
                tensors[name] = torch.empty(shape, dtype=dtype)
                self._run(partial(dist.recv, tensors[name], rank))
        return tensors

    def _for_each_owner(self, collective: Any, shards: Sequence[Tensor]) -> None:
        def for_each() -> None:
            for work in [collective(s, owner, async_op=True) for owner, s in enumerate(shards) if s.numel()]:
                work.wait()

        if self.world_size > 1:
            self._run(for_each, shards[0].device)

    def _run(self, collective: Callable[[], object], device: torch.device | None = None) -> None:
        """Run a collective on tensors of `device` to its end, under the watchdog."""
        stream = torch.cuda.current_stream(device) if device and device.type == "cuda" else None

        def run() -> None:
            with reporting_lost_workers():
                if stream:  # The watchdog's thread has a current device and stream of its own.
                    torch.cuda.set_device(stream.device)
                    torch.cuda.set_stream(stream)
                collective()
                if stream:  # NCCL only queues the work. The host would otherwise block later, where nothing watches.
                    stream.synchronize()

        self.watchdog.wait(run)


@contextlib.contextmanager
def reporting_lost_workers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        cause = re.sub(r"^\[.*?\] ", "", str(error)).split(". ")[0]  # Without gloo's source line and advice.
        raise WorkerLost(f"Lost contact with another worker: {cause}. Run the same command to resume.") from error
