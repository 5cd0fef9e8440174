"""Gradient accumulation and reduction whose result does not depend on which worker computed which micro-batch.

Float addition is not associative, but integer addition is. So each micro-batch's gradient is converted to 64-bit
fixed point, and the integers are added, first on each worker and then across them.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tokenloom.distributed.collectives import Collectives
from tokenloom.distributed.zero1 import Shards

# Gradients are those of the summed loss, so once divided by the count of tokens they resolve
# 1e-9 / count, far below AdamW's epsilon. The sum of a step may reach 2^32 in any entry.
_SCALE = 2.0**30
_LIMIT = 2.0**32
# Small gradients are joined up to the first number of entries, and large ones are converted in pieces of the second.
# On a GPU that keeps the kernel launches few. On a CPU it keeps each piece in the cache.
_BUCKET_ON_CPU = 1 << 13, 1 << 18
_BUCKET_ON_GPU = 1 << 24, 1 << 24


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
    """For each step, call `begin`, `backward` for each of this worker's micro-batches, `reduce` and `set_grads`."""

    def __init__(self, shards: Shards, exact: bool, fused: bool = False) -> None:
        """With `fused`, the parameters are float32 on a CPU, and a compiled kernel is worth its start-up time."""
        self._shards, self._exact, self._fused = shards, exact, fused
        self._scale = _SCALE if exact else 1.0
        dtype = torch.int64 if exact else torch.float32
        rank = shards.collectives.rank
        memories = shards.share(dtype) or []
        self._buffers, self._sums = shards.buffers(dtype, memories.pop(rank) if memories else None)
        self._peer_sums = [shards.buffers(dtype, memory)[0][rank] for memory in memories]
        """This rank's shard of each other rank's sum, if their memory is shared."""
        joined, self._piece = _BUCKET_ON_CPU if shards.device.type == "cpu" else _BUCKET_ON_GPU
        self._buckets = [(run, totals.split(self._piece)) for run, totals in shards.buckets(self._buffers, joined)]
        slots = {p: index for index, p in enumerate(shards.parameters)}
        self._owned_slots = torch.tensor([slots[p] for p in shards.owned], dtype=torch.int64, device=shards.device)

    def begin(self, micro_batches: int) -> None:
        # A bucket's first gradient overwrites it, which saves a pass to zero it and a pass to add.
        self._unwritten = set(range(len(self._buckets)))
        for p in self._shards.parameters:
            p.grad = None
        # A row for each micro-batch: its loss, its count, its largest gradient entry, and its number of terms.
        self._tallies = torch.zeros(micro_batches, 4, device=self._shards.device)
        self._terms: dict[int, dict[str, Tensor]] = {}

    def backward(self, number: int, loss: Tensor, count: Tensor | int, terms: dict[str, Tensor]) -> None:
        """Backpropagate the summed loss of one micro-batch, and accumulate its gradient."""
        if loss.requires_grad:
            loss.backward()
        self._tallies[number, 0], self._tallies[number, 1] = loss.detach(), count
        if terms:
            self._tallies[number, 3], self._terms[number] = len(terms), terms
        if self._exact and (ends := self._accumulate_fused() if self._fused else self._accumulate()):
            # NaN, infinity and overflow all convert to one integer, and two of those add up to zero,
            # so they must be caught here. `amin`, `amax` and `max` all pass NaN on.
            self._tallies[number, 2] = torch.stack(ends).abs().max()

    def reduce(self) -> StepTotals:
        """Sum across the workers. Each tensor's gradient arrives only at the rank that owns it."""
        shards = self._shards
        self._accumulate()  # Without `exact`, autograd has summed this worker's micro-batches in `.grad`.
        for index in self._unwritten:
            for total in self._buckets[index][1]:
                total.zero_()
        self._reduce_scatter()
        self._grads = [self._sums[p].to(_wide(p.dtype)).mul_(1 / self._scale).to(p.dtype) for p in shards.owned]
        norms = torch.zeros(len(shards.parameters), device=shards.device)
        if shards.owned:
            norms[self._owned_slots] = torch.stack([grad.norm().float() for grad in self._grads])
        # These are the only numbers that go to the host. Python adds the same numbers in the same order on every rank.
        values = shards.collectives.merge_disjoint(torch.cat([self._tallies.T.flatten(), norms]))
        rows, columns = self._tallies.shape
        losses, counts, peaks, named = (values[i * rows : (i + 1) * rows] for i in range(columns))
        if not all(map(math.isfinite, values)) or sum(peaks) >= _LIMIT:
            return StepTotals(math.nan, 0, math.nan)
        terms = sum_terms(self._terms, shards.collectives) if any(named) else {}
        count = math.fsum(counts)
        norm = math.sqrt(math.fsum(value**2 for value in values[columns * rows :]))
        return StepTotals(math.fsum(losses) / (count or 1), count, norm / (count or 1), terms)

    def set_grads(self, factor: float) -> None:
        """Put `factor` times the summed gradient into `.grad` of the parameters that this rank owns."""
        for p in reversed(self._shards.owned):
            p.grad = self._grads.pop().mul_(factor)

    def _reduce_scatter(self) -> None:
        collectives = self._shards.collectives
        if not self._peer_sums:
            collectives.reduce_scatter(self._buffers)
            return
        collectives.barrier()  # The all-reduce of the norms keeps the others from overwriting what is read here.
        for peer in self._peer_sums:
            self._buffers[collectives.rank] += peer

    def _accumulate_fused(self) -> list[Tensor]:
        from tokenloom.distributed.fixed_point import add_as_integers

        peaks = []
        for index, (parameters, _) in enumerate(self._buckets):
            for p in parameters:
                grad = _take_gradients([p]).numpy()
                total = self._sums[p].numpy().ravel()
                peaks.append(add_as_integers(grad, np.float32(_SCALE), total, index in self._unwritten))
        self._unwritten.clear()
        return [torch.tensor(np.max(peaks))]

    def _accumulate(self) -> list[Tensor]:
        """Move each `.grad` into the sum, a bucket at a time. With `exact`, returns the extremes of each bucket."""
        ends: list[Tensor] = []
        for index, (parameters, totals) in enumerate(self._buckets):
            if all(p.grad is None for p in parameters):
                continue
            for piece, total in zip(_take_gradients(parameters).split(self._piece), totals, strict=True):
                if self._exact:
                    ends += piece.amin(), piece.amax()
                    # Scaling the loss instead would overflow any float16 in the backward pass.
                    piece = piece.to(_wide(piece.dtype)) * _SCALE
                if index in self._unwritten:
                    total.copy_(piece)
                else:
                    total += piece.to(total.dtype)
            self._unwritten.discard(index)
        return ends


def _take_gradients(parameters: list[Tensor]) -> Tensor:
    """The gradients as one flat tensor. The parameters let go of them."""
    grads = [p.new_zeros(p.numel()) if p.grad is None else p.grad.to_dense().flatten() for p in parameters]
    for p in parameters:
        p.grad = None
    return torch.cat(grads) if len(grads) > 1 else grads[0]


def _wide(dtype: torch.dtype) -> torch.dtype:
    """A dtype whose range holds the scaled values of this one."""
    return torch.float32 if dtype == torch.float16 else dtype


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
