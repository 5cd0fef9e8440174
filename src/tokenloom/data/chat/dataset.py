"""The examples of a store of chats or of preference pairs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.arithmetic import ceil_div
from tokenloom.data.blocks import Checked
from tokenloom.data.chat.spans import loss_mask, scored_spans
from tokenloom.data.chat.writer import sequences_per_record
from tokenloom.data.examples import Example, ExampleGroup, positions_within
from tokenloom.data.preview import Preview, in_turns
from tokenloom.data.store import Split, Store, StoreDataset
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
            tokens, scored = self._arrays[source]
            kept = slice(start, min(stop, start + self.context + 1))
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
    def _arrays(self) -> list[tuple[Checked, Checked]]:
        sources = range(len(self.store.sources))
        return [(self.store.token_file(n, self.split), loss_mask(self.store, n, self.split)) for n in sources]

    @cached_property
    def _table(self) -> NDArray[np.int64]:
        """(examples, sequences, 3): each sequence's source, its start, and the end of its last scored token."""
        spans = self.kept_spans
        _, start, stop, _, is_text = spans[:, 0].T
        # A chat is one example. Plain text has a row for each window, which starts a context after the one before.
        windows = np.where(is_text, ceil_div(stop - start - 1, self.context), 1)
        table = np.repeat(spans[..., :3], windows, axis=0)
        is_text = np.repeat(is_text, windows) > 0
        table[:, 0, 1] += self.context * positions_within(windows)
        table[is_text, 0, 2] = np.minimum(table[is_text, 0, 2], table[is_text, 0, 1] + self.context + 1)
        return table

    @cached_property
    def kept_spans(self) -> NDArray[np.int64]:
        """(records, sequences, 5): the rows of `scored_spans` that have something to score within the context."""
        spans = scored_spans(self.store, self.split).reshape(-1, sequences_per_record(self.store.kind), 5)
        first_scored = spans[..., 3]
        return spans[((first_scored > 0) & (first_scored <= self.context)).all(axis=1)]


def preview_sequences(store: Store, split: Split, context: int | None) -> Preview:
    """The sequences that fit the context, cut to it. The chosen side of a pair comes before the rejected."""
    dataset = ChatDataset(store, split, context or MAX_POSITIONS)
    boundaries = [store.boundaries(source, split) for source in range(len(store.sources))]

    def records(source: int) -> Iterator[list[tuple[int, Example]]]:
        tokens = store.token_file(source, split)
        mask = loss_mask(store, source, split)
        ends = boundaries[source]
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
