"""From text files to a token store: read, split, fit the tokenizer, and tokenize.

Each split is one stream of tokens. It begins with an end-of-text token, and each document ends in one, so every
token of text has something before it to be predicted from. The boundaries are the positions of those tokens.
Each document begins with the store's `opening`, such as a BOS token.
"""

import contextlib
import logging
import shlex
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from tokenloom.core.errors import DamagedError, InputError, require
from tokenloom.data.config import DataConfig
from tokenloom.data.corpus import CorpusWriter, DocumentEncoder, has_boundaries, tokenizing_processes
from tokenloom.data.store import SPLITS, Split, Store, split_name, token_dtype
from tokenloom.data.text import spool
from tokenloom.data.text.encoder import ChunkBatch, ChunkEncoder, Encoded
from tokenloom.data.text.spool import Chunk, Spans, Spool
from tokenloom.data.text.tokenized import read_id_documents
from tokenloom.data.writing.journal import SCRATCH, Count, Journal
from tokenloom.data.writing.processes import ordered_map
from tokenloom.data.writing.progress import megabytes_bar, part_of
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.readers import TOKEN_SUFFIX, format_suffix
from tokenloom.sources.io.streams import UnreadableFile
from tokenloom.sources.text.documents import Document, read_file_documents
from tokenloom.sources.text.token_ids import holds_ids
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.tokenizer import Tokenizer, is_unicode

log = logging.getLogger(__name__)

Documents = Iterable[Document | str]

_MAX_VALIDATION_BYTES = 16_000_000
_BATCH_BYTES = 1 << 21
_BATCH_CHUNKS = 1 << 14
_PROCESSES_FROM_BYTES = 24_000_000  # Less is tokenized before processes would have paid for their start.


class _Part(NamedTuple):
    """The documents of one split of one source, in their final order."""

    source: int
    split: Split
    spool: Spool
    spans: Spans

    def name(self, suffix: str) -> str:
        return split_name(self.source, self.split, suffix)


class _Read(TypedDict):
    """The journal's entry on the reading of one split of one source."""

    files: Count
    columns: list[str]  # The text columns that were detected in those files.


class _Counts(TypedDict):
    tokens: Count
    documents: Count
    unknown: Count
    bytes: Count


class _Written(TypedDict):
    """The journal's entry on the tokenizing of one `_Part`."""

    counts: _Counts
    read: Count  # The bytes of the spool that are tokenized.
    noted: int  # The last document whose notes are counted.


