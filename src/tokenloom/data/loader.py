"""The data loader: one worker's micro-batches of each step."""

import random
import signal
from collections.abc import Generator, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from tokenloom.core.seeds import derive_seed
from tokenloom.data.batches import Batch, collate
from tokenloom.data.config import LoaderConfig
from tokenloom.data.examples import Examples
from tokenloom.data.order.micro_batches import MicroBatcher
from tokenloom.distributed.collectives import Collectives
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
    batcher: MicroBatcher
    vocab_size: int | None
    collectives: Collectives

    def __getitem__(self, step: int) -> RankBatches:
        micro_batches, batches = self.batcher.for_step(step), {}
        for number in range(self.collectives.rank, len(micro_batches), self.collectives.world_size):
            # A data set that augments at random then gives the same examples in whichever process.
            seed_all(derive_seed(self.batcher.batching.seed, "load", step, number))
            batches[number] = collate(self.examples, micro_batches[number].tolist(), self.vocab_size)
        return RankBatches(len(micro_batches), batches)

    def load(self, steps: Iterable[int], config: LoaderConfig, device: torch.device) -> Generator[RankBatches]:
        yield from DataLoader(
            self,
            batch_size=None,  # Each item is a whole step, and is collated already.
            sampler=steps,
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


def _ignore_stop_signals(_: int) -> None:
    """After a stop signal the trainer finishes its step, and needs its loader processes until then."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
