"""From chats and preference pairs to a token store.

Each split is a series of sequences, two for a preference pair. It has their tokens, their loss mask (a byte for each
token), and their boundaries. A first token is never scored, so its byte says instead that the sequence is plain text.
"""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

from tokenloom.core.errors import DamagedError, InputError, require
from tokenloom.data.chat import spool
from tokenloom.data.chat.encoder import Encoded, Entry, RecordEncoder
from tokenloom.data.chat.spans import spans_name
from tokenloom.data.chat.spool import Passage, SpooledFile
from tokenloom.data.corpus import CorpusWriter, has_boundaries, tokenizing_processes
from tokenloom.data.splits import held_out_records
from tokenloom.data.store import SPLITS, Split, Store, split_name
from tokenloom.data.writing.journal import SCRATCH, Count, Journal
from tokenloom.data.writing.processes import ordered_map
from tokenloom.data.writing.progress import megabytes_bar
from tokenloom.sources.io.walk import name_paths
from tokenloom.sources.text.chats import read_chats
from tokenloom.sources.text.documents import Document, read_file_documents
from tokenloom.sources.text.layouts import Columns
from tokenloom.sources.text.messages import Chat
from tokenloom.text.template import DEFAULT_TEMPLATE, Template
from tokenloom.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MAX_VALIDATION_RECORDS = 2000
_BATCH_RECORDS = 256
_PROCESSES_FROM_CHARACTERS = 2_000_000  # Less is encoded before processes would have paid for their start.


def sequences_per_record(kind: str) -> int:
    return 2 if kind == "preference" else 1


@dataclass(frozen=True)
class _Source:
    """The spooled files of one source, and for each of their records whether it is held out."""

    files: list[SpooledFile]
    held_out: list[bool]


class _Counts(TypedDict):
    tokens: Count
    documents: Count


class _SplitCounts(TypedDict):
    train: _Counts
    validation: _Counts


class _Written(TypedDict):
    """The journal's entry on one source."""

    records: Count
    counts: _SplitCounts


