"""Summing a step's gradients so that the sum does not depend on who computed which part.

Float addition is not associative, but integer addition is. So each micro-batch's gradient is
scaled and cut to 64-bit integers, and those are added, on each worker and then across them.

Each tensor has one owner, which alone receives its sum, keeps its optimizer state and updates it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.distributed.collectives import Collectives

# Gradients are those of the summed loss, so once divided by the count of tokens they resolve
# 1e-9 / count, far below AdamW's epsilon. The sum of a step may reach 2^32 in any entry.
_SCALE = 2.0**30
_LIMIT = 2.0**62


@dataclass(frozen=True)
class Totals:
    """Of a whole step, and the same on every worker."""

    loss: float
    count: float
    norm: float
    sums: tuple[float, ...] = ()  # The objective's further ones.

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


class Gradients:
    """For each step: `begin`, `add` for each own micro-batch, `reduce`, `publish`, `share_weights`."""

    def __init__(self, units: Sequence[Sequence[Tensor]], collectives: Collectives, exact: bool) -> None:
        self._collectives, self._exact = collectives, exact
        self._scale = _SCALE if exact else 1.0
        self._params = [p for unit in units for p in unit]
        self._shares = _deal(units, collectives.size)
        self.owned = self._shares[collectives.rank]
        self._device = self._params[0].device
        dtype = torch.int64 if exact else torch.float32
        self._sums = [torch.zeros(_count(share), dtype=dtype, device=self._device) for share in self._shares]
        self._sum_of = {
            p: view for share, flat in zip(self._shares, self._sums, strict=True) for p, view in _views(share, flat)
        }
        slot = {p: index for index, p in enumerate(self._params)}
        self._owned_slots = torch.tensor([slot[p] for p in self.owned], dtype=torch.int64, device=self._device)

    def begin(self, micro_batches: int, sums: int = 0) -> None:
        for flat in self._sums:
            flat.zero_()
        for p in self._params:
            p.grad = None
        # The loss, the count, the largest gradient entry and further sums of each micro-batch, wherever it is computed.
        self._tallies = torch.zeros(micro_batches, 3 + sums, device=self._device)

    def add(self, number: int, loss: Tensor, count: Tensor | int, *sums: Tensor) -> None:
        """Backpropagate the summed loss of one micro-batch."""
        if loss.requires_grad:
            (loss * self._scale).backward()  # A power of two: it changes only the exponents.
        self._tallies[number, 0], self._tallies[number, 1] = loss.detach(), count
        for place, value in enumerate(sums, start=3):
            self._tallies[number, place] = value.detach()
        grads = [p.grad.to_dense() for p in self._params if p.grad is not None]
        if self._exact and grads:
            # NaN, infinity and overflow all convert to one integer, and two of those add up to zero,
            # so they must be caught here. `aminmax` and `max` both pass NaN on.
            self._tallies[number, 2] = torch.stack([end for g in grads for end in g.aminmax()]).abs().max()
            self._collect()

    def reduce(self) -> Totals:
        """Sum across the workers. The loss and the norm are those of the mean over the step."""
        self._collect()
        self._collectives.sum_to_owners(self._sums)
        norms = torch.zeros(len(self._params), device=self._device)
        self._grads = [self._sum_of[p].to(p.dtype).mul_(1 / self._scale) for p in self.owned]
        if self.owned:
            norms[self._owned_slots] = torch.stack([grad.norm().float() for grad in self._grads])
        # The step's one wait for the device. Python then adds the same numbers in the same way everywhere.
        values = self._collectives.combine(torch.cat([self._tallies.T.flatten(), norms]))
        size, columns = self._tallies.shape
        losses, counts, peaks, *more = (values[i * size : (i + 1) * size] for i in range(columns))
        if not all(map(math.isfinite, values)) or sum(peaks) >= _LIMIT:
            return Totals(math.nan, 0, math.nan)
        count, norm = math.fsum(counts), math.sqrt(math.fsum(value**2 for value in values[columns * size :]))
        return Totals(math.fsum(losses) / (count or 1), count, norm / (count or 1), tuple(map(math.fsum, more)))

    def publish(self, factor: float) -> None:
        """Put `factor` times the summed gradient into `.grad` of the owned parameters."""
        for p in reversed(self.owned):
            p.grad = self._grads.pop().mul_(factor)

    @torch.no_grad()
    def share_weights(self) -> None:
        """Send the tensors that this worker updated to the others, and take theirs."""
        if self._collectives.size == 1:
            return
        dtype = self._params[0].dtype if len({p.dtype for p in self._params}) == 1 else torch.float64
        flats = [torch.empty(_count(share), dtype=dtype, device=self._device) for share in self._shares]
        for p, view in _views(self.owned, flats[self._collectives.rank]):
            view.copy_(p)
        self._collectives.send_from_owners(flats)
        for share, flat in zip(self._shares, flats, strict=True):
            for p, view in _views(share, flat) if share is not self.owned else ():
                p.copy_(view)

    def _collect(self) -> None:
        for p, total in self._sum_of.items():
            if p.grad is not None:
                total += p.grad.to_dense().to(total.dtype)
                p.grad = None


def _deal(units: Sequence[Sequence[Tensor]], workers: int) -> list[list[Tensor]]:
    """Give each unit, the largest first, to the worker that has the least so far."""
    shares: list[list[Tensor]] = [[] for _ in range(workers)]
    for unit in sorted(units, key=_count, reverse=True):
        min(shares, key=_count).extend(unit)
    return shares


def _count(params: Sequence[Tensor]) -> int:
    return sum(p.numel() for p in params)


def _views(params: Sequence[Tensor], flat: Tensor) -> list[tuple[Tensor, Tensor]]:
    pieces = flat.split([p.numel() for p in params]) if params else ()
    return [(p, piece.view(p.shape)) for p, piece in zip(params, pieces, strict=True)]
