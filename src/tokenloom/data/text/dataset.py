"""The examples of a store of text."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.arithmetic import ceil_div
from tokenloom.data.blocks import Checked
from tokenloom.data.examples import Example, positions_within
from tokenloom.data.preview import Preview, in_turns
from tokenloom.data.store import Split, Store, StoreDataset


@dataclass(frozen=True)
class TextDataset(StoreDataset):
    """The text of a split, cut so that each token is scored exactly once.

    An example holds up to `context` tokens to score and the one before them. With "windows" packing,
    the cuts ignore documents; with "documents", each document starts a new example.
    """

    context: int
    packing: Literal["windows", "documents"] | None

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
        if self.packing == "documents":
            start, stop = self._cuts[source][index : index + 2]
        else:
            start, stop = index * self.context, (index + 1) * self.context
        ids, opening = self._tokens[source][start : stop + 1], self.store.opening
        if not opening:
            return Example(ids)
        # A BOS token is given at inference, with nothing before it. So it is never scored, and may open an example.
        ids = ids[1:] if ids[1] == opening[0] else ids
        return Example(ids, ~np.isin(ids, opening))

    @cached_property
    def _tokens(self) -> list[Checked]:
        return [self.store.token_file(source, self.split) for source in range(len(self.store.sources))]

    @cached_property
    def _cuts(self) -> list[NDArray[np.int64]]:
        """Document boundaries, and further cuts inside documents longer than the context."""
        cuts = []
        for source in range(len(self.store.sources)):
            ends = self.store.boundaries(source, self.split)
            pieces = ceil_div(np.diff(ends), self.context)
            cuts.append(np.append(np.repeat(ends[:-1], pieces) + self.context * positions_within(pieces), ends[-1]))
        return cuts


def preview_documents(store: Store, split: Split) -> Preview:
    """Whole documents, each with its end-of-text token. Packing only decides where they are cut."""
    boundaries = [store.boundaries(source, split) for source in range(len(store.sources))]

    def documents(source: int) -> Iterator[tuple[int, Example]]:
        tokens = store.token_file(source, split)
        for start, stop in pairwise(boundaries[source]):
            ids = tokens[start + 1 : stop + 1]
            yield source, Example(ids, ~np.isin(ids, store.opening))

    lengths = np.concatenate([np.diff(ends) for ends in boundaries])
    return Preview(lengths, in_turns(map(documents, range(len(boundaries)))))
