"""Examples and data sets: what a task gives the training loop."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenloom.core.errors import InputError, require


@dataclass(frozen=True)
class Example:
    """One sequence to learn from. Each token after the first is predicted from those before it."""

    ids: ArrayLike
    """(time,) token ids."""
    scored: ArrayLike | None = None
    """The loss mask: (time,) booleans that say which ids count in the loss. Default: all but the first."""
    features: Mapping[str, ArrayLike] = field(default_factory=dict)
    """Arrays that are padded along their first axis, stacked, and passed to the model by name."""


class ExampleGroup(list[Example]):
    """Sequences that count as one example, and so share a micro-batch: the two sides of a preference pair."""


class Examples(Protocol):
    """A map-style data set whose items are `Example`s, or just sequences of ids.

    With a `lengths` attribute, its batches are bucketed by length. With a `fingerprint` attribute,
    a resume is refused when that has changed.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


E = TypeVar("E", bound=Examples, covariant=True)


@dataclass(frozen=True)
class Datasets(Generic[E]):
    train: E
    validation: E


def lengths_of(examples: Examples) -> NDArray[np.int64] | None:
    """The length of each example, or None if the data set does not tell them."""
    lengths = getattr(examples, "lengths", None)
    require(lengths is None or len(lengths) == len(examples), "`lengths` must have one entry an example.")
    return None if lengths is None else np.asarray(lengths)


def positions_within(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """For sequences that are cut into `counts` examples, the number of each in its own: [2, 3] gives 0 1 0 1 2."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def as_example(item: Any) -> Example:
    """An item of a data set as an `Example`. Of a group, it is the first."""
    if isinstance(item, ExampleGroup):
        return item[0]
    return item if isinstance(item, Example) else Example(item)


def examples_fingerprint(examples: Examples) -> str:
    """Examples in memory are hashed. Others are never read for this, as that might take hours."""
    digest = hashlib.sha256(f"{len(examples)} {getattr(examples, 'fingerprint', '')}".encode())
    if isinstance(examples, list | tuple | np.ndarray):
        for index, example in enumerate(map(as_example, examples)):
            scored = () if example.scored is None else example.scored
            for values in (example.ids, scored, *example.features.values()):
                try:
                    digest.update(np.asarray(values, dtype="<f8").tobytes() + b"|")
                except (TypeError, ValueError):
                    raise InputError(f"Example {index} must hold rows of numbers, and has {values!r:.60}.") from None
    return digest.hexdigest()
