"""The data loader: one worker's micro-batches of each step."""

import random
import signal
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from tokenloom.core.seeds import derive_seed
from tokenloom.data.batches import Batch, collate
from tokenloom.data.config import LoaderConfig
from tokenloom.data.examples import Examples
from tokenloom.data.order.plan import Indices
from tokenloom.distributed.signals import STOP_SIGNALS


@dataclass(frozen=True)
class RankBatches:
    """One worker's micro-batches of a step, by their number among all `total` of that step."""

    total: int
    batches: dict[int, Batch]

    def pin_memory(self) -> "RankBatches":
        return RankBatches(self.total, {number: batch.pin_memory() for number, batch in self.batches.items()})


@dataclass(frozen=True)
class BatchLoader(Dataset[RankBatches]):
    """`batches[step]` is this worker's share of that step. The global batch is fixed first, and sliced by rank last."""

    examples: Examples
    micro_batches: Callable[[int], Sequence[Indices]]
    seed: int
    vocab_size: int | None
    rank: int = 0
    world_size: int = 1

    def __getitem__(self, step: int) -> RankBatches:
        micro_batches, batches = self.micro_batches(step), {}
        for number in range(self.rank, len(micro_batches), self.world_size):
            # A data set that augments at random then gives the same examples in whichever process.
            seed_all(derive_seed(self.seed, "load", step, number))
            batches[number] = collate(self.examples, micro_batches[number].tolist(), self.vocab_size)
        return RankBatches(len(micro_batches), batches)

    def load(self, steps: Iterable[int], config: LoaderConfig, device: torch.device) -> Generator[RankBatches]:
        yield from DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            collate_fn=_unchanged,
            num_workers=config.workers,
            prefetch_factor=config.prefetch if config.workers else None,
            pin_memory=config.pin_memory and device.type == "cuda",
            worker_init_fn=_ignore_stop_signals,
        )


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, numpy and PyTorch. (`torch.manual_seed` would visit every kind of device.)"""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def _unchanged(batches: Any) -> Any:
    return batches


def _ignore_stop_signals(_: int) -> None:
    """After a stop signal the trainer finishes its step, and needs its loader processes until then."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
