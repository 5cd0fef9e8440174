"""ZeRO-1: each rank keeps the optimizer state of its own tensors, updates them, and all-gathers the weights.

Tensors are sharded whole, because Muon needs whole matrices, and so that an update has the same bits on any rank.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom.distributed import shared_memory
from tokenloom.distributed.collectives import Collectives


class Shards:
    """The trainable parameters, divided among the ranks. The tensors of each of `units` stay together."""

    def __init__(self, units: Sequence[Sequence[Tensor]], collectives: Collectives) -> None:
        self.collectives = collectives
        self.parameters = [p for unit in units for p in unit]
        self.device = self.parameters[0].device
        self._by_rank: list[list[Tensor]] = [[] for _ in range(collectives.world_size)]
        for unit in sorted(units, key=_numel, reverse=True):  # Greedy balancing: the largest to the emptiest rank.
            min(self._by_rank, key=_numel).extend(unit)
        self.owned = self._by_rank[collectives.rank]
        dtypes = {p.dtype for p in self.parameters}
        self._weight_dtype = dtypes.pop() if len(dtypes) == 1 else torch.float64
        memories = self.share(self._weight_dtype)
        self._shared_weights = memories[0] if memories else None  # Memory that is never written takes no room.

    def buffers(self, dtype: torch.dtype, memory: Tensor | None = None) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
        """A flat buffer for each rank's shard, and each parameter's view into it. They may be cut from `memory`."""
        sizes = list(map(_numel, self._by_rank))
        if memory is None:
            flats = [torch.empty(size, dtype=dtype, device=self.device) for size in sizes]
        else:
            flats = list(memory.split_with_sizes(sizes))
        views: dict[Tensor, Tensor] = {}
        for shard, flat in zip(self._by_rank, flats, strict=True):
            pieces = flat.split_with_sizes([p.numel() for p in shard])
            views |= {p: piece.view(p.shape) for p, piece in zip(shard, pieces, strict=True)}
        return flats, views

    def share(self, dtype: torch.dtype) -> list[Tensor] | None:
        """A collective: memory for each rank's `buffers`, if the ranks are CPU workers that can read one another's."""
        if self.collectives.world_size == 1 or self.device.type != "cpu":
            return None
        return shared_memory.share(self.collectives, _numel(self.parameters), dtype)

    def buckets(self, flats: Sequence[Tensor], size: int) -> list[tuple[list[Tensor], Tensor]]:
        """Runs of parameters, each with its part of `buffers`. A run has at most `size` entries, or is one tensor."""
        buckets: list[tuple[list[Tensor], Tensor]] = []
        for shard, flat in zip(self._by_rank, flats, strict=True):
            runs: list[list[Tensor]] = []
            for p in shard:
                if not runs or _numel(runs[-1]) + p.numel() > size:
                    runs.append([])
                runs[-1].append(p)
            buckets += zip(runs, flat.split_with_sizes([_numel(run) for run in runs]), strict=True)
        return buckets

    @torch.no_grad()
    def all_gather_weights(self) -> None:
        """Send the tensors that this rank has updated to the others, and receive theirs."""
        if self.collectives.world_size == 1:
            return
        flats, views = self.buffers(self._weight_dtype, self._shared_weights)
        for p in self.owned:
            views.pop(p).copy_(p)
        if self._shared_weights is None:
            self.collectives.all_gather_shards(flats)
        else:  # The next step's reduction keeps any rank from writing there again before all have read.
            self.collectives.barrier()
        for p, view in views.items():
            p.copy_(view)


def _numel(parameters: Sequence[Tensor]) -> int:
    return sum(p.numel() for p in parameters)