class ChatWriter(CorpusWriter):
    """An interrupted writer reads the files again, which takes far less time than encoding them."""

    reads_chats = True
    large_suffixes = (".tokens", ".scored", ".boundaries")

    def write_splits(self, journal: Journal) -> tuple[Tokenizer, dict[str, Any]]:
        with tempfile.TemporaryFile(dir=journal.folder / SCRATCH) as file:
            log.info("Reading the conversations.")
            share, sources = self._read_and_split(file)
            self.restore_notes(journal)
            sizes = (zip(_sizes(source.files), source.held_out, strict=True) for source in sources)
            training_size = sum(size for each in sizes for size, is_held in each if not is_held)
            tokenizer = self.tokenizer_for(journal, _training_text(file, sources), training_size)
            counts = self._encode(journal, file, sources, tokenizer)
        return tokenizer, {"validation": share, "sources": counts}

    @staticmethod
    def is_sound(store: Store, source: int, split: Split) -> bool:
        counts = store.counts(source, split)
        whole = counts.tokens == len(store.token_file(source, split)) == store.file_size(source, split, "scored")
        return whole and has_boundaries(store, source, split, counts.documents * sequences_per_record(store.kind))

    def _read_and_split(self, file: BinaryIO) -> tuple[float, list[_Source]]:
        """Spool every source. Returns the share that is held out of those with no validation files, and the sources."""
        numbers = range(len(self.files))
        train = [self._spool(file, n, self.files[n].train) for n in numbers]
        counts = [len(_sizes(each)) for each in train]
        require(counts and all(counts), "There are no conversations to train on.")
        share = self.validation_share(counts, _MAX_VALIDATION_RECORDS)
        sources = []
        for n in numbers:
            validation = self._spool(file, n, self.files[n].validation)
            require(
                _sizes(validation) or not validation,
                f"The validation files of {name_paths(self.data.sources[n].paths)} are empty.",
            )
            held_out = held_out_records(counts[n], share if self.holds_out(n) else 0).tolist()
            sources.append(_Source(train[n] + validation, held_out + [True] * len(_sizes(validation))))
        return share, sources

    def _spool(self, file: BinaryIO, number: int, paths: Sequence[Path]) -> list[SpooledFile]:
        files = [spool.append(file, self._read(number, path), hashed=len(paths) > 1) for path in paths]
        return sorted(files, key=lambda each: each.digest) if self.data.file_order == "content" else files

    def _read(self, number: int, path: Path) -> Iterator[tuple[str, list[Chat] | Document]]:
        source = self.data.sources[number]
        notes = self.notes[number]
        pairs = sequences_per_record(self.kind) == 2
        if source.column:
            require(not pairs, f"{name_paths(source.paths)} has a text column, and DPO takes only preference pairs.")
            return ((str(path), each) for each in read_file_documents(path, source.column, source.encoding, [], notes))
        columns = Columns(source.prompt_column, source.answer_column, source.rejected_column)
        return read_chats(path, source.encoding, columns, pairs, notes, self.data.keep_undesirable)

    def _encode(self, journal: Journal, file: BinaryIO, sources: list[_Source], tokenizer: Tokenizer) -> list[Any]:
        """Write the splits. Returns the counts of each source."""
        states = self._progress(journal)
        sizes = [_sizes(source.files) for source in sources]
        done = sum(sum(own[: state["records"]]) for own, state in zip(sizes, states, strict=True))
        total = sum(map(sum, sizes))
        encoder = partial(RecordEncoder, tokenizer, bool(self.data.add_bos), self.data.skip_bad_records)
        with (
            ordered_map(encoder, tokenizing_processes(tokenizer, total - done > _PROCESSES_FROM_CHARACTERS)) as encode,
            megabytes_bar("Tokenizing", total, done) as advance,
        ):
            for number, (source, state) in enumerate(zip(sources, states, strict=True)):
                records = zip(spool.read(file, source.files), source.held_out, strict=True)
                for batch, (splits, notes) in encode(_batched(islice(records, state["records"], None))):
                    for split, encoded in zip(SPLITS, splits, strict=True):
                        self._append(journal, number, split, encoded, state["counts"][split])
                    self.notes[number].add(notes.state())
                    advance(sum(sizes[number][state["records"] : state["records"] + len(batch)]))
                    state["records"] += len(batch)
                    self.save_progress(journal)
                require(state["counts"]["train"]["documents"], "No conversation has an assistant's turn to score.")
        return [state["counts"] for state in states]

    def _progress(self, journal: Journal) -> list[_Written]:
        """How far each source is encoded. At the start, each split gets its first boundary, which is 0."""
        is_new = "written" not in journal.state
        empty = _Counts(tokens=0, documents=0)
        first = _Written(records=0, counts=_SplitCounts(train=empty, validation=empty))
        states = journal.entry("written", list[_Written], [first] * len(self.files))
        if len(states) != len(self.files):
            raise DamagedError(f"The journal of {journal.folder} has the counts of other sources.")
        for source, state in enumerate(states):
            for split in SPLITS:
                boundaries = split_name(source, split, "boundaries")
                if is_new:
                    journal.append(boundaries, bytes(8))
                sequences = state["counts"][split]["documents"] * sequences_per_record(self.kind)
                journal.check_size(boundaries, 8 * (sequences + 1))
        return states

    def _append(self, journal: Journal, source: int, split: Split, encoded: Encoded, counts: _Counts) -> None:
        ends = (counts["tokens"] + encoded.ends).astype("<i8")
        journal.append(split_name(source, split, "tokens"), encoded.tokens.data)
        journal.append(split_name(source, split, "scored"), encoded.scored.data)
        journal.append(split_name(source, split, "boundaries"), ends.data)
        journal.append(spans_name(source, split), encoded.spans.data)
        counts["tokens"] += len(encoded.tokens)
        counts["documents"] += len(ends) // sequences_per_record(self.kind)


def _batched(records: Iterator[Entry]) -> Iterator[list[Entry]]:
    while batch := list(islice(records, _BATCH_RECORDS)):
        yield batch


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
