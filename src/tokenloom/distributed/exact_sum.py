"""Gradient accumulation and reduction whose result does not depend on which worker computed which micro-batch.

Float addition is not associative, but integer addition is. So each micro-batch's gradient is converted to 64-bit
fixed point, and the integers are added, first on each worker and then across them.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenloom.distributed.collectives import Collectives
from tokenloom.distributed.zero1 import Shards

# Gradients are those of the summed loss, so once divided by the count of tokens they resolve
# 1e-9 / count, far below AdamW's epsilon. The sum of a step may reach 2^32 in any entry.
_SCALE = 2.0**30
_LIMIT = 2.0**62


@dataclass(frozen=True)
class StepTotals:
    """What a whole step adds up to. It is the same on every worker."""

    loss: float
    """The mean loss."""
    count: float
    """What the loss is a mean over, such as the scored tokens."""
    grad_norm: float
    """The norm of the gradient of the mean loss."""
    terms: dict[str, float] = field(default_factory=dict)
    """The sum of each further term that the objective names."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class GradientSum:
    """For each step, call `begin`, `backward` for each of this worker's micro-batches, `reduce` and `set_grads`.

    Without `exact`, the gradients are summed as floats.
    """

    def __init__(self, shards: Shards, exact: bool) -> None:
        self._shards, self._exact = shards, exact
        self._scale = _SCALE if exact else 1.0
        self._buffers, self._sums = shards.buffers(torch.int64 if exact else torch.float32)
        slots = {p: index for index, p in enumerate(shards.parameters)}
        self._owned_slots = torch.tensor([slots[p] for p in shards.owned], dtype=torch.int64, device=shards.device)

    def begin(self, micro_batches: int) -> None:
        for buffer in self._buffers:
            buffer.zero_()
        for p in self._shards.parameters:
            p.grad = None
        # A row for each micro-batch: its loss, its count, its largest gradient entry, and its number of terms.
        self._tallies = torch.zeros(micro_batches, 4, device=self._shards.device)
        self._terms: dict[int, dict[str, Tensor]] = {}

    def backward(self, number: int, loss: Tensor, count: Tensor | int, terms: dict[str, Tensor]) -> None:
        """Backpropagate the summed loss of one micro-batch, and accumulate its gradient."""
        if loss.requires_grad:
            (loss * self._scale).backward()  # The scale is a power of two, so it changes only the exponents.
        self._tallies[number, 0], self._tallies[number, 1] = loss.detach(), count
        if terms:
            self._tallies[number, 3], self._terms[number] = len(terms), terms
        grads = [p.grad.to_dense() for p in self._shards.parameters if p.grad is not None]
        if self._exact and grads:
            # NaN, infinity and overflow all convert to one integer, and two of those add up to zero,
            # so they must be caught here. `aminmax` and `max` both pass NaN on.
            self._tallies[number, 2] = torch.stack([end for g in grads for end in g.aminmax()]).abs().max()
            self._accumulate()

    def reduce(self) -> StepTotals:
        """Sum across the workers. Each tensor's gradient arrives only at the rank that owns it."""
        shards = self._shards
        self._accumulate()
        shards.collectives.reduce_to_owners(self._buffers)
        self._grads = [self._sums[p].to(p.dtype).mul_(1 / self._scale) for p in shards.owned]
        norms = torch.zeros(len(shards.parameters), device=shards.device)
        if shards.owned:
            norms[self._owned_slots] = torch.stack([grad.norm().float() for grad in self._grads])
        # This is the step's one host sync. Python then adds the same numbers in the same order on every rank.
        values = shards.collectives.merge_disjoint(torch.cat([self._tallies.T.flatten(), norms]))
        rows, columns = self._tallies.shape
        losses, counts, peaks, named = (values[i * rows : (i + 1) * rows] for i in range(columns))
        if not all(map(math.isfinite, values)) or sum(peaks) >= _LIMIT:
            return StepTotals(math.nan, 0, math.nan)
        terms = sum_terms(self._terms, shards.collectives) if any(named) else {}
        count, norm = math.fsum(counts), math.sqrt(math.fsum(value**2 for value in values[columns * rows :]))
        return StepTotals(math.fsum(losses) / (count or 1), count, norm / (count or 1), terms)

    def set_grads(self, factor: float) -> None:
        """Put `factor` times the summed gradient into `.grad` of the parameters that this rank owns."""
        for p in reversed(self._shards.owned):
            p.grad = self._grads.pop().mul_(factor)

    def _accumulate(self) -> None:
        for p, total in self._sums.items():
            if p.grad is not None:
                total += p.grad.to_dense().to(total.dtype)
                p.grad = None


def sum_terms(own: dict[int, dict[str, Tensor]], collectives: Collectives) -> dict[str, float]:
    """A collective: the sum of each named term over all micro-batches, given this worker's by their number.

    A worker that has no micro-batch does not know the names, so they travel with the values.
    """
    values = {number: {name: term.item() for name, term in terms.items()} for number, terms in own.items()}
    by_name = defaultdict(list)
    for _, terms in sorted(item for each in collectives.all_gather(values) for item in each.items()):
        for name, value in terms.items():
            by_name[name].append(value)
    return {name: math.fsum(each) if all(map(math.isfinite, each)) else math.nan for name, each in by_name.items()}
