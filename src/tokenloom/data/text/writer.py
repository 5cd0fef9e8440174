"""From text files to a token store: read, split, fit the tokenizer, and tokenize.

Each split is one stream of tokens. It begins with an end-of-text token, and each document ends in one, so every
token of text has something before it to be predicted from. The boundaries are the positions of those tokens.
Each document begins with the store's `opening`, such as a BOS token.
"""

import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tokenloom.core.errors import require
from tokenloom.data.config import DataConfig
from tokenloom.data.corpus import CorpusWriter, DocumentEncoder, has_sound_boundaries
from tokenloom.data.store import SPLITS, Split, Store, split_file, token_dtype
from tokenloom.data.text import spool
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.documents import Document, read_documents
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.tokenizer import Tokenizer, encode_batch, unknown_id

log = logging.getLogger(__name__)

Documents = Iterable[Document | str]

_MAX_VALIDATION_BYTES = 16_000_000
_BATCH_CHARACTERS = 1 << 22
_BATCH_CHUNKS = 1 << 14


class TextWriter(CorpusWriter):
    """`documents` takes the place of files."""

    def __init__(self, data: DataConfig, tokenizer: Tokenizer | TokenizerConfig, documents: Documents | None = None):
        super().__init__(data.kind or "text", data, tokenizer)
        self._documents = documents

    def write_splits(self, folder: Path) -> tuple[Tokenizer, dict[str, Any]]:
        with tempfile.TemporaryFile(dir=folder) as file:
            log.info("Reading the text.")
            share, splits = self._read_and_split(file)
            training_text = (text for train, _ in splits for text, _ in spool.read(file, train))
            tokenizer = self.tokenizer_for(training_text, sum(spool.size(train) for train, _ in splits))
            log.info("Tokenizing %s bytes.", f"{sum(spool.size(spans) for both in splits for spans in both):,}")
            documents = self.document_encoder(tokenizer)
            counts: list[dict[Split, dict[str, int]]] = [{} for _ in splits]
            for source, both in enumerate(splits):
                for split, own in zip(SPLITS, both, strict=True):
                    chunks = _prepared(spool.read(file, own), documents, self.notes[source])
                    written = _write_split(folder, source, split, chunks, tokenizer, documents.opening)
                    counts[source][split] = written | {"bytes": spool.size(own)}
        return tokenizer, {"validation": share, "sources": counts, "opening": documents.opening}

    def _read_and_split(self, file: BinaryIO) -> tuple[float, list[tuple[spool.Spans, spool.Spans]]]:
        """Spool every source. Returns the share that is held out, and each source's training and validation spans."""
        given = [] if self._documents is None else [self._documents]
        sources = given or [self._read(number, files.train) for number, files in enumerate(self.files)]
        spans = [spool.append(file, source) for source in sources]
        require(all(map(len, spans)), "There is no text to read.")
        share, splits = self.validation_share(list(map(spool.size, spans)), _MAX_VALIDATION_BYTES), []
        for number, each in enumerate(spans):
            train, validation = spool.split(file, each, share if self.holds_out(number) else 0)
            if self.files and (paths := self.files[number].validation):
                validation, _ = spool.split(file, spool.append(file, self._read(number, paths)), 0)
            splits.append((train, validation))
        return share, splits

    def _read(self, number: int, paths: Sequence[Path]) -> Documents:
        source = self.data.sources[number]
        return read_documents(paths, column=source.column, encoding=source.encoding, notes=self.notes[number])

    @staticmethod
    def is_sound(store: Store, source: int, split: Split) -> bool:
        counts = store.counts(source, split)
        whole = counts.tokens == len(store.tokens(source, split)) - 1 and counts.bytes >= counts.documents
        return whole and has_sound_boundaries(store, source, split, counts.documents)


class _Chunk(NamedTuple):
    text: str
    is_first: bool
    is_last: bool


def _prepared(chunks: Iterable[tuple[str, bool]], documents: DocumentEncoder, notes: Notes) -> Iterator[_Chunk]:
    """The spool's chunks, each with whether it begins and ends its document."""
    is_first, is_noted = True, False
    for text, is_last in chunks:
        is_noted = (is_noted and not is_first) or documents.note_spelled(text, notes)
        yield _Chunk(documents.trim(text, is_first, is_last), is_first, is_last)
        is_first = is_last


def _write_split(
    folder: Path, source: int, split: Split, chunks: Iterable[_Chunk], tokenizer: Tokenizer, opening: list[int]
) -> dict[str, int]:
    """Tokenize chunks of text into the split's files. Returns its counts."""
    dtype, eot = token_dtype(tokenizer.vocab_size), np.array([tokenizer.eot_id], np.uint32)
    counts = {"tokens": 0, "documents": 0, "unknown": 0}  # The first end-of-text token is not counted.
    with (
        split_file(folder, source, split, "tokens").open("wb") as tokens,
        split_file(folder, source, split, "boundaries").open("wb") as boundaries,
    ):
        tokens.write(eot.astype(dtype).tobytes())
        boundaries.write(bytes(8))
        for batch in _batched(chunks):
            texts, starts, ends = zip(*batch, strict=True)
            encoded = encode_batch(tokenizer, texts)
            if opening:
                bos = np.array(opening, np.uint32)
                encoded = [
                    np.concatenate([bos, ids]) if first else ids for ids, first in zip(encoded, starts, strict=True)
                ]
            stops = np.cumsum([len(ids) for ids in encoded])[list(ends)]
            ids = np.concatenate(encoded)
            counts["unknown"] += int(np.count_nonzero(ids == unknown_id(tokenizer)))
            tokens.write(np.insert(ids, stops, eot).astype(dtype).tobytes())
            boundaries.write((counts["tokens"] + stops + np.arange(1, len(stops) + 1)).astype("<i8").tobytes())
            counts["tokens"] += len(ids) + len(stops)
            counts["documents"] += len(stops)
    return counts


def _batched(chunks: Iterable[_Chunk]) -> Iterator[list[_Chunk]]:
    batch, characters = [], 0
    for chunk in chunks:
        batch.append(chunk)
        characters += len(chunk.text)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_CHUNKS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
