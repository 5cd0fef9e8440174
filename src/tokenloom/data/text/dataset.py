"""The examples of a store of text."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.arithmetic import ceil_div
from tokenloom.data.examples import Example
from tokenloom.data.store import StoreDataset


@dataclass(frozen=True)
class TextDataset(StoreDataset):
    """The text of a split, cut so that each token is scored exactly once.

    An example holds up to `context` tokens to score and the one before them. With "windows" packing,
    the cuts ignore documents; with "documents", each document starts a new example.
    """

    context: int
    packing: Literal["windows", "documents"]

    @cached_property
    def counts(self) -> list[int]:
        if self.packing == "documents":
            return [len(cuts) - 1 for cuts in self._cuts]
        return [ceil_div(len(tokens) - 1, self.context) for tokens in self._tokens]

    @cached_property
    def lengths(self) -> NDArray[np.int64] | None:
        return np.concatenate([np.diff(cuts) for cuts in self._cuts]) if self.packing == "documents" else None

    def __getitem__(self, index: int) -> Example:
        source, index = self.locate(index)
        window = index * self.context, (index + 1) * self.context
        start, stop = self._cuts[source][index : index + 2] if self.packing == "documents" else window
        return Example(self._tokens[source][start : stop + 1])

    @cached_property
    def _tokens(self) -> list[NDArray[Any]]:
        return [self.store.tokens(source, self.split) for source in range(len(self.store.sources))]

    @cached_property
    def _cuts(self) -> list[NDArray[np.int64]]:
        """Document boundaries, and further cuts inside documents longer than the context."""
        cuts = []
        for source in range(len(self.store.sources)):
            ends = self.store.boundaries(source, self.split)
            long = np.flatnonzero(np.diff(ends) > self.context)
            inner = [np.arange(ends[i] + self.context, ends[i + 1], self.context) for i in long]
            cuts.append(np.sort(np.concatenate([ends, *inner])))
        return cuts
