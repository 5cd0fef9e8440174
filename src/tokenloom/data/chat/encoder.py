"""From chats to the tokens and loss masks of a store. It runs in as many processes as there are cores."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InputError
from tokenloom.data.chat.spans import find_scored
from tokenloom.data.chat.spool import Passage, Record
from tokenloom.data.corpus import DocumentEncoder
from tokenloom.data.store import token_dtype
from tokenloom.sources.io.notes import Notes
from tokenloom.text.chat import ChatFormat, ChatSequence
from tokenloom.text.tokenizer import Tokenizer, unknown_id

Entry = tuple[tuple[str, Record], bool]
"""A record after its place in the files, and whether it is held out."""


class Encoded(NamedTuple):
    """Sequences in a row."""

    tokens: NDArray[Any]
    scored: NDArray[np.bool_]
    ends: NDArray[np.int64]
    spans: NDArray[Any]


class RecordEncoder:
    def __init__(self, tokenizer: Tokenizer, add_bos: bool, skip_bad_records: bool) -> None:
        self._tokenizer, self._format = tokenizer, ChatFormat(tokenizer)
        self._documents = DocumentEncoder(tokenizer, add_bos)
        self._skip_bad_records = skip_bad_records
        self._unknown = None if unknown_id(tokenizer) == tokenizer.eot_id else unknown_id(tokenizer)

    def __call__(self, batch: Sequence[Entry]) -> tuple[list[Encoded], Notes]:
        """The training and the validation sequences of the batch, and what they leave out."""
        notes = Notes(self._skip_bad_records)
        splits: list[list[ChatSequence]] = [[], []]
        for (place, record), is_held in batch:
            try:
                splits[is_held] += self._encode(record, notes)
            except InputError as error:
                notes.reject(InputError(f"{place}: {error}"))
        return list(map(self._joined, splits)), notes

    def _joined(self, sequences: list[ChatSequence]) -> Encoded:
        ids = np.fromiter(chain.from_iterable(each.ids for each in sequences), token_dtype(self._tokenizer.vocab_size))
        mask = np.frombuffer(b"".join(each.scored for each in sequences), bool)
        boundaries = np.cumsum([0, *(len(each.ids) for each in sequences)])
        return Encoded(ids, mask, boundaries[1:], find_scored(mask, boundaries).ravel())

    def _encode(self, record: Record, notes: Notes) -> list[ChatSequence]:
        if isinstance(record, Passage):
            sequences = [self._encode_passage(record, notes)]
        elif len(record) == 1:
            sequences = self._format.sequences(record[0], notes)
            if len(sequences) > 1:
                notes.remark("conversation(s) become several examples, as their template rewrites earlier turns.")
        else:
            sides = [self._format.sequences(chat, notes) for chat in record]
            sequences = [side[-1] for side in sides] if all(sides) else []
            if max(map(len, sides)) > 1:
                notes.warn("pair(s) are compared by their last turns alone, as their template rewrites earlier ones.")
        if self._unknown is not None and (unknown := sum(each.ids.count(self._unknown) for each in sequences)):
            notes.warn("character(s) are outside the tokenizer's vocabulary, and count as unknown.", unknown)
        return sequences

    def _encode_passage(self, passage: Passage, notes: Notes) -> ChatSequence:
        eot, documents = self._tokenizer.eot_id, self._documents
        documents.note_spelled(passage.text, notes)
        ids = self._tokenizer.encode(documents.trim(passage.text, passage.is_first, passage.is_last))
        opening = (documents.opening or [eot]) if passage.is_first else []
        ids = [*opening, *ids, *([eot] if passage.is_last else [])]
        return ChatSequence(ids, bytearray([True]) * len(ids))
