"""From chats and preference pairs to a store, and the examples that it holds.

Each split is a run of sequences, two for a pair: their tokens, whether each is scored, and their boundaries.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, malformed, require
from tokenloom.core.seeds import permute
from tokenloom.data.config import DataConfig
from tokenloom.data.examples import Example, Together
from tokenloom.data.store import SPLITS, Split, Store, mapped, token_dtype
from tokenloom.sources.text.chats import Chat, read_chats
from tokenloom.text.chat import PLAIN_TEMPLATE, ChatFormat, Template
from tokenloom.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MOST_HELD_OUT = 2000


def write_conversations(
    folder: Path,
    data: DataConfig,
    files: Sequence[Sequence[Path]],
    tokenizer: Callable[[Iterator[str], int], Tokenizer],
) -> tuple[Tokenizer, dict[str, Any]]:
    """Write each source's splits. `tokenizer` is given the training text and its size. Returns the record's part."""

    def read(source: int) -> Iterator[tuple[str, list[Chat]]]:
        return read_chats(files[source], data.sources[source].encoding, data.kind == "preference")

    log.info("Reading the conversations.")
    sizes = [
        np.array([sum(len(m["content"]) for m in chats[0].messages) for _, chats in read(n)]) for n in range(len(files))
    ]
    require(all(map(len, sizes)), "There are no conversations to read.")
    share = min(0.1, _MOST_HELD_OUT / sum(map(len, sizes))) if data.validation is None else data.validation
    held = [
        permute(np.arange(len(each)), len(each), 0) < min(len(each) - 1, round(share * len(each))) for each in sizes
    ]

    def training_text() -> Iterator[str]:
        plain = Template(PLAIN_TEMPLATE, "")
        for source, out in enumerate(held):
            for (_, chats), is_held in zip(read(source), out, strict=True):
                if not is_held:
                    yield from (plain.render(chat.messages, chat.tools) for chat in chats)

    chosen = tokenizer(training_text(), int(sum(each[~out].sum() for each, out in zip(sizes, held, strict=True))))
    form, dtype = ChatFormat(chosen), token_dtype(chosen.vocab_size)
    counts = [_write(folder, source, read(source), out, form, dtype) for source, out in enumerate(held)]
    return chosen, {"validation": share, "sources": counts}


def _write(
    folder: Path,
    source: int,
    records: Iterator[tuple[str, list[Chat]]],
    held: NDArray[np.bool_],
    form: ChatFormat,
    dtype: str,
) -> dict[Split, dict[str, int]]:
    counts = {split: {"tokens": 0, "documents": 0} for split in SPLITS}
    with contextlib.ExitStack() as stack:
        outputs = {
            split: [
                stack.enter_context((folder / f"{source}.{split}.{name}").open("wb"))
                for name in ("tokens", "scored", "boundaries")
            ]
            for split in SPLITS
        }
        for _, _, boundaries in outputs.values():
            boundaries.write(bytes(8))
        for (place, chats), is_held in zip(records, held.tolist(), strict=True):
            count, (tokens, marks, boundaries) = counts[SPLITS[is_held]], outputs[SPLITS[is_held]]
            for chat in chats:
                try:
                    with malformed("the conversation"):
                        ids, scored = form.example(chat)
                except InputError as error:
                    raise InputError(f"{place}: {error}") from None
                count["tokens"] += len(ids)
                tokens.write(np.array(ids, dtype).tobytes())
                marks.write(scored.tobytes())
                boundaries.write(count["tokens"].to_bytes(8, "little"))
            count["documents"] += 1
    return counts


@dataclass(frozen=True)
class ChatExamples:
    """Conversations cut to the context. One that is left with nothing to score is dropped, and with it its pair.

    `reference`, (pairs, 2), gives each side of a pair its log-probability under the reference model, as a feature.
    """

    store: Store
    split: Split
    context: int
    reference: NDArray[np.float32] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store, self.split, self.context, self.reference)

    @cached_property
    def counts(self) -> list[int]:
        return np.bincount(self._table[:, 0, 0], minlength=len(self.store.sources)).tolist()

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.minimum(self._whole_lengths, self.context)

    @property
    def cut(self) -> int:
        return int((self._whole_lengths > self.context).sum())

    @property
    def dropped(self) -> int:
        return self.store.count(self.split, "documents") - len(self)

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Example | Together:
        rows = []
        for source, start, stop in self._table[index].tolist():
            (tokens, scored), kept = self._arrays[source], slice(start, min(stop, start + self.context + 1))
            rows.append(Example(tokens[kept], scored[kept]))
        if self.reference is not None:
            rows = [
                replace(row, features={"reference": [p]}) for row, p in zip(rows, self.reference[index], strict=True)
            ]
        return rows[0] if len(rows) == 1 else Together(rows)

    @property
    def _whole_lengths(self) -> NDArray[np.int64]:
        return (self._table[..., 2] - self._table[..., 1] - 1).max(axis=1)

    @cached_property
    def _arrays(self) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        store, split = self.store, self.split
        return [
            (store.tokens(n, split), mapped(store.folder / f"{n}.{split}.scored", "?", 1)[:, 0]) for n in store.sources
        ]

    @cached_property
    def _table(self) -> NDArray[np.int64]:
        """(examples, sequences, 3): each one's source, its start, and the end of its last scored token."""
        tables, sides = [], 2 if self.store.kind == "preference" else 1
        for source, (_, scored) in enumerate(self._arrays):
            spans = pairwise(self.store.boundaries(source, self.split).tolist())
            rows = [(source, start, *_scored_span(scored, start, stop)) for start, stop in spans]
            table = np.array(rows, np.int64).reshape(-1, sides, 4)
            first_scored = table[..., 2]
            useful = ((first_scored > 0) & (first_scored <= self.context)).all(axis=1)
            tables.append(table[useful][..., [0, 1, 3]])
        return np.concatenate(tables)


def _scored_span(scored: NDArray[np.bool_], start: int, stop: int) -> tuple[int, int]:
    """How far into a sequence its first scored token is, or 0 if it has none; and the place after its last."""
    places = np.flatnonzero(scored[start + 1 : stop]) + 1
    return (int(places[0]), start + int(places[-1]) + 1) if len(places) else (0, stop)