class TextWriter(CorpusWriter):
    """`documents` takes the place of files."""

    large_suffixes = (".tokens", ".boundaries")

    def __init__(self, data: DataConfig, tokenizer: Tokenizer | TokenizerConfig, documents: Documents | None = None):
        super().__init__(data.kind or "text", data, tokenizer)
        self._documents = documents

    def write_splits(self, journal: Journal) -> tuple[Tokenizer, dict[str, Any]]:
        self.restore_notes(journal)
        share, parts = self._split(self._read(journal))
        training = [part for part in parts if part.split == "train"]
        text = (chunk.data.decode() for part in training for chunk in part.spool.read(part.spans))
        tokenizer = self.tokenizer_for(journal, text, sum(spool.size(part.spans) for part in training))
        counts = self._tokenize(journal, parts, tokenizer)
        opening = DocumentEncoder(tokenizer, bool(self.data.add_bos)).opening
        return tokenizer, {"validation": share, "sources": counts, "opening": opening}

    @staticmethod
    def is_sound(store: Store, source: int, split: Split) -> bool:
        counts = store.counts(source, split)
        whole = counts.tokens == len(store.token_file(source, split)) - 1 and counts.bytes >= counts.documents
        return whole and has_boundaries(store, source, split, counts.documents)

    def _read(self, journal: Journal) -> list[dict[Split, Spool]]:
        """Spool the training files of each source, and its validation files if it has any."""
        log.info("Reading the text.")
        if self._documents is not None:
            given = _open_spool(journal, 0, "train", False)
            given.append(map(_utf8, _checked(self._documents, self.notes[0])), lambda _: None)
            require(given.size, "There is no text to read.")
            return [{"train": given}]
        spools: list[dict[Split, Spool]] = [{} for _ in self.files]
        parts = [(n, split, getattr(files, split)) for n, files in enumerate(self.files) for split in SPLITS]
        with megabytes_bar("Reading", sum(path.stat().st_size for *_, paths in parts for path in paths)) as advance:
            for source, split, paths in parts:
                if paths:
                    spools[source][split] = self._read_files(journal, source, split, paths, advance)
        return spools

    def _read_files(
        self, journal: Journal, source: int, split: Split, paths: list[Path], advance: Callable[[int], None]
    ) -> Spool:
        """An interrupted writer goes on with the first file that it had not finished."""
        settings = self.data.sources[source]
        state = journal.entry(split_name(source, split, "read"), _Read, _Read(files=0, columns=[]))
        as_ids = holds_ids(paths[0], settings.column, settings.encoding)
        if state["files"]:
            _open_spool(journal, source, split, as_ids).verify()
        for number, path in enumerate(paths):
            own = _open_spool(journal, source, split, as_ids)
            with part_of(advance, path.stat().st_size) as report, _offering_to_exclude(path, len(paths)):
                if number == state["files"]:
                    own.append(self._documents_of(path, source, as_ids, state["columns"]), report)
                    state["files"] += 1
                    self.save_progress(journal)
        where = paths[0] if len(paths) == 1 else f"any of the {len(paths)} files"
        require(own.size, f"There is no text in {where}: it is empty. Check --data.path and --data.column.")
        return own

    def _documents_of(self, path: Path, source: int, as_ids: bool, columns: list[str]) -> Iterable[Iterable[bytes]]:
        settings, notes = self.data.sources[source], self.notes[source]
        if as_ids:
            return read_id_documents(path, settings, self._tokenizer, bool(self.data.add_bos), notes)
        require(format_suffix(path) != TOKEN_SUFFIX, f"{path} holds token ids among files of text. Put it in data.mix.")
        return map(_utf8, read_file_documents(path, settings.column, settings.encoding, columns, notes))

    def _split(self, spools: list[dict[Split, Spool]]) -> tuple[float, list[_Part]]:
        """Returns the share that is held out, and the training and validation part of each source."""
        share = self.validation_share([own["train"].size for own in spools], _MAX_VALIDATION_BYTES)
        parts = []
        for source, own in enumerate(spools):
            train, validation = own["train"].split(share if self.holds_out(source) else 0)
            if "validation" in own:
                validation, _ = own["validation"].split(0)
            parts.append(_Part(source, "train", own["train"], train))
            parts.append(_Part(source, "validation", own.get("validation", own["train"]), validation))
        return share, parts

    def _tokenize(self, journal: Journal, parts: list[_Part], tokenizer: Tokenizer) -> list[dict[Split, Any]]:
        """Returns the counts of each split of each source."""
        total = sum(spool.size(part.spans) for part in parts)
        log.info("Tokenizing %s bytes.", f"{total:,}")
        counts: list[dict[Split, Any]] = [{} for _ in self.notes]
        done = sum(_progress(journal, part, tokenizer)["read"] for part in parts)
        encoder = partial(ChunkEncoder, tokenizer, bool(self.data.add_bos))
        with (
            ordered_map(encoder, tokenizing_processes(tokenizer, total - done > _PROCESSES_FROM_BYTES)) as encode,
            megabytes_bar("Tokenizing", total, done) as advance,
        ):
            for part in parts:
                counts[part.source][part.split] = self._write_part(journal, part, tokenizer, encode, advance)
        return counts

    def _write_part(
        self,
        journal: Journal,
        part: _Part,
        tokenizer: Tokenizer,
        encode: Callable[[Iterable[ChunkBatch]], Iterable[tuple[ChunkBatch, Encoded]]],
        advance: Callable[[int], None],
    ) -> _Counts:
        tokens, boundaries = part.name("tokens"), part.name("boundaries")
        state = _progress(journal, part, tokenizer)
        counts = state["counts"]
        offset = state["read"] - spool.size(part.spans[: counts["documents"]])
        chunks = part.spool.read(part.spans, counts["documents"], offset)
        for batch, encoded in encode(_batched(chunks, part.spool.holds_ids)):
            journal.append(tokens, encoded.tokens.data)
            journal.append(boundaries, (counts["tokens"] + encoded.ends).astype("<i8").data)
            for number, notes in encoded.notes.items():
                if counts["documents"] + number > state["noted"]:  # A long document is in several batches.
                    self.notes[part.source].add(notes.state())
                    state["noted"] = counts["documents"] + number
            counts["tokens"] += len(encoded.tokens)
            counts["documents"] += len(encoded.ends)
            counts["unknown"] += encoded.unknown
            counts["bytes"] += encoded.bytes
            state["read"] += (size := sum(len(chunk.data) for chunk in batch.chunks))
            self.save_progress(journal)
            advance(size)
        return counts


