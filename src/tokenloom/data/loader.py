"""The data loader: one worker's micro-batches of each step."""

import contextlib
import os
import random
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from tokenloom.core.errors import TokenloomError
from tokenloom.core.seeds import derive_seed
from tokenloom.data.batches import Batch, collate
from tokenloom.data.config import LoaderConfig
from tokenloom.data.examples import Examples
from tokenloom.data.order.micro_batches import MicroBatcher
from tokenloom.distributed.signals import (
    STOP_SIGNALS,
    blocking_stop_signals,
    describe_death,
    end_with_parent,
    unblock_stop_signals,
)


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
    rank: int = 0
    world_size: int = 1

    def __getitem__(self, step: int) -> RankBatches:
        micro_batches, batches = self.batcher.for_step(step), {}
        for number in range(self.rank, len(micro_batches), self.world_size):
            # A data set that augments at random then gives the same examples in whichever process.
            seed_all(derive_seed(self.batcher.batching.seed, "load", step, number))
            batches[number] = collate(self.examples, micro_batches[number].tolist(), self.vocab_size)
        return RankBatches(len(micro_batches), batches)

    @contextlib.contextmanager
    def load(self, steps: Iterable[int], config: LoaderConfig, device: torch.device) -> Iterator[Iterator[RankBatches]]:
        """The batches of `steps`. The loader processes end with the block, and the death of one is raised from it."""
        loader = DataLoader(
            _ErrorsAsItems(self),
            batch_size=None,  # Each item is a whole step, and is collated already.
            sampler=steps,
            num_workers=config.workers,
            prefetch_factor=config.prefetch if config.workers else None,
            pin_memory=config.pin_memory and device.type == "cuda",
            worker_init_fn=_start_loader_process,
        )
        with blocking_stop_signals():
            items = iter(loader)
        with _supervising(items) if config.workers else contextlib.nullcontext():
            yield map(_raise_if_error, items)


@dataclass(frozen=True)
class _ErrorsAsItems(Dataset[RankBatches | TokenloomError]):
    """PyTorch would put a traceback into the message of an error that is raised in a loader process."""

    batches: BatchLoader

    def __getitem__(self, step: int) -> RankBatches | TokenloomError:
        try:
            return self.batches[step]
        except TokenloomError as error:
            return error


def _raise_if_error(item: RankBatches | TokenloomError) -> RankBatches:
    if isinstance(item, TokenloomError):
        raise item
    return item


@contextlib.contextmanager
def _supervising(items: Any) -> Iterator[None]:
    """PyTorch reports a dead loader process from a SIGCHLD handler, and so at any line of the block."""
    processes = items._workers  # noqa: SLF001
    try:
        try:
            yield
        finally:
            items._shutdown_workers()  # noqa: SLF001
    except (RuntimeError, OSError, EOFError) as error:  # The last two come from a batch that was on its way.
        for process in processes:
            if process.exitcode:
                raise TokenloomError(
                    describe_death("A loader process", process.exitcode, "--loader.workers")
                ) from error
        raise
    finally:
        for process in processes:
            process.kill()  # PyTorch's last resort is SIGTERM, which they ignore. Python would wait for them at exit.


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, numpy and PyTorch. (`torch.manual_seed` would visit every kind of device.)"""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def _start_loader_process(_: int) -> None:
    """After a stop signal the trainer finishes its step, and needs its loader processes until then."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    unblock_stop_signals()
    end_with_parent(os.getppid())
