"""From a plan's indices to padded tensors, for one worker's share of each step."""

import random
import signal
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from tokenloom.core.errors import InputError
from tokenloom.core.seeds import derive_seed
from tokenloom.data.config import LoaderConfig
from tokenloom.data.examples import Examples, Together, as_example
from tokenloom.data.order.plan import Indices

IGNORED = -100  # A target that is not scored. It is what PyTorch's cross-entropy ignores.


@dataclass(frozen=True)
class Batch:
    """A micro-batch, padded on the right."""

    inputs: Tensor
    """(batch, time): each example's ids but the last."""
    targets: Tensor
    """(batch, time): the next id at each position, or -100 where it is not scored."""
    features: dict[str, Tensor]
    """The examples' features, stacked."""
    indices: list[int]
    """Which examples these are."""

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def pin_memory(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        features = {name: change(values) for name, values in self.features.items()}
        return Batch(change(self.inputs), change(self.targets), features, self.indices)


def collate(examples: Examples, indices: Sequence[int], vocab_size: int | None = None) -> Batch:
    items = [(index, examples[index]) for index in indices]
    groups = [(index, item if isinstance(item, Together) else [as_example(item)]) for index, item in items]
    indices, chosen = [index for index, group in groups for _ in group], [each for _, group in groups for each in group]
    rows = [np.asarray(example.ids) for example in chosen]
    inputs = np.zeros((len(rows), max(2, *(ids.size for ids in rows)) - 1), dtype=np.int64)
    targets = np.full_like(inputs, IGNORED)
    for row, (index, example, ids) in enumerate(zip(indices, chosen, rows, strict=True)):
        scored = np.ones(ids.shape, bool) if example.scored is None else np.asarray(example.scored, bool)
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu" or scored.shape != ids.shape:
            raise InputError(f"Example {index} must be a row of integer ids, with as many in `scored`.")
        if vocab_size and (ids.min() < 0 or ids.max() >= vocab_size):
            raise InputError(f"Example {index} has an id outside the vocabulary of {vocab_size}.")
        inputs[row, : len(ids) - 1] = ids[:-1]
        np.copyto(targets[row, : len(ids) - 1], ids[1:], where=scored[1:], casting="unsafe")
    features = {
        name: pad_sequence([torch.as_tensor(example.features[name]) for example in chosen], batch_first=True)
        for name in chosen[0].features
    }
    return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), features, list(indices))


@dataclass(frozen=True)
class RankBatches:
    """One worker's micro-batches of a step, by their number among all `total` of that step."""

    total: int
    batches: dict[int, Batch]

    def pin_memory(self) -> "RankBatches":
        return RankBatches(self.total, {number: batch.pin_memory() for number, batch in self.batches.items()})


@dataclass(frozen=True)
class Batches(Dataset[RankBatches]):
    """`batches[step]` is this worker's share of that step. Workers slice the step last."""

    examples: Examples
    micro_batches: Callable[[int], Sequence[Indices]]
    seed: int
    vocab_size: int | None
    rank: int = 0
    world_size: int = 1

    def __getitem__(self, step: int) -> RankBatches:
        parts, batches = self.micro_batches(step), {}
        for number in range(self.rank, len(parts), self.world_size):
            # A data set that augments at random then gives the same examples in whichever process.
            seed_all(derive_seed(self.seed, "load", step, number))
            batches[number] = collate(self.examples, parts[number].tolist(), self.vocab_size)
        return RankBatches(len(parts), batches)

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


def _unchanged(share: Any) -> Any:
    return share


def _ignore_stop_signals(_: int) -> None:
    """The trainer finishes its step after one of these, and needs its loaders until then."""
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
