"""The examples of a store of chats or of preference pairs."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.data.chat.writer import sequences_per_record
from tokenloom.data.examples import Example, ExampleGroup
from tokenloom.data.store import Split, Store, StoreDataset, mapped, split_file


@dataclass(frozen=True)
class ChatDataset(StoreDataset):
    """Conversations, truncated to the context. One whose loss mask is then empty is dropped, with its pair.

    `reference`, (pairs, 2), gives each side of a pair its log-probability under the reference model, as a feature.
    """

    context: int
    reference: NDArray[np.float32] | None = None

    @cached_property
    def counts(self) -> list[int]:
        return np.bincount(self._table[:, 0, 0], minlength=len(self.store.sources)).tolist()

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.minimum(self._whole_lengths, self.context)

    @property
    def truncated(self) -> int:
        return int((self._whole_lengths > self.context).sum())

    @property
    def dropped(self) -> int:
        return self.store.count(self.split, "documents") - len(self)

    def __getitem__(self, index: int) -> Example | ExampleGroup:
        rows = []
        for source, start, stop in self._table[index].tolist():
            (tokens, scored), kept = self._arrays[source], slice(start, min(stop, start + self.context + 1))
            rows.append(Example(tokens[kept], scored[kept]))
        if self.reference is not None:
            rows = [
                replace(row, features={"reference": [p]}) for row, p in zip(rows, self.reference[index], strict=True)
            ]
        return rows[0] if len(rows) == 1 else ExampleGroup(rows)

    @property
    def _whole_lengths(self) -> NDArray[np.int64]:
        return (self._table[..., 2] - self._table[..., 1] - 1).max(axis=1)

    @cached_property
    def _arrays(self) -> list[tuple[NDArray[Any], NDArray[np.bool_]]]:
        sources = range(len(self.store.sources))
        return [(self.store.tokens(n, self.split), _loss_mask(self.store, n, self.split)) for n in sources]

    @cached_property
    def _table(self) -> NDArray[np.int64]:
        """(examples, sequences, 3): each sequence's source, its start, and the end of its last scored token."""
        spans = _scored_spans(self.store, self.split)
        first_scored = spans[..., 3]
        return spans[((first_scored > 0) & (first_scored <= self.context)).all(axis=1), :, :3]


def _loss_mask(store: Store, source: int, split: Split) -> NDArray[np.bool_]:
    return mapped(split_file(store.folder, source, split, "scored"), "?", 1)[:, 0]


@lru_cache(maxsize=2)  # A launch cuts both splits to several contexts, and this reads every loss mask.
def _scored_spans(store: Store, split: Split) -> NDArray[np.int64]:
    """As `ChatDataset._table` for every record, and then the offset of its first scored token, or 0 if it has none."""
    rows = []
    for source in range(len(store.sources)):
        mask = _loss_mask(store, source, split)
        for start, stop in pairwise(store.boundaries(source, split).tolist()):
            scored = np.flatnonzero(mask[start + 1 : stop]) + 1
            rows.append((source, start, start + scored[-1] + 1, scored[0]) if len(scored) else (source, start, stop, 0))
    return np.array(rows, np.int64).reshape(-1, sequences_per_record(store.kind), 4)
