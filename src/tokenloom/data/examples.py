"""Examples: what a task gives the loop. Also the examples that a token store holds."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenloom.data.store import Split, Store


@dataclass(frozen=True)
class Example:
    """One sequence to learn from. Each token after the first is predicted from those before it."""

    ids: ArrayLike
    """(time,) token ids."""
    scored: ArrayLike | None = None
    """(time,) booleans: which of the ids count in the loss. Default: all but the first."""
    features: Mapping[str, ArrayLike] = field(default_factory=dict)
    """Arrays that are padded along their first axis, stacked, and passed to the model by name."""


class Together(list[Example]):
    """Sequences that count as one example, and so share a micro-batch: the two sides of a preference."""


class Examples(Protocol):
    """A map-style data set whose items are `Example`s, or just sequences of ids.

    With a `lengths` attribute, its batches are bucketed by length. With a `fingerprint` attribute,
    a resume is refused when that has changed.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def as_example(item: Any) -> Example:
    return item[0] if isinstance(item, Together) else item if isinstance(item, Example) else Example(item)


def examples_fingerprint(examples: Examples) -> str:
    """Examples in memory are hashed. Others are never read for this, as that might take hours."""
    digest = hashlib.sha256(f"{len(examples)} {getattr(examples, 'fingerprint', '')}".encode())
    if isinstance(examples, list | tuple | np.ndarray):
        for example in map(as_example, examples):
            scored = () if example.scored is None else example.scored
            for values in (example.ids, scored, *example.features.values()):
                digest.update(np.asarray(values, dtype="<f8").tobytes() + b"|")
    return digest.hexdigest()


@dataclass(frozen=True)
class StoredExamples:
    """One split of a store, source after source, cut so that each token is scored exactly once.

    An example holds up to `context` tokens to score and the one before them. With "windows" the
    cuts ignore documents; with "documents" each document starts a new example.
    """

    store: Store
    split: Split
    context: int
    packing: Literal["windows", "documents"]

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process maps the files itself, instead of receiving a copy of every token.
        return type(self), (self.store, self.split, self.context, self.packing)

    @cached_property
    def counts(self) -> list[int]:
        """The number of examples in each source."""
        if self.packing == "documents":
            return [len(cuts) - 1 for cuts in self._cuts]
        return [-(-(len(tokens) - 1) // self.context) for tokens in self._tokens]

    @cached_property
    def lengths(self) -> NDArray[np.int64] | None:
        return np.concatenate([np.diff(cuts) for cuts in self._cuts]) if self.packing == "documents" else None

    def __len__(self) -> int:
        return sum(self.counts)

    def __getitem__(self, index: int) -> Example:
        for source, count in enumerate(self.counts):
            if index < count:
                window = index * self.context, (index + 1) * self.context
                start, stop = self._cuts[source][index : index + 2] if self.packing == "documents" else window
                return Example(self._tokens[source][start : stop + 1])
            index -= count
        raise IndexError(index)

    @cached_property
    def _tokens(self) -> list[NDArray[Any]]:
        return [self.store.tokens(source, self.split) for source in self.store.sources]

    @cached_property
    def _cuts(self) -> list[NDArray[np.int64]]:
        """Document boundaries, and further cuts inside documents longer than the context."""
        cuts = []
        for source in self.store.sources:
            ends = self.store.boundaries(source, self.split)
            long = np.flatnonzero(np.diff(ends) > self.context)
            inner = [np.arange(ends[i] + self.context, ends[i + 1], self.context) for i in long]
            cuts.append(np.sort(np.concatenate([ends, *inner])))
        return cuts
