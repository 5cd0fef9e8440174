"""ZeRO-1: each rank keeps the optimizer state of its own tensors, updates them, and all-gathers the weights.

Tensors are sharded whole, because Muon needs whole matrices, and so that an update has the same bits on any rank.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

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

    def buffers(self, dtype: torch.dtype) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
        """An uninitialized flat buffer for each rank's shard, and each parameter's view into its buffer."""
        flats: list[Tensor] = []
        views: dict[Tensor, Tensor] = {}
        for shard in self._by_rank:
            flats.append(torch.empty(_numel(shard), dtype=dtype, device=self.device))
            pieces = flats[-1].split_with_sizes([p.numel() for p in shard])
            views |= {p: piece.view(p.shape) for p, piece in zip(shard, pieces, strict=True)}
        return flats, views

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
        dtypes = {p.dtype for p in self.parameters}
        flats, views = self.buffers(dtypes.pop() if len(dtypes) == 1 else torch.float64)
        for p in self.owned:
            views.pop(p).copy_(p)
        self.collectives.all_gather_shards(flats)
        for p, view in views.items():
            p.copy_(view)


def _numel(parameters: Sequence[Tensor]) -> int:
    return sum(p.numel() for p in parameters)
