"""The examples of a store of chats or of preference pairs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.arithmetic import ceil_div
from tokenloom.data.chat.writer import sequences_per_record
from tokenloom.data.examples import Example, ExampleGroup
from tokenloom.data.preview import Preview, in_turns
from tokenloom.data.store import Split, Store, StoreDataset, mapped, split_file
from tokenloom.models.config import MAX_POSITIONS
from tokenloom.sources.io.notes import Note


@dataclass(frozen=True)
class ChatDataset(StoreDataset):
    """Conversations, truncated to the context. One whose loss mask is then empty is dropped, with its pair.

    Plain text among the conversations is cut into as many examples as it needs.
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
        return self.store.count(self.split, "documents") - len(self.kept_spans)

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
        spans = self.kept_spans
        _, start, stop, _, is_text = spans[:, 0].T
        repeats = np.where(is_text, ceil_div(stop - start - 1, self.context), 1)
        table, is_text = np.repeat(spans[..., :3], repeats, axis=0), np.repeat(is_text, repeats) > 0
        table[:, 0, 1] += self.context * (np.arange(len(table)) - np.repeat(np.cumsum(repeats) - repeats, repeats))
        table[is_text, 0, 2] = np.minimum(table[is_text, 0, 2], table[is_text, 0, 1] + self.context + 1)
        return table

    @cached_property
    def kept_spans(self) -> NDArray[np.int64]:
        """The rows of `_scored_spans` that have something to score within the context."""
        spans = _scored_spans(self.store, self.split)
        first_scored = spans[..., 3]
        return spans[((first_scored > 0) & (first_scored <= self.context)).all(axis=1)]


def preview_sequences(store: Store, split: Split, context: int | None) -> Preview:
    """The sequences that fit the context, cut to it. The chosen side of a pair comes before the rejected."""
    dataset = ChatDataset(store, split, context or MAX_POSITIONS)
    boundaries = [store.boundaries(source, split) for source in range(len(store.sources))]

    def records(source: int) -> Iterator[list[tuple[int, Example]]]:
        tokens, mask, ends = store.tokens(source, split), _loss_mask(store, source, split), boundaries[source]
        for record in dataset.kept_spans[dataset.kept_spans[:, 0, 0] == source]:
            sequences = []
            for _, start, scored_end, _, is_text in record.tolist():
                stop = ends[np.searchsorted(ends, start, side="right")]
                is_cut = not is_text and scored_end > start + dataset.context + 1
                kept = slice(start, start + dataset.context + 1 if is_cut else stop)
                sequences.append((source, Example(tokens[kept], [False, *mask[kept][1:]])))
            yield sequences

    within = f"the context of {dataset.context:,} tokens (model.context)"
    notes = [
        Note(dataset.truncated, f"example(s) of the {split} split are cut to {within}.", True),
        Note(dataset.dropped, f"example(s) of the {split} split have nothing to score within {within}.", True),
    ]
    examples = chain.from_iterable(in_turns(map(records, range(len(boundaries)))))
    return Preview(np.concatenate([np.diff(ends) for ends in boundaries]), examples, [n for n in notes if n.count])


def _loss_mask(store: Store, source: int, split: Split) -> NDArray[np.bool_]:
    return mapped(split_file(store.folder, source, split, "scored"), "?", 1)[:, 0]


@lru_cache(maxsize=2)  # A launch cuts both splits to several contexts, and this reads every loss mask.
def _scored_spans(store: Store, split: Split) -> NDArray[np.int64]:
    """As `ChatDataset._table` for every record. Then the offset of its first scored token (or 0), and 1 for text."""
    rows = []
    for source in range(len(store.sources)):
        mask = _loss_mask(store, source, split)
        for start, stop in pairwise(store.boundaries(source, split).tolist()):
            scored = np.flatnonzero(mask[start + 1 : stop]) + 1
            if len(scored):
                rows.append((source, start, start + scored[-1] + 1, scored[0], mask[start]))
            else:
                rows.append((source, start, stop, 0, 0))
    return np.array(rows, np.int64).reshape(-1, sequences_per_record(store.kind), 5)
