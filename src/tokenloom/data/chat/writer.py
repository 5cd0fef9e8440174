"""From chats and preference pairs to a token store.

Each split is a series of sequences, two for a preference pair. It has their tokens, their loss mask (a byte for each
token), and their boundaries. A first token is never scored, so its byte says instead that the sequence is plain text.
"""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tokenloom.core.errors import InputError, require
from tokenloom.data.chat import spool
from tokenloom.data.chat.spool import Passage, Record, SpooledFile
from tokenloom.data.corpus import CorpusWriter, DocumentEncoder, has_sound_boundaries
from tokenloom.data.splits import held_out_records
from tokenloom.data.store import SPLITS, Split, Store, split_file, token_dtype
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.chats import read_chats
from tokenloom.sources.text.documents import Document, read_file_documents
from tokenloom.sources.text.layouts import Columns
from tokenloom.sources.text.messages import Chat
from tokenloom.text.chat import ChatFormat, ChatSequence
from tokenloom.text.template import DEFAULT_TEMPLATE, Template
from tokenloom.text.tokenizer import Tokenizer, unknown_id

log = logging.getLogger(__name__)

_MAX_VALIDATION_RECORDS = 2000


def sequences_per_record(kind: str) -> int:
    return 2 if kind == "preference" else 1


@dataclass(frozen=True)
class _Source:
    """The spooled files of one source, and for each of their records whether it is held out."""

    files: list[SpooledFile]
    held_out: list[bool]


class ChatWriter(CorpusWriter):
    reads_chats = True

    def write_splits(self, folder: Path) -> tuple[Tokenizer, dict[str, Any]]:
        with tempfile.TemporaryFile(dir=folder) as file:
            log.info("Reading the conversations.")
            share, sources = self._read_and_split(file)
            sizes = (zip(_sizes(source.files), source.held_out, strict=True) for source in sources)
            training_size = sum(size for each in sizes for size, is_held in each if not is_held)
            tokenizer = self.tokenizer_for(_training_text(file, sources), training_size)
            encoder = _RecordEncoder(tokenizer, self.document_encoder(tokenizer))
            counts = [self._write_source(folder, n, file, source, encoder) for n, source in enumerate(sources)]
        return tokenizer, {"validation": share, "sources": counts}

    @staticmethod
    def is_sound(store: Store, source: int, split: Split) -> bool:
        counts = store.counts(source, split)
        whole = counts.tokens == len(store.tokens(source, split)) == store.file_size(source, split, "scored")
        return whole and has_sound_boundaries(store, source, split, counts.documents * sequences_per_record(store.kind))

    def _read_and_split(self, file: BinaryIO) -> tuple[float, list[_Source]]:
        """Spool every source. Returns the share that is held out of those with no validation files, and the sources."""
        numbers = range(len(self.files))
        train = [self._spool(file, n, self.files[n].train) for n in numbers]
        counts = [len(_sizes(each)) for each in train]
        require(counts and all(counts), "There are no conversations to train on.")
        share, sources = self.validation_share(counts, _MAX_VALIDATION_RECORDS), []
        for n in numbers:
            validation = self._spool(file, n, self.files[n].validation)
            require(
                _sizes(validation) or not validation, f"The validation files of {self.data.sources[n].path} are empty."
            )
            held_out = held_out_records(counts[n], share if self.holds_out(n) else 0).tolist()
            sources.append(_Source(train[n] + validation, held_out + [True] * len(_sizes(validation))))
        return share, sources

    def _spool(self, file: BinaryIO, number: int, paths: Sequence[Path]) -> list[SpooledFile]:
        files = [spool.append(file, self._read(number, path), hashed=len(paths) > 1) for path in paths]
        return sorted(files, key=lambda each: each.digest) if self.data.file_order == "content" else files

    def _read(self, number: int, path: Path) -> Iterator[tuple[str, list[Chat] | Document]]:
        source, notes, pairs = self.data.sources[number], self.notes[number], sequences_per_record(self.kind) == 2
        if source.column:
            require(not pairs, f"{source.path} has a text column, and DPO takes only preference pairs.")
            return ((str(path), each) for each in read_file_documents(path, source.column, source.encoding, [], notes))
        columns = Columns(source.prompt_column, source.answer_column, source.rejected_column)
        return read_chats(path, source.encoding, columns, pairs, notes, self.data.keep_undesirable)

    def _write_source(
        self, folder: Path, number: int, file: BinaryIO, source: _Source, encoder: "_RecordEncoder"
    ) -> dict[Split, dict[str, int]]:
        counts, notes = {split: {"tokens": 0, "documents": 0} for split in SPLITS}, self.notes[number]
        with contextlib.ExitStack() as stack:
            outputs = {}
            for split in SPLITS:
                paths = [split_file(folder, number, split, suffix) for suffix in ("tokens", "scored", "boundaries")]
                outputs[split] = [stack.enter_context(path.open("wb")) for path in paths]
                outputs[split][-1].write(bytes(8))  # The first boundary is 0.
            for (place, record), is_held in zip(spool.read(file, source.files), source.held_out, strict=True):
                try:
                    sequences = encoder.encode(record, notes)
                except InputError as error:
                    notes.reject(InputError(f"{place}: {error}"))
                    continue
                count = counts[SPLITS[is_held]]
                tokens, masks, boundaries = outputs[SPLITS[is_held]]
                for sequence in sequences:
                    count["tokens"] += len(sequence.ids)
                    tokens.write(np.array(sequence.ids, encoder.dtype).tobytes())
                    masks.write(sequence.scored)
                    boundaries.write(count["tokens"].to_bytes(8, "little"))
                count["documents"] += len(sequences) // sequences_per_record(self.kind)
        require(counts["train"]["documents"], "No conversation has an assistant's turn to score.")
        return counts


class _RecordEncoder:
    """Turns a record into its sequences."""

    def __init__(self, tokenizer: Tokenizer, documents: DocumentEncoder) -> None:
        self._tokenizer, self._documents, self._format = tokenizer, documents, ChatFormat(tokenizer)
        self._unknown = None if unknown_id(tokenizer) == tokenizer.eot_id else unknown_id(tokenizer)
        self.dtype = token_dtype(tokenizer.vocab_size)

    def encode(self, record: Record, notes: Notes) -> list[ChatSequence]:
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


def _sizes(files: Sequence[SpooledFile]) -> list[int]:
    return [size for file in files for size in file.sizes]


def _training_text(file: BinaryIO, sources: Sequence[_Source]) -> Iterator[str]:
    template = Template(DEFAULT_TEMPLATE, "")
    for source in sources:
        for (_, record), is_held in zip(spool.read(file, source.files), source.held_out, strict=True):
            if is_held:
                continue
            if isinstance(record, Passage):
                yield record.text
            else:
                with contextlib.suppress(InputError):  # Encoding the record reports the error, with its line.
                    yield from (template.render(chat.messages, chat.tools) for chat in record)
