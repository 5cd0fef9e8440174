"""The one interface between the trainer and the way that gradients, weights and optimizer state are spread over ranks.

Today that way is ZeRO-1 with an exact gradient sum. Sharded weights would be another class with these methods.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tokenloom.checkpoint.tensors import Optimizer, Tensors, copy_optimizer, load_optimizer
from tokenloom.distributed.collectives import Collectives
from tokenloom.distributed.exact_sum import GradientSum, StepTotals
from tokenloom.distributed.zero1 import Shards


class DataParallel:
    """For each step, call `begin`, `backward` for each of this worker's micro-batches, `reduce` and `update`.

    The optimizer updates the tensors of each of `units` together. Without `exact`, gradients are summed as floats.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        units: Sequence[Sequence[Tensor]],
        collectives: Collectives,
        exact: bool,
        fused: bool,
    ) -> None:
        self._model, self._optimizer, self._collectives = model, optimizer, collectives
        self._shards = Shards(units, collectives)
        self._gradients = GradientSum(self._shards, exact, fused)

    def begin(self, micro_batches: int) -> None:
        """Start a step that has this many micro-batches on all workers together."""
        self._gradients.begin(micro_batches)

    def backward(self, number: int, loss: Tensor, count: Tensor | int, terms: dict[str, Tensor]) -> None:
        """Backpropagate the summed loss of one micro-batch, and accumulate its gradient."""
        self._gradients.backward(number, loss, count, terms)

    def reduce(self) -> StepTotals:
        """A collective: sum the gradient and the loss across the workers."""
        return self._gradients.reduce()

    def update(self, factor: float) -> None:
        """A collective: step the optimizer on `factor` times the summed gradient, and give all ranks the result."""
        self._gradients.set_grads(factor)
        if self._shards.owned:
            self._optimizer.step()
        self._shards.all_gather_weights()

    def gather_optimizer(self, share: bool = False) -> tuple[Tensors, dict[str, Any]]:
        """A collective: the optimizer's state on the CPU, which is whole on rank 0. It is a copy unless `share`."""
        tensors, values = copy_optimizer(self._model, self._optimizer, share=share)
        return self._collectives.gather(tensors), values

    def load_optimizer(self, checkpoint: Path) -> None:
        """Load this rank's part of the optimizer's state, however many workers saved it."""
        load_optimizer(self._model, self._optimizer, checkpoint, only=self._shards.owned)

    def any(self, *flags: bool) -> list[bool]:
        """A collective: whether each flag is set on any worker."""
        return self._collectives.any(*flags)

    def bounded(self) -> contextlib.AbstractContextManager[None]:
        """Mark work that must end within the workers' timeout."""
        return self._collectives.watchdog.bounded()
