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

# The bytes that one reduce-scatter or all-gather carries. The backend stages a copy of that size.
_BUCKET_BYTES = 1 << 27
# gloo's reduce-scatter is an all-reduce, and its all-gather copies twice. One call for each owner is faster there.
_UNBUCKETED_DEVICES = {"cpu"}


@dataclass(frozen=True)
class Collectives:
    """One rank's handle on the process group. A single worker needs no group, and its collectives do nothing."""

    rank: int = 0
    world_size: int = 1
    watchdog: Watchdog = field(default_factory=Watchdog)
    host_group: dist.ProcessGroup | None = None
    """The group that carries CPU tensors and Python values, if that is not the default group."""

    def merge_disjoint(self, slots: Tensor) -> list[Any]:
        """All-reduce a tensor in which each entry is non-zero on at most one rank, and copy it to the host.

        Adding zeros is exact, so every worker gets the same bits whatever the order of the sum.
        """
        if self.world_size > 1:
            self._run(partial(dist.all_reduce, slots, group=self._group(slots)), slots.device)
        return slots.tolist()

    def any(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any worker. Clocks and signals differ between them, but decisions must not."""
        return [
            bool(flag) for flag in (self.merge_disjoint(torch.tensor(flags).int()) if self.world_size > 1 else flags)
        ]

    def barrier(self) -> None:
        self.any(False)

    def reduce_scatter(self, shards: Sequence[Tensor]) -> None:
        """Leave on rank i the sum of the flat shards[i] over all ranks. Its other shards are then undefined."""

        def reduce_bucket(pieces: list[Tensor], **options: Any) -> Any:
            return dist.reduce_scatter(pieces[self.rank], pieces, **options)

        self._in_buckets(shards, reduce_bucket, dist.reduce)

    def all_gather_shards(self, shards: Sequence[Tensor]) -> None:
        """Overwrite the flat shards[i] everywhere with that of rank i."""

        def gather_bucket(pieces: list[Tensor], **options: Any) -> Any:
            return dist.all_gather(pieces, pieces[self.rank], **options)

        self._in_buckets(shards, gather_bucket, dist.broadcast)

    def broadcast(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        """Overwrite each tensor with that of rank 0."""

        def broadcast_all() -> None:
            for tensor in tensors:
                dist.broadcast(tensor, 0, group=self._group(tensor))

        if self.world_size > 1:
            self._run(broadcast_all, device)

    def all_gather(self, value: T) -> list[T]:
        """A small Python value from each worker, by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            self._run(partial(dist.all_gather_object, values, value, group=self.host_group))
        return values

    def gather(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Gather the CPU tensors of all workers on rank 0. The other ranks get their own back."""
        layouts = self.all_gather([(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()])
        if self.rank:
            for tensor in tensors.values():
                self._run(partial(dist.send, tensor, 0, group=self.host_group))
            return tensors
        tensors = dict(tensors)
        for rank, layout in enumerate(layouts[1:], start=1):
            for name, shape, dtype in layout:
                tensors[name] = torch.empty(shape, dtype=dtype)
                self._run(partial(dist.recv, tensors[name], rank, group=self.host_group))
        return tensors

    def _in_buckets(self, shards: Sequence[Tensor], for_all: Callable[..., Any], for_one: Callable[..., Any]) -> None:
        """Call `for_all` on buckets that have an equal piece of each shard, and `for_one` on the rest of each shard.

        Shards hold whole tensors, so their lengths differ. Padding them could multiply the memory and the traffic.
        """
        first = shards[0]
        common = 0 if first.device.type in _UNBUCKETED_DEVICES else min(map(len, shards))
        size = _BUCKET_BYTES // first.element_size() // self.world_size
        options = {"group": self._group(first), "async_op": True}

        def exchange() -> None:
            for start in range(0, common, size):
                # On a GPU, `wait` only orders the streams. It lets the backend reuse its staging memory.
                for_all([shard[start : min(start + size, common)] for shard in shards], **options).wait()
            rests = {owner: shard[common:] for owner, shard in enumerate(shards) if len(shard) > common}
            for work in [for_one(rest, owner, **options) for owner, rest in rests.items()]:
                work.wait()

        if self.world_size > 1:
            self._run(exchange, first.device)

    def _group(self, tensor: Tensor) -> dist.ProcessGroup | None:
        return self.host_group if tensor.is_cpu else None

    def _run(self, collective: Callable[[], object], device: torch.device | None = None) -> None:
        """Run collectives on tensors of `device` to their end, under the watchdog. They share one host sync."""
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
