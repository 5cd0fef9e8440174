"""The workers of a run, as one of them sees the others. Every collective is in this file."""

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
    """A collectives of one needs no process group, and its collectives do nothing."""

    rank: int = 0
    size: int = 1

    def combine(self, slots: Tensor) -> list[Any]:
        """Merge a tensor in which each entry is non-zero on at most one worker.

        Adding zeros is exact, so every worker gets the same bits whatever the order of the sum.
        """
        if self.size > 1:
            with connected():
                dist.all_reduce(slots)
        return slots.tolist()

    def any(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any worker. Clocks and signals differ; decisions must not."""
        return [bool(flag) for flag in (self.combine(torch.tensor(flags).int()) if self.size > 1 else flags)]

    def sum_to_owners(self, shares: Sequence[Tensor]) -> None:
        """Leave on worker i the sum over all workers of shares[i]. Its other shares are then scrap."""
        self._for_each_owner(dist.reduce, shares)

    def send_from_owners(self, shares: Sequence[Tensor]) -> None:
        """Overwrite shares[i] everywhere with worker i's."""
        self._for_each_owner(dist.broadcast, shares)

    def exchange(self, value: T) -> list[T]:
        """Each worker's small Python value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            with connected():
                dist.all_gather_object(values, value)
        return values

    def gather(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """On worker 0, the CPU tensors of all workers. The others get their own back."""
        layouts = self.exchange([(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()])
        with connected():
            if self.rank:
                for tensor in tensors.values():
                    dist.send(tensor, 0)
                return tensors
            tensors = dict(tensors)
            for rank, layout in enumerate(layouts[1:], start=1):
                for name, shape, dtype in layout:
                    tensors[name] = torch.empty(shape, dtype=dtype)
                    dist.recv(tensors[name], rank)
        return tensors

    def _for_each_owner(self, collective: Any, shares: Sequence[Tensor]) -> None:
        if self.size > 1:
            with connected():
                for work in [collective(s, owner, async_op=True) for owner, s in enumerate(shares) if s.numel()]:
                    work.wait()


@contextlib.contextmanager
def connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = re.sub(r"^\[.*?\] ", "", str(error)).split(". ")[0]  # Without gloo's source line and advice.
        raise WorkerLost(f"Lost contact with another worker: {cause}. Run the same command to resume.") from error
