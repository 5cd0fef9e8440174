"""Collating examples into a micro-batch of padded tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tokenloom.core.errors import InputError
from tokenloom.data.examples import Example, ExampleGroup, Examples, as_example
from tokenloom.data.store import StoreDataset
from tokenloom.models.losses import IGNORE_INDEX


@dataclass(frozen=True)
class Batch:
    """A micro-batch, padded on the right."""

    inputs: Tensor
    """(batch, time): each example's ids but the last."""
    targets: Tensor
    """(batch, time): the next id at each position, or -100 outside the loss mask."""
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
    """Right-pad the examples, and shift their ids by one to make the targets. A group gives a row for each member."""
    chosen, owners = [], []
    items = examples.take(indices) if isinstance(examples, StoreDataset) else map(examples.__getitem__, indices)
    for index, item in zip(indices, items, strict=True):
        group = item if isinstance(item, ExampleGroup) else [as_example(item)]
        chosen += group
        owners += [index] * len(group)
    rows = [np.asarray(example.ids) for example in chosen]
    inputs = np.zeros((len(rows), max(2, *(ids.size for ids in rows)) - 1), dtype=np.int64)
    targets = np.full_like(inputs, IGNORE_INDEX)
    for row, (index, example, ids) in enumerate(zip(owners, chosen, rows, strict=True)):
        scored = np.ones(ids.shape, bool) if example.scored is None else np.asarray(example.scored, bool)
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu" or scored.shape != ids.shape:
            raise InputError(f"Example {index} must be a row of integer ids, with as many in `scored`.")
        if vocab_size and (ids.min() < 0 or ids.max() >= vocab_size):
            raise InputError(f"Example {index} has an id outside the vocabulary of {vocab_size}.")
        inputs[row, : len(ids) - 1] = ids[:-1]
        np.copyto(targets[row, : len(ids) - 1], ids[1:], where=scored[1:], casting="unsafe")
    return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), _stack_features(chosen, owners), owners)


def _stack_features(examples: Sequence[Example], indices: Sequence[int]) -> dict[str, Tensor]:
    names = examples[0].features.keys()
    for index, example in zip(indices, examples, strict=True):
        if example.features.keys() != names:
            raise InputError(
                f"Example {index} has the features {list(example.features)}, and example {indices[0]} has "
                f"{list(names)}. Give all the same ones."
            )
    features = {}
    for name in names:
        rows = [torch.as_tensor(example.features[name]) for example in examples]
        if any(row.ndim == 0 for row in rows):
            raise InputError(f"The feature {name!r} must be an array. Put a single number in a list.")
        features[name] = pad_sequence(rows, batch_first=True)
    return features