def _progress(journal: Journal, part: _Part, tokenizer: Tokenizer) -> _Written:
    """How far a part is tokenized. The files of one that is not begun get their first token and boundary."""
    dtype = np.dtype(token_dtype(tokenizer.vocab_size))
    if part.name("written") not in journal.state:
        journal.append(part.name("tokens"), np.array(tokenizer.eot_id, dtype).tobytes())
        journal.append(part.name("boundaries"), bytes(8))
    empty = _Counts(tokens=0, documents=0, unknown=0, bytes=0)  # The first token is not counted.
    state = journal.entry(part.name("written"), _Written, _Written(counts=empty, read=0, noted=-1))
    documents = state["counts"]["documents"]
    journal.check_size(part.name("tokens"), dtype.itemsize * (state["counts"]["tokens"] + 1))
    journal.check_size(part.name("boundaries"), 8 * (documents + 1))
    if not spool.size(part.spans[:documents]) <= state["read"] <= spool.size(part.spans[: documents + 1]):
        raise DamagedError(f"The journal of {journal.folder} disagrees with its spool.")
    return state


def _open_spool(journal: Journal, source: int, split: Split, holds_ids: bool) -> Spool:
    data, table = (journal.changing(f"{SCRATCH}/{split_name(source, split, suffix)}") for suffix in ("spool", "table"))
    return Spool(data, table, holds_ids)


def _checked(documents: Documents, notes: Notes) -> Iterator[Document | str]:
    """The documents that a user passed from Python."""
    require(not isinstance(documents, str), "documents is an iterable of texts. Put a single text in a list.")
    for number, document in enumerate(documents):
        if not isinstance(document, Document | str):
            raise InputError(f"Document {number} must be a string, not {document!r:.60}.")
        if isinstance(document, str) and not (document.isascii() or is_unicode(document)):
            raise InputError(f"Document {number} is not valid Unicode text: it has a lone surrogate.")
        if not document:
            notes.remark("empty text(s) are skipped.")
        yield document


def _utf8(document: Document | str) -> Iterable[bytes]:
    return map(str.encode, (document,) if isinstance(document, str) else document.pieces)


def _batched(chunks: Iterable[Chunk], holds_ids: bool) -> Iterator[ChunkBatch]:
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        size += len(chunk.data)
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_CHUNKS:
            yield ChunkBatch(batch, holds_ids)
            batch, size = [], 0
    if batch:
        yield ChunkBatch(batch, holds_ids)


@contextlib.contextmanager
def _offering_to_exclude(path: Path, files: int) -> Iterator[None]:
    """A folder may hold a file whose suffix only happens to be that of a format."""
    try:
        yield
    except UnreadableFile as error:
        if files == 1:
            raise
        raise InputError(f"{error} To leave it out, add {shlex.quote(path.name)} to --data.exclude.") from error
